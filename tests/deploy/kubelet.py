"""Runs the pods of a release in a sandbox, each with its command, environment and volumes."""

import base64
import copy
import functools
import json
import re
import tempfile
from pathlib import Path

from tools import ROOT, wait_for


class Kubelet:
    def __init__(self, release, network):
        self.release = release
        self._network = network

    @functools.cached_property
    def _node(self):
        node = self._network.add_host("node")
        node.add_tool("grpcurl")
        return node

    @functools.cached_property
    def _objects(self):
        found = self.release.get("secrets,services,persistentvolumeclaims")["items"]
        return {(each["kind"], each["metadata"]["name"]): each for each in found}

    def secret(self, name):
        data = self._objects["Secret", name]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _dns_names(self, pod):
        if "subdomain" not in pod["spec"]:
            return []
        hostname, subdomain = pod["spec"]["hostname"], pod["spec"]["subdomain"]
        service = self._objects["Service", subdomain]["spec"]
        # Only then does a cluster's DNS have the name, whether or not the pod is ready.
        assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        return [f"{hostname}.{subdomain}.{self.release.namespace}.svc.cluster.local"]

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            uid = self._objects["PersistentVolumeClaim", claim["claimName"]]["metadata"]["uid"]
            (self._network.folder / uid).mkdir(exist_ok=True)
            return self._network.folder / uid
        folder = Path(tempfile.mkdtemp(dir=self._network.folder))
        if "secret" in volume:
            for key, text in self.secret(volume["secret"]["secretName"]).items():
                (folder / key).write_text(text)
        for source in volume.get("projected", {}).get("sources") or []:
            for item in source["secret"]["items"]:
                text = self.secret(source["secret"]["name"])[item["key"]]
                (folder / item["path"]).write_text(text)
        return folder

    def prepare(self, pod):
        """Returns a host with a new address, and the pod's environment and volumes."""
        spec, metadata = pod["spec"], pod["metadata"]
        [container] = spec["containers"]
        host = self._network.add_host(spec.get("hostname", metadata["name"]), *self._dns_names(pod))
        host.mount(ROOT / "examples/pytorch", "/opt/examples")
        fields = {"status.podIP": host.address}
        for kind in ("labels", "annotations"):
            fields |= {f"metadata.{kind}['{k}']": v for k, v in metadata.get(kind, {}).items()}
        for each in container["env"]:
            field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            host.environment[each["name"]] = fields[field] if field else each["value"]
        volumes = {volume["name"]: self._volume(volume) for volume in spec["volumes"]}
        for first in spec.get("initContainers", []):
            self._mount(first, volumes, copy.copy(host)).run(*first["command"])
        return self._mount(container, volumes, host)

    @staticmethod
    def _mount(container, volumes, host):
        for mount in container["volumeMounts"]:
            source = volumes[mount["name"]] / mount.get("subPath", "")
            assert source.exists(), "kubelet would make it, and the pod could not write there"
            host.mount(source, mount["mountPath"], writable=not mount.get("readOnly"))
        return host

    def start(self, pod):
        return Pod(pod, self.prepare(pod), self._node)

    def start_shard(self, pod):
        shard = self.start(pod)
        assert shard.process.read_line().startswith("ready ")
        return shard

    def start_fleet(self, count):
        shards = [self.start_shard(pod) for pod in self.release.pods("shard", count)]
        for shard in shards:
            shard.await_ready()
        return shards


class Pod:
    def __init__(self, definition, host, node):
        self.definition = definition
        self.host = host
        self._node = node
        [self._container] = definition["spec"]["containers"]
        words = self._container["command"] + self._container["args"]
        expanded = (re.sub(r"\$\((\w+)\)", lambda m: host.environment[m[1]], w) for w in words)
        self.process = host.start(*expanded)

    def passes(self, probe):
        """Probes as kubelet does: from the node, with neither TLS nor a token."""
        grpc = self._container[probe]["grpc"]
        reply = self._node.run(
            "grpcurl",
            "-plaintext",
            f"-import-path={ROOT / 'proto'}",
            "-proto=grpc/health/v1/health.proto",
            f"-d={json.dumps({'service': grpc['service']})}",
            f"{self.host.address}:{grpc['port']}",
            "grpc.health.v1.Health/Check",
        )
        return json.loads(reply)["status"] == "SERVING"

    def await_ready(self):
        wait_for("the readiness probe", lambda: self.passes("readinessProbe"))

"""A real Kubernetes control plane on loopback. It has no nodes: kubelet.py runs its pods."""

import contextlib
import itertools
import json
import os

from tools import CHART, ROOT, daemon, free_ports, parse_yaml, run, tool, wait_for

CONTROLLERS = "disruption,garbagecollector,job,serviceaccount,statefulset"


def render(settings):
    text = run(tool("helm"), "template", "embedshard", CHART, f"--set={settings}")
    return parse_yaml(text)


def selects(selector, thing):
    return selector["matchLabels"].items() <= thing["metadata"]["labels"].items()


class Cluster:
    def __init__(self, folder):
        self._folder = folder
        self._numbers = itertools.count()
        # A home of its own, so that no setting of the user's can lead to another cluster.
        self._environment = {
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig"),
            "PATH": os.environ["PATH"],
        }

    def kubectl(self, *arguments, **options):
        return run(tool("kubectl"), *arguments, env=self._environment, **options)

    def helm(self, *arguments, **options):
        return run(tool("helm"), *arguments, env=self._environment, **options)

    def create(self, *objects):
        self.kubectl("create", "--filename=-", input="\n".join(map(json.dumps, objects)))

    def scheduler(self):
        """A context manager that runs kube-scheduler, which comes with the API server."""
        program = tool("kube-apiserver").with_name("kube-scheduler")
        flags = [
            f"--kubeconfig={self._folder}/kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
        ]
        program = program if program.exists() else tool("kube-scheduler")
        return daemon(self._folder / "kube-scheduler.log", program, *flags)

    def install(self, values):
        """Installs the chart in a new namespace, which admits only restricted pods."""
        namespace = f"test-{next(self._numbers)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": namespace, "labels": labels}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        release = Release(self, namespace)
        release.upgrade(values)
        return release


class Release:
    def __init__(self, cluster, namespace):
        self._cluster = cluster
        self.namespace = namespace

    def kubectl(self, *arguments):
        return self._cluster.kubectl(f"--namespace={self.namespace}", *arguments)

    def helm(self, *arguments, **options):
        return self._cluster.helm(f"--namespace={self.namespace}", *arguments, **options)

    def upgrade(self, values):
        self.helm(
            "upgrade", "--install", "embedshard", CHART, "--values=-", input=json.dumps(values)
        )

    def get(self, *what):
        return json.loads(self.kubectl("get", "--output=json", *what))

    def pods(self, component, count):
        """Waits for a controller to make `count` pods, and returns them in order of name."""

        def attempt():
            pods = self.get("pods", f"--selector=app.kubernetes.io/component={component}")["items"]
            return len(pods) == count and pods

        return wait_for(f"{count} {component} pods", attempt)

    def checkpoint_pod(self):
        """Runs the CronJob now."""
        self.kubectl("create", "job", "now", "--from=cronjob/embedshard-checkpoint")
        return self.pods("checkpoint", 1)[0]


def operator_definition(kind):
    """Stands in for the Prometheus Operator's definition of `kind`, and checks no field."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def write_access(folder, port):
    """Writes the API server's credentials, and a kubeconfig to match."""
    run(ROOT / "deploy/compose/make-credentials", folder / "credentials")
    token = (folder / "credentials/token").read_text().strip()
    (folder / "users.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "credentials/ca.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(config))


@contextlib.contextmanager
def control_plane(folder):
    tool("openssl")
    store_port, peer_port, port = free_ports(3)
    store, peer = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{peer_port}"
    write_access(folder, port)
    cluster = Cluster(folder)
    with contextlib.ExitStack() as stack:

        def start(name, *flags):
            return stack.enter_context(daemon(folder / f"{name}.log", tool(name), *flags))

        start(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        server = start(
            "kube-apiserver",
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--authorization-mode=RBAC",
            f"--token-auth-file={folder}/users.csv",
            f"--tls-cert-file={folder}/credentials/tls.crt",
            f"--tls-private-key-file={folder}/credentials/tls.key",
            "--service-account-issuer=test",
            f"--service-account-key-file={folder}/credentials/tls.crt",
            f"--service-account-signing-key-file={folder}/credentials/tls.key",
        )

        def ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()
            return cluster.kubectl("get", "--raw=/readyz")

        wait_for("the API server", ready)
        start(
            "kube-controller-manager",
            f"--kubeconfig={folder}/kubeconfig",
            f"--controllers={CONTROLLERS}",
            "--leader-elect=false",
            "--secure-port=0",
        )
        cluster.create(*map(operator_definition, ["PrometheusRule", "ServiceMonitor"]))
        cluster.kubectl("wait", "--for=condition=Established", "--all", "crd")
        yield cluster

"""Where Kubernetes puts a shard's copies, and how many of them it will stop at once.

The controllers and the scheduler are real. No pod runs: the tests say when one is ready.
"""

import json

import pytest
from cluster import control_plane, render, selects
from tools import CommandError, parse_yaml, wait_for

SMALL = {"gpu": {"enabled": False}, "shards": 2, "replicas": 2}
ETCD = "replicas=2,replication.etcd.endpoints={a:2379,b:2379,c:2381}"


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def pod_spec(objects):
    return of_kind(objects, "StatefulSet")[0]["spec"]["template"]["spec"]


def flags(objects):
    return dict(flag[2:].partition("=")[::2] for flag in pod_spec(objects)["containers"][0]["args"])


def shard_pods(release):
    pods = release.get("pods", "--selector=app.kubernetes.io/component=shard")["items"]
    return {pod["metadata"]["name"].removeprefix("embedshard-"): pod for pod in pods}


def set_ready(release, *names, ready=True):
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}]}
    for name in names:
        patch = json.dumps({"status": status})
        release.kubectl("patch", f"pod/embedshard-{name}", "--subresource=status", "-p", patch)


def await_status(release, what, **fields):
    def attempt():
        found = release.get(what)
        expected = fields | {"observedGeneration": found["metadata"]["generation"]}
        return expected.items() <= found["status"].items()

    wait_for(f"{what} to have {fields}", attempt)


def ready_fleet(cluster, values):
    release = cluster.install(values)
    release.pods("shard", values["shards"] * values["replicas"])
    set_ready(release, *shard_pods(release))
    for shard in range(values["shards"]):
        await_status(release, f"statefulset/embedshard-{shard}", readyReplicas=values["replicas"])
    return release


def test_one_copy_ignores_the_settings_for_more():
    own = "tls.existingSecret=a,tokens.existingSecret=b"  # Or each rendering draws new ones.
    assert render(f"{own},{ETCD},replicas=1,replication.etcd.tlsSecret=c") == render(own)


def test_values_from_a_chart_without_replicas_are_enough():
    assert "peers" not in flags(render("replicas=null,replication=null"))
    assert flags(render("replicas=2,replication=null"))["replica_count"] == "2"


def test_the_address_pattern_names_each_copy_with_its_indexes(cluster):
    release = cluster.install(SMALL | {"replicas": 3, "tls": {"mutual": True}})
    service = release.get("service/embedshard")["spec"]
    assert service["publishNotReadyAddresses"]
    policy = release.get("networkpolicy/embedshard")["spec"]
    for pod in release.pods("shard", 6):
        spec, labels = pod["spec"], pod["metadata"]["labels"]
        [container] = spec["containers"]
        given = dict(flag[2:].partition("=")[::2] for flag in container["args"])
        environment = {each["name"]: each for each in container["env"]}
        assert (given["replica_index"], given["replica_count"]) == ("$(REPLICA_INDEX)", "3")
        assert "pod-index" in environment["REPLICA_INDEX"]["valueFrom"]["fieldRef"]["fieldPath"]
        assert environment["EMBEDSHARD_ADDRESSES"]["value"] == given["peers"]
        own = given["peers"].format(
            i=given["shard_index"], r=labels["apps.kubernetes.io/pod-index"]
        )
        domain = f"{spec['subdomain']}.{release.namespace}.svc.cluster.local"
        assert own == f"{spec['hostname']}.{domain}:7470"
        assert selects({"matchLabels": service["selector"]}, pod)
        assert selects(policy["ingress"][0]["from"][0]["podSelector"], pod)
        assert selects(policy["egress"][0]["to"][0]["podSelector"], pod)


def test_no_field_is_unknown_to_the_api_server(cluster):
    etcd = {"endpoints": ["etcd:2379"], "tlsSecret": "etcd", "mutual": True}
    policy = {"etcdTo": [{"ipBlock": {"cidr": "10.1.0.0/24"}}]}
    release = cluster.install(SMALL | {"replication": {"etcd": etcd}, "networkPolicy": policy})
    manifest = release.helm("get", "manifest", "embedshard")
    strict = ["--dry-run=server", "--validate=strict", "--output=name", "--filename=-"]
    names = cluster.kubectl("create", "--namespace=default", *strict, input=manifest).split()
    assert len(names) == len(parse_yaml(manifest))


@pytest.mark.parametrize(
    ("settings", "tokens", "has_tls"),
    [
        ("tokens.enabled=true", {"token", "read-only-token", "peer-token"}, True),
        ("tokens.enabled=false,tls.mutual=true", {"peer-token"}, True),
        ("tokens.enabled=false,insecure=true", set(), True),
        ("tokens.enabled=false,tls.enabled=false,insecure=true", set(), False),
    ],
)
def test_copies_get_the_credentials_that_they_need_and_clients_do_not(settings, tokens, has_tls):
    objects = render(f"replicas=2,trainer.enabled=true,{settings}")
    secrets = {each["metadata"]["name"]: each["data"] for each in of_kind(objects, "Secret")}
    made = secrets.get("embedshard-tokens", {})
    assert made.keys() == tokens and len(set(made.values())) == len(tokens)
    assert ("peer_token_file" in flags(objects)) == bool(tokens)
    assert ("tokens" in [each["name"] for each in pod_spec(objects)["volumes"]]) == bool(tokens)
    assert ("peer_tls_ca_file" in flags(objects)) == has_tls

    [trainer], [saver] = of_kind(objects, "Job"), of_kind(objects, "CronJob")
    for job in (trainer, saver["spec"]["jobTemplate"]):
        for volume in job["spec"]["template"]["spec"]["volumes"]:
            assert "secret" not in volume
            for source in volume.get("projected", {}).get("sources") or []:
                assert "peer-token" not in [item["key"] for item in source["secret"]["items"]]


def test_the_volume_is_the_arbiter_unless_etcd_is_named():
    def egress(objects):
        return of_kind(objects, "NetworkPolicy")[0]["spec"]["egress"][2:]

    plain = render("replicas=2")
    assert "arbiter" not in flags(plain) and egress(plain) == []

    objects = render(ETCD)
    assert flags(objects)["arbiter"] == "etcd://a:2379,b:2379,c:2381/default/embedshard"
    assert egress(objects) == [{"ports": [{"port": 2379}, {"port": 2381}]}]

    objects = render(
        f"{ETCD},replication.etcd.keyPrefix=ads,replication.etcd.tlsSecret=mine,"
        "replication.etcd.mutual=true,networkPolicy.etcdTo[0].ipBlock.cidr=10.1.0.0/24"
    )
    assert flags(objects)["arbiter"].endswith("c:2381/ads")
    assert egress(objects)[0]["to"] == [{"ipBlock": {"cidr": "10.1.0.0/24"}}]
    spec = pod_spec(objects)
    [volume] = [
        v["name"] for v in spec["volumes"] if v.get("secret", {}).get("secretName") == "mine"
    ]
    [folder] = [
        m["mountPath"] for m in spec["containers"][0]["volumeMounts"] if m["name"] == volume
    ]
    for flag, file in {"ca": "ca.crt", "cert": "tls.crt", "key": "tls.key"}.items():
        assert flags(objects)[f"arbiter_tls_{flag}_file"] == f"{folder}/{file}"


def test_the_rule_that_parts_copies_is_added_to_the_users_own():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    objects = render(
        "replicas=2,replication.topologyKey=rack,server.affinity.nodeAffinity.mine=1,"
        f"server.affinity.podAntiAffinity.{required}[0].topologyKey=mine"
    )
    for each in of_kind(objects, "StatefulSet"):
        affinity = each["spec"]["template"]["spec"]["affinity"]
        assert affinity["nodeAffinity"] == {"mine": 1}
        assert affinity["podAntiAffinity"][required] == [
            {"topologyKey": "mine"},
            {"topologyKey": "rack", "labelSelector": each["spec"]["selector"]},
        ]


def add_node(cluster, name):
    room = {"cpu": "64", "memory": "1Ti", "pods": "100"}
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
    status = {"capacity": room, "allocatable": room}
    cluster.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
    cluster.kubectl("taint", "node", name, "node.kubernetes.io/not-ready-")


def bind_claim(cluster, release):
    """Does the work of a storage driver and of the volume controller."""
    spec = {
        "accessModes": ["ReadWriteMany"],
        "capacity": {"storage": "1Ti"},
        "csi": {"driver": "test", "volumeHandle": "shared"},
    }
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "shared"}}
    cluster.create(volume | {"spec": spec})
    bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    patch = json.dumps({"metadata": bound, "spec": {"volumeName": "shared"}})
    release.kubectl("patch", "pvc/embedshard-checkpoints", "-p", patch)


def test_a_copy_stays_pending_rather_than_share_a_node_with_another(tmp_path):
    def placed(count):
        nodes = [
            (name[0], pod["spec"].get("nodeName")) for name, pod in shard_pods(release).items()
        ]
        found = sorted(each for each in nodes if each[1])
        return len(found) == count and found

    def refused():
        statuses = [json.dumps(pod["status"]) for pod in shard_pods(release).values()]
        return sum("anti-affinity" in status for status in statuses) == 2

    # A cluster of its own, as the scheduler would place the other tests' pods too.
    with control_plane(tmp_path) as cluster:
        release = cluster.install(SMALL)
        bind_claim(cluster, release)
        add_node(cluster, "a")
        with cluster.scheduler():
            wait_for("two pods to be refused", refused)
            assert wait_for("two pods on a node", lambda: placed(2)) == [("0", "a"), ("1", "a")]
            add_node(cluster, "b")
            everywhere = [(shard, node) for shard in "01" for node in "ab"]
            assert wait_for("all pods on nodes", lambda: placed(4)) == everywhere


def test_an_upgrade_restarts_a_copy_only_once_the_one_before_is_ready(cluster):
    def upgraded():
        pods = shard_pods(release).items()
        return {name for name, pod in pods if pod["spec"]["containers"][0]["image"].endswith("new")}

    values = SMALL | {"replicas": 3}
    release = ready_fleet(cluster, values)
    release.upgrade(values | {"image": {"tag": "new"}})
    await_status(release, "statefulset/embedshard-1", updatedReplicas=1, readyReplicas=2)
    expected = {"1-2"}  # Which never becomes ready, so shard 1 goes no further.
    for done, name in enumerate(["0-2", "0-1", "0-0"], 1):
        await_status(release, "statefulset/embedshard-0", updatedReplicas=done, readyReplicas=2)
        expected.add(name)
        assert upgraded() == expected and len(shard_pods(release)) == 6
        set_ready(release, name)


def test_a_rolling_upgrade_is_refused_while_a_shard_lacks_a_copy(cluster):
    release = ready_fleet(cluster, SMALL)
    set_ready(release, "1-0", ready=False)
    await_status(release, "statefulset/embedshard-1", readyReplicas=1)
    values = SMALL | {"image": {"tag": "new"}}
    with pytest.raises(CommandError, match="shard 1 has 1 of 2 copies ready"):
        release.upgrade(values)
    release.upgrade(values | {"replication": {"updateStrategy": "OnDelete"}})
    assert "one copy of a shard at a" in release.helm("get", "notes", "embedshard")


def test_a_drain_takes_one_copy_of_each_shard_and_no_more(cluster):
    def evict(name):
        pod = f"embedshard-{name}"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{release.namespace}/pods/{pod}/eviction"
        cluster.kubectl("create", f"--raw={path}", "--filename=-", input=json.dumps(eviction))

    release = ready_fleet(cluster, SMALL | {"disruptionBudget": {"maxUnavailable": 2}})
    for shard in "01":
        await_status(release, f"pdb/embedshard-{shard}", disruptionsAllowed=1)
    evict("0-0")
    evict("1-1")
    with pytest.raises(CommandError, match="disruption budget"):
        evict("0-1")
    release.pods("shard", 4)
    set_ready(release, "0-0")
    await_status(release, "pdb/embedshard-0", disruptionsAllowed=1)
    evict("0-1")

"""Real servers and clients, run as the pods that Kubernetes makes from the chart.

No argument, variable or path is changed. sandbox.py says what stands in for the containers.
"""

import json
import re
from pathlib import Path

import pytest
from kubelet import Kubelet
from tools import CHART, CommandError

ON_CPU = {"gpu": {"enabled": False}, "server": {"cpuThreads": 1}}
CLIENT = ["python", Path(__file__).resolve().with_name("counting_client.py")]


@pytest.fixture(scope="module")
def release(cluster):
    return cluster.install(ON_CPU)


@pytest.fixture(scope="module")
def checkpoint_pod(release):
    return release.checkpoint_pod()


@pytest.fixture
def kubelet(release, network):
    return Kubelet(release, network)


@pytest.fixture
def shards(kubelet):
    return kubelet.start_fleet(2)


@pytest.fixture
def client(kubelet, checkpoint_pod):
    """A host with no more than the chart gives to a client."""
    return kubelet.prepare(checkpoint_pod)


def count(host, steps):
    trainer = host.start(*CLIENT)
    value = trainer.ask(steps)
    trainer.finish()
    return value


def test_by_default_only_clients_with_tls_and_the_token_can_train(kubelet, shards, client):
    assert count(client, 2) == "2"
    with pytest.raises(CommandError, match="token"):
        client.run("embedshard", "status", "--timeout=1m", EMBEDSHARD_TOKEN_FILE="")
    plaintext = {"EMBEDSHARD_TOKEN_FILE": "", "EMBEDSHARD_TLS_CA_FILE": ""}
    with pytest.raises(CommandError, match="no shard answered"):
        client.run("embedshard", "status", "--timeout=1s", **plaintext)

    reader = {"EMBEDSHARD_TOKEN_FILE": "/run/embedshard/tokens/read-only-token"}
    assert "counts" in shards[0].host.run("embedshard", "tables", **reader)
    with pytest.raises(CommandError, match="only look up"):
        shards[0].host.run("embedshard", "save", **reader)

    log = shards[0].process.log()
    assert log and all("message" in json.loads(line) for line in log.splitlines())
    assert not any(token in log for token in kubelet.secret("embedshard-tokens").values())


def test_a_trainer_follows_each_pod_to_its_new_address(kubelet, shards, client):
    trainer = client.start(*CLIENT)
    assert trainer.ask(3) == "3"
    for shard, expected in zip(shards, ["4", "5"], strict=True):
        shard.process.terminate()
        assert kubelet.start_shard(shard.definition).host.address != shard.host.address
        assert trainer.ask(1) == expected


def test_a_killed_shard_is_live_but_unready_until_the_scheduled_checkpoint_is_restored(
    kubelet, shards, client, checkpoint_pod
):
    assert count(client, 3) == "3"
    kubelet.start(checkpoint_pod).process.finish()
    assert count(client, 2) == "5"

    shards[1].process.close()
    replacement = kubelet.start_shard(shards[1].definition)
    assert replacement.passes("startupProbe") and replacement.passes("livenessProbe")
    with pytest.raises(CommandError, match="restore"):
        client.run("embedshard", "status")
    assert not replacement.passes("readinessProbe")

    replacement.host.run("embedshard", "restore")
    replacement.await_ready()
    assert count(client, 1) == "4"


def test_a_checkpoint_is_restored_on_a_release_with_more_shards(cluster, network):
    release = cluster.install(ON_CPU)
    kubelet = Kubelet(release, network)
    shards = kubelet.start_fleet(2)
    assert count(shards[0].host, 3) == "3"
    shards[0].host.run("embedshard", "save", "before-resharding")

    release.upgrade(ON_CPU | {"shards": 3})
    release.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=shard")
    for shard in shards:
        shard.process.terminate()
    shards = [kubelet.start_shard(pod) for pod in release.pods("shard", 3)]
    shards[0].host.run("embedshard", "restore", "before-resharding")
    for shard in shards:
        shard.await_ready()
    assert count(shards[0].host, 1) == "4"


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_fleet_grows_and_shrinks_as_documented(cluster, network, replicas):
    def pods(shards):
        found = release.pods("shard", shards * replicas)
        return {pod["metadata"]["name"]: pod for pod in found}

    def start(definitions):
        started = [kubelet.start(pod) for pod in definitions]
        for pod in started:
            pod.await_ready()
        return started

    values = ON_CPU | {"shards": 1, "replicas": replicas}
    release = cluster.install(values)
    kubelet = Kubelet(release, network)
    before = pods(1)
    first = start(before.values())
    client = kubelet.prepare(release.checkpoint_pod())
    trainer = client.start(*CLIENT)
    assert trainer.ask(1) == "1"

    release.upgrade(values | {"servers": 2})
    after = pods(2)
    assert all(after[name]["metadata"]["uid"] == before[name]["metadata"]["uid"] for name in before)
    new = start(pod for name, pod in after.items() if name not in before)
    assert "for a fleet of 2" in client.run("embedshard", "resize", "--shards=2")
    assert trainer.ask(1) == "2"
    for pod in (first[0], new[0]):  # Each comes back as a shard of the resized fleet.
        pod.process.terminate()
        pod.process = start([pod.definition])[0].process
        client.run("embedshard", "status")
    assert trainer.ask(1) == "3"

    client.run("embedshard", "resize", "--shards=1")
    release.upgrade(values | {"servers": 1})
    for pod in new:
        pod.process.terminate()
    assert trainer.ask(1) == "4"


@pytest.mark.parametrize(
    "security",
    [{}, {"tls": {"mutual": True}, "tokens": {"enabled": False}}],
    ids=["tokens", "mutual"],
)
def test_replicas_keep_every_step_through_an_upgrade_and_a_kill(cluster, network, security):
    def start(pod):
        copy = kubelet.start(pod)
        copy.await_ready()
        return copy

    release = cluster.install(ON_CPU | security | {"shards": 1, "replicas": 2})
    kubelet = Kubelet(release, network)
    copies = [start(pod) for pod in release.pods("shard", 2)]
    trainer = kubelet.prepare(release.checkpoint_pod()).start(*CLIENT)
    assert trainer.ask(1) == "1"
    for index, expected in [(1, "2"), (0, "3")]:  # In a StatefulSet's order.
        copies[index].process.terminate()
        copies[index] = start(copies[index].definition)
        assert trainer.ask(1) == expected
    copies[1].process.close()  # It is the primary by now.
    assert trainer.ask(1) == "4"


def test_mutual_tls_alone_shuts_out_a_client_with_no_certificate(cluster, network):
    release = cluster.install(ON_CPU | {"tls": {"mutual": True}, "tokens": {"enabled": False}})
    host = Kubelet(release, network).start_fleet(2)[0].host
    assert count(host, 1) == "1"
    anonymous = {"EMBEDSHARD_TLS_CERT_FILE": "", "EMBEDSHARD_TLS_KEY_FILE": ""}
    with pytest.raises(CommandError, match="no shard answered"):
        host.run("embedshard", "status", "--timeout=1s", **anonymous)


def test_an_insecure_shard_takes_every_limit_in_the_schema(cluster, network):
    schema = json.loads((CHART / "values.schema.json").read_text())
    names = schema["properties"]["server"]["properties"]["limits"]["properties"]
    limits = {name: 1 << 30 if "bytes" in name else 1000 for name in names}
    limits["transfer_timeout"] = "1m"
    off = {"enabled": False}
    values = {"shards": 1, "gpu": off, "tls": off, "tokens": off, "insecure": True}
    release = cluster.install(values | {"server": {"limits": limits}})
    [shard] = Kubelet(release, network).start_fleet(1)
    flags = {f"--{name}={value}" for name, value in limits.items()}
    assert flags <= set(shard.definition["spec"]["containers"][0]["args"])
    assert count(shard.host, 1) == "1"


def test_the_example_job_trains_on_two_nodes(cluster, network):
    release = cluster.install(ON_CPU | {"trainer": {"enabled": True}})
    kubelet = Kubelet(release, network)
    shards = kubelet.start_fleet(2)
    trainers = [kubelet.start(pod) for pod in release.pods("trainer", 2)]
    output = "".join(trainer.process.finish() for trainer in trainers)
    [auc] = re.findall(r"AUC ([\d.]+)", output)
    # Chance is 0.5, give or take 0.01, and only the tables can learn the generated clicks.
    assert float(auc) > 0.6
    assert "Dlrm/" in shards[0].host.run("embedshard", "tables")
    assert list(network.folder.glob("*/trainer/*")), "the trainers saved nothing to resume from"

"""What the chart refuses, and what a real API server and its controllers make of the rest."""

import json

import pytest
from cluster import render, selects
from tools import ALERTS, CHART, DASHBOARD, CommandError, parse_yaml, run, tool

EVERYTHING = {
    "shards": 3,
    "image": {"pullSecrets": [{"name": "registry"}]},
    "server": {
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "resources": {"limits": {"memory": "32Gi"}},
    },
    "tls": {"mutual": True},
    "networkPolicy": {"clientsFrom": [{"namespaceSelector": {"matchLabels": {"team": "ads"}}}]},
    "monitoring": {
        "serviceMonitor": True,
        "prometheusRule": True,
        "dashboard": True,
        "labels": {"release": "prometheus"},
    },
    "trainer": {"enabled": True, "processesPerNode": 4},
}


@pytest.fixture(scope="module")
def release(cluster):
    return cluster.install(EVERYTHING)


@pytest.fixture(scope="module")
def pods(release):
    return {
        "shard": release.pods("shard", 3),
        "trainer": release.pods("trainer", 2),
        "checkpoint": [release.checkpoint_pod()],
    }


def test_the_chart_passes_lint():
    assert "0 chart(s) failed" in run(tool("helm"), "lint", "--strict", CHART)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("shards=0", "shards"),
        ("shard=2", "shard"),
        ("server.limits.max_tabels=5", "max_tabels"),
        ("server.limits.max_ticket_bytes=lots", "max_ticket_bytes"),
        ("server.limits.max_update_bytes=5", "max_update_bytes"),
        ("tokens.enabled=false", "insecure=true"),
        ("tls.enabled=false,tokens.enabled=false", "insecure=true"),
        ("tls.enabled=false,insecure=true", "need tls.enabled"),
        ("tls.mutual=true,tls.existingSecret=mine", "existingClientSecret"),
        ("monitoring.prometheusRule=true", "needs monitoring.serviceMonitor"),
        ("image.digest=latest", "digest"),
        ("checkpoints.pod.label.a=b", "label"),
        ("replicas=0", "replicas"),
        ("replicas=4", "replicas"),
        ("replicas=2,checkpoints.volume.accessMode=ReadWriteOnce", "ReadWriteMany"),
        ("replication.failoverTimeout=2", "failoverTimeout"),
        ("replication.etcd.endpoints={etcd}", "endpoints"),
        ("replicas=2,replication.etcd.endpoints={a:1},replication.etcd.mutual=true", "tlsSecret"),
    ],
)
def test_bad_values_are_refused(settings, message):
    with pytest.raises(CommandError, match=message):
        render(settings)


def test_a_size_reaches_the_server_with_or_without_a_unit():
    things = render("server.limits.max_ticket_bytes=8GiB,server.limits.max_update_bytes=1073741824")
    [shards] = [thing for thing in things if thing["kind"] == "StatefulSet"]
    arguments = shards["spec"]["template"]["spec"]["containers"][0]["args"]
    assert {"--max_ticket_bytes=8GiB", "--max_update_bytes=1073741824"} <= set(arguments)


def templates(settings):
    """Returns the pods' templates, by the kind of object that has them."""
    specs = {each["kind"]: each.get("spec") for each in render(settings)}
    specs["CronJob"] = specs["CronJob"]["jobTemplate"]["spec"]
    return {kind: specs[kind]["template"] for kind in ("StatefulSet", "CronJob", "Job")}


@pytest.mark.parametrize(
    ("values", "kind"),
    [("server", "StatefulSet"), ("checkpoints.pod", "CronJob"), ("trainer", "Job")],
)
def test_a_pods_settings_reach_it_alone_and_leave_the_charts_labels(values, kind):
    names = ["runtimeClassName", "serviceAccountName", "priorityClassName"]
    settings = [
        *names,
        "nodeSelector.pool",
        "topologySpreadConstraints[0].topologyKey",
        "extraEnv[0].name",
        "podAnnotations.note",
        "podLabels.team",
        "podLabels.embedshard-client",
    ]
    found = templates(
        "trainer.enabled=true," + ",".join(f"{values}.{each}=ours" for each in settings)
    )
    pod = found.pop(kind)
    assert "ours" not in json.dumps(found)
    assert [pod["spec"][name] for name in names] == ["ours"] * 3
    assert pod["spec"]["nodeSelector"] == {"pool": "ours"}
    assert pod["spec"]["topologySpreadConstraints"] == [{"topologyKey": "ours"}]
    assert pod["spec"]["containers"][0]["env"][-1] == {"name": "ours"}
    assert pod["metadata"]["annotations"] == {"note": "ours"}
    assert pod["metadata"]["labels"]["team"] == "ours"
    assert pod["metadata"]["labels"]["embedshard-client"] == "true"


@pytest.mark.parametrize("tag", ["nightly", "nightly-gpu"])
def test_the_tag_reaches_every_image_and_the_digest_the_shards(tag):
    digest = "sha256:" + "a" * 64
    found = templates(f"trainer.enabled=true,image.tag={tag},image.digest={digest}")
    images = {
        kind: {
            each["image"]
            for each in pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
        }
        for kind, pod in found.items()
    }
    pinned = {f"embedshard:{tag}@{digest}"}
    assert images == {
        "StatefulSet": pinned,
        "CronJob": pinned,
        "Job": {"embedshard:nightly-trainer"},
    }


def test_existing_secrets_and_claims_replace_the_charts_own():
    objects = render(
        "tls.mutual=true,tls.existingSecret=my-tls,tls.existingClientSecret=my-client,"
        "tokens.existingSecret=my-tokens,checkpoints.volume.existingClaim=my-claim"
    )
    assert not {"Secret", "PersistentVolumeClaim"} & {each["kind"] for each in objects}
    text = json.dumps(objects)
    for name in ("my-tls", "my-client", "my-tokens", "my-claim"):
        assert f'"{name}"' in text
    for suffix in ("tls", "client-tls", "tokens", "checkpoints"):
        assert f'"embedshard-{suffix}"' not in text


def test_no_metrics_peers_means_none_and_not_all():
    objects = render("networkPolicy.metricsFrom=null")
    [policy] = [each for each in objects if each["kind"] == "NetworkPolicy"]
    assert [rule["ports"] for rule in policy["spec"]["ingress"]] == [[{"port": 7470}]]


def test_no_field_is_unknown_to_the_api_server(release, cluster):
    manifest = release.helm("get", "manifest", "embedshard")
    flags = ["--dry-run=server", "--validate=strict", "--output=name", "--filename=-"]
    names = cluster.kubectl("create", "--namespace=default", *flags, input=manifest).split()
    assert len(names) == len(parse_yaml(manifest))


def test_shards_and_trainers_ask_for_their_gpus(pods):
    def limits(component):
        return pods[component][0]["spec"]["containers"][0]["resources"].get("limits", {})

    assert limits("shard") == {"nvidia.com/gpu": "1", "memory": "32Gi"}
    assert limits("trainer") == {"nvidia.com/gpu": "4"}
    assert limits("checkpoint") == {}
    assert "--device=cuda:0" in pods["shard"][0]["spec"]["containers"][0]["args"]


def test_only_shards_get_the_servers_key(pods):
    for component, (pod, *_) in pods.items():
        volumes = pod["spec"]["volumes"]
        whole = {each["secret"]["secretName"] for each in volumes if "secret" in each}
        assert ("embedshard-tls" in whole) == (component == "shard")
        [client] = [each["projected"] for each in volumes if "projected" in each]
        keys = {each["secret"]["name"]: each["secret"]["items"] for each in client["sources"]}
        assert keys["embedshard-tls"] == [{"key": "ca.crt", "path": "ca.crt"}]


def test_the_policy_and_the_budget_cover_the_shards_and_let_the_charts_clients_in(release, pods):
    policy = release.get("networkpolicy/embedshard")["spec"]
    budget = release.get("poddisruptionbudget/embedshard")["spec"]
    own, *others = policy["ingress"][0]["from"]
    assert others == EVERYTHING["networkPolicy"]["clientsFrom"]
    assert not selects(own["podSelector"], {"metadata": {"labels": {}}})
    for component, (pod, *_) in pods.items():
        assert selects(policy["podSelector"], pod) == (component == "shard")
        assert selects(budget["selector"], pod) == (component == "shard")
        assert selects(own["podSelector"], pod)


def test_the_rules_select_the_job_that_the_monitor_scrapes(release):
    monitor = release.get("servicemonitor/embedshard")
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    services = release.get("services")["items"]
    [service] = [each for each in services if selects(monitor["spec"]["selector"], each)]
    [endpoint] = monitor["spec"]["endpoints"]
    assert endpoint["port"] in [port["name"] for port in service["spec"]["ports"]]
    [job] = [each["replacement"] for each in endpoint["relabelings"] if "replacement" in each]
    assert job == f"{release.namespace}/embedshard"
    expected = parse_yaml(ALERTS.read_text().replace('job="embedshard', f'job="{job}'))
    assert [release.get("prometheusrule/embedshard")["spec"]] == expected


def test_the_dashboard_is_shipped_whole(release):
    shipped = release.get("configmap/embedshard-dashboard")["data"]["embedshard.json"]
    assert json.loads(shipped) == json.loads(DASHBOARD.read_text())


def test_credentials_outlast_an_upgrade_and_checkpoints_an_uninstall(cluster, release):
    def credentials(release):
        secrets = release.get("secrets", "--selector=app.kubernetes.io/name=embedshard")["items"]
        return {each["metadata"]["name"]: each["data"] for each in secrets}

    other = cluster.install({})
    before = credentials(other)
    assert len(before) == 3
    for name, data in credentials(release).items():
        assert not set(data.values()) & set(before[name].values())
    other.upgrade({"shards": 4, "tls": {"mutual": True}})
    assert credentials(other) == before
    other.helm("uninstall", "embedshard")
    assert "deletionTimestamp" not in other.get("pvc/embedshard-checkpoints")["metadata"]

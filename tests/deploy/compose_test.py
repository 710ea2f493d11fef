"""The Compose files as Compose reads them, and their services run in a sandbox with no changes."""

import json
import shutil
import stat
import sys
from pathlib import Path

import pytest
from tools import ALERTS, ROOT, CommandError, parse_yaml, run, tool, wait_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A copy of deploy/compose, with new credentials."""
    tool("openssl")
    deploy = tmp_path_factory.mktemp("checkout") / "deploy"
    shutil.copytree(ROOT / "deploy", deploy, ignore=shutil.ignore_patterns("credentials"))
    run(deploy / "compose/make-credentials", deploy / "compose/credentials")
    return deploy / "compose"


def load(folder, *files):
    flags = [f"--file={folder / file}" for file in files]
    environment = {"HOME": str(folder), "SHARD_1_GPU": "3"}
    text = run(tool("docker-compose"), *flags, "config", "--format=json", env=environment)
    return json.loads(text)


@pytest.fixture(scope="module")
def project(folder):
    return load(folder, "compose.yaml")


def prepare(network, project, name):
    """Returns a service's host and command."""
    service = project["services"][name]
    host = network.add_host(name)
    host.environment |= service.get("environment", {})
    for secret in service.get("secrets", []):
        host.mount(project["secrets"][secret["source"]]["file"], secret["target"])
    for volume in service.get("volumes", []):
        source = network.folder / volume["source"]
        if volume["type"] == "volume":
            source.mkdir(exist_ok=True)
        host.mount(source, volume["target"], writable=not volume.get("read_only"))
    return host, service["entrypoint"] + service["command"]


def test_credentials_are_private_and_made_once(folder):
    credentials = folder / "credentials"
    before = {file.name: file.read_text() for file in credentials.iterdir()}
    run(folder / "make-credentials", credentials)
    assert {file.name: file.read_text() for file in credentials.iterdir()} == before
    assert len(set(before.values())) == len(before)
    assert stat.S_IMODE(credentials.stat().st_mode) == 0o700


def test_services_are_read_only_and_published_on_loopback(project):
    for service in project["services"].values():
        assert service["read_only"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))


def test_the_gpu_override_changes_only_the_image_and_the_device(folder, project):
    services = load(folder, "compose.yaml", "compose.gpu.yaml")["services"]
    assert services["shard-0"]["build"]["target"] == "gpu"
    for name, gpu in [("shard-0", "0"), ("shard-1", "3")]:
        on_cpu, on_gpu = project["services"][name], services[name]
        [device] = on_gpu["deploy"]["resources"]["reservations"]["devices"]
        assert device["device_ids"] == [gpu]
        assert on_gpu["image"] == services["checkpoints"]["image"] == "embedshard:gpu"
        assert on_gpu["entrypoint"] == on_cpu["entrypoint"]
        assert on_gpu["command"] == [flag.replace("=cpu", "=cuda:0") for flag in on_cpu["command"]]


def test_grafana_is_given_the_dashboard_where_it_looks(folder, project):
    mounts = {each["target"]: each["source"] for each in project["services"]["grafana"]["volumes"]}
    [config] = parse_yaml((folder / "grafana/dashboards.yml").read_text())
    dashboard = Path(mounts[f"{config['providers'][0]['options']['path']}/embedshard.json"])
    assert json.loads(dashboard.read_text())["title"] == "embedshard"


def test_the_services_train_save_and_are_scraped(folder, project, network):
    for name in ("shard-0", "shard-1"):
        shard, command = prepare(network, project, name)
        assert shard.start(*command).read_line().startswith("ready ")
    prometheus, command = prepare(network, project, "prometheus")
    prometheus.add_tool("prometheus")
    prometheus.start(*command)

    client, command = prepare(network, project, "checkpoints")
    assert client.start("python", ROOT / "tests/deploy/counting_client.py").ask(2) == "2"
    with pytest.raises(CommandError, match="token"):
        client.run("embedshard", "status", EMBEDSHARD_TOKEN_FILE="")
    # Once, and not after the interval.
    client.run(*(word for word in command if not word.startswith("--every=")))
    assert "auto-" in client.run("embedshard", "checkpoints")

    [config] = parse_yaml((folder / "grafana/datasource.yml").read_text())
    grafana = network.add_host("grafana")

    def ask(path):
        fetch = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
        url = f"{config['datasources'][0]['url']}/api/v1/{path}"
        return json.loads(grafana.run(sys.executable, "-c", fetch, url))["data"]

    def steps():
        result = ask("query?query=embedshard_table_step")["result"]
        return {each["metric"]["instance"]: each["value"][1] for each in result}

    wait_for("both shards' steps", lambda: steps() == {"shard-0:9470": "2", "shard-1:9470": "2"})
    [loaded], [written] = ask("rules")["groups"], parse_yaml(ALERTS.read_text())[0]["groups"]
    assert [rule["name"] for rule in loaded["rules"]] == [r["alert"] for r in written["rules"]]

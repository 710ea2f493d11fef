"""The Compose files as Compose reads them, and their services run in a sandbox with no changes."""

import json
import os
import shlex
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
    shutil.copytree(ROOT / "deploy", deploy, ignore=shutil.ignore_patterns("credentials", ".env"))
    run(deploy / "compose/make-credentials", deploy / "compose/credentials")
    return deploy / "compose"


def load(folder, *files, replicas=1):
    flags = [f"--file={folder / file}" for file in files]
    environment = {"HOME": str(folder), "SHARD_1_GPU": "3", "SHARD_1_2_GPU": "5"}
    if replicas > 1:
        environment |= {"REPLICAS": str(replicas), "COMPOSE_PROFILES": f"replicas-{replicas}"}
    text = run(tool("docker-compose"), *flags, "config", "--format=json", env=environment)
    return json.loads(text)


@pytest.fixture(scope="module")
def project(folder):
    return load(folder, "compose.yaml")


def prepare(network, project, name):
    """Returns a service's host and command."""
    service = project["services"][name]
    aliases = (service["networks"]["default"] or {}).get("aliases", [])
    host = network.add_host(name, *aliases)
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


def test_credentials_that_lack_the_peers_token_get_one(folder, tmp_path):
    credentials = shutil.copytree(folder / "credentials", tmp_path / "credentials")
    (credentials / "peer-token").unlink()
    run(folder / "make-credentials", credentials)
    assert len((credentials / "peer-token").read_text().strip()) == 48
    assert (credentials / "token").read_text() == (folder / "credentials/token").read_text()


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
    _, *health_check = project["services"]["checkpoints"]["healthcheck"]["test"]
    client.run(*health_check)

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


def test_the_saver_is_unhealthy_while_saves_fail(project, network):
    for name in ("shard-0", "shard-1"):
        shard, command = prepare(network, project, name)
        assert shard.start("prlimit", "--fsize=2000", *command).read_line().startswith("ready ")
    client, _ = prepare(network, project, "checkpoints")
    make = "import embedshard as es; es.connect().table('t', rows=999, dim=8, optimizer=es.SGD(1))"
    client.run("python", "-c", make)
    _, *health_check = project["services"]["checkpoints"]["healthcheck"]["test"]
    client.run(*health_check)
    for command in (["embedshard", "save"], health_check):
        with pytest.raises(CommandError, match="File too large"):
            client.run(*command)


def copies_in(project):
    """Returns the servers by their shard and replica indexes."""
    copies = {}
    for name, service in project["services"].items():
        if name.startswith("shard-"):
            flags = dict(
                word.partition("=")[::2] for word in service["entrypoint"] + service["command"]
            )
            copies[int(flags["--shard_index"]), int(flags.get("--replica_index", 0))] = name
    return copies


@pytest.mark.parametrize("replicas", [2, 3])
def test_each_copy_is_a_shard_with_peers_that_answers_to_its_name(folder, project, replicas):
    replicated = load(folder, "compose.yaml", "compose.replicas.yaml", replicas=replicas)
    services, copies = replicated["services"], copies_in(replicated)
    assert copies.keys() == {(i, r) for i in range(2) for r in range(replicas)}
    alone = project["services"]["shard-1"]
    pattern = services["checkpoints"]["environment"]["EMBEDSHARD_ADDRESSES"]
    for (i, r), name in copies.items():
        copy = services[name]
        assert copy["entrypoint"][: len(alone["entrypoint"])] == alone["entrypoint"]
        assert {f"--peers={pattern}", f"--replica_count={replicas}"} <= set(copy["entrypoint"])
        for key in alone.keys() - {
            "entrypoint",
            "command",
            "networks",
            "ports",
            "pull_policy",
            "secrets",
        }:
            assert copy[key] == alone[key], key
        files = {word.partition("=")[2] for word in copy["entrypoint"] if "_file=" in word}
        assert files == {secret["target"] for secret in copy["secrets"]}
        names = [name, *(copy["networks"]["default"] or {}).get("aliases", [])]
        assert pattern.format(i=i, r=r).removesuffix(":7470") in names
    assert "peer-token" not in json.dumps(services["checkpoints"])

    [job] = parse_yaml((folder / "prometheus.yml").read_text())[0]["scrape_configs"]
    mounts = {each["target"]: Path(each["source"]) for each in services["prometheus"]["volumes"]}
    [[more]] = parse_yaml(
        mounts[f"/etc/prometheus/{job['file_sd_configs'][0]['files'][0]}"].read_text()
    )
    targets = job["static_configs"][0]["targets"] + more["targets"]
    assert sorted(targets) == sorted(f"{name}:9470" for name in copies.values())


def test_the_gpu_override_covers_every_copy(folder):
    files = ["compose.yaml", "compose.replicas.yaml"]
    on_cpu = load(folder, *files, replicas=3)
    on_gpu = load(folder, *files, "compose.gpu.yaml", replicas=3)
    assert copies_in(on_gpu) == copies_in(on_cpu)
    for name in copies_in(on_gpu).values():
        copy = on_gpu["services"][name]
        assert copy["image"] == "embedshard:gpu" and "--device=cuda:0" in copy["command"]
        [device] = copy["deploy"]["resources"]["reservations"]["devices"]
        assert device["device_ids"] == [{"shard-1": "3", "shard-1-2": "5"}.get(name, "0")]


def test_up_prints_every_copys_port_and_stops_a_fleet_of_another_count(folder, tmp_path):
    checkout = shutil.copytree(folder, tmp_path / "compose")
    (checkout / ".env").write_text("SHARD_1_GPU=3")
    # Stands in for Docker, and notes how many services each command would reach.
    (tmp_path / "docker").write_text(f"""#!/bin/bash
set -eo pipefail
for word; do case $word in --file=*) files+=("$word");; up | down) verb=$word;; esac; done
[[ $* != *--wait* ]] || exit 1 # As for a fleet that needs a restore.
count=$({tool("docker-compose")} "${{files[@]}}" config --services | grep -c shard)
echo "$verb $count" >>{tmp_path}/calls
""")
    (tmp_path / "docker").chmod(0o755)
    environment = {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def up(*flags):
        (tmp_path / "calls").write_text("")
        printed = shlex.split(run(checkout / "up", *flags, env=environment), comments=True)
        addresses = dict(word.partition("=")[::2] for word in printed)["EMBEDSHARD_ADDRESSES"]
        # With no flags, as a user would run it there.
        config = run(
            tool("docker-compose"), "config", "--format=json", cwd=checkout, env=environment
        )
        project = json.loads(config)
        assert {
            (i, r): address
            for i, shard in enumerate(addresses.split(","))
            for r, address in enumerate(shard.split("|"))
        } == {
            key: "{host_ip}:{published}".format(**project["services"][name]["ports"][0])
            for key, name in copies_in(project).items()
        }
        return (tmp_path / "calls").read_text().splitlines()

    assert up() == ["up 2"]
    assert up("--replicas=3", "--gpu") == ["down 2", "up 6"]
    assert up("--replicas=2") == ["down 6", "up 4"]
    assert up("--replicas=2") == ["up 4"]
    assert up("--gpu") == ["down 4", "up 2"]
    assert (checkout / ".env").read_text() == "SHARD_1_GPU=3\n"
    with pytest.raises(CommandError, match="usage"):
        up("--replicas=4")


def test_replicas_train_on_when_a_primary_is_killed(folder, network):
    project = load(folder, "compose.yaml", "compose.replicas.yaml", replicas=2)
    copies = {key: prepare(network, project, name) for key, name in copies_in(project).items()}
    processes = {key: host.start(*command) for key, (host, command) in copies.items()}
    client, _ = prepare(network, project, "checkpoints")
    trainer = client.start("python", ROOT / "tests/deploy/counting_client.py")
    assert trainer.ask(2) == "2"
    fetch = "import urllib.request as r; print(r.urlopen('http://shard-0:9470/metrics').read().decode())"
    wait_for(
        "a backup", lambda: "embedshard_replica_backups 1" in client.run("python", "-c", fetch)
    )
    processes[0, 0].close()
    assert trainer.ask(1) == "3"

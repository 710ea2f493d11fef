"""Finds, runs and waits for other programs."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm"
ALERTS = CHART / "monitoring/alerts.yml"
DASHBOARD = CHART / "monitoring/dashboard.json"
PANELS = [panel for panel in json.loads(DASHBOARD.read_text())["panels"] if "targets" in panel]
PATIENCE = 120  # Seconds. Only a failing test waits this long.


def tool(name):
    """Returns a program's path, or skips the test."""
    path = shutil.which(name, path=f"{ROOT / '.tools/bin'}:{os.environ['PATH']}:/usr/sbin")
    if path is None:
        pytest.skip(f"needs {name}; see scripts/setup-deploy")
    return Path(path).resolve()


class CommandError(Exception):
    """Its text is all that the command printed."""


def run(*command, **options):
    """Returns the standard output of a command that must succeed."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    if result.returncode != 0:
        raise CommandError(f"exit status {result.returncode}\n{result.stdout}{result.stderr}")
    return result.stdout


def parse_yaml(text):
    """Returns the documents that are not empty."""
    lines = run(tool("yq"), "--output-format=json", "--indent=0", input=text).splitlines()
    return [document for line in lines if (document := json.loads(line))]


def expand(target, job="embedshard"):
    """Returns a panel's query as Grafana would send it."""
    return target["expr"].replace("$job", job).replace("$__rate_interval", "10m")


@contextlib.contextmanager
def daemon(log, *command):
    with log.open("w") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def wait_for(what, attempt, patience=PATIENCE):
    """Returns the first result of `attempt` that is true. A command or a connection may fail."""
    deadline = time.monotonic() + patience
    while True:
        try:
            if last := attempt():
                return last
        except (CommandError, OSError) as error:
            last = error
        assert time.monotonic() < deadline, f"gave up waiting for {what}; last got {last}"
        time.sleep(0.1)

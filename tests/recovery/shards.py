"""Real servers on loopback, and what an operator or a failing disk can do to them."""

import json
import os
import re
import subprocess
import time
import urllib.request
from pathlib import Path

import embedshard as es
import numpy as np
from embedshard._programs import find

ROWS = 64
IDS = np.arange(ROWS)
PATIENCE = 120


def cli(addresses, *words):
    command = [find("embedshard"), *words, f"--addresses={addresses}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def counter(fleet, name="t", rows=ROWS):
    """A table over all shards, in which `count` adds 1 to each value."""
    rule, init = es.SGD(1.0), es.Constant(0)
    return fleet.table(name, rows=rows, dim=4, optimizer=rule, init=init, sharding="rows")


def count(table, writer=None):
    ones = np.ones((ROWS, 4), np.float32)
    if writer is None:
        return table.update(IDS, -ones)
    saved = table.fleet.lookup([es.Feature(table, IDS)], [np.empty_like(ones)], save=True)
    return writer.step(saved, [-ones])


def counts(table):
    return set(table.lookup(IDS).ravel().tolist())


def names(fleet):
    return [checkpoint.name for checkpoint in fleet.checkpoints()]


def flip(path):
    contents = bytearray(path.read_bytes())
    contents[-3] = (contents[-3] + 1) % 256
    path.write_bytes(contents)


class Shards:
    def __init__(self, count, directory, logs):
        self.directory = directory
        self._logs = logs
        self.processes = [None] * count
        self.listen = ["127.0.0.1:0"] * count
        self._metrics = [None] * count
        for index in range(count):
            self.start(index)

    @property
    def addresses(self):
        return ",".join(self.listen)

    def start(self, index):
        flags = {
            "listen": self.listen[index],
            "metrics_listen": "127.0.0.1:0",
            "device": "cpu",
            "cpu_threads": 1,
            "parent_pid": os.getpid(),
            "shard_index": index,
            "shard_count": len(self.processes),
            "checkpoint_dir": self.directory or "",
        }
        command = [find("embedshard-server"), *(f"--{name}={to}" for name, to in flags.items())]
        with (self._logs / f"{index}.log").open("a") as log:
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        self.processes[index] = process
        with process.stdout:
            ready = dict(word.split("=") for word in process.stdout.readline().split()[1:])
        assert ready, self.log(index)
        self.listen[index], self._metrics[index] = ready["listen"], ready["metrics_listen"]

    def stop(self, index):
        self.processes[index].terminate()
        assert self.processes[index].wait(PATIENCE) == 0, self.log(index)

    def kill(self, index):
        self.processes[index].kill()
        self.processes[index].wait()

    def restart(self, index):
        self.stop(index)
        self.start(index)

    def close(self):
        for index in range(len(self.processes)):
            self.kill(index)

    def connect(self, addresses=None, **options):
        return es.connect(addresses or self.addresses, cpu_threads=1, **options)

    def cli(self, *words):
        return cli(self.addresses, *words)

    def complaint(self):
        """What `status` finds wrong, or None. It waits a second for shards that differ."""
        result = self.cli("status", "--json", "--timeout=1s")
        report = json.loads(result.stdout)
        assert (result.returncode, report["healthy"]) in [(0, True), (1, False)]
        return report["error"]

    def log(self, index):
        return (self._logs / f"{index}.log").read_text()

    def metric(self, name, index=0):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self._metrics[index]}/metrics") as page:
            found = re.search(rf"(?m)^embedshard_{re.escape(name)} (.*)", page.read().decode())
        return float(found[1])

    def manifest_path(self, name):
        return Path(self.directory) / f"{name}.manifest.json"

    def manifest(self, name):
        return json.loads(self.manifest_path(name).read_text())["manifest"]

    def files(self, name):
        tables = self.manifest(name).get("tables", [])
        paths = [file["path"] for table in tables for file in table.get("files", [])]
        return [Path(self.directory) / path for path in paths]

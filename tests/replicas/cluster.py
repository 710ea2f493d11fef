"""Shards with replicas as real processes, and the faults that can befall them."""

import collections
import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import embedshard as es
from embedshard._programs import find
from network import Network

PATIENCE = 120
DEVICE = os.environ.get("EMBEDSHARD_TEST_DEVICE", "cpu")


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return result


def reserve_port():
    """Returns a socket that keeps others off its port. A server can still listen there."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return held


def address_of(held):
    return f"127.0.0.1:{held.getsockname()[1]}"


@contextlib.contextmanager
def small_volume(folder, mebibytes):
    """A file system in a mount namespace of its own, or None if there can be none."""
    folder.mkdir()
    script = f'mount -t tmpfs -o size={mebibytes}m none "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        yield Path(f"/proc/{holder.pid}/root{folder}") if holder.stdout.readline() else None


class Cluster:
    """A copy is named (shard, replica). With `proxied`, `network` carries all of the traffic."""

    def __init__(self, folder, shards=1, replicas=2, *, volume=None, proxied=False, **flags):
        self.shards, self.replicas, self._folder = shards, replicas, folder
        self.volume = volume or folder
        self.directory = self.volume / "saved"
        self.network = Network() if proxied else None
        self._ports = collections.defaultdict(reserve_port)
        self._routes = {}
        self._flags = {"checkpoint_dir": self.directory, "failover_timeout": "1s"} | flags
        self.processes, self._metrics = {}, {}

    @property
    def names(self):
        return list(itertools.product(range(self.shards), range(self.replicas)))

    @property
    def addresses(self):
        return self.addresses_of(self.shards)

    def addresses_of(self, shards):
        return ",".join(self._copies("client", shard) for shard in range(shards))

    def grow(self, shards):
        """Starts the servers that a fleet of so many shards lacks. Returns its addresses."""
        first, self.shards = self.shards, max(self.shards, shards)
        if new := [name for name in self.names if name[0] >= first]:
            self.start(*new)
        return self.addresses_of(shards)

    def shrink(self, shards):
        """Stops all but so many."""
        self.stop(*(name for name in self.names if name[0] >= shards and self.running(name)))
        self.shards = shards

    def resize(self, fleet, shards, **options):
        resized = fleet.resize(addresses=self.grow(shards), **options)
        self.shrink(shards)
        return resized

    def address(self, name):
        return address_of(self._ports[name])

    def _copies(self, caller, shard):
        own = [(shard, replica) for replica in range(self.replicas)]
        for name in own:
            if self.network and (caller, name) not in self._routes:
                self._routes[caller, name] = self.network.route(caller, name, self.address(name))
        return "|".join(self._routes.get((caller, name), self.address(name)) for name in own)

    def start(self, *names, **flags):
        """Starts these copies, or else all that are not running."""
        names = names or [name for name in self.names if not self.running(name)]
        for name in names:
            own = {
                "listen": self.address(name),
                "metrics_listen": "127.0.0.1:0",
                "device": DEVICE,
                "cpu_threads": 1,
                "parent_pid": os.getpid(),
                "shard_index": name[0],
                "shard_count": self.shards,
            }
            if self.replicas > 1:
                own |= {"replica_index": name[1], "peers": self._copies(name, name[0])}
            words = [f"--{flag}={value}" for flag, value in (own | self._flags | flags).items()]
            with self._log_path(name).open("a") as log:
                self.processes[name] = subprocess.Popen(
                    [find("embedshard-server"), *words],
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
        for name in names:
            with self.processes[name].stdout as output:
                ready = dict(word.split("=") for word in output.readline().split()[1:])
            assert ready, self.log(name)
            self._metrics[name] = ready["metrics_listen"]

    def running(self, name):
        return name in self.processes and self.processes[name].poll() is None

    def kill(self, *names):
        for name in names:
            self.processes[name].kill()
        for name in names:
            self.processes[name].wait()

    def stop(self, *names):
        for name in names:
            self.processes[name].terminate()
        for name in names:
            assert self.processes[name].wait(PATIENCE) == 0, self.log(name)

    def freeze(self, name):
        self.processes[name].send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.processes[name].pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self, name):
        self.processes[name].send_signal(signal.SIGCONT)

    def isolate(self, name, clients=True):
        others = [other for other in self.names if other != name] + ["client"] * clients
        self.network.block(*((name, other) for other in others), *((o, name) for o in others))

    def fill_volume(self):
        with contextlib.suppress(OSError), (self.volume / "ballast").open("ab", 0) as ballast:
            while True:
                ballast.write(bytes(1 << 16))

    def free_volume(self):
        (self.volume / "ballast").unlink(missing_ok=True)

    def close(self):
        self.kill(*self.processes)
        if self.network:
            self.network.close()
        for held in self._ports.values():
            held.close()

    def connect(self, addresses=None, **options):
        options = {
            "cpu_threads": 1,
            "retry_timeout": PATIENCE,
            "connect_timeout": PATIENCE,
        } | options
        return es.connect(addresses or self.addresses, **options)

    def cli(self, *words):
        command = [find("embedshard"), f"--addresses={self.addresses}", *words]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE, check=False
        )

    def has_record(self, shard):
        return any(path.name.isdigit() for path in self.directory.glob(f"arbiter/{shard}/*"))

    def record(self, shard):
        """The latest in the checkpoint directory."""
        folder = self.directory / "arbiter" / str(shard)
        latest = max(int(name) for name in os.listdir(folder) if name.isdigit())
        return json.loads((folder / str(latest)).read_text())

    def listed(self, shard):
        """The copies that it names, the primary first."""
        record = self.record(shard)
        copies = [record["primary"], *record.get("backups", [])]
        return [(shard, copy.get("replica", 0)) for copy in copies]

    def _log_path(self, name):
        return self._folder / f"{name[0]}-{name[1]}.log"

    def log(self, name):
        return self._log_path(name).read_text()

    def metric(self, name, metric):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self._metrics[name]}/metrics") as page:
            found = re.search(rf"(?m)^embedshard_{re.escape(metric)} (.*)", page.read().decode())
        return float(found[1])


def primary(fleet, shard=0):
    def find_it():
        copies = enumerate(fleet.copies()[shard])
        return [(shard, at) for at, copy in copies if copy.role == "primary" and copy.in_step]

    return until(find_it)[0]

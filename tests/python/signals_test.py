"""What is left when a signal ends an export, a save, a restore or a benchmark."""

import contextlib
import json
import select
import signal
import socket
import subprocess
import sys
import threading

import embedshard as es
import pytest
from embedshard import _programs
from scrape import metric

STOPS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
RESUMES = ("embedshard_requests_total", 'method="Resume"')


class Tollgate:
    """Passes bytes to and from a shard, and holds them from the first call of one method on."""

    def __init__(self, shard, method):
        self.reached, self.open = threading.Event(), threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._shard, self._method = ("127.0.0.1", int(shard.split(":")[1])), method.encode()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.open.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._carry, args=[client], daemon=True).start()

    def _carry(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._shard) as shard:
            while True:
                source = select.select([client, shard], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if self._method in data:
                    self.reached.set()
                    self.open.wait()
                (shard if source is client else client).sendall(data)


@contextlib.contextmanager
def held_at(method, fleet, *words, hangup=signal.SIG_DFL):
    """Runs a command until it calls `method` on the second shard."""
    first, second = fleet.addresses.split(",")
    with contextlib.closing(Tollgate(second, method)) as gate:
        command = [_programs.find("embedshard"), *words, f"--addresses={first},{gate.address}"]
        before = signal.signal(signal.SIGHUP, hangup)
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        signal.signal(signal.SIGHUP, before)
        with process:
            try:
                assert gate.reached.wait(60)
                yield process, gate
            finally:
                process.kill()


def states(fleet):
    command = [_programs.find("embedshard"), "status", "--json", f"--addresses={fleet.addresses}"]
    report = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    return [shard["state"] for shard in report["shards"]]


@pytest.fixture
def table(tmp_path_factory):
    # Calls through shared memory would not pass a tollgate.
    folder = tmp_path_factory.mktemp("saved")
    with es.local_fleet(2, "cpu", folder, server_flags=["--noshare_memory"]) as fleet:
        yield fleet.table("t", rows=100, dim=4, optimizer=es.SGD(), sharding="rows")


@pytest.mark.parametrize("stop", [*STOPS, signal.SIGKILL])
def test_a_stopped_export_leaves_only_what_was_there(table, tmp_path, stop):
    (tmp_path / "t").write_text("earlier")
    with held_at("Checkpoints/Export", table.fleet, "export", "t", tmp_path / "t") as (
        process,
        gate,
    ):
        before = metric(table.fleet, *RESUMES)
        process.send_signal(stop)
        while stop != signal.SIGKILL and metric(table.fleet, *RESUMES) == before:
            assert process.poll() is None, "it has died with the lease"
        gate.open.set()
        assert process.wait() == -stop
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_an_export_under_nohup_outlasts_a_hangup(table, tmp_path):
    words = "export", "t", tmp_path / "t"
    with held_at("Checkpoints/Export", table.fleet, *words, hangup=signal.SIG_IGN) as (
        process,
        gate,
    ):
        process.send_signal(signal.SIGHUP)
        gate.open.set()
        assert process.wait() == 0
    table.import_(tmp_path / "t")


def test_a_python_program_that_is_ended_in_an_export_leaves_no_file(table, tmp_path):
    program = """
import signal, sys, embedshard as es
table = es.connect(sys.argv[1]).table("t")
table.export(sys.argv[2], progress=lambda *_: signal.raise_signal(signal.SIGTERM))
"""
    command = [sys.executable, "-c", program, table.fleet.addresses, tmp_path / "t"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize(
    ("method", "words"), [("Checkpoints/Save", ["save", "b"]), ("Checkpoints/Verify", ["restore"])]
)
def test_a_stopped_command_lets_updates_go_on(table, method, words, stop):
    fleet = table.fleet
    fleet.save("a")
    with held_at(method, fleet, *words) as (process, gate):
        assert states(fleet)[1] == "PAUSED"
        before = metric(fleet, *RESUMES)
        process.send_signal(stop)
        while metric(fleet, *RESUMES) == before:
            assert process.poll() is None, "it has died with the lease"
        gate.open.set()
        assert process.wait() == -stop
        assert ("restore it again" in process.stderr.read()) == (words[0] == "restore")
    assert states(fleet) == ["SERVING", "SERVING"]
    assert [checkpoint.name for checkpoint in fleet.checkpoints()] == ["a"]


@pytest.mark.parametrize("stop", STOPS)
def test_a_stopped_benchmark_drops_its_tables(fleet, stop):
    words = "bench", "--tables=2", "--rows=100", "--batch=8", "--steps=1000000"
    with held_at("Shard/CreateTable", fleet, *words) as (process, gate):
        process.send_signal(stop)
        gate.open.set()
        assert process.wait() == 1
    assert fleet.tables() == {}

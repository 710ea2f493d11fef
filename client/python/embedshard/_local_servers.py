"""The servers of a local fleet."""

import itertools
import os
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from typing import TypeAlias

from embedshard import _core, _programs
from embedshard._errors import Error

SECONDS_TO_STOP = 10
SECONDS_TO_SAVE_AND_STOP = 1800


class Server:
    """One server's process, which ends by itself when this process does."""

    def __init__(self, index: int, flags: Sequence[str], seconds_to_stop: float) -> None:
        self._index = index
        self._seconds_to_stop = seconds_to_stop
        self._command = [
            str(_programs.find("embedshard-server")),
            f"--parent_pid={os.getpid()}",
            f"--shard_index={index}",
            *flags,
        ]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # `reap` closes it.
        try:
            self.process = self._start()
        except Error:
            self._log.close()
            raise

    def _start(self, *more: str) -> subprocess.Popen[bytes]:
        try:
            # In a session of its own, so that Ctrl-C stops a call and does not lose the tables.
            return subprocess.Popen(
                [*self._command, *more],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=self._log,
                start_new_session=True,
            )
        except OSError as error:
            raise Error(f"cannot start {self._command[0]}: {error}") from error

    def restart(self, shards: int) -> None:
        """For one whose process has ended, in a fleet that now has so many shards."""
        self.process.communicate()
        self.process = self._start(f"--shard_count={shards}")

    def await_ready(self) -> dict[str, str]:
        """Returns the fields of the server's ready line."""
        assert self.process.stdout is not None
        words = self.process.stdout.readline().decode().split()
        if words[:1] != ["ready"]:
            raise Error(f"shard {self._index} did not start: {self.log().strip()}")
        return dict(word.split("=", 1) for word in words[1:])

    def log(self) -> str:
        file = self._log.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def begin_stop(self) -> None:
        self.process.terminate()

    def reap(self) -> None:
        try:
            self.process.communicate(timeout=self._seconds_to_stop)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.communicate()
        self._log.close()


class InProcessServer:
    """A shard that runs on threads of this process."""

    def __init__(self, flags: Sequence[str]) -> None:
        self._shard = _core.start_in_process(flags)

    def await_ready(self) -> dict[str, str]:
        return {"listen": self._shard.address(), "metrics_listen": self._shard.metrics_address()}

    def log(self) -> str:
        raise Error("a shard in this process keeps no log; its warnings go to standard error")

    def begin_stop(self) -> None:
        self._shard.stop()

    def reap(self) -> None:
        """Nothing is left to wait for."""


AnyServer: TypeAlias = Server | InProcessServer


class Copies:
    """What the copies of shards need before they start: each other's ports, and an arbiter."""

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas
        self._folder = tempfile.TemporaryDirectory(prefix="embedshard-arbiter-")
        # Each keeps other programs off a port, even while its server is down.
        self._sockets: dict[tuple[int, int], socket.socket] = {}

    def _address(self, shard: int, replica: int) -> str:
        if (shard, replica) not in self._sockets:
            held = self._sockets[shard, replica] = socket.socket()
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{self._sockets[shard, replica].getsockname()[1]}"

    def flags(self, shard: int, replica: int, has_directory: bool) -> list[str]:
        peers = [self._address(shard, other) for other in range(self.replicas)]
        flags = [f"--listen={peers[replica]}", f"--replica_index={replica}"]
        flags.append("--peers=" + "|".join(peers))
        return flags if has_directory else [*flags, f"--arbiter=file://{self._folder.name}"]

    def close(self) -> None:
        for held in self._sockets.values():
            held.close()
        self._folder.cleanup()


class Servers:
    """All the servers of a local fleet, with a shard's copies side by side in `all`."""

    def __init__(
        self, flags: Sequence[str], last_flags: Sequence[str], replicas: int, has_directory: bool
    ) -> None:
        self.all: list[AnyServer] = []
        self.ready: list[dict[str, str]] = []  # What each has said of itself.
        self.replicas = replicas
        self._flags = flags
        self._last_flags = last_flags
        self._has_directory = has_directory
        self._copies = Copies(replicas) if replicas > 1 else None
        self._owner = os.getpid()

    @property
    def shards(self) -> int:
        return len(self.all) // self.replicas

    def addresses(self, shards: int) -> str:
        listen = [fields["listen"] for fields in self.ready]
        return ",".join(
            "|".join(listen[i * self.replicas :][: self.replicas]) for i in range(shards)
        )

    def grow(self, shards: int, in_process: bool = False) -> None:
        """Starts the shards that a fleet of so many lacks."""
        seconds = SECONDS_TO_SAVE_AND_STOP if self._has_directory else SECONDS_TO_STOP
        for shard, replica in itertools.product(range(self.shards, shards), range(self.replicas)):
            own = self._copies.flags(shard, replica, self._has_directory) if self._copies else []
            own = [*self._flags, f"--shard_count={shards}", *own, *self._last_flags]
            self.all.append(InProcessServer(own) if in_process else Server(shard, own, seconds))
        self.ready += [server.await_ready() for server in self.all[len(self.ready) :]]

    def shrink(self, shards: int) -> None:
        """Stops all but so many shards."""
        kept = shards * self.replicas
        leaving = self.all[kept:]
        del self.all[kept:], self.ready[kept:]
        # A shard's first copy stops last, so that any number of copies finds the state.
        first = leaving[:: self.replicas]
        for group in ([server for server in leaving if server not in first], first):
            for server in group:
                server.begin_stop()
            for server in group:
                server.reap()

    def close(self) -> None:
        if os.getpid() != self._owner:  # A forked child leaves its parent's servers alone.
            return
        self.shrink(0)
        if self._copies is not None:
            self._copies.close()

"""The servers of a local fleet."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from typing import TypeAlias

from embedshard import _core, _programs
from embedshard._errors import Error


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

    def _start(self) -> subprocess.Popen[bytes]:
        try:
            # In a session of its own, so that Ctrl-C stops a call and does not lose the tables.
            return subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=self._log,
                start_new_session=True,
            )
        except OSError as error:
            raise Error(f"cannot start {self._command[0]}: {error}") from error

    def restart(self) -> None:
        """For one whose process has ended."""
        self.process.communicate()
        self.process = self._start()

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

    def __init__(self, shards: int, replicas: int) -> None:
        self.replicas = replicas
        self._folder = tempfile.TemporaryDirectory(prefix="embedshard-arbiter-")
        # Each keeps other programs off a port, even while its server is down.
        self._sockets = [socket.socket() for _ in range(shards * replicas)]
        for held in self._sockets:
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))

    def flags(self, shard: int, replica: int, has_directory: bool) -> list[str]:
        own = self._sockets[shard * self.replicas :][: self.replicas]
        peers = [f"127.0.0.1:{held.getsockname()[1]}" for held in own]
        flags = [f"--listen={peers[replica]}", f"--replica_index={replica}"]
        flags.append("--peers=" + "|".join(peers))
        return flags if has_directory else [*flags, f"--arbiter=file://{self._folder.name}"]

    def close(self) -> None:
        for held in self._sockets:
            held.close()
        self._folder.cleanup()

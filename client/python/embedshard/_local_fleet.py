"""A fleet whose servers this process starts, and stops."""

import os
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

from embedshard import _core, _programs
from embedshard._credentials import Credentials
from embedshard._errors import Error, InvalidArgumentError
from embedshard._fleet import Fleet, connect
from embedshard._paths import Path, text_of

_SECONDS_TO_STOP = 10
_SECONDS_TO_SAVE_AND_STOP = 1800


class _Server:
    """One shard's process, which ends by itself when this process does."""

    def __init__(self, index: int, flags: Sequence[str], seconds_to_stop: float) -> None:
        self._index = index
        self._seconds_to_stop = seconds_to_stop
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # `_stop` closes it.
        command = [
            str(_programs.find("embedshard-server")),
            f"--parent_pid={os.getpid()}",
            f"--shard_index={index}",
            *flags,
        ]
        try:
            # In a session of its own, so that Ctrl-C stops a call and does not lose the tables.
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=self._log,
                start_new_session=True,
            )
        except OSError as error:
            self._log.close()
            raise Error(f"cannot start {command[0]}: {error}") from error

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


class _InProcessServer:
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


_AnyServer: TypeAlias = _Server | _InProcessServer


def _stop(servers: Sequence[_AnyServer], owner: int) -> None:
    if os.getpid() != owner:  # A forked child leaves its parent's servers alone.
        return
    for server in servers:
        server.begin_stop()
    for server in servers:
        server.reap()


class LocalFleet(Fleet):
    """A fleet from `local_fleet`, which owns its servers.

    Attributes:
        metrics_urls: Where each shard serves its Prometheus metrics.
        processes: Each shard's process. A shard in this process has none.
    """

    def __init__(self, servers: Sequence[_AnyServer], options: dict[str, Any]) -> None:
        ready = [server.await_ready() for server in servers]
        addresses = ",".join(fields["listen"] for fields in ready)
        super().__init__(connect(addresses, **options)._client)
        self.metrics_urls = [f"http://{fields['metrics_listen']}/metrics" for fields in ready]
        self.processes = [server.process for server in servers if isinstance(server, _Server)]
        self._servers = servers
        self._stop = weakref.finalize(self, _stop, servers, os.getpid())

    def logs(self) -> list[str]:
        """Returns what each shard has logged so far."""
        if not self._stop.alive:
            raise Error("the fleet has been closed, and its logs deleted")
        return [server.log() for server in self._servers]

    def close(self) -> None:
        """Stops the servers, which loses their tables unless they have a `checkpoint_dir`."""
        try:
            super().close()
        finally:
            self._stop()


def local_fleet(
    shards: int = 2,
    device: str = "auto",
    checkpoint_dir: Path | None = None,
    *,
    in_process: bool = False,
    retry_timeout: float = 2.0,
    cpu_threads: int = 0,
    server_flags: Sequence[str] = (),
    **options: Any,
) -> LocalFleet:
    """Starts servers on free loopback ports, and connects to them.

    They stop when the fleet is closed or no longer referred to, or when this process ends.

    Args:
        shards: How many servers.
        device: Where they keep their tables: "cpu", "cuda:N", or "auto" for a GPU if there is one.
        checkpoint_dir: Where `save` writes; it is made if need be. The servers also save there as
            they stop, and a later fleet of as many shards starts with those tables.
        in_process: Runs the one shard on threads of this process, whose calls reach it with no
            copy. Other processes can still connect to it.
        retry_timeout: As for `connect`, but short: nothing restarts these servers.
        cpu_threads: Of each server, and of the client. 0 means one for each core.
        server_flags: More arguments for `embedshard-server`.
        options: Any others of `connect`.
    """
    if not isinstance(shards, int) or shards < 1:
        raise InvalidArgumentError(f"shards is {shards!r}, want an integer of at least 1")
    kind, colon, index = str(device).partition(":")
    if not (kind == "cuda" and index.isdigit() if colon else kind in ("auto", "cpu", "cuda")):
        raise InvalidArgumentError(f"device is {device!r}, want 'auto', 'cpu' or 'cuda:N'")
    if in_process and shards != 1:
        raise InvalidArgumentError(f"shards is {shards}, but in_process=True needs shards=1")
    flags = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", "--share_memory"]
    flags += [f"--shard_count={shards}", f"--device={device}", f"--cpu_threads={cpu_threads}"]
    seconds_to_stop = _SECONDS_TO_STOP
    if checkpoint_dir is not None:
        flags.append(f"--checkpoint_dir={text_of(checkpoint_dir, 'checkpoint_dir')}")
        seconds_to_stop = _SECONDS_TO_SAVE_AND_STOP
    options.setdefault("credentials", Credentials())  # The environment's are another fleet's.
    options |= {"retry_timeout": retry_timeout, "cpu_threads": cpu_threads}
    flags += server_flags
    servers: list[_AnyServer] = []
    try:
        for shard in range(shards):
            servers.append(
                _InProcessServer(flags) if in_process else _Server(shard, flags, seconds_to_stop)
            )
        return LocalFleet(servers, options)
    except BaseException:
        _stop(servers, os.getpid())
        raise

"""A fleet whose servers this process starts, and stops."""

import contextlib
import itertools
import os
import subprocess
import time
import weakref
from collections.abc import Sequence
from typing import Any

from embedshard._credentials import Credentials
from embedshard._errors import Error, InvalidArgumentError
from embedshard._fleet import Fleet, connect
from embedshard._local_servers import AnyServer, Copies, InProcessServer, Server
from embedshard._paths import Path, text_of

_SECONDS_TO_STOP = 10
_SECONDS_TO_SAVE_AND_STOP = 1800
_SECONDS_TO_FAIL_OVER = 30


def _stop(servers: Sequence[AnyServer], copies: Copies | None, owner: int) -> None:
    if os.getpid() != owner:  # A forked child leaves its parent's servers alone.
        return
    # Each shard's first copy stops last, so that a fleet with any number of copies finds the state.
    first = servers[:: copies.replicas if copies else 1]
    for group in ([server for server in servers if server not in first], first):
        for server in group:
            server.begin_stop()
        for server in group:
            server.reap()
    if copies is not None:
        copies.close()


def _metrics_url(ready: dict[str, str]) -> str:
    return f"http://{ready['metrics_listen']}/metrics"


class LocalFleet(Fleet):
    """A fleet from `local_fleet`, which owns its servers.

    Attributes:
        metrics_urls: Where each server serves its Prometheus metrics.
        processes: Each server's process, with a shard's copies side by side. A shard in this
            process has none.
    """

    def __init__(
        self,
        servers: Sequence[AnyServer],
        copies: Copies | None,
        options: dict[str, Any],
    ) -> None:
        ready = [server.await_ready() for server in servers]
        replicas = copies.replicas if copies else 1
        listen = [fields["listen"] for fields in ready]
        addresses = ",".join(
            "|".join(listen[at : at + replicas]) for at in range(0, len(listen), replicas)
        )
        super().__init__(connect(addresses, **options)._client)
        self.metrics_urls = list(map(_metrics_url, ready))
        self.processes = [server.process for server in servers if isinstance(server, Server)]
        self._servers = servers
        self._replicas = replicas
        self._stop = weakref.finalize(self, _stop, servers, copies, os.getpid())

    def primary(self, shard: int) -> subprocess.Popen[bytes]:
        """Returns the process that serves this shard, and waits for one to take over if need be."""
        if not isinstance(shard, int) or not 0 <= shard < self.shard_count:
            raise InvalidArgumentError(f"got shard {shard!r}, want 0 to {self.shard_count - 1}")
        if not self.processes:
            raise Error("a shard in this process has no process of its own")
        own = self.processes[shard * self._replicas :][: self._replicas]
        if self._replicas == 1:
            return own[0]
        deadline = time.monotonic() + _SECONDS_TO_FAIL_OVER
        while time.monotonic() < deadline:
            copies = self.copies()[shard]
            for process, copy in zip(own, copies, strict=True):
                if copy.role == "primary" and copy.in_step:
                    return process
            time.sleep(0.01)
        raise Error(f"shard {shard} has no primary: {copies}")

    def respawn(self) -> None:
        """Starts again the processes that have ended. Each copy is then filled by its primary."""
        if self._replicas == 1:
            raise InvalidArgumentError("respawn needs a fleet with replicas=2 or 3")
        roles = [copy.role for shard in self.copies() for copy in shard]
        for place, server in enumerate(self._servers):
            assert isinstance(server, Server)
            # One that has been killed takes a while to end if it has to free a GPU.
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.process.wait(_SECONDS_TO_STOP if roles[place] == "down" else 0)
            if server.process.poll() is not None:
                server.restart()
                self.processes[place] = server.process
                self.metrics_urls[place] = _metrics_url(server.await_ready())

    def logs(self) -> list[str]:
        """Returns what each server has logged so far."""
        if not self._stop.alive:
            raise Error("the fleet has been closed, and its logs deleted")
        return [server.log() for server in self._servers]

    def close(self) -> None:
        """Stops the servers, which loses their tables unless they have a `checkpoint_dir`."""
        try:
            super().close()
        finally:
            self._stop()


def _needs_restore(fleet: Fleet) -> bool:
    try:
        fleet.tables()
    except Error as error:
        if error.code != "DATA_LOSS":
            raise
        return True
    return False


def local_fleet(
    shards: int = 2,
    device: str = "auto",
    checkpoint_dir: Path | None = None,
    *,
    in_process: bool = False,
    replicas: int = 1,
    retry_timeout: float = 2.0,
    cpu_threads: int = 0,
    server_flags: Sequence[str] = (),
    **options: Any,
) -> LocalFleet:
    """Starts servers on free loopback ports, and connects to them.

    They stop when the fleet is closed or no longer referred to, or when this process ends.

    Args:
        shards: How many shards.
        device: Where they keep their tables: "cpu", "cuda:N", or "auto" for a GPU if there is one.
        checkpoint_dir: Where `save` writes; it is made if need be. The servers also save there as
            they stop, and a later fleet of as many shards starts with those tables.
        in_process: Runs the one shard on threads of this process, whose calls reach it with no
            copy. Other processes can still connect to it.
        replicas: How many copies each shard has, up to 3. Each is a process.
        retry_timeout: As for `connect`, but short: nothing restarts these servers. With replicas,
            a failover gets 30 seconds more.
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
    if not isinstance(replicas, int) or not 1 <= replicas <= (1 if in_process else 3):
        want = "1 with in_process=True" if in_process else "1, 2 or 3"
        raise InvalidArgumentError(f"replicas is {replicas!r}, want {want}")
    if replicas > 1 and isinstance(retry_timeout, int | float) and retry_timeout >= 0:
        retry_timeout += _SECONDS_TO_FAIL_OVER
    flags = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", "--share_memory"]
    flags += [f"--shard_count={shards}", f"--device={device}", f"--cpu_threads={cpu_threads}"]
    seconds_to_stop = _SECONDS_TO_STOP
    if checkpoint_dir is not None:
        flags.append(f"--checkpoint_dir={text_of(checkpoint_dir, 'checkpoint_dir')}")
        seconds_to_stop = _SECONDS_TO_SAVE_AND_STOP
    options.setdefault("credentials", Credentials())  # The environment's are another fleet's.
    options |= {"retry_timeout": retry_timeout, "cpu_threads": cpu_threads}
    if replicas > 1 and checkpoint_dir is not None:  # A copy loads its state once it is running.
        options.setdefault("connect_timeout", _SECONDS_TO_SAVE_AND_STOP)
    copies = Copies(shards, replicas) if replicas > 1 else None
    servers: list[AnyServer] = []
    try:
        for shard, replica in itertools.product(range(shards), range(replicas)):
            own = copies.flags(shard, replica, checkpoint_dir is not None) if copies else []
            own = [*flags, *own, *server_flags]
            servers.append(
                InProcessServer(own) if in_process else Server(shard, own, seconds_to_stop)
            )
        fleet = LocalFleet(servers, copies, options)
        if copies is not None and not _needs_restore(fleet):
            fleet.wait_until_replicated(options.get("connect_timeout", 60))
    except BaseException:
        _stop(servers, copies, os.getpid())
        raise
    return fleet

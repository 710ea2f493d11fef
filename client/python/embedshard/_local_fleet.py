"""A fleet whose servers this process starts, and stops."""

import contextlib
import subprocess
import time
import weakref
from collections.abc import Sequence
from typing import Any

from embedshard._credentials import Credentials
from embedshard._errors import Error, InvalidArgumentError
from embedshard._fleet import Fleet, check_shards, connect
from embedshard._layout import Resized
from embedshard._local_servers import SECONDS_TO_SAVE_AND_STOP, SECONDS_TO_STOP, Server, Servers
from embedshard._paths import Path, text_of
from embedshard._reports import Progress

_SECONDS_TO_FAIL_OVER = 30


class LocalFleet(Fleet):
    """A fleet from `local_fleet`, which owns its servers.

    Attributes:
        metrics_urls: Where each server serves its Prometheus metrics.
        processes: Each server's process, with a shard's copies side by side. A shard in this
            process has none.
    """

    def __init__(self, servers: Servers, options: dict[str, Any]) -> None:
        super().__init__(connect(servers.addresses(servers.shards), **options)._client)
        self._servers = servers
        self._replicas = servers.replicas
        self._stop = weakref.finalize(self, servers.close)
        self.metrics_urls: list[str] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self._list_servers()

    def _list_servers(self) -> None:
        ready, servers = self._servers.ready, self._servers.all
        self.metrics_urls[:] = [f"http://{fields['metrics_listen']}/metrics" for fields in ready]
        self.processes[:] = [server.process for server in servers if isinstance(server, Server)]

    def resize(
        self,
        *,
        shards: int | None = None,
        addresses: str | Sequence[str] | None = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> Resized:
        """As `Fleet.resize`, but `shards` alone starts and stops the processes."""
        _ = self._client  # Raises once the fleet is closed.
        try:
            if shards is not None and addresses is None and check_shards(shards) > self.shard_count:
                self._servers.grow(shards)
                addresses = self._servers.addresses(shards)
            return super().resize(
                shards=shards, addresses=addresses, dry_run=dry_run, progress=progress
            )
        finally:
            # A failure may have come after the commit, so only the shards can say who has left.
            with contextlib.suppress(Error):
                self.layout()
                self._servers.shrink(self.shard_count)
            self._list_servers()

    def primary(self, shard: int) -> subprocess.Popen[bytes]:
        """Returns the process that serves this shard, and waits for one to take over if need be."""
        if not isinstance(shard, int) or not 0 <= shard < self.shard_count:
            raise InvalidArgumentError(f"got shard {shard!r}, want 0 to {self.shard_count - 1}")
        servers = self._servers.all[shard * self._replicas :][: self._replicas]
        own = [server.process for server in servers if isinstance(server, Server)]
        if not own:
            raise Error(f"shard {shard} is in this process, or has no process of this fleet's own")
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
        for place, (server, role) in enumerate(zip(self._servers.all, roles, strict=False)):
            assert isinstance(server, Server)
            # One that has been killed takes a while to end if it has to free a GPU.
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.process.wait(SECONDS_TO_STOP if role == "down" else 0)
            if server.process.poll() is not None:
                server.restart(self.shard_count)
                self._servers.ready[place] = server.await_ready()
        self._list_servers()

    def logs(self) -> list[str]:
        """Returns what each server has logged so far."""
        if not self._stop.alive:
            raise Error("the fleet has been closed, and its logs deleted")
        return [server.log() for server in self._servers.all]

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
    check_shards(shards)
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
    flags += ["--follow_resizes=false", f"--device={device}", f"--cpu_threads={cpu_threads}"]
    if checkpoint_dir is not None:
        flags.append(f"--checkpoint_dir={text_of(checkpoint_dir, 'checkpoint_dir')}")
    options.setdefault("credentials", Credentials())  # The environment's are another fleet's.
    options |= {"retry_timeout": retry_timeout, "cpu_threads": cpu_threads}
    if replicas > 1 and checkpoint_dir is not None:  # A copy loads its state once it is running.
        options.setdefault("connect_timeout", SECONDS_TO_SAVE_AND_STOP)
    servers = Servers(flags, server_flags, replicas, checkpoint_dir is not None)
    try:
        servers.grow(shards, in_process)
        fleet = LocalFleet(servers, options)
        if replicas > 1 and not _needs_restore(fleet):
            fleet.wait_until_replicated(options.get("connect_timeout", 60))
    except BaseException:
        servers.close()
        raise
    return fleet

"""The connection to a fleet of shards."""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Self

from embedshard import _core
from embedshard._arrays import Array
from embedshard._core import SavedFeature
from embedshard._credentials import Credentials
from embedshard._deferred import DeferredQueue
from embedshard._definition import (
    DEFAULT_INIT,
    DType,
    Initializer,
    Optimizer,
    Sharding,
    TableDefinition,
    WhenFull,
)
from embedshard._errors import Error, InvalidArgumentError
from embedshard._layout import Resized, TablePlacement, placements
from embedshard._paths import text_of
from embedshard._reports import Checkpoint, CopyStatus, Progress, Statistics, TableStatus
from embedshard._saving import Saving
from embedshard._table import Feature, Table


class Prefetched:
    """A lookup that is under way, from `Fleet.prefetch`. Dropping it cancels it."""

    def __init__(self, fleet: "Fleet", handle: _core.Prefetched, outputs: list[Array]) -> None:
        self._fleet = fleet
        self._handle = handle
        self._outputs = outputs

    def finish(self) -> list[SavedFeature]:
        """Waits for the rows, writes the outputs, and returns what `update` needs. Call it once."""
        _ = self._fleet._client  # Raises once the fleet is closed.
        return self._handle.finish(self._outputs)


def check_shards(shards: object) -> int:
    if not isinstance(shards, int) or not 1 <= shards <= 1 << 16:
        raise InvalidArgumentError(
            f"shards is {shards!r}, want an integer of at least 1 and at most 65536"
        )
    return shards


def _joined(addresses: str | Sequence[str] | None) -> str:
    if isinstance(addresses, Sequence) and not isinstance(addresses, str):
        addresses = ",".join(map(str, addresses))
        if not addresses:
            raise InvalidArgumentError("got an empty list of addresses, want one for each shard")
    return addresses or ""


def _finish_saves(client: _core.Fleet) -> None:
    with contextlib.suppress(Error):  # It has been printed.
        client.await_saves()


class Fleet:
    """Connections to all the shards of one fleet, from `connect`. Any thread may call it."""

    def __init__(self, client: _core.Fleet) -> None:
        self._open_client: _core.Fleet | None = client
        self._deferred = DeferredQueue(client)
        self._restores = 0  # That it has made or accepted.
        self._callbacks: weakref.WeakSet[Any] = weakref.WeakSet()  # Of trainers, that restore it.
        self._steps_when_restored: dict[str, list[int]] = {}
        self._finish_saves: weakref.finalize[[_core.Fleet], Fleet] | None = None
        self._last_addresses = client.addresses()

    def _addresses(self) -> list[str]:
        if (client := self._open_client) is not None:
            self._last_addresses = client.addresses()
        return self._last_addresses

    @property
    def addresses(self) -> str:
        """The shards' host:port in their order, with commas between, as of the last call."""
        return ",".join(self._addresses())

    @property
    def shard_count(self) -> int:
        """How many they are."""
        return len(self._addresses())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.addresses!r})"

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a connection reaches the same shards."""
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Makes further calls fail, on its tables too. The shards keep their rows.

        Waits for a save that has been begun, and raises its failure unless another call has.
        """
        self._addresses()
        self._open_client = None
        self._deferred.close()
        if self._finish_saves is not None and (pending := self._finish_saves.detach()):
            pending[2][0].await_saves()

    @property
    def _client(self) -> _core.Fleet:
        if (client := self._open_client) is None:
            raise Error(f"the connection to {self.addresses} has been closed")
        return client

    @property
    def _changing(self) -> _core.Fleet:
        """For a call that may change rows, which the deferred lookups must not see."""
        self._deferred.fetch()
        return self._client

    def table(
        self,
        name: str,
        *,
        rows: int | None = None,
        dim: int | None = None,
        optimizer: Optimizer | None = None,
        dtype: DType = "float32",
        padding_id: int | None = None,
        sharding: Sharding = "auto",
        init: Initializer = DEFAULT_INIT,
        seed: int = 0,
        capacity: int | None = None,
        when_full: WhenFull = "refuse",
        admit_after: int = 1,
        time_to_live: int = 0,
        gpu_budget_bytes: int | None = None,
        unknown_as_zeros: bool = False,
    ) -> Table:
        """Creates a table, or attaches to it if it exists with this definition.

        Many clients may do so at once. Given only a name, attaches to a table that exists.

        Args:
            rows: Ids are from 0 to one less than this.
            capacity: In place of `rows`: any 64-bit value is an id, and this many may have rows.
            when_full: What an update does that would pass the capacity.
            admit_after: An id gets its row in the update that is this many to name it.
            time_to_live: A row goes after this many updates without it. 0 means never.
            gpu_budget_bytes: The GPU memory, over all shards, for the rows in recent use. The rest
                wait in host memory.
            unknown_as_zeros: An id without a row reads as zeros, as it will in serving.
        """
        options = (dtype, padding_id, sharding, init, seed)
        keys = (capacity, when_full, admit_after, time_to_live, gpu_budget_bytes, unknown_as_zeros)
        if (rows is None) != (capacity is None) and dim is not None and optimizer is not None:
            arguments = (name, rows, dim, optimizer, *options, *keys)
            return self._create(TableDefinition(*arguments))
        if (rows, dim, optimizer, *options, *keys) != _NO_DEFINITION:
            raise InvalidArgumentError(
                f"table '{name}': a definition needs dim, optimizer and one of rows and capacity; "
                "to attach to the table as it is, give only its name"
            )
        return Table(self, self._client.open_table(name))

    def _create(self, definition: TableDefinition, step: int = 0) -> Table:
        return Table(self, self._client.create_table(definition, step))

    def tables(self) -> dict[str, TableDefinition]:
        """Returns the fleet's tables by name."""
        return {name: table.definition for name, table in self.status().items()}

    def status(self) -> dict[str, TableStatus]:
        """Returns each table's steps, rows in use and memory, by name."""
        return {values[0].name: TableStatus(*values) for values in self._client.list_tables()}

    def drop(self, name: str) -> None:
        """Deletes a table. Handles to it fail from then on, even if its name is used again."""
        self._changing.drop_table(name)

    def lookup(
        self, features: Sequence[Feature], outputs: Sequence[Array], *, save: bool = False
    ) -> list[SavedFeature]:
        """Looks up all features in one round trip, and writes each into its output.

        An output is a matrix of any float type and row stride, such as some columns of a larger
        one. With `save`, returns what `update` needs of each feature; otherwise an empty list.
        A saved feature has its own copy of the ids.
        """
        return self._client.lookup(features, outputs, bool(save))

    def prefetch(
        self, features: Sequence[Feature], outputs: Sequence[Array], *, exact: bool = False
    ) -> Prefetched:
        """Begins such a lookup, and returns once the ids are copied. `finish` writes the outputs.

        The rows have exactly those of this connection's updates that were begun before this call
        or, with `exact`, before `finish`.
        """
        handle = self._client.prefetch(features, outputs, bool(exact))
        return Prefetched(self, handle, list(outputs))

    def update(
        self,
        features: Sequence[SavedFeature] | Sequence[Feature],
        gradients: Sequence[Array],
        *,
        lr: Mapping[str, float] | None = None,
    ) -> None:
        """Sums each row's gradients over all features, and takes one step on each of their tables.

        Gradients have any float type and strides. `lr` gives this step's learning rates by table
        name; other tables use their optimizer's. No retry applies the update twice.
        """
        self._changing.update(features, gradients, lr)

    def per_sample_weight_gradients(
        self, feature: SavedFeature, gradient: Array, output: Array
    ) -> None:
        """Writes the gradient of each id's weight into `output`, a contiguous float32 vector.

        The feature was looked up with "sum" and `by_rows`. Uses the rows as they were then.
        """
        self._client.per_sample_weight_gradients(feature, gradient, output)

    def save(
        self,
        name: str,
        *,
        incremental: bool = False,
        keep: int = 0,
        progress: Progress | None = None,
    ) -> Checkpoint:
        """Saves every table, in place of any checkpoint of this name.

        It is cut at one step of every job. Their updates wait only for that cut.

        Args:
            incremental: Writes only the rows that have changed since the last save or restore.
            keep: Afterwards keeps only this many of the checkpoints whose names differ from this
                one's in no more than their last number. Those that are empty or damaged do not
                count. 0 keeps all.
        """
        return Checkpoint(*self._client.save(name, bool(incremental), keep, progress))

    def begin_save(self, name: str, *, incremental: bool = False, keep: int = 0) -> Saving:
        """As `save`, but returns at the cut, so that this thread can go on training.

        A later failure is printed, and raised by `Saving.wait`, or else by the next save or by
        `close`. Those wait for this save, and so does a normal exit.
        """
        client = self._client
        if self._finish_saves is None:
            self._finish_saves = weakref.finalize(self, _finish_saves, client)
        handle = client.begin_save(name, bool(incremental), keep)
        return Saving(handle.done, lambda: Checkpoint(*handle.wait()))

    def heal(self, *, accept_half_step: bool = False) -> None:
        """Completes or drops the updates that dead trainers have left, as a save does.

        Args:
            accept_half_step: Then goes on from any half step that cannot be completed. That closes
                its job's writer.
        """
        self._changing.heal(bool(accept_half_step))

    def restore(
        self,
        name: str | None = None,
        *,
        tables: Sequence[str] | None = None,
        progress: Progress | None = None,
    ) -> Checkpoint:
        """Replaces all tables, or those named, with a checkpoint's, by default the latest's.

        Nothing changes unless it is whole and fits. Every writer of the namespace ends. Handles to
        tables stay good unless they have been made anew since, but other connections must call
        `refresh`. A definition that changes is warned of.
        """
        self._deferred.settle()
        checkpoint = Checkpoint(*self._client.restore(name, tables, progress))
        self._restores += 1
        self._steps_when_restored = {name: table.steps for name, table in self.status().items()}
        return checkpoint

    def checkpoints(self) -> list[Checkpoint]:
        """Returns the checkpoints in the shards' directory, oldest first."""
        return [Checkpoint(*values) for values in self._client.checkpoints()]

    def verify(self, name: str | None = None, *, progress: Progress | None = None) -> None:
        """Reads the files of a checkpoint, by default of all, while training goes on.

        Raises an `Error` with the code DATA_LOSS if any is damaged. `checkpoints` then shows which.
        """
        self._client.verify(name, progress)

    def delete_checkpoint(self, name: str) -> None:
        """Deletes a checkpoint, and those of its files that no other needs."""
        self._client.delete_checkpoint(name)

    def refresh(self) -> None:
        """Accepts the rows that the shards have now, after another client's restore."""
        self._deferred.settle()
        self._client.refresh()
        self._restores += 1

    def reset(self) -> None:
        """Deletes all tables. Use it when a shard has lost data and there is no checkpoint."""
        self._deferred.settle()
        self._client.reset()

    def layout(self) -> dict[str, TablePlacement]:
        """Returns each table's partitions, with their shards and bytes, by name."""
        return placements(self._client.layout())

    def resize(
        self,
        *,
        shards: int | None = None,
        addresses: str | Sequence[str] | None = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> Resized:
        """Moves the tables to more shards or fewer while they train. All clients follow.

        With neither `shards` nor `addresses`, it evens out the load of the present shards. A
        failure leaves the old layout or the new, and the call may be repeated.

        Args:
            shards: How many there are to be. Growing needs their addresses, or a pattern with
                "{i}" here or in `connect`. The last shards are those that leave.
            addresses: All of the new fleet's, as for `connect`.
            dry_run: Only returns the plan.
        """
        count = 0 if shards is None else check_shards(shards)
        given, tables, moved = self._client.resize(
            _joined(addresses), count, bool(dry_run), progress
        )
        return Resized(",".join(given), placements(tables), moved)

    def copies(self) -> list[list[CopyStatus]]:
        """Returns the copies of each shard, or none for one without replicas."""
        return [
            [CopyStatus(*one[:5], one[5].decode(errors="replace")) for one in shard]
            for shard in self._client.copies()
        ]

    def switchover(self, shard: int) -> None:
        """Makes a backup that shard's primary, and returns once it serves."""
        self._client.switchover(shard)

    def wait_until_replicated(self, timeout: float = 60) -> None:
        """Returns once every copy of every shard is in step. A timeout names one that is not."""
        self._client.wait_until_replicated(timeout)

    def statistics(self) -> Statistics:
        """Returns the bytes and the time that this connection's calls have taken so far."""
        return Statistics(**self._client.statistics())


# The arguments of `Fleet.table` after the name, when none is given.
_NO_DEFINITION = (None, None, None, *(field.default for field in fields(TableDefinition)[4:]))


def connect(
    addresses: str | Sequence[str] | None = None,
    *,
    namespace: str | None = None,
    credentials: Credentials | None = None,
    timeout: float = 60.0,
    connect_timeout: float = 10.0,
    retry_timeout: float = 300.0,
    wire_dtype: DType | None = None,
    connections: int = 8,
    share_memory: bool = True,
    lanes: bool = True,
    cpu_threads: int = 0,
) -> Fleet:
    """Connects to a running fleet.

    Args:
        addresses: Every shard's host:port in any order, as a list or with commas between; or one
            with "{i}" where a shard's index goes. A shard's copies have "|" between them, or "{r}"
            for their index. The default is $EMBEDSHARD_ADDRESSES.
        namespace: Scopes tables, jobs, checkpoints and restores, so that experiments can share a
            fleet. It has the form of a checkpoint's name.
        credentials: For TLS and tokens. The default is what the environment names, as in
            $EMBEDSHARD_TLS_CA_FILE.
        timeout: The deadline of each round trip, in seconds.
        connect_timeout: How long to wait for shards that are still starting.
        retry_timeout: How long a call goes on trying a shard that is down, busy or silent, up to
            half an hour. It should cover a shard's restart.
        wire_dtype: Rounds float32 rows and gradients to this type on the wire.
        connections: The most lanes of one call to a shard. Small batches use one.
        share_memory: Uses the buffers that shards on this host offer.
        lanes: Sends rows and gradients over plain sockets where that works, and not by gRPC.
        cpu_threads: The threads that gather and pool rows. 0 means one for each core.
    """
    if not isinstance(credentials, Credentials | None):
        raise InvalidArgumentError(
            f"got {type(credentials).__name__} for credentials, want an embedshard.Credentials"
        )
    files = {} if credentials is None else vars(credentials)
    options: dict[str, object] = {
        "addresses": _joined(addresses),
        "namespace": "" if namespace is None else namespace,
        "timeout": timeout,
        "connect_timeout": connect_timeout,
        "retry_timeout": retry_timeout,
        "wire_dtype": wire_dtype,
        "connections": connections,
        "share_memory": bool(share_memory),
        "lanes": bool(lanes),
        "cpu_threads": cpu_threads,
        **{name: "" if path is None else text_of(path, name) for name, path in files.items()},
    }
    return Fleet(_core.connect(options))

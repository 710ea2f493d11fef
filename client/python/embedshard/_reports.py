"""What a fleet says about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from embedshard._definition import TableDefinition

# Told now and then how many bytes are done, and about how many there are.
Progress: TypeAlias = Callable[[int, int], object]


@dataclass(frozen=True)
class TableStatus:
    """One table, over all shards.

    Attributes:
        steps: The updates that each shard has applied, or -1 if it lacks the table.
        rows: Those in use.
        memory_bytes: On the shards' devices.
        host_memory_bytes: In their host memory, if the table has a GPU budget.
    """

    definition: TableDefinition
    steps: list[int]
    rows: int
    memory_bytes: int
    host_memory_bytes: int


@dataclass(frozen=True)
class Spread:
    """Quantiles of one number for each row."""

    min: float
    p10: float
    median: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class TableSummary:
    """What `Table.inspect` finds.

    Attributes:
        rows: Those in use.
        sampled: How many of them the spreads are of.
        accumulators: Of each row's mean accumulator, or for Adam its mean exp_avg_sq. SGD has none.
    """

    step: int
    rows: int
    sampled: int
    norms: Spread
    accumulators: Spread | None


@dataclass(frozen=True)
class Exported:
    """What an export has written.

    Attributes:
        step: The updates that its rows have had. None if a shard is of release 0.1.0.
        removed: With `since`, how many ids have gone.
    """

    step: int | None
    rows: int
    removed: int


@dataclass(frozen=True)
class Checkpoint:
    """A saved state of all tables.

    Attributes:
        time: When it was made, in seconds since 1970.
        shard_count: Of the fleet that saved it.
        bytes: Of all the files that it needs.
        written_bytes: Of those that it wrote itself.
        increments: How many lie on top of a full checkpoint.
        steps: The updates that each table had taken.
        damage: Empty, or how it is known to be damaged.
    """

    name: str
    time: int
    shard_count: int
    bytes: int
    written_bytes: int
    increments: int
    steps: dict[str, int]
    damage: str


@dataclass(frozen=True)
class Statistics:
    """Totals over all of a connection's calls that carry arrays.

    Bytes are of payloads, over the network or through shared buffers. A call's stages are route,
    upload, call, download and combine. The slowest shard's times lie within `call_seconds`.
    """

    sent_bytes: int
    received_bytes: int
    shared_bytes: int
    retries: int
    route_seconds: float
    upload_seconds: float
    call_seconds: float
    download_seconds: float
    combine_seconds: float
    shard_queue_seconds: float
    shard_check_seconds: float
    shard_kernel_seconds: float


@dataclass(frozen=True)
class CopyStatus:
    """One copy of a shard that has replicas.

    Attributes:
        role: "primary", "backup", "filling", "waiting", "changing" or "down".
        term: How many primaries the shard has had, as far as it knows.
        in_step: It is the primary, or could take over.
        lag_entries: The changes that a primary's backups lack, or that a backup has yet to apply.
        problem: What keeps it from its work, if anything does.
    """

    address: str
    role: str
    term: int
    in_step: bool
    lag_entries: int
    problem: str

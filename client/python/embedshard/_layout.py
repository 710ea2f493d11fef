"""Where a fleet's tables are."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class PartitionStatus:
    """One piece of a table.

    Attributes:
        rows: Those in use.
        bytes: On its shard's device and, with a GPU budget, in host memory.
        traffic: Bytes of ids, rows and gradients in a second, since the last resize.
    """

    shard: int
    rows: int
    bytes: int
    traffic: float


@dataclass(frozen=True)
class TablePlacement:
    """A table's partitions, and the `reason` why it is cut as it is."""

    partitions: list[PartitionStatus]
    reason: str


@dataclass(frozen=True)
class Resized:
    """What a resize has done, or a dry run would do.

    Attributes:
        addresses: Of the new fleet, as `connect` takes them.
        tables: By name, with the sizes and the traffic that the plan expects.
        moved_bytes: Of the partitions that are moved or split.
    """

    addresses: str
    tables: dict[str, TablePlacement]
    moved_bytes: int


def placements(
    tables: Iterable[tuple[str, list[tuple[int, int, int, float]], str]],
) -> dict[str, TablePlacement]:
    return {
        name: TablePlacement([PartitionStatus(*one) for one in partitions], reason)
        for name, partitions, reason in tables
    }

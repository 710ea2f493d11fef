"""One table of a fleet, and a list of ids on it."""

from __future__ import annotations

from enum import Enum
from typing import TYPE_CHECKING, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from embedshard import _arrays, _core, _importing, _serving
from embedshard._arrays import Array
from embedshard._definition import (
    Optimizer,
    RowwiseAdagrad,
    TableDefinition,
    WhenFull,
)
from embedshard._errors import Error, InvalidArgumentError
from embedshard._paths import Path, text_of
from embedshard._reports import Exported, Progress, Spread, TableSummary
from embedshard._serving import ExportType, SavedCheckpoint

if TYPE_CHECKING:
    from embedshard._fleet import Fleet

Pooling: TypeAlias = Literal["sum", "mean", "max"]


class _Same(Enum):
    SAME = "as it is"


class Table:
    """A handle to a table, from `Fleet.table`. Any thread may call it.

    Attributes:
        fleet: The fleet that it came from.
        name: As in `definition`, and so is `dim`.
        keyed: Whether any 64-bit value is an id.
    """

    def __init__(self, fleet: Fleet, handle: _core.Table) -> None:
        self._handle = handle
        self.fleet = fleet
        self._known = handle.edition(), handle.definition()
        self.name = self.definition.name
        self.keyed = self.definition.capacity is not None
        self.dim = self.definition.dim

    @property
    def definition(self) -> TableDefinition:
        """All that it was created with or altered to, as of the connection's last call."""
        if (edition := self._handle.edition()) != self._known[0]:
            self._known = edition, self._handle.definition()
        return self._known[1]

    @property
    def rows(self) -> int:
        """The most that it can have: its `rows`, or its `capacity` if it is keyed."""
        return self.definition.rows or self.definition.capacity or 0

    def __repr__(self) -> str:
        size = "capacity" if self.keyed else "rows"
        return f"Table({self.name!r}, {size}={self.rows}, dim={self.dim})"

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a handle names the same rows."""
        return self

    def lookup(
        self,
        ids: Array,
        *,
        offsets: Array | None = None,
        pooling: Pooling = "mean",
        per_sample_weights: Array | None = None,
    ) -> Array:
        """Returns one pooled row for each bag or, without `offsets`, one row for each id.

        Bag b is `ids[offsets[b]:offsets[b + 1]]`. The result is float32, of the kind and on the
        device of `ids`.
        """
        count = _arrays.length(ids, self.name, "ids")
        if offsets is not None:
            count = max(_arrays.length(offsets, self.name, "offsets") - 1, 0)
        result = _arrays.empty(ids, (count, self.dim))
        self.fleet.lookup([Feature(self, ids, offsets, pooling, per_sample_weights)], [result])
        return _arrays.to_kind(ids, result)

    def update(
        self,
        ids: Array,
        grads: Array,
        *,
        offsets: Array | None = None,
        pooling: Pooling = "mean",
        per_sample_weights: Array | None = None,
        lr: float | None = None,
    ) -> None:
        """Takes one optimizer step, given the gradient of what `lookup` returns for these ids.

        `lr` replaces the optimizer's learning rate for this step alone.
        """
        feature = Feature(self, ids, offsets, pooling, per_sample_weights)
        self.fleet.update([feature], [grads], lr=None if lr is None else {self.name: lr})

    def read(self, ids: Array) -> dict[str, Array]:
        """Returns "weights" and the optimizer's state, in float32, with one row for each id.

        The state is "accumulator" for both Adagrads, one-dimensional for the row-wise one;
        "exp_avg" and "exp_avg_sq" for Adam; and "accumulator" and "linear" for FTRL.
        """
        count = _arrays.length(ids, self.name, "ids")
        while True:
            edition = self._handle.edition()
            shapes: dict[str, tuple[int, ...]]
            shapes = {field: (count, width) for field, width in self._handle.widths().items()}
            if isinstance(self.definition.optimizer, RowwiseAdagrad):
                shapes["accumulator"] = (count,)
            results = {field: _arrays.empty(ids, shape) for field, shape in shapes.items()}
            try:
                self.fleet._client.read(self._handle, ids, results)
            except Error:
                if self._handle.edition() == edition:
                    raise
            if self._handle.edition() == edition:  # Otherwise it may have other state by now.
                return {field: _arrays.to_kind(ids, result) for field, result in results.items()}

    def write(
        self,
        ids: Array,
        *,
        weights: Array | None = None,
        accumulator: Array | None = None,
        exp_avg: Array | None = None,
        exp_avg_sq: Array | None = None,
        linear: Array | None = None,
    ) -> None:
        """Stores those that are given, in the shapes that `read` returns. Ids must be distinct."""
        fields = {
            "weights": weights,
            "accumulator": accumulator,
            "exp_avg": exp_avg,
            "exp_avg_sq": exp_avg_sq,
            "linear": linear,
        }
        self.fleet._changing.write(self._handle, ids, fields)

    def ids(self) -> NDArray[np.int64]:
        """Returns the ids that have rows in a keyed table, ascending."""
        return np.frombuffer(self.fleet._client.ids(self._handle), np.int64)

    def alter(
        self,
        *,
        rows: int | None = None,
        capacity: int | None = None,
        optimizer: Optimizer | None = None,
        when_full: WhenFull | None = None,
        time_to_live: int | None = None,
        unknown_as_zeros: bool | None = None,
        gpu_budget_bytes: int | _Same | None = _Same.SAME,
        step: int | None = None,
    ) -> None:
        """Changes the table on all shards or on none, between two steps, and keeps its rows.

        Trainers follow by themselves. What is left out stays as it is.

        Args:
            rows: At least as many as now.
            optimizer: The state of another kind starts afresh. A trainer's learning rate follows,
                if it was the old optimizer's.
            gpu_budget_bytes: None lifts the budget.
            step: The updates that the table counts as having had, which is Adam's t.
        """
        given: dict[str, object] = {
            "rows": rows,
            "capacity": capacity,
            "optimizer": optimizer,
            "when_full": when_full,
            "time_to_live": time_to_live,
            "unknown_as_zeros": unknown_as_zeros,
            "step": step,
        }
        given = {name: value for name, value in given.items() if value is not None}
        if gpu_budget_bytes is not _Same.SAME:
            given["gpu_budget_bytes"] = gpu_budget_bytes
        self.fleet._changing.alter(self._handle, given)

    def inspect(self) -> TableSummary:
        """Returns the rows in use and, from a sample, their spread. Training goes on."""
        step, rows, sampled, norms, accumulators = self.fleet._client.inspect(self._handle)
        spread = None if accumulators is None else Spread(*accumulators)
        return TableSummary(step, rows, sampled, Spread(*norms), spread)

    def export(
        self,
        path: Path,
        *,
        dtype: ExportType | None = None,
        since: SavedCheckpoint | None = None,
        progress: Progress | None = None,
    ) -> Exported:
        """Writes a safetensors file with the tensor "weight" and, if the table is keyed, "ids".

        It has the rows of one step, and training goes on meanwhile. The file is whole or is not
        there. A path that ends in ".parquet" gets that format.

        Args:
            dtype: By default the table's. "int8" has `dim` bytes a row, then a float32 scale and
                offset, as PyTorch's quantized embedding bags do.
            since: Writes only the rows that differ from this checkpoint's, with their "ids", and as
                "removed" the ids that have gone.
        """
        client, base = self.fleet._client, _serving.handle_of(since)
        return _serving.export(
            lambda to, kind: client.export_table(self._handle, to, kind, base, progress),
            path,
            dtype,
            self.definition.dtype,
        )

    def import_(
        self,
        path: Path,
        *,
        tensor: str | None = None,
        ids: Array | str | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Stores the weights in a safetensors, .npy, .npz, `torch.save` or Parquet file.

        Args:
            tensor: Names the weights, where a file has several matrices or columns of vectors.
            ids: The id of each of its rows, or the name of the tensor or column that has them. A
                keyed table needs them, and any that are plainly named so are found.
        """
        text = text_of(path, "path")
        client = self.fleet._changing
        if (reader := _importing.reader_of(text)) is None:
            client.import_table(self._handle, text, tensor, ids, progress)
            return
        weights, places = _importing.load(reader, text, tensor, ids)
        if places is None:
            self.fleet.status()  # Another client may have altered its rows.
            if self.keyed or len(weights) != self.rows:
                want = "is keyed" if self.keyed else f"has {self.rows}"
                raise InvalidArgumentError(
                    f"{text}: it has {len(weights)} rows and no ids, and table '{self.name}' "
                    f"{want}; give ids="
                )
            places = np.arange(self.rows)
        try:
            self.write(places, weights=weights)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{text}: {error}") from None
        if progress is not None:
            progress(weights.nbytes, weights.nbytes)


class Feature(NamedTuple):
    """A list of ids on a table, and how to pool their rows.

    Its output, and its gradient, has one row for each bag, or for each id without `offsets`.

    Attributes:
        ids: One-dimensional: int32, int64, or uint64, which counts as int64 of the same bits.
        offsets: B + 1 of them, likewise. Bag b is `ids[offsets[b]:offsets[b + 1]]`.
        pooling: Has no effect without `offsets`.
        per_sample_weights: With "sum", a factor for each id.
        scale_grad_by_freq: Divides a row's gradient by the times that its id is in `ids`.
        by_rows: True fetches each distinct row once and pools in the client, which
            `Fleet.per_sample_weight_gradients` needs. False has the shards pool. None takes
            whichever moves fewer bytes.
    """

    table: Table
    ids: Array
    offsets: Array | None = None
    pooling: Pooling = "mean"
    per_sample_weights: Array | None = None
    scale_grad_by_freq: bool = False
    by_rows: bool | None = None

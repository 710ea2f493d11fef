"""One table of a fleet, and a list of ids on it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from embedshard import _arrays, _core
from embedshard._arrays import Array
from embedshard._definition import Adagrad, Adam, RowwiseAdagrad, TableDefinition
from embedshard._paths import Path, text_of
from embedshard._reports import Progress

if TYPE_CHECKING:
    from embedshard._fleet import Fleet

Pooling: TypeAlias = Literal["sum", "mean", "max"]


class Table:
    """A handle to a table, from `Fleet.table`. Any thread may call it.

    Attributes:
        fleet: The fleet that it came from.
        definition: All that it was created with. `name` and `dim` repeat two fields.
        keyed: Whether any 64-bit value is an id.
        rows: The most that it can have: its `rows`, or its `capacity` if it is keyed.
    """

    def __init__(self, fleet: Fleet, handle: _core.Table) -> None:
        self._handle = handle
        self.fleet = fleet
        self.definition: TableDefinition = handle.definition()
        self.name = self.definition.name
        self.keyed = self.definition.capacity is not None
        self.rows = self.definition.rows or self.definition.capacity or 0
        self.dim = self.definition.dim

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

        The state is "accumulator" for both Adagrads, one-dimensional for the row-wise one, and
        "exp_avg" and "exp_avg_sq" for Adam.
        """
        shape = (_arrays.length(ids, self.name, "ids"), self.dim)
        shapes: dict[str, tuple[int, ...]] = {"weights": shape}
        match self.definition.optimizer:
            case RowwiseAdagrad():
                shapes["accumulator"] = shape[:1]
            case Adagrad():
                shapes["accumulator"] = shape
            case Adam():
                shapes["exp_avg"] = shapes["exp_avg_sq"] = shape
        results = {field: _arrays.empty(ids, shape) for field, shape in shapes.items()}
        self.fleet._client.read(self._handle, ids, results)
        return {field: _arrays.to_kind(ids, result) for field, result in results.items()}

    def write(
        self,
        ids: Array,
        *,
        weights: Array | None = None,
        accumulator: Array | None = None,
        exp_avg: Array | None = None,
        exp_avg_sq: Array | None = None,
    ) -> None:
        """Stores those that are given, in the shapes that `read` returns. Ids must be distinct."""
        fields = {
            "weights": weights,
            "accumulator": accumulator,
            "exp_avg": exp_avg,
            "exp_avg_sq": exp_avg_sq,
        }
        self.fleet._changing.write(self._handle, ids, fields)

    def ids(self) -> NDArray[np.int64]:
        """Returns the ids that have rows in a keyed table, ascending."""
        return np.frombuffer(self.fleet._client.ids(self._handle), np.int64)

    def export(self, path: Path, *, progress: Progress | None = None) -> None:
        """Writes a safetensors file with the tensor "weight" and, if the table is keyed, "ids".

        The file is whole or is not there. Other clients' updates may fall between its rows.
        """
        self.fleet._client.export_table(self._handle, text_of(path, "path"), progress)

    def import_(
        self, path: Path, *, tensor: str | None = None, progress: Progress | None = None
    ) -> None:
        """Stores the weights in a safetensors or .npy file. A keyed table needs "ids" beside them.

        `tensor` names the weights, where a file has several matrices.
        """
        self.fleet._changing.import_table(self._handle, text_of(path, "path"), tensor, progress)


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

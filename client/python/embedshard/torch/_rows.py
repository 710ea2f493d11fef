"""A table's weights to and from one tensor."""

from collections.abc import Iterator

import torch
from torch import Tensor

from embedshard import Error, Feature, InvalidArgumentError, Table

_VALUES_AT_ONCE = 1 << 24  # Bounds each message, and the host memory that a GPU's upload takes.


def _pieces(table: Table, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    step = max(1, _VALUES_AT_ONCE // table.dim)
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        yield torch.arange(start, start + len(piece), device="cpu"), piece


def upload(table: Table, values: Tensor, field: str = "weights") -> None:
    """Replaces one of the fields of `Table.write`, for the ids from 0 on."""
    for ids, rows in _pieces(table, values.detach()):
        table.write(ids, **{field: rows})


def upload_changes(table: Table, values: Tensor) -> None:
    """Writes the rows that differ from a lookup's, which the wire or a cast may have rounded."""
    for ids, rows in _pieces(table, values.detach()):
        changed = (rows != table.lookup(ids).to(rows)).any(1)
        if changed.any():
            table.write(ids[changed.cpu()], weights=rows[changed])


def download(table: Table) -> Tensor:
    """Returns all the weights, in float32 and on the CPU."""
    if table.keyed:
        raise InvalidArgumentError(
            f"table '{table.name}' is keyed, so its rows make no nn.Embedding; use its export()"
        )
    weight = torch.empty(table.rows, table.dim, dtype=torch.float32, device="cpu")
    for ids, rows in _pieces(table, weight):
        try:
            table.fleet._client.read(table._handle, ids, {"weights": rows})
        except Error as error:
            if error.code != "PERMISSION_DENIED":
                raise
            table.fleet.lookup([Feature(table, ids)], [rows])  # A wire_dtype would round these.
    return weight

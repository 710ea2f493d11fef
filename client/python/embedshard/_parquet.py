"""Parquet files with a column of ids and one of vectors, through pyarrow."""

import importlib.util
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedshard._errors import Error, InvalidArgumentError

_BYTES_IN_A_GROUP = 32 << 20
_TYPES = {"I64": np.int64, "F32": np.float32, "F16": np.float16, "U8": np.uint8}


def check_installed() -> None:
    if importlib.util.find_spec("pyarrow") is None:
        raise Error("Parquet needs pyarrow: pip install pyarrow")


def _array_of(name: str, column: Any) -> NDArray[Any]:
    import pyarrow.compute as pc

    if column.null_count:
        row = pc.index(column.is_null(), True).as_py()
        raise InvalidArgumentError(f"column '{name}' has no value in row {row}")
    if not hasattr(column.type, "value_type"):
        return np.asarray(column)
    lengths = np.asarray(pc.list_value_length(column))
    if (odd := np.flatnonzero(lengths != lengths[:1])).size:
        raise InvalidArgumentError(
            f"column '{name}' has {lengths[odd[0]]} values in row {odd[0]}, "
            f"and {lengths[0]} in row 0"
        )
    width = int(lengths[0]) if len(lengths) else getattr(column.type, "list_size", 0)
    return np.asarray(pc.list_flatten(column)).reshape(len(column), width)


def read(path: str, tensor: str | None) -> dict[str, NDArray[Any]]:
    """Returns the columns that could be the weights or their ids."""
    check_installed()
    import pyarrow as pa
    import pyarrow.parquet as pq

    def is_number(kind: Any) -> bool:
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))

    arrays = {}
    with pq.ParquetFile(path) as file:
        for field in file.schema_arrow:
            is_list = pa.types.is_nested(field.type) and hasattr(field.type, "value_type")
            could_be_ids = field.name.lower().rpartition("_")[2] in ("id", "ids", "key", "keys")
            if is_list and (
                not is_number(field.type.value_type) or tensor not in (None, field.name)
            ):
                continue
            if not (is_list or could_be_ids or pa.types.is_integer(field.type)):
                continue
            column = file.read([field.name]).column(0)
            if pa.types.is_dictionary(field.type):
                column = column.cast(field.type.value_type)
            if is_list or could_be_ids or not column.null_count:
                arrays[field.name] = _array_of(field.name, column)
    return arrays


def _open_export(path: str) -> tuple[dict[str, str], dict[str, NDArray[Any]]]:
    """Maps the tensors of a file that this package has just written."""
    file = np.memmap(path, np.uint8, "r")
    start = 8 + int(file[:8].view(np.int64)[0])
    header = json.loads(file[8:start].tobytes())
    metadata = header.pop("__metadata__")
    return metadata, {
        name: file[start:][slice(*own["data_offsets"])]
        .view(_TYPES[own["dtype"]])
        .reshape(own["shape"])
        for name, own in header.items()
    }


def convert(source: str, target: str) -> None:
    """Turns an export into Parquet. An id that has been removed gets an empty vector."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    metadata, tensors = _open_export(source)
    del metadata["format"]
    weights = tensors["weight"]
    vector = pa.list_(pa.from_numpy_dtype(weights.dtype))
    schema = pa.schema([("id", pa.int64()), ("weight", vector)], metadata)
    step = _BYTES_IN_A_GROUP // (8 + weights.shape[1] * weights.itemsize)

    def groups() -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        for first in range(0, len(weights), step):
            rows = weights[first : first + step]
            places = np.arange(first, first + len(rows))
            yield tensors["ids"][places] if "ids" in tensors else places, rows
        removed = tensors.get("removed", np.empty(0))
        for first in range(0, len(removed), step):
            ids = removed[first : first + step]
            yield ids, np.empty((len(ids), 0), weights.dtype)

    with pq.ParquetWriter(target, schema) as writer:
        for ids, rows in groups():
            offsets = np.arange(len(ids) + 1, dtype=np.int32) * rows.shape[1]
            vectors = pa.ListArray.from_arrays(offsets, np.asarray(rows).ravel())
            writer.write_table(pa.table([np.asarray(ids), vectors], schema=schema))

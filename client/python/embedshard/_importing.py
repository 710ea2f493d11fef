"""Reads weights from the files that only a Python library can: .npz, torch.save and Parquet."""

import os
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from embedshard import _core, _parquet
from embedshard._errors import Error, InvalidArgumentError

Arrays: TypeAlias = dict[str, NDArray[Any]]
Reader: TypeAlias = Callable[[str, str | None], Arrays]

# What torch.save began a file with before it wrote zip archives.
_OLD_TORCH_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def _read_npz(path: str, tensor: str | None) -> Arrays:
    arrays = {}
    with open(path, "rb") as stream, np.load(stream, allow_pickle=False) as file:
        for name in file:
            try:
                arrays[name] = np.asarray(file[name])
            except ValueError as error:  # Objects need pickle. They are neither weights nor ids.
                if "allow_pickle" not in str(error):
                    raise
                arrays[name] = np.empty(0, object)
    return arrays


def _read_torch(path: str, tensor: str | None) -> Arrays:
    try:
        import torch
    except ImportError:
        raise Error(f"{path}: a file from torch.save needs PyTorch: pip install torch") from None

    def tensors(value: object, name: str) -> Iterator[tuple[str, NDArray[Any]]]:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            own = value.detach().dequantize() if value.is_quantized else value.detach()
            exact = own.dtype in (torch.float16, torch.float64) or not own.is_floating_point()
            yield name or "weight", (own if exact else own.float()).numpy()
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from tensors(item, f"{name}.{key}" if name else str(key))

    try:
        # By its name, PyTorch would take a file that ends in .safetensors for one.
        with open(path, "rb") as stream:
            saved = torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InvalidArgumentError(
            "it holds more than tensors, and loading that could run its code; save the model's "
            "state_dict() instead"
        ) from None
    return dict(tensors(saved, ""))


def reader_of(path: str) -> Reader | None:
    """Goes by the file's contents. None leaves the file, and any complaint, to the C++ client."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with open(path, "rb") as file:
        start = file.read(32)
    if start[8:9] == b"{":  # Safetensors, whose first bytes are a length.
        return None
    if start.startswith(b"PAR1"):
        return _parquet.read
    if _OLD_TORCH_MAGIC in start:
        return _read_torch
    if not start.startswith(b"PK"):
        return None
    if not zipfile.is_zipfile(path):
        raise InvalidArgumentError(f"{path}: it is a zip archive that has been cut short")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        return _read_torch
    if any(name.endswith(".npy") for name in names):
        return _read_npz
    raise InvalidArgumentError(f"{path}: it is a zip archive of other files; unzip it first")


def _choose(arrays: Arrays, tensor: str | None, ids: object) -> tuple[str, str | None]:
    integers, described = bytearray(), []
    for name, array in arrays.items():
        kind = array.dtype.kind
        place = len(integers)
        if kind in "iu" and array.size == max(array.shape, default=1):
            integers += array.astype(array.dtype.newbyteorder("<")).tobytes()
        dtype = f"{kind.upper()}{8 * array.itemsize}" if kind in "iuf" else "not numbers"
        described.append((name, dtype, list(array.shape), place, len(integers) - place))
    return _core.choose_tensors(described, bytes(integers), tensor, ids)


def load(reader: Reader, path: str, tensor: str | None, ids: object) -> tuple[NDArray[Any], Any]:
    """Returns the weights, and their ids or None. `ids` is a name, the ids themselves, or None."""
    try:
        arrays = reader(path, tensor)
        matrix, chosen = _choose(arrays, tensor, ids)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None
    except (Error, MemoryError):
        raise
    except Exception as error:  # Each library has errors of its own.
        raise InvalidArgumentError(f"{path}: it is damaged, or cut short: {error}") from error
    weights = arrays[matrix]
    if chosen is not None:
        ids = arrays[chosen].ravel().astype(np.int64)
    return weights.astype(weights.dtype.newbyteorder("="), copy=False), ids

"""Hands arrays of any library to the C++ client, and makes results of the same kind.

PyTorch is never imported here: a program that has a tensor has imported it already.
"""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from embedshard import _core
from embedshard._errors import InvalidArgumentError

# A NumPy array or any tensor with `__dlpack__`. An input may also be a list.
Array: TypeAlias = Any

# A call whose arrays on a GPU have no more bytes than this, in all, copies them to the host. That
# is quicker than the launches which would check and divide them where they are.
MIRRORED_BYTES = 256 << 10

_CUDA = 2  # DLPack's device type.
_LEGACY_STREAM = 1  # DLPack's and CUDA's name for the default stream.


def export(array: Array, is_output: bool) -> object:
    """Returns an object that the bindings can view. Only an input may be a converted copy."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        if hasattr(array, "_fetched"):  # The output of a deferred lookup.
            array = array._fetched()
        if array.numel() > 0 and array.data_ptr() == array.storage_offset() * array.element_size():
            raise ValueError(f"the {type(array).__name__} has no memory of its own")
        if array.is_neg():  # DLPack would drop the sign.
            if is_output:
                raise ValueError("it is a negated view")
            array = array.resolve_neg()
        if not is_output:
            if array.dtype is torch.float64:
                array = array.float()
            elif not array.is_floating_point():
                array = array.contiguous()
        # Many times faster than `__dlpack__`. The bindings wait for `stream` once a call instead.
        return torch.to_dlpack(array)
    if not is_output and isinstance(array, list | tuple | range):
        array = _from_list(array)
    if isinstance(array, np.ndarray):
        return array.astype(np.float32) if array.dtype == np.float64 and not is_output else array
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"got {type(array).__name__}, want a NumPy array or a DLPack tensor")
    kind, index = array.__dlpack_device__()
    options = {"stream": stream(index)} if kind == _CUDA else {}
    try:
        # Otherwise its library may hand over a copy, and the output would stay as it is.
        return array.__dlpack__(max_version=(1, 0), copy=False if is_output else None, **options)
    except TypeError:  # Older libraries know no versions.
        return array.__dlpack__(**options)


def _from_list(values: Sequence[Any]) -> Array:
    if not values:
        return np.empty(0, np.int64)
    array = np.asarray(values)
    # NumPy makes floats of a mix of signed and unsigned 64-bit ids.
    if array.dtype == np.float64 and all(isinstance(value, int | np.integer) for value in values):
        return np.array([int(value) % 2**64 for value in values], np.uint64)
    return array


def stream(gpu: int) -> int:
    """Returns the CUDA stream on which exported arrays of this GPU become ready."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch._C._cuda_getCurrentRawStream(gpu)) or _LEGACY_STREAM
    return _LEGACY_STREAM


def empty(like: Array, shape: tuple[int, ...]) -> Array:
    """Returns a float32 array on the device of `like`. Fill it, then pass it to `to_kind`."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(like, torch.Tensor):
        return torch.empty(shape, dtype=torch.float32, device=like.device)
    if hasattr(like, "__dlpack_device__") and not isinstance(like, np.ndarray):
        kind, index = like.__dlpack_device__()
        if kind == _CUDA:
            return _core.empty_on_gpu(index, shape)
    return np.empty(shape, np.float32)


def to_kind(like: Array, result: Array) -> Array:
    """Returns `result` as an array of the library of `like`, if that has a `from_dlpack`."""
    if isinstance(like, type(result)) or not hasattr(like, "__dlpack__"):
        return result
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    return library.from_dlpack(result) if hasattr(library, "from_dlpack") else result


def length(array: Array, table: str, what: str) -> int:
    """Returns the size of a one-dimensional array."""
    if isinstance(array, list | tuple | range):
        return len(array)
    shape = getattr(array, "shape", None)
    if shape is None:
        got = type(array).__name__
        raise InvalidArgumentError(f"table '{table}': got {got} for {what}, want an array")
    if len(shape) != 1:
        raise InvalidArgumentError(
            f"table '{table}': {what} has shape {tuple(shape)}, want one dimension"
        )
    return int(shape[0])

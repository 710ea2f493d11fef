"""The output of a lookup that waits for others: a tensor with a shape, but no values yet."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing

from embedshard import Fleet, _core
from embedshard._deferred import DeferredLookup
from embedshard.torch._flags import raw_stream

_NO_MEMORY = (
    "this tensor is the output of a lookup with defer=True, and has no address of its own; pass "
    "its .clone(), or leave that option out"
)


def defer(
    fleet: Fleet, batch: _core.PackedBatch, values: Tensor, matrix: Tensor, save: bool
) -> tuple[Tensor, DeferredLookup]:
    """Returns what stands for `values`, of which `matrix` is a view, until they are fetched."""
    _ = fleet._client  # Raises once the fleet is closed.
    lookup = _StreamLookup(fleet._deferred, batch, matrix, save)
    fleet._deferred.add(lookup)
    return Deferred(values, lookup), lookup


class _StreamLookup(DeferredLookup):
    """Its output's memory is free from the call on, in the order of the caller's stream."""

    def __init__(self, queue: Any, batch: _core.PackedBatch, output: Tensor, save: bool) -> None:
        super().__init__(queue, batch, output, save)
        self._device = output.device
        self._stream = raw_stream(self._device)
        self.kind = self.kind, self._device

    @contextlib.contextmanager
    def writing(self, together: list[Any]) -> Iterator[None]:
        current = raw_stream(self._device)
        if any(lookup._stream != current for lookup in together):
            torch.cuda.synchronize(self._device)
        yield
        # A reader may be on any stream that had waited for the caller's, before this was queued.
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


def _plain(value: Any) -> Any:
    """Replaces deferred tensors among an operator's arguments with their values."""
    if type(value) is Deferred:
        return value._fetched()
    if type(value) in (list, tuple):
        return [_plain(item) for item in value]
    return value


def _of_values(name: str) -> Callable[..., Any]:
    """Returns a method of `Tensor` that reaches memory past PyTorch's dispatcher."""

    def method(self: "Deferred", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._twin(), name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    """Its views stay deferred. Any other operation fetches all of the connection's that wait.

    It has no memory, so that code which reaches past its methods for an address raises. What is
    computed from it is a plain tensor.
    """

    _inner: Tensor
    _lookup: DeferredLookup

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment,unused-ignore]

    @staticmethod
    def __new__(cls, values: Tensor, lookup: DeferredLookup) -> "Deferred":
        self: Deferred = Tensor._make_wrapper_subclass(  # type: ignore[attr-defined,unused-ignore]
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=values.device,
        )
        self._inner, self._lookup = values, lookup
        storage = Tensor.untyped_storage(self)
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _NO_MEMORY)
        return self

    def _fetched(self) -> Tensor:
        self._lookup.finish()
        return self._inner

    def _twin(self) -> Tensor:
        """Returns the same memory as a plain tensor, which refuses what this one should."""
        return self._fetched().detach().requires_grad_(self.requires_grad)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override,unused-ignore]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.is_view and type(args[0]) is Deferred:
            return args[0]._view(operator, _plain(args[1:]), kwargs)
        result = operator(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()})
        if torch.Tag.inplace_view in operator.tags and type(args[0]) is Deferred:
            return return_and_correct_aliasing(operator, args, kwargs, args[0])  # type: ignore[no-untyped-call,unused-ignore]
        return result

    def _view(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(self.is_inference()):  # A view is of its base's kind.
                return self._view(operator, args, kwargs)
        if not self._lookup.waiting:
            return operator(self._fetched(), *args, **kwargs)
        # In inference mode, operators come here that copy unless a view will do.
        if (result := operator.decompose(self, *args, **kwargs)) is not NotImplemented:
            return result
        views = operator(self._inner, *args, **kwargs)
        if isinstance(views, Tensor):
            return Deferred(views, self._lookup)
        return [Deferred(view, self._lookup) for view in views]

    @property  # type: ignore[misc,unused-ignore]
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined,no-any-return,unused-ignore]

    @data.setter
    def data(self, values: Tensor) -> None:
        self._fetched()
        self._inner = _plain(values).detach()
        Tensor.data.__set__(self, Deferred(self._inner, self._lookup))  # type: ignore[attr-defined,unused-ignore]

    @property
    def __cuda_array_interface__(self) -> Any:
        return self._twin().__cuda_array_interface__

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # type: ignore[no-untyped-call,unused-ignore]  # Raises.
        return copy.deepcopy(self._twin(), memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override,unused-ignore]
        return repr(self._twin())

    __array__ = _of_values("__array__")
    __dlpack__ = _of_values("__dlpack__")
    __format__ = _of_values("__format__")
    __reduce_ex__ = _of_values("__reduce_ex__")
    apply_ = _of_values("apply_")
    data_ptr = _of_values("data_ptr")
    is_shared = _of_values("is_shared")
    numpy = _of_values("numpy")
    share_memory_ = _of_values("share_memory_")
    storage = _of_values("storage")
    tolist = _of_values("tolist")
    untyped_storage = _of_values("untyped_storage")

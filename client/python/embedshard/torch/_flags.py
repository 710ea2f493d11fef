"""The one-element parameters through which PyTorch sees tables.

A flag's gradient is a *mark*. It is non-finite after an overflow, which DDP spreads to every rank.
Otherwise it is a negative number next to 0: too small to count in any norm, yet unlike the +0 that
`zero_grad(set_to_none=False)` leaves. The flag itself is not quite 0, so that a penalty on it shows
as a gradient that is larger than any sum of marks.
"""

import math
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _foreach_supported_types

from embedshard import InvalidArgumentError

LEAST_MARK = -(2.0**-70)  # Of any sum of them, unless one is float16.
_FLAG_VALUE = -(2.0**-30)
_MARKS_AT_ONCE = 256  # Making one costs a launch, which is a good part of a small step.
_MOST_SUPPLIES = 64

_supplies: dict[tuple[torch.device, torch.dtype, int], list[Tensor]] = {}  # The int is a stream.


mark_of: Callable[[Tensor], Tensor | None] = Tensor.grad.__get__  # type: ignore[union-attr]
set_mark: Callable[[Tensor, Tensor | None], None] = Tensor.grad.__set__  # type: ignore[union-attr]
_requires_grad: Any = Tensor.requires_grad


class Holder(Protocol):
    """The pending gradients that a flag stands for."""

    def gradient_for_user(self, reader: FrameType) -> Tensor | None: ...
    def note_frozen_or_thawed(self) -> None: ...


class Flag(nn.Parameter):
    """Says when it is frozen, thawed or clipped, so that a step need not ask hundreds of them."""

    holder: Callable[[], Holder | None] = staticmethod(lambda: None)

    @property  # type: ignore[override,unused-ignore]
    def grad(self) -> Any:
        if (holder := self.holder()) is None:
            return mark_of(self)
        return holder.gradient_for_user(sys._getframe(1))

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is None or value is not self.grad:  # As after `flag.grad /= 2`.
            set_mark(self, value)

    @property  # type: ignore[override,unused-ignore]
    def requires_grad(self) -> Any:
        return _requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        _requires_grad.__set__(self, value)
        if (holder := self.holder()) is not None:
            holder.note_frozen_or_thawed()

    def requires_grad_(self, requires_grad: bool = True) -> Self:  # type: ignore[override,unused-ignore]
        self.requires_grad = requires_grad
        return self

    def is_floating_point(self) -> bool:
        """An optimizer asks this as it loads each tensor of a parameter's state."""
        caller = sys._getframe(1)
        if caller.f_code.co_name == "_process_value_according_to_param_policy":
            state = caller.f_locals.get("value")
            if isinstance(state, Tensor) and state.dim() > 1 and self.requires_grad:
                raise InvalidArgumentError(
                    f"the optimizer's state has a tensor of shape {tuple(state.shape)} for a "
                    "table's flag, so it is from before offload. Load it first, and then pass that "
                    "optimizer to offload as optimizer_state"
                )
        return super().is_floating_point()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (self.data, self.requires_grad)


# Or a dense optimizer that held one would step its parameters one at a time.
_foreach_supported_types.append(Flag)


def new_flag(dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    """Returns one that is never on the meta device."""
    device = torch.device("cpu") if device.type == "meta" else device
    return Flag(torch.full((1,), _FLAG_VALUE, dtype=dtype, device=device))


def raw_stream(device: torch.device) -> int:
    """Returns the device's current stream, or 0 for the CPU."""
    return 0 if device.index is None else int(torch._C._cuda_getCurrentRawStream(device.index))


def new_mark(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns a finite mark that nothing else refers to, for use on the current stream."""
    key = device, dtype, raw_stream(device)
    try:
        return _supplies[key].pop()
    except (KeyError, IndexError):
        if len(_supplies) >= _MOST_SUPPLIES:
            _supplies.clear()
        marks = torch.full((_MARKS_AT_ONCE,), _value(dtype), device=device, dtype=dtype)
        first, *_supplies[key] = marks.unsafe_split(1)
        return first


@torch.no_grad()
def mark_again(flags: Sequence[Tensor]) -> None:
    """For gradients that may have been rounded to 0, or replaced. An overflow stays as it is."""
    if marks := [mark for mark in map(mark_of, flags) if mark is not None]:
        torch._foreach_clamp_max_(marks, [_value(mark.dtype) for mark in marks])


def is_cleared(value: float) -> bool:
    """Whether this value of a flag's gradient is no mark."""
    return value == 0 and math.copysign(1, value) > 0


def read(tensors: Sequence[Tensor]) -> list[float]:
    """Returns the elements of vectors, one after another, waiting for their device once."""
    if not tensors:
        return []
    if len(tensors) == 1 and tensors[0].numel() == 1:
        return [tensors[0].item()]  # Which copies to pinned memory, as tolist does not.
    device = tensors[0].device
    return torch.cat([t if t.device == device else t.to(device) for t in tensors]).tolist()


def _value(dtype: torch.dtype) -> float:
    return -(2.0**-24) if dtype is torch.float16 else -(2.0**-100)

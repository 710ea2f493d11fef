"""The one-element parameters through which PyTorch sees tables.

A flag's gradient is a *mark*. It is non-finite after an overflow, which DDP spreads to every rank.
Otherwise it is a negative number next to 0: too small to count in any norm, yet unlike the +0 that
`zero_grad(set_to_none=False)` leaves.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _foreach_supported_types

_MARKS_AT_ONCE = 256  # Making one costs a launch, which is a good part of a small step.
_MOST_SUPPLIES = 64

_supplies: dict[tuple[torch.device, torch.dtype, int], list[Tensor]] = {}  # The int is a stream.


def new_flag(dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    """Returns one that is never on the meta device."""
    return nn.Parameter(
        torch.zeros(1, dtype=dtype, device="cpu" if device.type == "meta" else device)
    )


class Watcher(Protocol):
    """A collection whose one flag stands in for those of its members."""

    def _member_changed(self, flag: nn.Parameter) -> None: ...
    def _has_optimizer(self) -> bool: ...


_requires_grad: Any = Tensor.requires_grad


class WatchedFlag(nn.Parameter):
    """Says when it is frozen or thawed, so that a step need not ask hundreds of them."""

    watchers: Iterable[Watcher] = ()

    @property  # type: ignore[override,unused-ignore]
    def requires_grad(self) -> Any:
        return _requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        _requires_grad.__set__(self, value)
        for watcher in self.watchers:
            watcher._member_changed(self)

    def requires_grad_(self, requires_grad: bool = True) -> Self:  # type: ignore[override,unused-ignore]
        self.requires_grad = requires_grad
        return self


# Or a dense optimizer that held one would step its parameters one at a time.
_foreach_supported_types.append(WatchedFlag)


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
    if marks := [flag.grad for flag in flags if flag.grad is not None]:
        torch._foreach_clamp_max_(marks, [_value(mark.dtype) for mark in marks])


def is_cleared(value: float) -> bool:
    """Whether this value of a flag's gradient is no mark."""
    return value == 0 and math.copysign(1, value) > 0


def read(tensors: Sequence[Tensor]) -> list[float]:
    """Returns the elements of vectors, one after another, waiting for their device once."""
    if len(tensors) <= 1:
        return tensors[0].tolist() if tensors else []
    device = tensors[0].device
    return torch.cat([t if t.device == device else t.to(device) for t in tensors]).tolist()


def _value(dtype: torch.dtype) -> float:
    return -(2.0**-24) if dtype is torch.float16 else -(2.0**-100)

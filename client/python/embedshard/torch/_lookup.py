"""One batch as one output and one autograd node: now, deferred, or from a prefetch."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from embedshard import InvalidArgumentError, SavedFeature, _core
from embedshard._deferred import DeferredLookup
from embedshard.torch._backward import accumulates, as_matrix, first_order, keep
from embedshard.torch._deferred import defer
from embedshard.torch._ignored import Source
from embedshard.torch._jagged import Layout
from embedshard.torch._misuse import check_copy
from embedshard.torch._pending import Pending


class Call(NamedTuple):
    """A module's call, whose ids have been checked and copied."""

    pending: Pending
    batch: _core.PackedBatch
    shape: tuple[int, ...]  # Of the output.
    device: torch.device
    weights: Tensor | None  # The ids', if they need a gradient.
    source: Source | None
    layout: Layout | None = None


class Prefetched:
    """A lookup that is under way, from a module's `prefetch`. Pass it to that module, once."""

    def __init__(self, module: object, finish: Callable[[], Any]) -> None:
        self._module = module
        self._rest: Callable[[], Any] | None = finish

    def _finish(self, module: object) -> Any:
        if module is not self._module:
            raise InvalidArgumentError("got a lookup that another module has prefetched")
        finish, self._rest = self._rest, None
        if finish is None:
            raise InvalidArgumentError("the prefetched lookup has been used before")
        return finish()


def output_type(pending: Pending) -> torch.dtype:
    """Returns the type in which rows are fetched. A float64 module's are converted afterwards."""
    dtype = pending.flag.dtype
    return torch.float32 if dtype is torch.float64 else dtype


def needs_gradient(weights: Tensor | None) -> bool:
    """Whether a lookup with these weights must keep its rows."""
    return weights is not None and weights.requires_grad and torch.is_grad_enabled()


def lookup(call: Call) -> Tensor:
    """Returns the output, in the type of the flag."""
    return _output_of(call, _defer if call.pending.defer else _fetch)


def prefetch(call: Call, exact: bool) -> Callable[[], Tensor]:
    """Begins the lookup, and returns what finishes it."""
    fleet, dtype = call.pending.fleet, output_type(call.pending)
    begun = fleet._client.prefetch_packed(call.batch, str(dtype).removeprefix("torch."), exact)

    def finish(call: Call, output: Tensor, save: bool) -> tuple[Tensor, SavedFeature]:
        _ = fleet._client  # Raises once the fleet is closed.
        return output, begun.finish([as_matrix(output)])[0]

    return lambda: _output_of(call, finish)


# Is given memory for the output. Returns the output and, if told to save it, what an update needs.
_Fill: TypeAlias = Callable[[Call, Tensor, bool], tuple[Tensor, Any]]


def _fetch(call: Call, output: Tensor, save: bool) -> tuple[Tensor, SavedFeature | None]:
    matrix = output if len(call.shape) == 2 else as_matrix(output)
    saved = call.pending.fleet._client.lookup_packed([call.batch], [matrix], save)
    return output, saved[0] if save else None


def _defer(call: Call, output: Tensor, save: bool) -> tuple[Tensor, DeferredLookup]:
    return defer(call.pending.fleet, call.batch, output, as_matrix(output), save)


def _allocate(call: Call) -> Tensor:
    return torch.empty(call.shape, dtype=output_type(call.pending), device=call.device)


def _output_of(call: Call, fill: _Fill) -> Tensor:
    flag = call.pending.flag
    if call.pending.copied_at is not None:
        check_copy(call.pending)
    output: Tensor
    if torch.is_grad_enabled() and (flag.requires_grad or call.weights is not None):
        output = _apply(flag, call.weights, call, fill)
    else:
        output = fill(call, _allocate(call), False)[0]
    return output.double() if flag.dtype is torch.float64 else output


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flag: Tensor, weights: Tensor | None, call: Call, fill: _Fill) -> Tensor:
        output, saved = fill(call, _allocate(call), True)
        weight_count = None if weights is None else len(weights)
        ctx.kept = call.pending, saved, call.layout, call.source, weight_count
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    @first_order
    def backward(ctx: Any, output: Tensor | None) -> tuple[Tensor | None, ...]:
        pending, saved, layout, source, weight_count = ctx.kept
        flag, mark, weights = pending.flag, None, None
        if output is not None:
            feature = saved.saved() if isinstance(saved, DeferredLookup) else saved
            gradient = as_matrix(output)
            if accumulates(ctx.next_functions[0][0]):
                mark = keep([pending], [(pending, feature, gradient, layout, source)])
                if mark.get_device() != flag.get_device():
                    mark = mark.to(flag.device)
            if weight_count is not None:
                # A packed batch may have ids that no feature reads.
                weights = gradient.new_zeros(weight_count, dtype=torch.float32)
                pending.fleet.per_sample_weight_gradients(feature, gradient, weights)
        return torch.zeros_like(flag) if mark is None else mark, weights, None, None


# Past Function.apply's own Python, which only serves torch.func, where no lookup works anyway.
_apply = super(torch.autograd.Function, _Lookup).apply  # type: ignore[misc,unused-ignore]

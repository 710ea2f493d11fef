"""What a lookup's autograd node does with its gradients."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from embedshard import Error, SavedFeature, _core
from embedshard.torch._flags import mark_again, new_mark
from embedshard.torch._ignored import Source
from embedshard.torch._jagged import Layout
from embedshard.torch._misuse import note_pass_without_step
from embedshard.torch._pending import Owner, Pending, review

Gradient: TypeAlias = tuple[Pending, SavedFeature, Tensor, Layout | None, Source | None]

_when_pass_ends: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """As `once_differentiable`, but it costs nothing unless a graph is being made."""
    careful = once_differentiable(backward)

    @functools.wraps(backward)
    def wrapper(*args: Any) -> Any:
        return careful(*args) if torch.is_grad_enabled() else backward(*args)

    return wrapper


def as_matrix(tensor: Tensor) -> Tensor:
    """Returns an output, or its gradient, with a row for each bag or id."""
    if tensor._is_zerotensor():  # Autograd gives some gradients that are all zeros no memory.
        tensor = tensor.clone()
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def accumulates(node: Any) -> bool:
    """Whether this pass writes a leaf's `.grad`, which `torch.autograd.grad` never does."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined,unused-ignore]
    except RuntimeError:  # The leaf is among the inputs of `torch.autograd.grad`.
        return False


def keep(trained: Sequence[Pending], gradients: Sequence[Gradient]) -> Tensor:
    """Leaves at least one gradient for the optimizer, and returns the mark for their flags.

    It does not wait for the device, unless older gradients are there or these are the first.
    """
    device, dtype = gradients[0][2].device, trained[0].flag.dtype
    if len(trained) > 1 and any(pending.flag.dtype is torch.float16 for pending in trained):
        dtype = torch.float16  # Its mark is the largest, and so survives any conversion.
    backward_pass = _Pass.current()
    for pending in trained:
        backward_pass.meet(pending, device)
        if dtype is torch.float16:
            pending.coarse = True
    mark, matrices = _screened(gradients, device, dtype)
    # A model that makes NaNs at padding mostly does so from its first step on.
    if first := [pending for pending in trained if pending.cleans is None]:
        suspect = not math.isfinite(mark.item())
        for pending in first:
            pending.cleans = suspect and any(_mends(g) for g in gradients if g[0] is pending)
        if suspect:
            mark, matrices = _screened(gradients, device, dtype)
    for (pending, feature, _, layout, source), matrix in zip(gradients, matrices, strict=True):
        pending.add(feature, matrix, layout, source)
    return mark


def _screened(
    gradients: Sequence[Gradient], device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    matrices = [
        source.clean(matrix) if pending.cleans and source is not None else matrix
        for pending, _, matrix, _, source in gradients
    ]
    mark = new_mark(device, torch.float32 if dtype is torch.float64 else dtype)
    _core.screen(matrices, mark)
    return mark, matrices


def _mends(gradient: Gradient) -> bool:
    _, _, matrix, _, source = gradient
    return source is not None and source.mended(matrix) is not None


class _Pass:
    """One backward pass. Only autograd refers to it, and calls it at the end."""

    __slots__ = "__weakref__", "_number", "_owners", "_pendings"

    def __init__(self, number: int) -> None:
        self._number = number
        self._owners: list[Owner] = []
        self._pendings: list[Pending] = []

    @staticmethod
    def current() -> "_Pass":
        number, running = torch._C._current_graph_task_id(), _latest[0]()
        if running is None or running._number != number:
            running = _Pass(number)
            _latest[0] = weakref.ref(running)
            _when_pass_ends(running)
        return running

    def meet(self, pending: Pending, device: torch.device) -> None:
        """Call it before this pass adds to the pending gradients."""
        owner = pending.optimizer()
        if owner is None:
            _refuse_if_hidden(pending)
            review([pending])
        elif owner not in self._owners:
            self._owners.append(owner)
            owner._before_gradients(device)
        if not pending.is_arriving():
            pending.arriving = weakref.ref(self)
            self._pendings.append(pending)
            pending.passes += 1
            if pending.passes > 1:
                note_pass_without_step(pending)
            pending.other_has_stepped = False

    def __call__(self) -> None:
        for owner in self._owners:
            owner._after_gradients()
        distributed = dist.is_available() and dist.is_initialized()
        doubtful = []
        for pending in self._pendings:
            pending.arriving = None
            if distributed or pending.flag._backward_hooks:
                doubtful.append(pending.flag)
        if doubtful:  # DDP's average can round a mark away. A callback after this one writes it.
            _when_pass_ends(lambda: mark_again(doubtful))


# A pass that goes on after one within it counts as a new one, which does no harm.
_latest: list[Callable[[], _Pass | None]] = [lambda: None]


def _refuse_if_hidden(pending: Pending) -> None:
    if any(watcher._has_optimizer() for watcher in pending.watchers):
        raise Error(
            f"table '{pending.tables[0].name}': its module was called by itself, but the optimizer "
            "knows it only through a PackedCollection, and would miss this gradient; also make it "
            "an attribute of the model, before making the optimizer"
        )

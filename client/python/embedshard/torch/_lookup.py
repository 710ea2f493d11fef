"""Any number of features as one round trip, one allocation and one autograd node."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embedshard import Feature, InvalidArgumentError, SavedFeature
from embedshard.torch._pending import Pending, drop_cleared, mark

_ALIGNMENT = 64  # Of each output, in bytes.


class Request(NamedTuple):
    """A module's call. The output has `shape`, whose last dimension is the table's."""

    pending: Pending
    feature: Feature
    shape: tuple[int, ...]


class Prefetched:
    """A lookup that is under way, from a module's `prefetch`. Pass it to that module, once."""

    def __init__(self, module: object, requests: dict[str, Request]) -> None:
        self._module = module
        self._requests = requests
        self._fetching: Callable[[], list[SavedFeature]] | None = list
        self._outputs: list[Tensor] = []
        self._stream: torch.cuda.Stream | None = None  # On which the outputs were allocated.
        if listed := list(requests.values()):
            self._outputs, matrices = _allocate(listed)
            if matrices[0].is_cuda:
                self._stream = torch.cuda.current_stream(matrices[0].device)
            fleet = listed[0].pending.table.fleet
            self._fetching = fleet.prefetch([r.feature for r in listed], matrices).finish

    def _finish(self, module: object) -> dict[str, Tensor]:
        if module is not self._module:
            raise InvalidArgumentError("got a lookup that another module has prefetched")
        finish, outputs = self._fetching, self._outputs
        if finish is None:
            raise InvalidArgumentError("the prefetched lookup has been used before")
        self._fetching, self._outputs = None, []
        if self._stream is not None:
            current = torch.cuda.current_stream(self._stream.device)
            if current != self._stream:  # Which may have used their memory, and would again.
                current.wait_stream(self._stream)
                outputs[0].record_stream(current)
        results = _outputs_of(list(self._requests.values()), lambda _: (outputs, finish()))
        return dict(zip(self._requests, results, strict=True))


# Returns the outputs and, if told to save them, the features.
_Fetch: TypeAlias = Callable[[bool], tuple[list[Tensor], list[SavedFeature]]]


def lookup(requests: Sequence[Request]) -> list[Tensor]:
    """Returns each request's output, in its flag's type and on the device of the first's ids."""

    def fetch(save: bool) -> tuple[list[Tensor], list[SavedFeature]]:
        outputs, matrices = _allocate(requests)
        fleet = requests[0].pending.table.fleet
        return outputs, fleet.lookup([request.feature for request in requests], matrices, save=save)

    return _outputs_of(requests, fetch)


def _outputs_of(requests: Sequence[Request], fetch: _Fetch) -> list[Tensor]:
    if not requests:
        return []
    pendings = list(dict.fromkeys(request.pending for request in requests))
    inputs = [pending.flag for pending in pendings]
    inputs += [w for r in requests if (w := r.feature.per_sample_weights) is not None]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        outputs = _Lookup.apply((requests, pendings, fetch), *inputs)
    else:
        outputs, _ = fetch(False)
    return [
        output.double() if request.pending.flag.dtype is torch.float64 else output
        for request, output in zip(requests, outputs, strict=True)
    ]


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when this backward pass ends, after those queued before it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _allocate(requests: Sequence[Request]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the outputs, and the same as matrices.

    They share a storage without being views: autograd forbids in-place operations on views that
    one node returns, and would give each a gradient as large as the whole.
    """
    device = requests[0].feature.ids.device
    places, size = [], 0
    for request in requests:
        dtype = request.pending.flag.dtype
        dtype = torch.float32 if dtype is torch.float64 else dtype
        places.append((dtype, size // dtype.itemsize))
        size += -(-math.prod(request.shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
    outputs = [
        torch.empty(0, dtype=dtype, device=device).set_(storage, offset, request.shape)  # type: ignore[call-overload,unused-ignore]
        for request, (dtype, offset) in zip(requests, places, strict=True)
    ]
    return outputs, [_as_matrix(output) for output in outputs]


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def _stored(gradient: Tensor) -> Tensor:
    """Autograd gives some gradients that are all zeros no memory."""
    return gradient.clone() if gradient._is_zerotensor() else gradient


def _overflow(gradients: Sequence[Tensor]) -> Tensor:
    """Returns [0], or [NaN] if a gradient is not finite, without waiting for the device."""
    parts = []
    for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):
        alike = [gradient for gradient in gradients if gradient.dtype is dtype]
        sizes = [gradient.shape[0] for gradient in alike]
        rows = alike[0].new_empty(sum(sizes))
        for gradient, out in zip(alike, rows.split_with_sizes(sizes), strict=True):
            if dtype is torch.float16:  # A sum of finite values could overflow.
                torch.linalg.vector_norm(gradient, math.inf, dim=1, out=out)
            else:
                torch.sum(gradient, dim=1, out=out)
        parts.append(rows.mul_(0).sum(0, keepdim=True))
    return sum(parts[1:], parts[0])


def _accumulates(node: Any) -> bool:
    """Whether this pass writes a leaf's `.grad`, which `torch.autograd.grad` never does."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined,unused-ignore]
    except RuntimeError:  # The leaf is among the inputs of `torch.autograd.grad`.
        return False


class _Lookup(torch.autograd.Function):
    """Its tensor inputs are the flags, then the per-sample weights of the features with any."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Sequence[Request], list[Pending], _Fetch], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        requests, ctx.pendings, fetch = call
        outputs, saved = fetch(True)
        ctx.features, ctx.weighted, constant = [], [], []
        for index, (request, feature) in enumerate(zip(requests, saved, strict=True)):
            ctx.features.append((request.pending, feature))
            weights = request.feature.per_sample_weights
            if weights is not None:
                ctx.weighted.append((index, len(weights) if weights.requires_grad else None))
            if not request.pending.flag.requires_grad and not request.feature.by_rows:
                constant.append(outputs[index])
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = [None if output is None else _as_matrix(_stored(output)) for output in outputs]
        return None, *_keep(ctx, gradients), *_weight_gradients(ctx, gradients)


def _keep(ctx: Any, gradients: list[Tensor | None]) -> list[Tensor | None]:
    """Leaves the gradients for the optimizer, and returns those of the flags."""
    nodes = zip(ctx.pendings, ctx.next_functions, strict=False)
    trained = dict.fromkeys(pending for pending, (node, _) in nodes if _accumulates(node))
    kept = [
        (pending, feature, gradient)
        for (pending, feature), gradient in zip(ctx.features, gradients, strict=True)
        if gradient is not None and pending in trained
    ]
    overflow = _overflow([gradient for *_, gradient in kept]) if kept else torch.zeros(1)
    if kept:
        for reference in dict.fromkeys(pending.owner for pending in trained):
            if reference is not None and (owner := reference()) is not None:
                owner._before_gradients(overflow.device)
        drop_cleared(list(trained))
        for pending, feature, gradient in kept:
            pending.add(feature, gradient)
        flags = [pending.flag for pending in trained]
        mark(flags)
        # DDP's average can round a mark away. It is written by a callback that is not queued yet.
        after_backward(lambda: after_backward(lambda: mark(flags)))
    # Every flag gets a gradient, so that DDP does not wait for that of an unused output.
    kinds = [(pending.flag.device, pending.flag.dtype) for pending in ctx.pendings]
    converted = {kind: overflow.to(*kind) for kind in set(kinds)}
    return [converted[kind] for kind in kinds]


def _weight_gradients(ctx: Any, gradients: list[Tensor | None]) -> list[Tensor | None]:
    results: list[Tensor | None] = []
    buffer, start = None, 0
    for index, count in ctx.weighted:
        gradient = gradients[index]
        if count is None or gradient is None:
            results.append(None)
            continue
        if buffer is None:
            size = sum(count or 0 for _, count in ctx.weighted)
            buffer = gradient.new_empty(size, dtype=torch.float32)
        pending, feature = ctx.features[index]
        result, start = buffer[start : start + count], start + count
        pending.table.fleet.per_sample_weight_gradients(feature, gradient, result)
        results.append(result)
    return results

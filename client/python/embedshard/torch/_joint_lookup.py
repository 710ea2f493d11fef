"""Separate features as one round trip, one allocation and one autograd node."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from embedshard import Feature, SavedFeature
from embedshard.torch._backward import Gradient, accumulates, as_matrix, first_order, keep
from embedshard.torch._ignored import Source
from embedshard.torch._lookup import output_type
from embedshard.torch._misuse import check_copy
from embedshard.torch._pending import Pending

_ALIGNMENT = 64  # Of each output, in bytes.


class Request(NamedTuple):
    """A module's arguments. The output has `shape`, whose last dimension is the table's."""

    pending: Pending
    feature: Feature
    shape: tuple[int, ...]
    source: Source | None = None


# Returns the outputs and, if told to save them, the features.
_Fetch: TypeAlias = Callable[[bool], tuple[list[Tensor], list[SavedFeature]]]


def lookup_all(requests: Sequence[Request]) -> list[Tensor]:
    """Returns each request's output, in its flag's type and on the device of the first's ids."""

    def fetch(save: bool) -> tuple[list[Tensor], list[SavedFeature]]:
        outputs, matrices = _allocate(requests)
        fleet = requests[0].pending.fleet
        return outputs, fleet.lookup([request.feature for request in requests], matrices, save=save)

    return _outputs_of(requests, fetch)


def prefetch_all(requests: Sequence[Request], exact: bool) -> Callable[[], list[Tensor]]:
    """Begins such a lookup, and returns what finishes it."""
    if not requests:
        return list
    outputs, matrices = _allocate(requests)
    stream = torch.cuda.current_stream(matrices[0].device) if matrices[0].is_cuda else None
    features = [request.feature for request in requests]
    begun = requests[0].pending.fleet.prefetch(features, matrices, exact=exact)

    def finish(save: bool) -> tuple[list[Tensor], list[SavedFeature]]:
        if stream is not None and (current := torch.cuda.current_stream(stream.device)) != stream:
            current.wait_stream(stream)  # Which may have used the outputs' memory, and would again.
            outputs[0].record_stream(current)
        return outputs, begun.finish()

    return lambda: _outputs_of(requests, finish)


def _outputs_of(requests: Sequence[Request], fetch: _Fetch) -> list[Tensor]:
    if not requests:
        return []
    pendings = list(dict.fromkeys(request.pending for request in requests))
    for pending in pendings:
        if pending.copied_at is not None:
            check_copy(pending)
    inputs = [pending.flag for pending in pendings]
    inputs += [w for r in requests if (w := r.feature.per_sample_weights) is not None]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        outputs = _JointLookup.apply((requests, pendings, fetch), *inputs)
    else:
        outputs, _ = fetch(False)
    return [
        output.double() if request.pending.flag.dtype is torch.float64 else output
        for request, output in zip(requests, outputs, strict=True)
    ]


def _allocate(requests: Sequence[Request]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the outputs, and the same as matrices.

    They share a storage without being views: autograd forbids in-place operations on views that
    one node returns, and would give each a gradient as large as the whole.
    """
    device = requests[0].feature.ids.device
    places, size = [], 0
    for request in requests:
        dtype = output_type(request.pending)
        places.append((dtype, size // dtype.itemsize))
        size += -(-math.prod(request.shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    storage = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
    outputs = [
        torch.empty(0, dtype=dtype, device=device).set_(storage, offset, request.shape)  # type: ignore[call-overload,unused-ignore]
        for request, (dtype, offset) in zip(requests, places, strict=True)
    ]
    return outputs, [as_matrix(output) for output in outputs]


class _JointLookup(torch.autograd.Function):
    """Its tensor inputs are the flags, then the per-sample weights of the features with any."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Sequence[Request], list[Pending], _Fetch], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        requests, ctx.pendings, fetch = call
        outputs, saved = fetch(True)
        ctx.features, ctx.weighted, constant = [], [], []
        for index, (request, feature) in enumerate(zip(requests, saved, strict=True)):
            ctx.features.append((request.pending, feature, request.source))
            weights = request.feature.per_sample_weights
            if weights is not None:
                ctx.weighted.append((index, len(weights) if weights.requires_grad else None))
            if not request.pending.flag.requires_grad and not request.feature.by_rows:
                constant.append(outputs[index])
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, *outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = [None if output is None else as_matrix(output) for output in outputs]
        return None, *_marks(ctx, gradients), *_weight_gradients(ctx, gradients)


def _marks(ctx: Any, gradients: list[Tensor | None]) -> list[Tensor]:
    """Leaves the gradients for the optimizer, and returns those of the flags."""
    nodes = zip(ctx.pendings, ctx.next_functions, strict=False)
    trained = dict.fromkeys(pending for pending, (node, _) in nodes if accumulates(node))
    kept: list[Gradient] = [
        (pending, feature, gradient, None, source)
        for (pending, feature, source), gradient in zip(ctx.features, gradients, strict=True)
        if gradient is not None and pending in trained
    ]
    mark = keep(list(trained), kept) if kept else torch.zeros(1)
    # Every flag gets a gradient, so that DDP does not wait for that of an unused output. Each has
    # memory of its own, or autograd would launch a copy for each.
    kinds = [(pending.flag.device, pending.flag.dtype) for pending in ctx.pendings]
    copies = {
        kind: iter(mark.to(*kind).repeat(kinds.count(kind)).unsafe_split(1)) for kind in set(kinds)
    }
    return [next(copies[kind]) for kind in kinds]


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
        pending, feature, _ = ctx.features[index]
        result, start = buffer[start : start + count], start + count
        pending.fleet.per_sample_weight_gradients(feature, gradient, result)
        results.append(result)
    return results

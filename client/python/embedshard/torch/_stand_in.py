"""What a flag's `.grad` is under `combine`: one number that acts as its tables' whole gradient.

Read, it is that gradient's norm, for which the update is staged. Multiplied or divided in place, it
scales the update. So PyTorch's own clipping and `GradScaler` reach the rows.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from embedshard import InvalidArgumentError
from embedshard.torch._flags import mark_of
from embedshard.torch._optimizer import Optimizer
from embedshard.torch._pending import Pending

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_SCALING = {
    "mul_",
    "div_",
    "__imul__",
    "__itruediv__",
    "__idiv__",
    "_foreach_mul_",
    "_foreach_div_",
}
_ITSELF = {"data", "detach", "detach_", "requires_grad_"}
_MAY_BE_VIEWS = {
    "view",
    "reshape",
    "flatten",
    "squeeze",
    "contiguous",
    "float",
    "to",
    "__getitem__",
}
_OF_NO_VALUE = {"size", "dim", "numel", "stride", "is_floating_point", "is_complex", "__hash__"}


class StandIns:
    """Those of one optimizer. A table that two flags share counts for the first."""

    def __init__(self, sparse: Optimizer) -> None:
        self.sparse = sparse
        self.places: dict[Pending, slice] = {}  # Among the optimizer's tables.
        self._made: dict[tuple[Pending, torch.device], Tensor] = {}
        self._norms: tuple[object, int, list[float]] = None, 0, []
        seen: set[str] = set()
        for pending in sparse._pendings:
            start = len(seen)
            seen.update(table.name for table in pending.tables)
            self.places[pending] = slice(start, len(seen))

    def gradient_of(self, pending: Pending) -> Tensor | None:
        """None if none of the optimizer's flags has a gradient."""
        if mark_of(pending.flag) is None and all(mark_of(p.flag) is None for p in self.places):
            return None
        key = pending, self.sparse._probes.device
        if key not in self._made:
            made = torch.zeros(1, dtype=torch.float32, device=key[1]).as_subclass(StandIn)
            made.source = self, pending
            self._made[key] = made
        return self._made[key]

    def factors(self, pending: Pending) -> Tensor:
        """Returns a view of those of its tables."""
        self.sparse._probes.exposed = True
        return self.sparse._probes.factors()[self.places[pending]]

    def norm(self, pending: Pending) -> Tensor:
        """Every rank must ask, or none."""
        sparse, version = self.sparse, self.factors(pending)._version
        if (
            sparse._staged is None
            or self._norms[0] is not sparse._staged
            or self._norms[1] != version
        ):
            by_name = sparse._squared_norms()
            self._norms = sparse._staged, version, [by_name.get(t, 0.0) for t in sparse._tables]
        norm = math.sqrt(sum(self._norms[2][self.places[pending]]))
        return torch.full((1,), norm, dtype=torch.float32, device=sparse._probes.device)


class StandIn(Tensor):
    """Its own memory means nothing."""

    source: tuple[StandIns, Pending]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if (func.__self__.__name__ if name == "__get__" else name) in _ITSELF:
                return args[0]
            if name == "__get__" or name in _OF_NO_VALUE:
                return func(*args, **kwargs)
            if name.endswith("_") and (not name.endswith("__") or name in _SCALING):
                return _in_place(func, args, kwargs)
            if name in ("__set__", "__setitem__", "__iadd__", "__isub__") and _among(args[0]):
                raise _refusal(args[0], "be written to")
            if _among(kwargs.get("out")):
                raise _refusal(kwargs["out"], "be written to")
            if name in _MAY_BE_VIEWS and isinstance(args[0], StandIn):
                view = func(*args, **kwargs)
                if view.data_ptr() == args[0].data_ptr():
                    view = view.as_subclass(StandIn)
                    view.source = args[0].source
                    return view
            order = kwargs.get("ord", kwargs.get("p", args[1] if len(args) > 1 else 2))
            if name.endswith("norm") and order not in (2, None, "fro"):
                raise _refusal(args[0], f"give a norm of order {order}")
            args, kwargs = _as_norms((args, kwargs))
            return func(*args, **kwargs)


def _as_norms(values: Any) -> Any:
    return tree_map_only(
        StandIn, lambda one: one.source[0].norm(one.source[1]).view(one.shape), values
    )


def _among(target: Any) -> list[StandIn]:
    targets = target if isinstance(target, list | tuple) else [target]
    return [one for one in targets if isinstance(one, StandIn)]


def _refusal(target: Any, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"table '{_among(target)[0].source[1].tables[0].name}': its gradient cannot {what}. It can "
        "be cleared, scaled in place, and clipped by its 2-norm, but not by value"
    )


def _in_place(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    name, target, (rest, kwargs) = func.__name__, args[0], _as_norms((args[1:], kwargs))
    own = [one.source for one in _among(target)]
    if not own:
        return func(target, *rest, **kwargs)
    if name in ("zero_", "_foreach_zero_"):
        stand_for: Any = lambda one: _mark(one.source[1], one).zero_()  # noqa: E731
    elif name in _SCALING or name == _UNSCALE:
        stand_for = lambda one: one.source[0].factors(one.source[1])  # noqa: E731
    else:
        raise _refusal(target, f"take {name}")
    tensors = tree_map_only(StandIn, stand_for, target)
    if name == _UNSCALE:  # An overflow shows in the marks.
        own[0][0].sparse._learn_from_overflow()
        tensors += [_mark(one.source[1], one).to(one, copy=True) for one in _among(target)]
    func(tensors, *rest, **kwargs)
    return target


def _mark(pending: Pending, like: Tensor) -> Tensor:
    mark = mark_of(pending.flag)
    return torch.zeros_like(like) if mark is None else mark

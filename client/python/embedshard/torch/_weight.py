"""A whole table as the tensor that `.weight` returns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from embedshard import Error, Feature
from embedshard.torch._joint_lookup import Request, lookup_all
from embedshard.torch._pending import Pending
from embedshard.torch._rows import upload, upload_changes

_OF_NO_VALUE = {"__get__", "size", "dim", "numel", "__len__", "__hash__", "is_floating_point"}
_OF_GRADIENTS = {"grad", "register_hook", "retain_grad", "register_post_accumulate_grad_hook"}


class _Fetched(NamedTuple):
    """What a weight and its views share."""

    pending: Pending
    rows: Tensor  # Plain and detached.
    changes: list[int]  # The count of `Pending.changes` that the rows are of.

    def check_current(self) -> None:
        if self.changes[0] != self.pending.changes():
            raise Error(
                f"table '{self.pending.tables[0].name}': this .weight was read before its rows "
                "changed; read the module's .weight again, or keep a clone() of it"
            )

    def store(self, whole: bool = False) -> None:
        self.changes[0] = -1
        self.pending.check_weight_writable()
        (upload if whole else upload_changes)(self.pending.tables[0], self.rows)
        self.pending.clock.changes += 1
        self.changes[0] = self.pending.changes()


class Weight(Tensor):
    """Writes to it, or to a view of it, reach the table. What is computed from it is plain."""

    fetched: _Fetched
    is_whole = False  # It is what the module gave, and no view or alias of that.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        weights = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Weight)]
        with torch._C.DisableTorchFunctionSubclass():
            if name not in _OF_NO_VALUE:
                for weight in weights:
                    weight.fetched.check_current()
            attribute = func.__self__.__name__ if name in ("__get__", "__set__") else name
            if args and isinstance(args[0], Weight) and args[0].is_whole:
                if attribute in _OF_GRADIENTS:
                    raise Error(
                        f"table '{args[0].fetched.pending.tables[0].name}': its .weight has no "
                        f"{attribute}, as the rows' gradients are summed on the shards"
                    )
                if name in ("__set__", "requires_grad_"):
                    return _set(func, *args, *kwargs.values())
            versions = [weight._version for weight in weights]
            result = func(*args, **kwargs)
            for weight, version in zip(weights, versions, strict=True):
                if weight._version != version:
                    weight.fetched.store()
            if name in ("numpy", "__array__"):  # Its writes would go unseen.
                result.flags.writeable = False
            return tree_map_only(Tensor, lambda tensor: _wrap_if_view(tensor, weights), result)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call,unused-ignore]


def gather(pending: Pending) -> Weight:
    """Looks up every row, on the flag's device."""
    table = pending.tables[0]
    tracked = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(tracked):  # Or writes leave no trace.
        ids = torch.arange(table.rows, device=pending.flag.device)
        (rows,) = lookup_all([Request(pending, Feature(table, ids), (table.rows, table.dim))])
        weight = _wrap(rows, _Fetched(pending, rows.detach(), [pending.changes()]))
    weight.is_whole = True
    return weight


def _wrap(tensor: Tensor, fetched: _Fetched) -> Weight:
    weight: Weight = tensor.as_subclass(Weight)  # type: ignore[assignment,unused-ignore]
    weight.fetched = fetched
    return weight


def _wrap_if_view(tensor: Tensor, weights: list[Weight]) -> Tensor:
    if type(tensor) is Tensor:
        for weight in weights:
            if torch._C._is_alias_of(tensor, weight):  # type: ignore[attr-defined,unused-ignore]
                return _wrap(tensor, weight.fetched)
    return tensor


def _set(func: Any, weight: Weight, value: Any = True) -> Any:
    attribute = func.__self__.__name__ if func.__name__ == "__set__" else "requires_grad"
    pending, rows, _ = weight.fetched
    if attribute == "requires_grad":
        pending.flag.requires_grad_(value)
    elif attribute == "data" and value.shape == rows.shape:
        rows.copy_(value.detach())
        weight.fetched.store(whole=True)
    else:
        raise Error(
            f"table '{pending.tables[0].name}': of its .weight, only requires_grad can be set, and "
            f"data of the shape {tuple(rows.shape)}"
        )
    return weight if func.__name__ == "requires_grad_" else None

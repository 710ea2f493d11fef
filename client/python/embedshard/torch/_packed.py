"""Many features as one tensor of ids, one output and one parameter."""

import collections
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from embedshard import InvalidArgumentError, _core
from embedshard.torch._collection import check_members, member
from embedshard.torch._flags import new_flag
from embedshard.torch._ignored import Part, Source
from embedshard.torch._jagged import Layout, PackedOutput, places_of, unpack
from embedshard.torch._lookup import Call, Prefetched, lookup, needs_gradient, prefetch
from embedshard.torch._modules import FlagModule, TableModule
from embedshard.torch._pending import Pending

_MOST_PLANS = 16  # One for each order of keys that has come.


class _Plan(NamedTuple):
    """All that is the same for every batch with these keys."""

    keys: list[str]
    packing: _core.Packing
    layout: Layout  # Its sizes are the tables' dims.
    width: int
    parts: list[Part] | None  # None if no part of a gradient can be ignored.


class PackedCollection(FlagModule):
    """Looks up a jagged batch as one tensor, at a cost that hardly grows with its features.

    Its one parameter, `flag`, stands for all of its tables. The members are not among its
    `modules()`; reach them by name, as in `packed["clicks"].requires_grad_(False)`.

    Args:
        modules: Each feature's `EmbeddingBag`, of any width and mode; or each one's `Embedding`,
            all of one width. Features may share one. Those of `torch.nn` will do if the model is
            offloaded before it is called.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        check_members(modules)
        _check_alike(modules)
        self._members = dict(modules)
        self._plans: list[_Plan] = []  # The latest first.
        self._held: set[str] = set()  # Members that stay frozen until `flag` is next set.
        self._modules.update(modules)  # Where `offload` finds them.
        self._adopt()

    def _adopt(self) -> None:
        """Stands in for the members, once all are on a fleet."""
        members = [m for m in self._members.values() if isinstance(m, TableModule)]
        if not self._modules or len(members) < len(self._members):
            return
        if any(m.table.fleet is not members[0].table.fleet for m in members):
            raise InvalidArgumentError("the features' tables must all come from one connection")
        self._modules.clear()
        flag = new_flag(members[0].flag.dtype, members[0].flag.device)
        flag.requires_grad_(any(m.flag.requires_grad for m in members))
        self._pending = Pending(list({m.table.name: m.table for m in members}.values()), flag)
        self._pending.read_only = any(m._pending.read_only for m in members)
        self.flag = flag
        self._watch()

    def _watch(self) -> None:
        self._pending.collection = weakref.ref(self)
        for name in self._members:
            self[name]._pending.watchers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call,unused-ignore]
        if not self._modules:
            self._watch()

    def __getitem__(self, name: str) -> TableModule:
        return member(self._members, name)

    def extra_repr(self) -> str:
        members = {} if self._modules else self._members
        return "\n".join(f"({name}): {module!r}" for name, module in members.items())

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws every table, even one that was frozen by itself."""
        super().requires_grad_(requires_grad)
        for module in self._members.values():
            module.requires_grad_(requires_grad)
        return self

    def _flag_changed(self) -> None:
        if self._pending.apart:  # FSDP sets the flag at every forward pass.
            return
        held, self._held = self._held, set()
        for name in held if self.flag.requires_grad else ():
            self[name].flag.requires_grad_(True)

    def _member_changed(self, flag: nn.Parameter) -> None:
        self._plans.clear()
        self._held = {name for name in self._held if self[name].flag is not flag}
        if self.flag.requires_grad or not flag.requires_grad:
            return
        # All were frozen through the collection's flag, and now this one alone is to train, unless
        # the whole model is being thawed and the turn of that flag is still to come.
        self.flag.requires_grad_(True)
        flags = {name: self[name].flag for name in self._members}
        held = {name for name, other in flags.items() if other is not flag and other.requires_grad}
        for name in held:
            flags[name].requires_grad_(False)
        self._held = held

    def _has_optimizer(self) -> bool:
        return self._pending.owner is not None

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if self._modules:
            return nn.Module._apply(self, fn, recurse)  # type: ignore[no-untyped-call,unused-ignore]
        for module in self._members.values() if recurse else ():
            module._apply(fn)  # type: ignore[no-untyped-call,unused-ignore]
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        held, self._held = self._held, set()  # With assign=True it sets the flag, to thaw nothing.
        try:
            super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            self._held = held

    def _take_rows(self, state_dict: Any, prefix: str, errors: list[str]) -> list[str]:
        members = ((self[name], f"{prefix}{name}.") for name in self._members)
        return [table for one, own in members for table in one._take_rows(state_dict, own, errors)]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, features: Any) -> PackedOutput:
        """Takes a `Jagged` or a `KeyedJaggedTensor` with all the names, or what `prefetch` gave."""
        if type(features) is Prefetched:
            return features._finish(self)  # type: ignore[no-any-return]
        call, layout = self._call(features)
        return PackedOutput(lookup(call), layout)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, features: Any, *, exact: bool = False) -> Prefetched:
        """Begins the lookup, as the other modules' `prefetch` does."""
        call, layout = self._call(features)
        finish = prefetch(call, bool(exact))
        return Prefetched(self, lambda: PackedOutput(finish(), layout))

    def _call(self, features: Any) -> tuple[Call, Layout]:
        keys, ids, offsets, weights = unpack(features)
        _, packing, layout, width, parts = self._plan(keys)
        if type(ids) is not Tensor:
            self._check_real(ids)
        if not isinstance(ids, Tensor) or not isinstance(offsets, Tensor):
            raise InvalidArgumentError(
                f"got {type(ids).__name__} and {type(offsets).__name__} for the batch's values and "
                "offsets, want tensors"
            )
        pending, device, pooled = self._pending, ids.device, layout.axis == 1
        if offsets.device != device:
            offsets = offsets.to(device)
        if weights is not None:
            weights = weights.to(device, torch.float32).contiguous() if pooled else None
        by_rows = needs_gradient(weights)
        batch = pending.fleet._client.pack(packing, ids, offsets, weights, by_rows)
        if not pooled:
            layout = Layout(layout.names, layout.tables, batch.id_counts(), 0)
        shape = batch.rows(), width
        source = None if parts is None else Source(ids, offsets, parts, len(keys), pooled)
        call = Call(pending, batch, shape, device, weights if by_rows else None, source, layout)
        return call, layout

    def _plan(self, keys: Sequence[str]) -> _Plan:
        if self._modules:
            self._adopt()
            for name in self._modules:
                member(self._members, name)  # Raises for one that is not on a fleet.
        keys = keys if type(keys) is list else list(keys)
        for plan in self._plans:
            if plan.keys == keys:
                return plan
        self._plans = [self._new_plan(keys.copy()), *self._plans[: _MOST_PLANS - 1]]
        return self._plans[0]

    def _new_plan(self, keys: list[str]) -> _Plan:
        names = list(self._members)
        counts = collections.Counter(keys)
        if twice := [name for name in names if counts[name] > 1]:
            raise InvalidArgumentError(f"the batch has the keys {twice} more than once")
        members = [member(self._members, name) for name in names]
        places = places_of(names, keys)
        features = [
            (m.table, place, m._pooling(), bool(m.scale_grad_by_freq), not m.flag.requires_grad)
            for m, place in zip(members, places, strict=True)
        ]
        dims, pooled = [m.table.dim for m in members], members[0]._pooling() is not None
        layout = Layout(names, [m.table.name for m in members], dims, int(pooled))
        packing = _core.make_packing(features, len(keys))
        parts = list(map(Part, places, (m.padding_idx for m in members), dims))
        may_ignore = pooled or any(part.padding_id is not None for part in parts)
        return _Plan(
            keys, packing, layout, sum(dims) if pooled else dims[0], parts if may_ignore else None
        )


def _check_alike(modules: Mapping[str, Any]) -> None:
    if not modules:
        raise InvalidArgumentError("got no features, want at least one")
    kinds = {
        name: "pooled" if hasattr(module, "mode") else f"unpooled, of width {module.embedding_dim}"
        for name, module in modules.items()
    }
    first = next(iter(kinds))
    for name, kind in kinds.items():
        if kind != kinds[first]:
            raise InvalidArgumentError(
                f"feature '{name}' is {kind}, but '{first}' is {kinds[first]}, so they cannot "
                "share an output; give each kind a PackedCollection of its own"
            )

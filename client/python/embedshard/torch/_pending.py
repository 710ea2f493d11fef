"""The gradients that wait between `backward` and `step`."""

import copy
import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from embedshard import Error, SavedFeature, Table
from embedshard.torch._flags import (
    LEAST_MARK,
    Flag,
    is_cleared,
    mark_of,
    raw_stream,
    read,
    set_mark,
)
from embedshard.torch._ignored import Source
from embedshard.torch._jagged import Layout
from embedshard.torch._misuse import note_clipping, note_penalty
from embedshard.torch._ranks import Ranks


class Owner(Protocol):
    """The optimizer that will send the gradients. A backward pass calls the last two once."""

    _independent: bool
    _ranks: Ranks

    def wait(self) -> None: ...
    def _dense_sample(self) -> list[float]: ...
    def _before_gradients(self, device: torch.device) -> None: ...
    def _after_gradients(self) -> None: ...


class Watcher(Protocol):
    """A collection whose one flag stands in for those of its members."""

    _pending: "Pending"

    def _flag_changed(self) -> None: ...
    def _member_changed(self, flag: nn.Parameter) -> None: ...
    def _has_optimizer(self) -> bool: ...


class PicklingError(Error, TypeError):
    """As a TypeError, it is what code that tries pickling things expects."""


@dataclass(slots=True)
class Clock:
    """Counts the steps and writes through a module, for it and its copies."""

    changes: int = 0


@dataclass(slots=True)
class Entry:
    """One lookup's gradient. It is written only if `owned`: nothing else can see it then."""

    feature: SavedFeature
    gradient: Tensor
    version: int
    layout: Layout | None  # If it is of a packed collection.
    source: Source | None  # If some of it may be ignored.
    stream: int  # On which it was given.
    owned: bool = False


class Pending:
    """What `backward` has left for one flag: a module's, tied modules' or a packed collection's.

    Attributes:
        watchers: The packed collections that its module is a member of.
        collection: The packed collection whose own it is.
        defer: Whether its modules' lookups wait for one another.
        arriving: The backward pass, while it lasts, that has left gradients and owes the flag one.
        cleans: Whether NaNs have come in the ignored parts of its gradients. None before the first.
        coarse: Whether its marks have been float16, and so are large.
        apart: FSDP has given the module another parameter, and `flag` is no longer the model's.
        passes: The backward passes since the last step.
        other_steps: Those of them after which another optimizer has stepped the flag.
        dense_sample: Some of the model's dense values, if there have been many such passes.
        copied_at: If it is a deep copy that nothing trains, what the clock showed then.
        recorded: The connection's restores and the tables' steps, at the latest `state_dict`.
        stand_ins: Under `combine`, what gives the flag's gradient.
    """

    def __init__(self, tables: Sequence[Table], flag: nn.Parameter) -> None:
        self.tables = tables
        self.fleet = tables[0].fleet
        self.defer = False
        self.owner: weakref.ref[Owner] | None = None
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self.collection: weakref.ref[Watcher] | None = None
        self.arriving: weakref.ref[Any] | None = None
        self.entries: dict[int, Entry] = {}  # By the identity of the feature.
        self.read_only = self.is_copy = self.coarse = self.apart = False
        self.cleans: bool | None = None
        self.passes = self.other_steps = 0
        self.other_has_stepped = False  # Since the last pass.
        self.dense_sample: list[float] | None = None
        self.clock = Clock()
        self.copied_at: int | None = None
        self.recorded: tuple[int, dict[str, int]] = 0, {}
        self.warned: set[Hashable] = set()
        self.stand_ins: weakref.ref[Any] | None = None
        self.flag: nn.Parameter
        self.set_flag(flag)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pending":
        twin = Pending(self.tables, copy.deepcopy(self.flag, memo))
        twin.defer, twin.read_only, twin.is_copy = self.defer, self.read_only, True
        twin.clock, twin.copied_at = self.clock, self.clock.changes
        return twin

    def __reduce__(self) -> Any:
        raise PicklingError(
            f"table '{self.tables[0].name}': a model on a fleet cannot be pickled; save its "
            "state_dict() or es.torch.full_state_dict(model), or first es.torch.onload(model)"
        )

    def set_flag(self, flag: nn.Parameter) -> None:
        """For one that takes the place of the old."""
        self.apart |= hasattr(flag, "device_mesh")
        if not self.apart:
            self.flag = flag
            flag.__class__ = Flag
            flag.holder = weakref.ref(self)  # type: ignore[attr-defined]
            return
        self.flag.requires_grad_(flag.requires_grad)
        # The one that FSDP gathers for a forward pass has the type to compute in.
        if flag.dtype is not self.flag.dtype and not hasattr(flag, "device_mesh"):
            set_mark(self.flag, None)
            self.flag.data = self.flag.data.to(flag.dtype)

    def optimizer(self) -> Owner | None:
        """None if it has had none, or that has gone."""
        return None if self.owner is None else self.owner()

    def gradient_for_user(self, reader: FrameType) -> Tensor | None:
        """Returns what `flag.grad` is to others than this package."""
        if self.stand_ins is not None and (stand_ins := self.stand_ins()) is not None:
            return stand_ins.gradient_of(self)  # type: ignore[no-any-return]
        if self.passes > 1 and reader.f_code.co_name in ("step", "_init_group"):
            self.other_has_stepped |= isinstance(reader.f_locals.get("self"), torch.optim.Optimizer)
        elif self.entries and reader.f_globals is vars(nn.utils.clip_grad):
            note_clipping(self)
        return mark_of(self.flag)

    def note_frozen_or_thawed(self) -> None:
        """Tells the collections that it is in, or is of."""
        if self.collection is not None and (collection := self.collection()) is not None:
            collection._flag_changed()
        for watcher in self.watchers:
            watcher._member_changed(self.flag)

    def changes(self) -> int:
        """Counts the steps and writes through its module, and through the collections it is in."""
        return self.clock.changes + sum(one._pending.clock.changes for one in self.watchers)

    def check_weight_writable(self) -> None:
        """Raises unless this process alone may replace the rows."""
        owners = [self.optimizer(), *(one._pending.optimizer() for one in self.watchers)]
        reasons = {
            "it was attached": self.read_only,
            "this module is a copy, which shares its rows": self.is_copy,
            "several ranks share it": any(o is not None and o._ranks.size > 1 for o in owners),
        }
        if reason := next(filter(reasons.get, reasons), None):
            raise Error(
                f"table '{self.tables[0].name}' cannot be written through .weight, as {reason}; "
                "set its rows before offload, or with table.write"
            )

    def is_arriving(self) -> bool:
        """False again once that pass has ended, or has failed."""
        return self.arriving is not None and self.arriving() is not None

    def add(
        self, feature: SavedFeature, gradient: Tensor, layout: Layout | None, source: Source | None
    ) -> None:
        """Keeps the gradient as it is, unless this lookup has one already."""
        entry = self.entries.get(id(feature))
        if entry is None:
            version, stream = gradient._version, raw_stream(gradient.device)
            self.entries[id(feature)] = Entry(feature, gradient, version, layout, source, stream)
        else:
            self._own(entry).add_(gradient)

    def clean(self) -> None:
        """For when a gradient is not finite. If that is only where it is ignored, this mends it."""
        for entry in self.entries.values():
            mended = None if entry.source is None else entry.source.mended(entry.gradient)
            if mended is not None and (entry.owned or entry.gradient._version == entry.version):
                entry.gradient, entry.owned, self.cleans = mended.float(), True, True

    def scale(self, factors: Mapping[str, float]) -> None:
        """Multiplies the gradients that are here now, each by its table's factor."""
        distinct = {factors[table.name] for table in self.tables}
        if distinct == {1}:
            return
        for entry in self.entries.values():
            gradient = self._own(entry)
            if entry.layout is None or len(distinct) == 1:
                gradient.mul_(factors[self.tables[0].name])
                continue
            _, tables, sizes, axis = entry.layout
            for table, part in zip(tables, gradient.split_with_sizes(sizes, axis), strict=True):
                part.mul_(factors[table])

    def check(self, entry: Entry) -> None:
        """Raises if someone has written to a gradient since it was kept."""
        if not entry.owned and entry.gradient._version != entry.version:
            raise Error(
                f"table '{self.tables[0].name}': a gradient was changed in place between "
                "backward() and step(), and it is not copied; give backward() a tensor that stays "
                "as it is"
            )

    def _own(self, entry: Entry) -> Tensor:
        if not entry.owned:
            self.check(entry)
            entry.gradient, entry.owned = entry.gradient.to(torch.float32, copy=True), True
        return entry.gradient


def review(
    pendings: Sequence[Pending], others: Sequence[Tensor] = ()
) -> tuple[bool, bool, list[float]]:
    """Drops the gradients whose flags have been cleared, and reads `others` in the same wait.

    Returns whether it has dropped any, whether the rest were finite when `backward` gave them, and
    the elements of `others`.
    """
    marked, marks, dropped = [], [], False
    for pending in pendings:
        if not pending.entries or pending.is_arriving():
            continue
        if (mark := mark_of(pending.flag)) is None:
            pending.entries.clear()
            dropped = True
        else:
            marked.append(pending)
            marks.append(mark)
    values, finite = read([*marks, *others]), True
    for pending, value in zip(marked, values, strict=False):
        if LEAST_MARK < value < 0:
            continue
        if is_cleared(value):
            pending.entries.clear()
            dropped = True
        elif not math.isfinite(value):
            finite = False
        elif value != 0 and not pending.coarse:
            note_penalty(pending)
    return dropped, finite, values[len(marks) :]

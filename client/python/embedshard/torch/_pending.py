"""The gradients that wait between `backward` and `step`."""

import copy
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from embedshard import Error, SavedFeature, Table
from embedshard.torch._flags import WatchedFlag, Watcher, is_cleared, read
from embedshard.torch._jagged import Layout


class Owner(Protocol):
    """The optimizer that will send the gradients. A backward pass calls each method once."""

    def _before_gradients(self, device: torch.device) -> None: ...
    def _after_gradients(self) -> None: ...


@dataclass(slots=True)
class Entry:
    """One lookup's gradient. It is written only if `owned`: nothing else can see it then."""

    feature: SavedFeature
    gradient: Tensor
    version: int
    layout: Layout | None  # If it is of a packed collection.
    owned: bool = False


class Pending:
    """What `backward` has left for one flag: a module's, tied modules' or a packed collection's.

    Attributes:
        defer: Whether its modules' lookups wait for one another.
        arriving: The backward pass, while it lasts, that has left gradients and owes the flag one.
    """

    def __init__(self, tables: Sequence[Table], flag: nn.Parameter) -> None:
        self.tables = tables
        self.fleet = tables[0].fleet
        self.flag = flag
        self.defer = False
        self.owner: weakref.ref[Owner] | None = None
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self.arriving: weakref.ref[Any] | None = None
        self.entries: dict[int, Entry] = {}  # By the identity of the feature.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pending":
        twin = Pending(self.tables, copy.deepcopy(self.flag, memo))
        twin.defer = self.defer
        return twin

    def set_flag(self, flag: nn.Parameter) -> None:
        """For one that takes the place of the old, and after adding to `watchers`."""
        self.flag = flag
        if self.watchers:
            flag.__class__ = WatchedFlag
            flag.watchers = self.watchers  # type: ignore[attr-defined]

    def is_arriving(self) -> bool:
        """False again once that pass has ended, or has failed."""
        return self.arriving is not None and self.arriving() is not None

    def add(self, feature: SavedFeature, gradient: Tensor, layout: Layout | None) -> None:
        """Keeps the gradient as it is, unless this lookup has one already."""
        entry = self.entries.get(id(feature))
        if entry is None:
            self.entries[id(feature)] = Entry(feature, gradient, gradient._version, layout)
        else:
            self._own(entry).add_(gradient)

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
        if (mark := pending.flag.grad) is None:
            pending.entries.clear()
            dropped = True
        else:
            marked.append(pending)
            marks.append(mark)
    values, finite = read([*marks, *others]), True
    for pending, value in zip(marked, values, strict=False):
        if not -math.inf < value < 0:
            finite &= math.isfinite(value)
            if is_cleared(value):
                pending.entries.clear()
                dropped = True
    return dropped, finite, values[len(marks) :]

"""Keeps a trainer's learning rates with tables whose optimizers are altered."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from embedshard._table import Table
from embedshard._warnings import warn

Groups: TypeAlias = Sequence[dict[str, Any]]

_rate = itemgetter("lr")


class RateWatch:
    """A table's rate that was its old optimizer's becomes its new one's. Any other stays.

    The client does the same for a step that the alter overtakes, so all ranks agree. Ask only once
    nothing that could hear of an alter is left to do before the step is sent.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._fleet = tables[0].fleet
        self._seen = self._fleet._client.redefinitions()
        self._known = self._defined()

    def _defined(self) -> list[float]:
        """Returns the rates of the tables' optimizers."""
        return [table.definition.optimizer.lr for table in self._tables]

    def follow(self, groups: Groups) -> tuple[Any, ...]:
        """Brings the tables' param groups up to date, and returns their rates."""
        if (redefinitions := self._fleet._client.redefinitions()) != self._seen:
            defined = self._defined()
            for group, old, new in zip(groups, self._known, defined, strict=True):
                group["lr"] = _followed(group["lr"], old, new)
            self._seen, self._known = redefinitions, defined
        return tuple(map(_rate, groups))

    def peek(self, groups: Groups) -> tuple[Any, ...]:
        """Returns what `follow` would, and changes nothing."""
        if self._fleet._client.redefinitions() == self._seen:
            return tuple(map(_rate, groups))
        return tuple(map(_followed, map(_rate, groups), self._known, self._defined()))


def _followed(own: Any, old: float, new: float) -> Any:
    return new if np.float32(float(own)) == np.float32(old) != np.float32(new) else own


class Shares:
    """Under `combine`, each table's rate is a share of the "lr" of its flag's param group.

    An alter changes the share, so that the group's scheduler does not put the old rate back.

    Args:
        flags: For each table, the param group of its flag.
        tables: For each table, its own param group.
    """

    def __init__(self, watch: RateWatch, flags: Groups, tables: Groups) -> None:
        self._watch, self._flags = watch, flags
        self._names = [table["table"] for table in tables]
        self._first = [
            float(table["lr"]) / flag["lr"] if flag["lr"] else 1.0
            for table, flag in zip(tables, flags, strict=True)
        ]
        self._shares = self._first

    def _rates(self) -> list[float]:
        pairs = zip(self._shares, self._flags, strict=True)
        return [share * float(flag["lr"]) for share, flag in pairs]

    def _moved(self, before: Sequence[float], after: Sequence[float]) -> list[float]:
        return [
            new / float(flag["lr"]) if new != old and flag["lr"] else share
            for share, flag, old, new in zip(self._shares, self._flags, before, after, strict=True)
        ]

    def step(self, tables: Groups, step: Callable[[], object]) -> None:
        """Calls `step` with these rates in the tables' own param groups."""
        unscheduled = list(map(_rate, tables))  # Another `combine` starts from these.
        scheduled = self._rates()
        for table, lr in zip(tables, scheduled, strict=True):
            table["lr"] = lr
        try:
            step()
        finally:
            if (used := list(map(_rate, tables))) != scheduled:
                self._shares = self._moved(scheduled, used)
                triples = zip(unscheduled, scheduled, used, strict=True)
                unscheduled = [own if new == old else new for own, old, new in triples]
            for table, lr in zip(tables, unscheduled, strict=True):
                table["lr"] = lr
        if used != scheduled:
            for name, flag, lr in zip(self._names, self._flags, used, strict=True):
                if lr and not flag["lr"]:
                    warn(f"table '{name}': it cannot keep its new rate, as its param group's is 0")

    def to_save(self) -> dict[str, float]:
        """Returns the shares by table name, or none if each is the whole of its group's rate."""
        rates = self._rates()
        shares = self._moved(rates, self._watch.peek([{"lr": lr} for lr in rates]))
        if all(len(flag["tables"]) == 1 for flag in self._flags) and set(shares) == {1}:
            return {}
        return dict(zip(self._names, shares, strict=True))

    def load(self, saved: dict[str, float]) -> None:
        """Takes what `to_save` has returned."""
        self._shares = [saved.get(*pair) for pair in zip(self._names, self._first, strict=True)]

"""Keeps a trainer's learning rates with tables whose optimizers are altered."""

from collections.abc import Iterator, Sequence

import numpy as np

from embedshard._table import Table


class RateWatch:
    """Notices when the rates of some tables of one fleet have changed."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._fleet = tables[0].fleet
        self._seen = self._fleet._client.redefinitions()
        self._rates = [table.definition.optimizer.lr for table in tables]

    def has_news(self) -> bool:
        return self._fleet._client.redefinitions() != self._seen

    def follow(self, rates: Sequence[float]) -> Iterator[tuple[int, float]]:
        """Yields the place and the new rate of each table whose old one is the trainer's.

        The client does the same for a step that the alter overtakes, so all ranks agree.
        """
        self._seen = self._fleet._client.redefinitions()
        for place, (table, own) in enumerate(zip(self._tables, rates, strict=True)):
            old, self._rates[place] = self._rates[place], table.definition.optimizer.lr
            if np.float32(own) == np.float32(old) != np.float32(self._rates[place]):
                yield place, self._rates[place]

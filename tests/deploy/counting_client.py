"""A trainer, configured by its environment alone, in which each step adds 1 to every row.

For each number that it reads, it takes that many steps and prints the rows' distinct values.
"""

import sys

import embedshard as es
import numpy as np

IDS = np.arange(64)


def main():
    with es.connect() as fleet:
        table = fleet.table(
            "counts",
            rows=len(IDS),
            dim=1,
            optimizer=es.SGD(1),
            init=es.Constant(0),
            sharding="rows",
        )
        rows = np.empty((len(IDS), 1), np.float32)
        with es.Writer(fleet, [table]) as writer:
            for line in sys.stdin:
                for _ in range(int(line)):
                    saved = fleet.lookup([es.Feature(table, IDS)], [rows], save=True)
                    writer.step(saved, [np.full_like(rows, -1)])
                print(*(f"{value:g}" for value in np.unique(table.lookup(IDS))), flush=True)


if __name__ == "__main__":
    main()

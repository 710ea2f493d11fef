"""One rank of a small job, which runs under the release's package and under today's.

It reads calls of `Trainer` from standard input, a line of JSON each, and answers each with a line.
"""

import json
import sys

import embedshard as es
import numpy as np

DIM, BAGS, BAG = 64, 512, 4  # Large enough for a shared buffer.
# Their values are always multiples of a power of two that float32 holds exactly, in any order of
# summing, so every version must give the same bits.
EXACT = {"optimizer": es.SGD(0.5), "init": es.Constant(1)}
TABLES = {
    "exact-rows": {"rows": 600, "sharding": "rows", **EXACT},
    "exact-whole": {"rows": 50, "sharding": "table", "padding_id": 3, **EXACT},
    "exact-keyed": {"capacity": 2000, "sharding": "rows", "admit_after": 2, **EXACT},
    "exact-evicting": {
        "capacity": 800,
        "sharding": "rows",
        "when_full": "evict_least_recent",
        **EXACT,
    },
    "adagrad": {"rows": 600, "sharding": "rows", "optimizer": es.RowwiseAdagrad(0.1), "seed": 7},
    "adam": {"capacity": 2000, "sharding": "rows", "optimizer": es.Adam(0.01)},
}


def batch(table, step, rank):
    random = np.random.default_rng([step, rank, table.rows])
    if table.keyed:  # A window that moves, so that old ids fall out of use.
        ids = (random.integers(0, 300, BAGS * BAG) + 40 * step - 500) * (2**40 + 1)
    else:
        ids = random.integers(0, table.rows, BAGS * BAG)
    return ids, random.integers(-2, 3, (BAGS, DIM)).astype("f")


class Trainer:
    def package(self):
        return es.__file__

    def connect(self, addresses):
        self.fleet = es.connect(addresses, credentials=es.Credentials(), cpu_threads=1)

    def open(self, writer_id, rank):
        self.tables = [self.fleet.table(name, dim=DIM, **rest) for name, rest in TABLES.items()]
        self.rank = rank
        self.writer = es.Writer(self.fleet, self.tables, id=writer_id, rank=rank, world_size=2)

    def train(self, first, end):
        """Takes these steps: plain, staged and pipelined in turn, pooled on either side."""
        offsets = np.arange(BAGS + 1) * BAG
        for step in range(first, end):
            ids, gradients = zip(*(batch(t, step, self.rank) for t in self.tables), strict=True)
            features = [
                es.Feature(table, own, offsets, "sum", by_rows=step % 2 == 0)
                for table, own in zip(self.tables, ids, strict=True)
            ]
            outputs = [np.empty((BAGS, DIM), "f") for _ in features]
            saved = self.fleet.lookup(features, outputs, save=True)
            for table, gradient, output in zip(self.tables, gradients, outputs, strict=True):
                if table.name.startswith("exact"):  # A wrong lookup then shows in the rows.
                    gradient += np.floor(output) % 3 - 1
            if step % 3 == 0:
                self.writer.step(saved, gradients)
            elif step % 3 == 1:
                self.writer.stage(saved, gradients)
                self.writer.commit(gradient_scale={"exact-rows": 2})
            else:
                self.writer.begin_step(saved, gradients)
        self.writer.wait()

    def dump(self, path):
        arrays = {}
        for name, status in self.fleet.status().items():
            table = self.fleet.table(name)
            ids = table.ids() if table.keyed else np.arange(table.rows)
            fields = table.read(ids) | {"ids": ids, "step": max(status.steps)}
            arrays |= {f"{name}.{field}": values for field, values in fields.items()}
        np.savez(path, **arrays)

    def save(self, name, incremental):
        return self.fleet.save(name, incremental=incremental).increments

    def restore(self, name):
        return self.fleet.restore(name).name

    def refresh(self):
        self.fleet.refresh()

    def checkpoints(self):
        return [checkpoint.name for checkpoint in self.fleet.checkpoints()]


if __name__ == "__main__":
    trainer = Trainer()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(trainer, method)(*arguments)), flush=True)

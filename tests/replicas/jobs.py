"""Training whose result shows a lost, repeated or stale update, on threads of this process."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import embedshard as es
import numpy as np
from cluster import DEVICE, until

RANKS = 2
ROWS = 400
BAGS = 24
IDS = np.arange(64)
ONES = np.ones((len(IDS), 4), np.float32)
RULES = {
    "plain": {"rows": ROWS, "optimizer": es.RowwiseAdagrad(0.1), "sharding": "rows"},
    "half": {"rows": ROWS, "optimizer": es.Adagrad(0.1), "dtype": "bfloat16", "padding_id": 3},
    "recent": {"capacity": 150, "optimizer": es.Adam(0.1), "when_full": "evict_least_recent"}
    | {"admit_after": 2, "sharding": "rows"},
    "frequent": {"capacity": 150, "optimizer": es.SGD(0.1), "when_full": "evict_least_frequent"}
    | {"time_to_live": 9},
    "refusing": {"capacity": 2 * ROWS, "optimizer": es.SGD(0.1), "sharding": "rows"},
    "cached": {"rows": ROWS, "optimizer": es.RowwiseAdagrad(0.1), "gpu_budget_bytes": 12_000},
}


def model_tables(fleet):
    return [fleet.table(name, dim=8, **rule) for name, rule in RULES.items()]


def contents(fleet):
    """Every bit of the model's tables."""
    found = {name: set(status.steps) for name, status in fleet.status().items() if name in RULES}
    for table in model_tables(fleet):
        ids = table.ids() if table.keyed else np.arange(ROWS)
        found[table.name, "ids"] = ids.tobytes()
        found |= {(table.name, field): rows.tobytes() for field, rows in table.read(ids).items()}
    return found


def model_step(writer, tables, rank, step):
    """Its gradients depend on the rows that it reads."""
    random = np.random.default_rng([rank, step])
    features, outputs = [], []
    for table in tables[: len(tables) - step % 3]:
        ids = random.integers(0, ROWS, 3 * BAGS) ** 2 // ROWS
        pooling = (None, "sum", "mean")[random.integers(3)]
        options = {"offsets": np.arange(0, len(ids) + 1, 3), "pooling": pooling} if pooling else {}
        if pooling == "sum" and step % 2:
            options["per_sample_weights"] = random.random(len(ids), np.float32)
        features.append(es.Feature(table, ids, **options))
        outputs.append(np.empty((BAGS if pooling else len(ids), 8), np.float32))
    saved = tables[0].fleet.lookup(features, outputs, save=True)
    gradients = [np.sin(9 * output) + random.random(output.shape, "f") - 0.5 for output in outputs]
    if step % 5:
        writer.step(saved, gradients)
        return
    norm = sum(writer.stage(saved, gradients).squared_norms.values()) ** 0.5
    writer.commit(gradient_scale={"plain": 1 / (1 + norm)})


def counter(fleet, name):
    rule, init = es.SGD(1.0), es.Constant(0)
    return fleet.table(name, rows=len(IDS), dim=4, optimizer=rule, init=init, sharding="rows")


def counts(table):
    return set(table.lookup(IDS).ravel().tolist())


class Jobs:
    """A synchronous model, and beside it counters that other kinds of writer add 1 to."""

    def __init__(self, connect, steps=None, rest=0.002):
        """With `steps`, it runs only the model, and for just that long."""
        self._connect, self._rest = connect, rest
        with connect() as fleet:
            self._shards = fleet.shard_count  # Which has decided the partitions.
        self._ids = es.new_writer_id(), es.new_writer_id()
        self._stopping = False
        self._last = steps
        self._barrier = threading.Barrier(RANKS, self._decide)
        work = [(self._model, rank) for rank in range(RANKS)]
        if steps is None:
            work += [(self._asynchronous, rank) for rank in range(RANKS)] + [(self._plain, 0)]
        self.steps = [0] * len(work)  # That each thread has had acknowledged.
        self._pool = ThreadPoolExecutor(len(work))
        self._threads = [self._pool.submit(self._run, at, *one) for at, one in enumerate(work)]

    def advance(self):
        """Returns once every thread has begun and ended another step."""
        before = list(self.steps)

        def have_advanced():
            for thread in self._threads:
                assert not thread.done() or thread.result()
            return all(now >= then + 2 for now, then in zip(self.steps, before, strict=True))

        until(have_advanced)

    def finish(self):
        self._stopping = self._last is None
        self._pool.shutdown()
        for thread in self._threads:
            thread.result()

    def abandon(self):
        self._stopping = True
        self._barrier.abort()

    def check(self, fleet):
        """Ends them, and compares the fleet with one that has not been disturbed."""
        self.finish()
        assert counts(counter(fleet, "asynchronous")) == {sum(self.steps[RANKS:-1])}
        assert counts(counter(fleet, "alone")) == {self.steps[-1]}
        with es.local_fleet(self._shards, DEVICE, cpu_threads=1) as calm:
            options = {"share_memory": False, "cpu_threads": 1}
            Jobs(lambda: es.connect(calm.addresses, **options), self.steps[0], rest=0).finish()
            own, wanted = contents(fleet), contents(calm)
        assert [key for key in wanted if own[key] != wanted[key]] == []

    def _decide(self):
        if self._stopping:
            self._last = self.steps[0]

    def _run(self, place, work, rank):
        try:
            with self._connect() as fleet:
                for _ in work(fleet, rank):
                    self.steps[place] += 1
                    time.sleep(self._rest)
        except BaseException:
            self._barrier.abort()
            raise

    def _model(self, fleet, rank):
        tables = model_tables(fleet)
        writer = es.Writer(fleet, tables, id=self._ids[0], rank=rank, world_size=RANKS, job="model")
        for step in itertools.count():
            self._barrier.wait()
            if step == self._last:
                return
            yield model_step(writer, tables, rank, step)

    def _asynchronous(self, fleet, rank):
        table = counter(fleet, "asynchronous")
        options = {"id": self._ids[1], "rank": rank, "world_size": RANKS, "job": "counting"}
        with es.Writer(fleet, [table], synchronous=False, max_staleness=2, **options) as writer:
            while not self._stopping:
                saved = fleet.lookup([es.Feature(table, IDS)], [np.empty_like(ONES)], save=True)
                yield writer.step(saved, [-ONES])

    def _plain(self, fleet, _):
        table = counter(fleet, "alone")
        for step in itertools.count():
            assert counts(table) == {step}
            if self._stopping:
                return
            yield (
                table.update(IDS, -ONES)
                if step % 4
                else table.write(IDS, weights=ONES * (step + 1))
            )

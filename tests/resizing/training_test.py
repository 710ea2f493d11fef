"""Jobs of every kind go on through resizes, and end with the bits that they would have had."""

import threading

import embedshard as es
import numpy as np
import pytest
import torch
from cluster import DEVICE
from embedshard.torch import EmbeddingBag, Jagged, Optimizer, PackedCollection
from jobs import IDS, ONES, counter, counts

TORCH_DEVICE = torch.device(DEVICE)


def owners(fleet):
    return {name: [p.shard for p in table.partitions] for name, table in fleet.layout().items()}


@pytest.mark.parametrize(
    ("sizes", "replicas"), [((1, 3, 2, 1), 1), ((3, 1, 4, 4), 1), ((2, 3, 1, 2), 2)], ids=str
)
def test_jobs_keep_their_bits_as_the_fleet_grows_and_shrinks(start, train, sizes, replicas):
    cluster, fleet = start(sizes[0], replicas)
    jobs = train(cluster.connect)
    partitions = {name: len(own) for name, own in owners(fleet).items()}
    for shards in sizes[1:]:
        planned = cluster.resize(fleet, shards)
        assert fleet.addresses == planned.addresses == cluster.addresses
        now = owners(fleet)
        assert now == {n: [p.shard for p in t.partitions] for n, t in planned.tables.items()}
        assert {shard for own in now.values() for shard in own} == set(range(shards))
        assert {name: len(own) for name, own in now.items()} == partitions
        jobs.advance()
    jobs.check(fleet)


def train_packed(fleet, way, steps, between):
    tables = [
        fleet.table(f"t{i}", rows=3000, dim=32, optimizer=es.RowwiseAdagrad(0.1)) for i in range(4)
    ]
    model = PackedCollection({t.name: EmbeddingBag(t, "sum") for t in tables})
    optimizer = Optimizer(model)
    random = torch.Generator().manual_seed(0)

    def batch():
        ids = torch.randint(3000, (4 * 512 * 3,), generator=random)
        offsets = torch.arange(0, len(ids) + 1, 3)
        return Jagged([t.name for t in tables], ids.to(TORCH_DEVICE), offsets.to(TORCH_DEVICE))

    def fetch():
        return batch() if way == "plain" else model.prefetch(batch(), exact=way == "exact")

    ahead = fetch()
    for step in range(steps):
        between(3 * step)
        output = model(ahead).values()
        ahead = fetch()
        between(3 * step + 1)
        output.sin().sum().backward()
        between(3 * step + 2)
        optimizer.step()
    return [table.read(np.arange(3000))["weights"].tobytes() for table in tables]


@pytest.mark.parametrize("in_process", [False, True])
@pytest.mark.parametrize("way", ["plain", "exact", "stale"])
def test_a_model_is_resized_at_each_point_of_its_step(stack, way, in_process):
    def local():
        return stack.enter_context(es.local_fleet(1, DEVICE, in_process=in_process, cpu_threads=1))

    wanted = train_packed(local(), way, 12, lambda _: None)
    owner = local()
    sizes = {3: 2, 6: 1, 10: 3, 13: 1, 20: 2, 23: 1, 28: 2, 29: 3}
    # The trainer has a connection of its own, so that it learns of each resize from the shards.
    trainer = stack.enter_context(es.connect(owner.addresses, cpu_threads=1))
    got = train_packed(trainer, way, 12, lambda at: at in sizes and owner.resize(shards=sizes[at]))
    assert got == wanted
    assert (trainer.shard_count, len(owner.processes)) == (3, 3 - in_process)


def hot_table(fleet, **size):
    """One that is large enough to be split."""
    return fleet.table("hot", dim=64, optimizer=es.SGD(1.0), init=es.Constant(0), **size)


@pytest.mark.parametrize("size", [{"rows": 300_000}, {"capacity": 300_000}], ids=["rows", "keys"])
@pytest.mark.parametrize("by_rows", [False, True])
def test_an_update_that_meets_a_split_is_applied_once(start, size, by_rows):
    cluster, fleet = start(1, 1)
    trainer = cluster.connect()
    table = hot_table(trainer, padding_id=7, **size)
    random = np.random.default_rng(0)
    ids = np.concatenate([[7, 7], random.integers(0, 300_000, 59_998)])
    feature = es.Feature(table, ids, np.arange(0, len(ids) + 1, 2), "sum", by_rows=by_rows)
    output = np.empty((len(ids) // 2, 64), np.float32)
    gradient = random.integers(-3, 4, output.shape).astype(np.float32)  # Whose sums are exact.
    trainer.update(trainer.lookup([feature], [output], save=True), [gradient])
    saved = [trainer.lookup([feature], [output], save=True) for _ in range(2)]
    for _ in range(8):  # Load that a split would share out.
        table.lookup(ids)

    cluster.resize(fleet, 3)
    assert len(owners(fleet)["hot"]) > 1
    assert "split" in fleet.layout()["hot"].reason
    for features in saved:  # The first is encoded for the old layout, and the second for the new.
        trainer.update(features, [gradient])

    wanted = np.zeros((300_000, 64), np.float32)
    np.subtract.at(wanted, ids, 3 * gradient.repeat(2, axis=0))
    wanted[7] = 0
    cluster.resize(fleet, 1)  # Which leaves one shard with several partitions.
    np.testing.assert_array_equal(table.read(ids)["weights"], wanted[ids])
    trainer.lookup([feature], [output])
    np.testing.assert_array_equal(output, wanted[ids].reshape(-1, 2, 64).sum(1))
    assert fleet.status()["hot"].steps == [3]


def test_a_client_that_has_slept_through_resizes_finds_the_fleet(start):
    cluster, fleet = start(3, 1)
    sleeper = cluster.connect()
    tables = [sleeper.table(f"t{i}", rows=9, dim=4, optimizer=es.SGD(1.0)) for i in range(30)]
    far = next(table for table in tables if owners(fleet)[table.name] == [2])
    before, first_addresses = far.lookup(np.arange(9)), cluster.addresses
    for shards in (1, 4, 2):
        cluster.resize(fleet, shards)

    np.testing.assert_array_equal(far.lookup(np.arange(9)), before)  # Whose shard has gone.
    assert sleeper.addresses == cluster.addresses
    for given in (first_addresses, cluster.addresses_of(1)):
        assert cluster.connect(given, connect_timeout=1).addresses == cluster.addresses


def test_a_staged_update_holds_up_the_resize_and_not_other_jobs(start):
    cluster, fleet = start(2, 1)
    slow, other = counter(cluster.connect(), "slow"), counter(cluster.connect(), "other")
    writer = es.Writer(slow.fleet, [slow])
    saved = slow.fleet.lookup([es.Feature(slow, IDS)], [np.empty_like(ONES)], save=True)
    writer.stage(saved, [-ONES])
    reports = threading.Semaphore(0)
    options = {"progress": lambda *_: reports.release()}
    resizing = threading.Thread(target=cluster.resize, args=(fleet, 3), kwargs=options)
    resizing.start()
    for _ in range(3):  # It reports again after each pause that it has given up.
        reports.acquire()
        other.update(IDS, -ONES)
    assert resizing.is_alive()
    writer.commit()
    resizing.join()
    assert (fleet.shard_count, counts(slow), counts(other)) == (3, {1}, {3})


def test_tables_are_made_and_dropped_while_the_fleet_is_resized(start):
    cluster, fleet = start(2, 1)
    other = cluster.connect()

    def resize(shards):
        other_tables = iter(range(2))

        def meddle(*_):
            for i in other_tables:
                counter(other, f"new-{shards}-{i}").update(IDS, -ONES)
                if shards == 1:
                    other.drop(f"new-3-{i}")
                return

        cluster.resize(fleet, shards, progress=meddle)

    resize(3)
    resize(1)
    assert {name: counts(fleet.table(name)) for name in fleet.tables()} == {
        "new-1-0": {1},
        "new-1-1": {1},
    }

"""Saves, restores and restarts of a fleet that is resized."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import embedshard as es
import numpy as np
import pytest
from cluster import DEVICE
from jobs import IDS, ONES, Jobs, contents, counter, counts


def trained(cluster, steps=12):
    Jobs(cluster.connect, steps, rest=0).finish()


def shape(fleet):
    return {name: [p.shard for p in table.partitions] for name, table in fleet.layout().items()}


def test_an_increment_across_a_resize_restores_every_bit(start):
    cluster, fleet = start(2, 1)
    trained(cluster)
    fleet.save("full")
    trained(cluster, 3)
    cluster.resize(fleet, 3)
    trained(cluster, 3)
    for name in ("first", "second"):
        saved = fleet.save(name, incremental=True)
        wanted, layout = contents(fleet), shape(fleet)
        trained(cluster, 2)
        fleet.restore(name)
        assert (contents(fleet), shape(fleet)) == (wanted, layout)
    assert saved.increments > 0


@pytest.mark.parametrize("shards", [1, 2, 5])
def test_its_checkpoint_is_restored_on_any_fleet(tmp_path, shards):
    rule = {"dim": 8, "optimizer": es.Adam(0.1)}
    ids = np.arange(500)
    with es.local_fleet(2, DEVICE, tmp_path) as fleet:
        tables = [
            fleet.table("auto", rows=500, **rule),
            fleet.table("rows", rows=500, sharding="rows", **rule),
            fleet.table("keys", capacity=2000, sharding="rows", **rule),
        ]
        fleet.resize(shards=3)
        for table in tables:
            table.update(ids, np.random.default_rng(0).random((500, 8), np.float32))
        wanted = {table.name: table.read(ids) for table in tables}
        fleet.save("saved")
    with es.local_fleet(shards, DEVICE, tmp_path) as fleet:
        fleet.restore("saved")
        np.testing.assert_equal({name: fleet.table(name).read(ids) for name in wanted}, wanted)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("flag", ["as first started", "as resized"])
def test_its_servers_are_restarted_under_training(start, train, replicas, flag):
    cluster, fleet = start(2, replicas)
    jobs = train(cluster.connect)
    cluster.resize(fleet, 3)
    for name in cluster.names:
        cluster.stop(name)
        cluster.start(name, shard_count=3 if flag == "as resized" else 2, may_join=True)
        fleet.wait_until_replicated()
        jobs.advance()
    jobs.check(fleet)


def test_a_shard_that_is_killed_after_a_resize_knows_its_fleet(start):
    cluster, fleet = start(2, 1)
    table = counter(fleet, "alone")
    cluster.resize(fleet, 3)
    table.update(IDS, -ONES)
    fleet.save("saved")
    for name in cluster.names:
        cluster.kill(name)
        cluster.start(name, shard_count=2, may_join=True)
        with pytest.raises(es.Error, match="restore") as error:
            table.update(IDS, -ONES)
        assert error.value.code == "DATA_LOSS"
        fleet.restore("saved")
        assert counts(table) == {1}


def test_following_a_resize_does_not_accept_a_restore(start):
    cluster, fleet = start(2, 1)
    table = counter(cluster.connect(), "alone")
    fleet.save("saved")
    table.update(IDS, -ONES)
    cluster.resize(fleet, 1)
    fleet.restore("saved")
    cluster.resize(fleet, 3)
    with pytest.raises(es.Error, match="has been restored"):
        counts(table)
    table.fleet.refresh()
    assert counts(table) == {0}


def test_saves_and_resizes_go_on_side_by_side(start, train):
    cluster, fleet = start(2, 1)
    jobs = train(cluster.connect)
    saver, names = cluster.connect(), []
    with ThreadPoolExecutor(1) as pool:
        resizing = pool.submit(lambda: [cluster.resize(fleet, shards) for shards in (3, 1, 2)])
        while not resizing.done():
            names.append(saver.save(f"s-{len(names)}", incremental=True).name)
        resizing.result()
    jobs.check(fleet)
    for name in names[:: len(names) // 8 + 1]:
        saved = fleet.restore(name)
        assert len(counts(counter(fleet, "alone"))) == 1
        assert counts(counter(fleet, "asynchronous")) == {saved.steps["asynchronous"]}


def test_no_save_has_half_of_a_write_to_several_partitions_of_one_shard(start):
    cluster, fleet = start(4, 1)
    table = counter(cluster.connect(), "alone")
    cluster.resize(fleet, 1)
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(lambda: [fleet.save(f"s-{i}").name for i in range(25)])
        for value in itertools.takewhile(lambda _: not saving.done(), itertools.count()):
            table.write(IDS, weights=ONES * value)
    for name in saving.result():
        fleet.restore(name)
        assert len(counts(counter(fleet, "alone"))) == 1


def test_a_restore_plans_for_its_fleet_and_reads_each_file_on_one_shard(tmp_path):
    with es.local_fleet(2, DEVICE, tmp_path) as fleet:
        for i in range(4):
            fleet.table(f"t{i}", rows=300_000, dim=64, optimizer=es.SGD(1))
        saved = fleet.save("saved")
    with es.local_fleet(4, DEVICE, tmp_path) as fleet:
        totals = []
        fleet.restore(progress=lambda _, total: totals.append(total))
        assert sorted(shape(fleet).values()) == [[0], [1], [2], [3]]
        assert totals[-1] == 2 * saved.bytes  # Once to verify, and once to load.

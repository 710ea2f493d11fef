"""Experiments that share a fleet do not disturb each other."""

import json
import shutil
from functools import partial

import embedshard as es
import numpy as np
import pytest
from cluster import DEVICE, primary
from jobs import IDS, ONES, counter, counts


def count_to(fleet, number, name="t"):
    table = counter(fleet, name)
    table.write(IDS, weights=ONES * number)
    return table


def test_tables_checkpoints_restores_and_resets_stay_in_their_namespace(start):
    cluster, default = start(2, 1)
    fleets = [default, cluster.connect(namespace="a"), cluster.connect(namespace="b")]
    tables = [count_to(fleet, number) for number, fleet in enumerate(fleets)]
    for step in range(3):
        fleets[1].save(f"step-{step}", keep=1)
    fleets[2].save("step-0", keep=1)
    names = [[saved.name for saved in fleet.checkpoints()] for fleet in fleets]
    assert names == [[], ["step-2"], ["step-0"]]

    for table in tables:
        table.update(IDS, -10 * ONES)
    counter(fleets[1], "later")
    fleets[1].restore()
    assert [counts(table) for table in tables] == [{10}, {1}, {12}]
    fleets[2].reset()
    assert [list(fleet.tables()) for fleet in fleets] == [["t"], ["t"], []]
    default.drop("t")
    assert counts(tables[1]) == {1}
    with pytest.raises(es.Error, match="no checkpoint is named 'step-2'"):
        default.restore("step-2")


@pytest.mark.parametrize("training", [None, "trains"])
def test_saves_and_restores_disturb_no_other_namespace_s_trainers(start, train, training):
    cluster, _ = start(2, 1)
    jobs = train(partial(cluster.connect, namespace=training))
    other = cluster.connect(namespace=None if training else "other")
    for number in range(3):
        table = count_to(other, number, "alone")
        with es.Writer(other, [table], job="model"):  # The names are those of the trainers'.
            other.save("saved", incremental=True)
        table.alter(optimizer=es.SGD(number + 2))
        jobs.advance()
        with pytest.warns(es.EmbedshardWarning, match="optimizer.lr from"):
            other.restore("saved")
        jobs.advance()
    other.reset()
    jobs.advance()
    jobs.check(cluster.connect(namespace=training))


def test_a_restore_does_not_wait_for_another_namespace_s_save(start):
    cluster, fleet = start(2, 1)
    other = cluster.connect(namespace="other")
    count_to(fleet, 1)
    table = count_to(other, 2)
    other.save("saved")

    def meanwhile(*_):
        table.update(IDS, ONES)
        other.restore()

    fleet.save("saved", progress=meanwhile)
    assert (counts(table), counts(counter(fleet, "t"))) == ({2}, {1})


def test_a_restore_of_some_tables_leaves_the_others_alone(start):
    cluster, fleet = start(2, 1)
    first, second = count_to(fleet, 1, "first"), count_to(fleet, 2, "second")
    fleet.save("saved")
    third = count_to(fleet, 3, "third")
    for table in (first, second):
        table.update(IDS, -10 * ONES)
    with pytest.raises(es.Error, match="table 'third': checkpoint 'saved' does not have it"):
        fleet.restore("saved", tables=["first", "third"])
    for tables, message in [([], "at least one"), ("first", "a list of names")]:
        with pytest.raises(es.InvalidArgumentError, match=message):
            fleet.restore("saved", tables=tables)
    assert counts(first) == {11}

    assert list(fleet.restore("saved", tables=["first"]).steps) == ["first"]
    assert [counts(table) for table in (first, second, third)] == [{1}, {12}, {3}]
    fleet.save("next", incremental=True)
    fleet.reset()
    fleet.restore("next")
    assert [counts(counter(fleet, name)) for name in fleet.tables()] == [{1}, {12}, {3}]

    cluster.kill((1, 0))
    cluster.start((1, 0))
    with pytest.raises(es.Error, match="restoring those tables is not enough"):
        fleet.restore("next", tables=["first"])


def test_after_a_crash_each_namespace_is_restored_by_itself_and_outlasts_restarts(start):
    cluster, default = start(2, 1)
    first, second, done = (cluster.connect(namespace=name) for name in ("a", "b", "done"))
    for number, fleet in enumerate((first, second, done)):
        count_to(fleet, number)
        fleet.save(f"saved-{number}")
    done.reset()
    cluster.kill((1, 0))
    cluster.start((1, 0))
    assert cluster.metric((1, 0), "needs_restore") == 1
    assert cluster.connect().tables() == {}

    first.restore()
    table = counter(first, "t")
    with es.Writer(first, [table]) as writer:
        for _ in range(2):
            saved = first.lookup([es.Feature(table, IDS)], [np.empty_like(ONES)], save=True)
            writer.step(saved, [-ONES])
            cluster.stop(*cluster.names)
            cluster.start()
    assert counts(table) == {2}
    with pytest.raises(es.Error, match="restore checkpoint 'saved-1'"):
        second.tables()
    with pytest.raises(es.Error, match="in namespace 'b', the shard needs a restore"):
        cluster.connect().resize()
    second.restore()
    assert counts(counter(second, "t")) == {1}
    assert cluster.metric((1, 0), "needs_restore") == 0
    default.close()


def test_all_namespaces_follow_a_resize_and_a_failover(start, train):
    cluster, fleet = start(2, 2)
    jobs = train(partial(cluster.connect, namespace="trains"))
    restored = cluster.connect(namespace="restored")
    table = count_to(restored, 5)
    restored.save("saved")
    restored.restore()
    count_to(fleet, 6)
    plan = fleet.resize(dry_run=True)
    assert {"t", "restored/t", "trains/plain"} <= set(plan.tables)
    cluster.resize(fleet, 3)
    for shard in (0, 2):
        fleet.wait_until_replicated()
        victim = primary(fleet, shard)
        cluster.kill(victim)
        jobs.advance()
        cluster.start(victim)
    fleet.wait_until_replicated()
    fleet.switchover(0)
    assert (counts(table), counts(counter(fleet, "t"))) == ({5}, {6})
    restored.save("again")
    jobs.advance()
    jobs.check(cluster.connect(namespace="trains"))


def test_status_and_the_metrics_show_each_namespace_s_memory(start):
    cluster, fleet = start(1, 1)
    counter(fleet, "t")
    other = cluster.connect(namespace="exp-1.a")
    other.table("t", rows=100_000, dim=8, optimizer=es.SGD())
    wanted = {"": fleet.status()["t"].memory_bytes, "exp-1.a": other.status()["t"].memory_bytes}
    (shard,) = json.loads(cluster.cli("status", "--json").stdout)["shards"]
    assert {own["name"]: own["table_bytes"] for own in shard["namespaces"]} == wanted
    assert "exp-1.a" in cluster.cli("status").stdout
    assert "100000" in cluster.cli("tables", "--namespace=exp-1.a").stdout
    name = 'namespace_memory_bytes{training_namespace="exp-1.a"}'
    assert cluster.metric((0, 0), name) == wanted["exp-1.a"]


def test_a_checkpoint_can_be_copied_to_another_namespace(tmp_path):
    with es.local_fleet(1, DEVICE, tmp_path, in_process=True, namespace="a") as fleet:
        table = count_to(fleet, 1)
        fleet.save("saved")
        shutil.copytree(tmp_path / "namespaces/a", tmp_path / "namespaces/b")
        copy = es.connect(fleet.addresses, namespace="b")
        copy.restore("saved")
        counter(copy, "t").update(IDS, -ONES)
        assert (counts(table), counts(counter(copy, "t"))) == ({1}, {2})


@pytest.mark.parametrize("name", ["*", "../up", "a b", "é", "x" * 129, 3])
def test_a_bad_name_is_refused(name):
    with pytest.raises(es.InvalidArgumentError, match="namespace"):
        es.connect("127.0.0.1:1", namespace=name)


def test_experiments_that_began_from_one_checkpoint_are_resized_apart(tmp_path):
    with es.local_fleet(2, DEVICE, tmp_path) as fleet:
        first, second = (es.connect(fleet.addresses, namespace=name) for name in "ab")
        table = first.table("t", capacity=9000, dim=1, optimizer=es.SGD(1), init=es.Constant(0))
        table.update([1], [[-1.0]])
        first.save("start")
        shutil.copytree(tmp_path / "namespaces/a", tmp_path / "namespaces/b", dirs_exist_ok=True)
        second.restore("start")
        table.update([1], [[-1.0]])
        fleet.resize(shards=3)
        assert [own.table("t").lookup([1]).item() for own in (first, second)] == [2, 1]

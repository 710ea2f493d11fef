"""Stopping every copy, saves and restores, and turning replicas on and off."""

import shutil

import embedshard as es
import pytest
from cluster import DEVICE, primary, until
from jobs import IDS, ONES, contents, counter, counts

ALONE = {"peers": "", "replica_index": 0}


def counted(fleet):
    table = counter(fleet, "t")
    table.update(IDS, -ONES)
    return table


@pytest.mark.parametrize("replicas", [2, 3])
def test_training_outlasts_a_stop_of_all_copies_at_once(start, train, replicas):
    cluster, fleet = start(1, replicas)
    jobs = train(cluster.connect)
    for _ in range(5):
        cluster.stop(*cluster.names)
        cluster.start()
        fleet.wait_until_replicated()
        jobs.advance()
    jobs.check(fleet)


def test_the_copy_that_stopped_last_is_waited_for(start):
    cluster, fleet = start()
    table = counted(fleet)
    cluster.stop((0, 0))
    table.update(IDS, -ONES)
    cluster.stop((0, 1))
    cluster.start((0, 0))
    until(lambda: "waits for copy 1" in fleet.copies()[0][0].problem)
    cluster.start((0, 1))
    assert counts(table) == {2}


def test_copies_that_stop_without_an_arbiter_keep_their_rows(start):
    cluster, fleet = start(failover_timeout="200ms")
    table = counted(fleet)
    (cluster.directory / "arbiter").rename(cluster.directory / "away")
    table.update(IDS, -ONES)  # Steps do not need it.
    cluster.stop(*cluster.names)
    (cluster.directory / "away").rename(cluster.directory / "arbiter")
    cluster.start((0, 1))
    table.update(IDS, -ONES)
    cluster.start((0, 0))  # Its own state is out of date by now.
    fleet.wait_until_replicated()
    cluster.kill((0, 1))
    assert counts(table) == {3}


def test_the_loss_of_every_copy_is_data_loss_until_a_restore(start):
    cluster, fleet = start()
    table = counted(fleet)
    fleet.save("one")
    table.update(IDS, -ONES)
    cluster.kill(*cluster.names)
    cluster.start()
    fleet.wait_until_replicated()
    for _ in range(2):  # The backup knows of the loss too.
        with pytest.raises(es.Error, match="restore checkpoint 'one'") as raised:
            counts(table)
        assert raised.value.code == "DATA_LOSS"
        fleet.switchover(0)
    fleet.restore()
    cluster.kill(primary(fleet))
    assert counts(counter(fleet, "t")) == {1}


def test_backups_follow_a_restore_and_save_after_a_failover(start, train):
    cluster, fleet = start(2, 2)
    train(cluster.connect).finish()
    fleet.save("a")
    saved = contents(fleet)
    counted(fleet)
    fleet.drop("recent")
    fleet.restore("a")
    assert "t" not in fleet.status()
    cluster.kill((0, 0), (1, 0))
    assert contents(fleet) == saved
    assert fleet.save("b", incremental=True).increments == 0
    cluster.start()
    fleet.restore("b")
    assert contents(fleet) == saved


@pytest.mark.parametrize("call", ["save", "restore"])
def test_a_save_or_a_restore_starts_again_after_a_failover(start, call):
    cluster, fleet = start(2, 2)
    table = counted(fleet)
    fleet.save("a")
    table.update(IDS, -ONES)

    def kill_once(*_):
        if cluster.running((0, 0)):
            cluster.kill((0, 0))

    getattr(fleet, call)("a", progress=kill_once)
    assert not cluster.running((0, 0))
    fleet.verify()
    assert counts(counter(fleet, "t")) == {2 if call == "save" else 1}
    assert fleet.checkpoints()[-1].steps == {"t": 2 if call == "save" else 1}


def test_replicas_can_be_turned_on_and_off_again(make):
    cluster = make()
    cluster.start((0, 0), **ALONE)
    table = counted(cluster.connect(cluster.address((0, 0))))
    cluster.stop((0, 0))
    cluster.start()
    cluster.connect().wait_until_replicated()
    table.update(IDS, -ONES)
    cluster.stop((0, 1))
    cluster.stop((0, 0))
    cluster.start((0, 0), **ALONE)
    table.update(IDS, -ONES)
    cluster.stop((0, 0))

    cluster.start((0, 0))  # The old record does not know the rows that it has now.
    assert cluster.processes[0, 0].wait(60) == 1
    assert "delete that record" in cluster.log((0, 0))
    shutil.rmtree(cluster.directory / "arbiter")
    cluster.start()
    assert counts(table) == {3}


def test_a_deleted_record_does_not_cost_the_rows_that_a_copy_has_saved(start):
    cluster, fleet = start()
    table = counted(fleet)
    cluster.stop((0, 0))
    cluster.stop((0, 1))
    shutil.rmtree(cluster.directory / "arbiter")
    cluster.start((0, 0))
    until(lambda: "waits for copy 1" in fleet.copies()[0][0].problem)
    cluster.start((0, 1))
    assert counts(table) == {1}


def test_a_start_with_another_shard_count_loses_nothing(tmp_path):
    def local(shards, replicas):
        return es.local_fleet(shards, DEVICE, tmp_path, replicas=replicas, cpu_threads=1)

    with local(1, 3) as fleet:
        counted(fleet)
        fleet.save("a")
        counted(fleet)
        fleet.switchover(0)
    with local(2, 2) as fleet:
        until(lambda: "until it has been restored" in fleet.copies()[0][0].problem)
    with local(1, 2) as fleet:
        assert counts(counter(fleet, "t")) == {2}
    with local(2, 2) as fleet:
        fleet.restore("a")
        fleet.wait_until_replicated()
        fleet.primary(0).kill()
        assert counts(counter(fleet, "t")) == {1}


def test_a_primary_that_stops_keeps_the_rows_that_its_backup_cannot_take(make):
    cluster = make()
    cluster.start((0, 0))
    cluster.start((0, 1), max_tables=1)
    fleet = cluster.connect()
    fleet.wait_until_replicated()
    # The backup holds the next table's entry while it is still busy with this one.
    fleet.table("slow", rows=2_000_000, dim=32, optimizer=es.SGD(1.0))
    table = counted(fleet)
    cluster.stop((0, 0))
    cluster.start()
    assert counts(table) == {1}

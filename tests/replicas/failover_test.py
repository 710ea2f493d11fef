"""Training goes on, with the same bits, whichever copy is lost."""

import json

import embedshard as es
import numpy as np
import pytest
from cluster import DEVICE, primary, small_volume, until
from jobs import IDS, ONES, counter, counts
from soak import soak


@pytest.mark.parametrize("how", ["kill", "stop", "freeze", "isolate"])
@pytest.mark.parametrize("role", ["primary", "backup"])
def test_training_outlasts_the_loss_of_each_copy_in_turn(start, train, role, how):
    cluster, fleet = start(2, 2, proxied=True)
    jobs = train(cluster.connect)
    for shard in (0, 1, 0):
        lost = cluster.listed(shard)[role == "backup"]
        getattr(cluster, how)(lost)
        jobs.advance()
        assert lost not in cluster.listed(shard)
        cluster.thaw(lost)
        cluster.network.heal()
        cluster.start()
        fleet.wait_until_replicated()
    for shard in (0, 1):  # The copies that have been filled are the ones that are compared.
        fleet.switchover(shard)
    jobs.advance()
    jobs.check(fleet)


def test_three_copies_outlast_two_losses_with_no_fill_between(start, train):
    cluster, fleet = start(1, 3)
    jobs = train(cluster.connect)
    for _ in range(4):
        for _ in range(2):
            cluster.kill(primary(fleet))
        jobs.advance()
        cluster.start()
        fleet.wait_until_replicated()
    jobs.check(fleet)


def test_a_new_copy_is_not_listed_while_it_could_not_bring_a_backup_up_to_date(start):
    cluster, fleet = start(1, 3, failover_timeout="1m")
    cluster.kill((0, 2))
    until(lambda: len(cluster.listed(0)) == 2)
    cluster.freeze((0, 1))  # It lacks the entry that marks the cut.
    cluster.start()
    until(lambda: fleet.copies()[0][2].role != "waiting")
    assert fleet.copies()[0][2].role == "filling"  # Each look waits long for the frozen copy.
    cluster.thaw((0, 1))
    fleet.wait_until_replicated()


@pytest.mark.parametrize("replicas", [2, 3])
def test_a_switchover_keeps_every_copy_in_step(start, train, replicas):
    cluster, fleet = start(1, replicas)
    jobs = train(cluster.connect)
    filled = [cluster.log(name).count("fills copy") for name in cluster.names]
    for _ in range(10):
        before = primary(fleet)
        fleet.switchover(0)
        assert primary(fleet) != before
        jobs.advance()
    jobs.check(fleet)
    assert [cluster.log(name).count("fills copy") for name in cluster.names] == filled


def test_a_primary_that_has_been_replaced_answers_no_lookup(start):
    cluster, fleet = start(proxied=True, failover_timeout="300ms")
    table = counter(fleet, "t")
    stale = counter(cluster.connect(cluster.address((0, 0)), retry_timeout=0, timeout=2), "t")
    cluster.freeze((0, 0))
    cluster.isolate((0, 0))
    table.update(IDS, -ONES)
    (cluster.directory / "arbiter").rename(cluster.directory / "gone")  # So it cannot find out.
    cluster.thaw((0, 0))
    with pytest.raises(es.Error) as raised:
        counts(stale)
    assert raised.value.code == "DEADLINE_EXCEEDED"
    assert counts(table) == {1}


def test_a_backup_that_has_fallen_behind_never_takes_over(start):
    cluster, fleet = start(failover_timeout="300ms")
    table = counter(fleet, "t")
    cluster.freeze((0, 1))
    table.update(IDS, -ONES)
    cluster.kill((0, 0))
    cluster.thaw((0, 1))
    until(lambda: "waits for copy 0" in fleet.copies()[0][1].problem)
    assert fleet.copies()[0][1].role == "waiting"
    cluster.start()
    with pytest.raises(es.Error, match="needs a restore") as raised:
        counts(table)
    assert raised.value.code == "DATA_LOSS"


def test_a_full_volume_does_not_stop_failovers(start, tmp_path, stack):
    volume = stack.enter_context(small_volume(tmp_path / "volume", 2))
    if volume is None:
        pytest.skip("needs user namespaces")
    cluster, fleet = start(volume=volume)
    table = counter(fleet, "t")
    for step in range(1, 5):
        cluster.fill_volume()
        cluster.kill(primary(fleet))
        table.update(IDS, -ONES)
        assert counts(table) == {step}
        cluster.start()
        fleet.wait_until_replicated()


def test_a_large_table_is_filled_in_many_chunks_while_it_changes(start):
    cluster, fleet = start()
    rule = {"dim": 64, "optimizer": es.SGD(1.0), "init": es.Constant(0)}
    tables = [fleet.table("a", rows=300_000, **rule), fleet.table("k", capacity=300_000, **rule)]
    wanted, random = np.ones(300_000, np.float32), np.random.default_rng(1)
    for table in tables:
        table.write(np.arange(len(wanted)), weights=np.ones((len(wanted), 64), np.float32))
    cluster.kill((0, 1))
    cluster.start()
    while not fleet.copies()[0][1].in_step:
        ids = random.choice(len(wanted), 2000, replace=False)
        wanted[ids] += 1
        for table in tables:
            table.update(ids, -np.ones((len(ids), 64), np.float32))
    cluster.kill((0, 0))
    assert wanted.max() > 1
    for table in tables:
        assert (table.lookup(np.arange(len(wanted))) == wanted[:, None]).all()


def test_a_copy_that_cannot_follow_is_dropped_loudly(make):
    cluster = make()
    cluster.start((0, 0))
    cluster.start((0, 1), max_tables=1)
    fleet = cluster.connect()
    fleet.wait_until_replicated()
    tables = [counter(fleet, "a"), counter(fleet, "b")]
    until(lambda: cluster.metric((0, 1), "replica_divergences_total") > 1)
    assert "--max_tables" in cluster.log((0, 1))
    tables[1].update(IDS, -ONES)
    fleet.drop("a")
    fleet.wait_until_replicated()
    cluster.kill((0, 0))
    assert counts(tables[1]) == {1}


def test_status_and_the_metrics_show_roles_terms_and_a_missing_spare(start):
    cluster, fleet = start()
    assert cluster.cli("switchover", "0").returncode == 0
    fleet.wait_until_replicated()
    (shard,) = json.loads(cluster.cli("status", "--json").stdout)["shards"]
    assert shard["spares"] == 1
    assert [(c["role"], c["term"]) for c in shard["copies"]] == [("backup", 2), ("primary", 2)]
    metrics = ['role{role="primary"}', "term", "backups", "takeovers_total", "lag_entries"]
    assert [cluster.metric((0, 1), f"replica_{name}") for name in metrics] == [1, 2, 1, 1, 0]

    cluster.stop((0, 0))
    status = cluster.cli("status")
    assert (status.returncode, "has no spare" in status.stdout) == (0, True)
    until(lambda: cluster.metric((0, 1), "replica_backups") == 0)
    assert "no backup is in step" in cluster.cli("switchover", "0").stderr
    assert "want 0 to 0" in cluster.cli("switchover", "1").stderr
    with pytest.raises(es.Error, match=f"{cluster.address((0, 0))} does not answer"):
        fleet.wait_until_replicated(0.1)


def test_a_local_fleet_has_replicas_and_starts_them_again():
    with es.local_fleet(2, DEVICE, replicas=2, cpu_threads=1) as fleet:
        table = fleet.table("t", rows=9000, dim=32, optimizer=es.SGD(1.0), init=es.Constant(0))
        ids = np.arange(9000)  # Enough to go through shared memory.
        for step in range(1, 5):
            fleet.primary(step % 2).kill()
            table.update(ids, -np.ones((9000, 32), np.float32))
            assert (table.lookup(ids) == step).all()
            fleet.respawn()
            fleet.wait_until_replicated()
        assert [process.poll() for process in fleet.processes] == [None] * 4
    assert [process.poll() for process in fleet.processes] == [0] * 4


@pytest.mark.parametrize(("shards", "replicas"), [(2, 2), (1, 3)])
def test_a_short_soak(tmp_path, shards, replicas):
    result = soak(tmp_path, 40, seed=replicas, shards=shards, replicas=replicas, timeout=0.4)
    assert min(result["steps"]) > 40

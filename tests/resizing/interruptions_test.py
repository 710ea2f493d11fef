"""A resize that is cut short leaves the old layout or the new, and can be run again."""

import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import embedshard as es
import pytest
from cluster import PATIENCE, primary, until
from embedshard._programs import find
from jobs import IDS, ONES, counter, counts


class StopError(Exception):
    pass


def test_an_exception_in_the_progress_function_leaves_the_old_layout(start, train):
    cluster, fleet = start(2, 1)
    jobs = train(cluster.connect)

    def stop(*_):
        raise StopError

    with pytest.raises(StopError):
        fleet.resize(addresses=cluster.grow(3), progress=stop)
    jobs.advance()
    cluster.resize(fleet, 3)
    jobs.advance()
    jobs.check(fleet)


def test_a_shard_that_is_joining_is_not_taken_for_one_of_another_fleet(start, train):
    cluster, fleet = start(2, 1)
    jobs = train(cluster.connect)
    other, addresses = cluster.connect(retry_timeout=1), cluster.grow(3)

    def plan_again(*_):
        with pytest.raises(es.Error, match="is being resized"):  # It has waited for that to end.
            other.resize(addresses=addresses, dry_run=True)
        raise StopError

    with pytest.raises(StopError):
        fleet.resize(addresses=addresses, progress=plan_again)
    jobs.check(fleet)


def test_its_client_is_killed_at_any_moment(start, train):
    cluster, fleet = start(2, 1)
    jobs = train(cluster.connect)
    chance = random.Random(1)
    for shards in (3, 1, 2):
        command = [find("embedshard"), "resize", f"--addresses={fleet.addresses}"]
        with subprocess.Popen([*command, f"--to={cluster.grow(shards)}"]) as client:
            until(lambda: cluster.metric((0, 0), "resizing") or client.poll() is not None)
            time.sleep(chance.uniform(0, 0.02))
            client.kill()
        jobs.advance()
        cluster.resize(fleet, shards)
    jobs.check(fleet)


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_primary_is_killed_while_rows_move(start, train, victim):
    cluster, fleet = start(2, 2)
    jobs = train(cluster.connect)
    addresses = cluster.grow(3)
    until(lambda: len(cluster.listed(2)) == 2 if cluster.has_record(2) else False)
    victims = [cluster.listed(victim)[0]]
    fleet.resize(addresses=addresses, progress=lambda *_: victims and cluster.kill(victims.pop()))
    assert (victims, fleet.shard_count) == ([], 3)
    cluster.start()
    fleet.wait_until_replicated(PATIENCE)
    for shard in range(3):  # The backups have the new layout too.
        cluster.kill(primary(fleet, shard))
        jobs.advance()
    jobs.check(fleet)


def test_a_shard_that_was_to_join_is_killed(start, train):
    cluster, fleet = start(2, 1)
    jobs = train(cluster.connect)
    impatient = cluster.connect(retry_timeout=1, connect_timeout=1)
    addresses = cluster.grow(3)
    with pytest.raises(es.Error, match=cluster.address((2, 0))):
        impatient.resize(addresses=addresses, progress=lambda *_: cluster.kill((2, 0)))
    jobs.advance()
    assert cluster.connect(cluster.addresses_of(2)).shard_count == 2
    cluster.start()
    fleet.resize(addresses=addresses)
    jobs.advance()
    jobs.check(fleet)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_shard_is_restarted_while_rows_move(start, train, victim):
    cluster, fleet = start(2, 1)
    jobs = train(cluster.connect)
    victims = [(victim, 0)]

    def restart(*_):
        if victims:
            cluster.stop(victims[0])
            cluster.start(victims.pop(), shard_count=2)

    cluster.resize(fleet, 3, progress=restart)
    jobs.advance()
    jobs.check(fleet)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_shard_with_no_other_copy_is_killed_and_the_loss_is_told(start, victim):
    cluster, fleet = start(2, 1)
    table = counter(fleet, "alone")
    table.update(IDS, -ONES)
    fleet.save("before")
    victims = [(victim, 0)]

    def crash(*_):
        if victims:
            cluster.kill(victims[0])
            cluster.start(victims.pop(), shard_count=2)

    with pytest.raises(es.Error) as error:
        fleet.resize(addresses=cluster.grow(3), progress=crash)
    assert error.value.code == "DATA_LOSS"
    fleet.restore("before")
    cluster.resize(fleet, 3)
    assert counts(table) == {1}


def test_two_clients_resize_at_once(start, train):
    cluster, fleet = start(2, 1)
    jobs = train(cluster.connect)
    clients = [cluster.connect() for _ in range(2)]
    addresses = cluster.grow(4)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda own: own.resize(addresses=addresses), clients))
    assert [result.addresses for result in results] == [addresses] * 2
    jobs.advance()
    jobs.check(fleet)

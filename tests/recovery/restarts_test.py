"""What a shard keeps, and what it admits to having lost, when its process is disturbed."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import embedshard as es
import pytest
from safetensors.numpy import load_file
from shards import PATIENCE, ROWS, count, counter, counts, until


def assert_lost(call):
    with pytest.raises(es.Error, match="older copy") as caught:
        call()
    assert caught.value.code == "DATA_LOSS"


def roll_back(shards, indices, folder, aside, between):
    """Starts shards from a copy of `folder` that was made before `between`."""
    for index in indices:
        shards.stop(index)
    shutil.copytree(folder, aside)
    for index in indices:
        shards.start(index)
    between()
    for index in indices:
        shards.stop(index)
    shutil.rmtree(folder)
    shutil.copytree(aside, folder)
    for index in indices:
        shards.start(index)


def test_an_older_copy_of_a_shards_folder_serves_no_client(shards, tmp_path):
    fleet = shards.connect()
    table = counter(fleet)
    fleet.save("start")
    roll_back(shards, [1], shards.directory / "shards/1", tmp_path / "copy", lambda: count(table))
    for _ in range(2):
        assert_lost(lambda: counts(table))
        assert_lost(lambda: counter(shards.connect()))
        assert "older copy" in shards.complaint()
        shards.restart(1)
    fleet.restore()
    assert counts(table) == {0}


def test_an_older_copy_of_the_whole_volume_is_told_by_a_client_that_saw_later(shards, tmp_path):
    fleet = shards.connect()
    table = counter(fleet)
    fleet.save("start")
    roll_back(shards, [0, 1], shards.directory, tmp_path / "copy", lambda: count(table))
    count(counter(shards.connect()))  # It does not help that the steps are the same again.
    shards.restart(0)
    for call in [lambda: counts(table), lambda: count(table), lambda: fleet.save("bad")]:
        assert_lost(call)
    fleet.restore("start")
    assert counts(table) == {0}


def test_a_client_may_sleep_through_many_restarts(shards):
    table = counter(shards.connect())
    count(table)
    for _ in range(3):
        shards.restart(1)
    assert counts(table) == {1}


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM"])
def test_a_stray_signal_is_ignored(start, name):
    shards = start(1)
    table = counter(shards.connect(retry_timeout=0))
    shards.processes[0].send_signal(getattr(signal, name))
    count(table)
    shards.restart(0)
    assert counts(counter(shards.connect())) == {1}


@pytest.mark.parametrize("name", ["SIGINT", "SIGQUIT", "SIGXCPU", "SIGPWR"])
def test_a_signal_to_stop_saves_the_rows(start, name):
    shards = start(1)
    table = counter(shards.connect())
    count(table)
    shards.processes[0].send_signal(getattr(signal, name))
    assert shards.processes[0].wait(PATIENCE) == 0
    shards.start(0)
    assert counts(table) == {1}


def test_a_job_with_a_bound_on_staleness_goes_on_after_a_restart(shards):
    options = {"id": 1, "world_size": 2, "synchronous": False, "max_staleness": 0, "timeout": 30}
    tables = [counter(shards.connect(retry_timeout=20)) for _ in range(2)]
    ahead, behind = [es.Writer(t.fleet, [t], rank=n, **options) for n, t in enumerate(tables)]
    with ThreadPoolExecutor() as pool:
        step = pool.submit(count, tables[0], ahead)
        until(lambda: counts(tables[1]) == {1})
        shards.restart(1)
        until(lambda: shards.metric("waiting_parts", 1) == 1)
        count(tables[1], behind)
        step.result(timeout=25)  # Before the writer's own timeout could make it send again.
    assert counts(tables[0]) == {2}


@pytest.mark.parametrize("disturbance", ["save", "restart"])
def test_a_dead_rank_times_out_however_often_the_wait_is_disturbed(start, disturbance):
    shards = start(1)
    table, operator = counter(shards.connect()), shards.connect()
    writer = es.Writer(table.fleet, [table], id=1, rank=0, world_size=2, timeout=2)
    with ThreadPoolExecutor() as pool:
        step = pool.submit(count, table, writer)
        for _ in range(30):  # Each is after half a second of waiting.
            until(lambda: step.done() or shards.metric("waiting_parts") == 1)
            try:
                error = step.exception(timeout=0.5)
                break
            except TimeoutError:
                operator.save("s") if disturbance == "save" else shards.restart(0)
        else:
            pytest.fail("the wait has no end")
    assert "rank 1" in str(error)
    assert error.code == "DEADLINE_EXCEEDED"


def test_a_restore_waits_for_an_export(shards, tmp_path):
    fleet = shards.connect()
    table = counter(fleet, rows=1_100_000)  # Several pieces.
    fleet.save("start")
    count(table)
    restores = []

    def restore_once(*_):
        if not restores:
            restores.append(pool.submit(shards.connect().restore))
            assert not wait(restores, timeout=1).done

    with ThreadPoolExecutor(1) as pool:
        table.export(tmp_path / "whole", progress=restore_once)
        restores[0].result()
    assert load_file(tmp_path / "whole")["weight"].sum() == 4 * ROWS
    assert counts(shards.connect().table("t")) == {0}


def test_a_restore_waits_for_a_dead_savers_lease_and_says_so(shards):
    fleet = shards.connect()
    count(counter(fleet))
    fleet.save("good")
    saver = "import embedshard as es, os, sys\n"
    saver += "es.connect(sys.argv[1]).save('cut', progress=lambda *_: os._exit(0))"
    subprocess.run([sys.executable, "-c", saver, shards.addresses], check=True)
    result = shards.cli("restore", "--timeout=1s")
    assert (result.returncode, "restored good" in result.stdout) == (0, True)
    assert result.stderr.count("waiting for another client's save") == 1
    assert "its client went away" in shards.log(0)
    assert shards.complaint() is None
    assert len(list((shards.directory / "parts").iterdir())) == 1

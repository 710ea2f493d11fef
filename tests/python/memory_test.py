"""Tables that outgrow a shard's memory."""

import resource
import urllib.request
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import embedshard as es
import numpy as np
import pytest
import safetensors.numpy

DIM = 256
BATCH = 2048  # 2 MiB of rows.
EVICTING = {"when_full": "evict_least_recent"}


def keyed(fleet, name="t", capacity=1_000_000, dim=DIM, **options):
    fixed = {"optimizer": es.SGD(1), "init": es.Constant(0), "sharding": "rows"}
    return fleet.table(name, capacity=capacity, dim=dim, **fixed | options)


def test_a_table_that_will_not_fit_is_created_with_a_warning(fleet):
    sizes = r"shard 0 .* 'huge' takes 14\.9 TiB .* room for only [\d.]+ [MGT]iB"
    with pytest.warns(es.EmbedshardWarning, match=sizes) as caught:
        table = keyed(fleet, "huge", 2_000_000_000, 4096, **EVICTING)
    assert [warning.filename for warning in caught] == [__file__]
    assert "'huge' takes 14.9 TiB" in "".join(fleet.logs())
    table.update([7], np.ones((1, 4096), np.float32))
    with pytest.warns(es.EmbedshardWarning, match=r"'small' takes 1\.0 MiB .* tables 14\.9 TiB"):
        keyed(fleet, "small", 2000, **EVICTING)
    fleet.drop("huge")
    with warnings.catch_warnings(action="error"):
        keyed(fleet, "another", 2000)


@pytest.fixture
def short_fleet():
    """Two shards, of which the second can take only 256 MiB more."""
    with es.local_fleet(2, "cpu", cpu_threads=1, retry_timeout=20) as fleet:
        # Lets the shards start the threads that steps need.
        warm = fleet.table("warm", rows=BATCH, dim=DIM, optimizer=es.SGD(1), sharding="rows")
        for _ in range(8):
            warm.update(np.arange(BATCH), warm.lookup(np.arange(BATCH)))
        pid = fleet.processes[1].pid
        used = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
        resource.prlimit(pid, resource.RLIMIT_AS, (used + (256 << 20), resource.RLIM_INFINITY))
        yield fleet


def until_refused(call):
    """Calls with new ids until it fails. Returns how many calls succeeded."""
    for n in range(400):
        try:
            call(np.arange(n * BATCH, (n + 1) * BATCH))
        except es.Error as error:
            assert (error.code, error.may_have_been_applied) == ("RESOURCE_EXHAUSTED", False), error
            assert "shard 1" in str(error) and "no memory to grow" in str(error)
            return n
    raise AssertionError("the shard never ran out")


def looked_up(fleet, table, ids):
    rows = np.empty((len(ids), DIM), np.float32)
    return fleet.lookup([es.Feature(table, ids)], [rows], save=True)


ONES = np.ones((BATCH, DIM), np.float32)


@pytest.mark.parametrize("when_full", ["refuse", "evict_least_recent"])
@pytest.mark.parametrize("way", ["update", "lookup and update", "write"])
def test_running_out_changes_no_shard(short_fleet, way, when_full):
    table = keyed(short_fleet, when_full=when_full)
    call = {
        "update": lambda ids: table.update(ids, ONES),
        "lookup and update": lambda ids: short_fleet.update(
            looked_up(short_fleet, table, ids), [ONES]
        ),
        "write": lambda ids: table.write(ids, weights=ONES),
    }[way]
    done = until_refused(call)
    status = short_fleet.status()["t"]
    assert list(status.steps) == [0 if way == "write" else done] * 2
    assert status.rows == done * BATCH > 0
    call(np.arange(BATCH))  # The rows that it has still train.


@pytest.mark.parametrize("synchronous", [True, False])
def test_ranks_that_run_out_leave_no_half_step(short_fleet, synchronous):
    table = keyed(short_fleet, **EVICTING)
    options = {"id": es.new_writer_id(), "world_size": 4, "synchronous": synchronous}
    writers = [es.Writer(short_fleet, [table], rank=rank, **options) for rank in range(4)]

    def step(ids):
        saved = [looked_up(short_fleet, table, part) for part in np.split(ids, 4)]
        calls = [
            pool.submit(writer.step, features, [ONES[: BATCH // 4]])
            for writer, features in zip(writers, saved, strict=True)
        ]
        for call in calls:
            call.result()

    with ThreadPoolExecutor(4) as pool:
        done = until_refused(step)
        step(np.arange(BATCH))
    assert list(short_fleet.status()["t"].steps) == [(done + 1) * (1 if synchronous else 4)] * 2


def test_an_import_that_does_not_fit_changes_no_row(short_fleet, tmp_path):
    table = keyed(short_fleet, capacity=40_000, dim=DIM * 4, optimizer=es.Adam(), **EVICTING)
    rows = {"ids": np.arange(40_000), "weight": np.ones((40_000, DIM * 4), np.float16)}
    safetensors.numpy.save_file(rows, tmp_path / "t.safetensors")
    with pytest.raises(es.Error, match="no memory to grow"):
        table.import_(tmp_path / "t.safetensors")
    assert short_fleet.status()["t"].rows == 0


def test_a_write_past_the_capacity_of_one_shard_changes_no_other(fleet):
    table = keyed(fleet, capacity=2000, dim=1)
    table.write(np.arange(2000), weights=np.ones((2000, 1), np.float32))
    more = np.arange(2000, 2380)  # About what both shards have to spare, so only one is full.
    with pytest.raises(es.Error, match="it is full"):
        table.write(more, weights=np.ones((len(more), 1), np.float32))
    assert len(table.ids()) == 2000


def test_an_update_need_not_be_staged_after_a_lookup(fleet, monkeypatch):
    monkeypatch.setenv("EMBEDSHARD_HOLD_UPDATES", "0")  # Which takes a second round trip anyway.
    held, fleet = fleet, es.connect(fleet.addresses)
    fleet.metrics_urls = held.metrics_urls
    table = keyed(fleet, capacity=3 * BATCH, **EVICTING)
    before = parts_received(fleet)
    for n in range(8):
        fleet.update(looked_up(fleet, table, np.arange(n * BATCH, (n + 1) * BATCH)), [ONES])
    assert parts_received(fleet) - before == 8


def parts_received(fleet):
    with urllib.request.urlopen(fleet.metrics_urls[0]) as page:
        lines = page.read().decode().splitlines()
    parts = (n for n in lines if n.startswith("embedshard_requests_total") and "SendPart" in n)
    return sum(float(line.split()[-1]) for line in parts)

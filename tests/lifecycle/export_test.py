"""Exports are of one step, in the type that was asked for, and their changes add up."""

import re
import threading
import urllib.request

import embedshard as es
import numpy as np
import pytest
import torch
from cluster import DEVICE
from safetensors import safe_open

TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def load(path):
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in list(file.keys())}, file.metadata()


def by_id(tensors):
    ids = tensors.get("ids", torch.arange(len(tensors["weight"])))
    rows = tensors["weight"].view(torch.uint8).numpy()
    return dict(zip(ids.tolist(), map(bytes, rows), strict=True))


@pytest.fixture
def fleet(tmp_path):
    with es.local_fleet(2, DEVICE, tmp_path / "saved", cpu_threads=1) as own:
        yield own


@pytest.mark.parametrize("flags", [[], ["--max_snapshot_bytes=0"]])
@pytest.mark.parametrize("size", [{"rows": 300_000}, {"capacity": 400_000, "gpu_budget_bytes": 99}])
def test_a_live_export_is_of_one_step_and_says_which(tmp_path, size, flags):
    ids = np.arange(300_000)
    rule = {"dim": 16, "optimizer": es.SGD(1), "init": es.Constant(0), "sharding": "rows"}
    with es.local_fleet(2, DEVICE, cpu_threads=1, server_flags=flags) as fleet:
        table = fleet.table("t", **rule, **size)
        table.write(ids, weights=np.zeros((len(ids), 16), "f"))
        trainer, stop = es.connect(fleet.addresses).table("t"), threading.Event()

        def train():
            while not stop.is_set():
                trainer.update(ids[::101], np.full((len(ids[::101]), 16), -1, "f"))

        thread = threading.Thread(target=train)
        thread.start()
        try:
            exports = [table.export(tmp_path / f"{n}.safetensors") for n in range(3)]
        finally:
            stop.set()
            thread.join()
    assert exports[-1].step > exports[0].step
    for number, exported in enumerate(exports):
        tensors, metadata = load(tmp_path / f"{number}.safetensors")
        assert (metadata["step"], exported.rows) == (str(exported.step), len(ids))
        assert np.array_equal(tensors["weight"][:, 7], exported.step * (ids % 101 == 0))


@pytest.mark.parametrize("stored", TYPES)
def test_each_type_has_the_bytes_that_pytorch_would_make(fleet, tmp_path, stored):
    rule = {"dim": 21, "optimizer": es.SGD(), "init": es.Normal(0.1, 2), "sharding": "rows"}
    table = fleet.table("t", rows=999, dtype=stored, **rule)
    table.write([5], weights=np.full((1, 21), 3, "f"))
    weights = table.lookup(torch.arange(999))
    fleet.save("saved")
    saved = es.open_checkpoint(tmp_path / "saved", "saved")
    assert (saved.tables, saved.info.steps) == (fleet.tables(), {"t": 0})
    wanted = {name: weights.to(dtype) for name, dtype in TYPES.items()}
    wanted |= {
        None: wanted[stored],
        "int8": torch.ops.quantized.embedding_bag_byte_prepack(weights),
    }
    for dtype, rows in wanted.items():
        table.export(tmp_path / "live", dtype=dtype)
        saved.export("t", tmp_path / "kept", dtype=dtype)
        assert (tmp_path / "live").read_bytes() == (tmp_path / "kept").read_bytes()
        got = load(tmp_path / "live")[0]["weight"]
        assert got.dtype == rows.dtype
        assert torch.equal(got, rows)
    every = torch.arange(999)
    served = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(got, every, every)
    half_a_level = (weights.amax(1) - weights.amin(1)) / 510
    assert ((served - weights).abs().amax(1) <= half_a_level + 1e-5).all()


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("keyed", [False, True])
def test_a_base_with_its_changes_is_the_full_export(fleet, tmp_path, keyed, dtype):
    size = {"capacity": 300, "when_full": "evict_least_recent"} if keyed else {"rows": 1000}
    table = fleet.table("t", dim=4, optimizer=es.Adam(0.1), sharding="rows", **size)
    chance, rows, last, gone = np.random.default_rng(1), {}, None, 0
    for turn in range(6):
        ids = chance.integers(0, table.rows * (4 if keyed else 1), 100) * (-(2**50) if keyed else 1)
        table.update(ids, chance.normal(size=(100, 4)))
        if turn == 3:
            table.alter(**({"capacity": 200} if keyed else {"rows": 1100}))
        fleet.save(f"turn-{turn}", incremental=turn != 2)
        saved = es.open_checkpoint(tmp_path / "saved", f"turn-{turn}")
        exported = saved.export("t", tmp_path / "delta", dtype=dtype, since=last and last.info.name)
        table.export(tmp_path / "live", dtype=dtype, since=last)
        assert (tmp_path / "live").read_bytes() == (tmp_path / "delta").read_bytes()
        tensors, metadata = load(tmp_path / "delta")
        if last is not None:
            assert (metadata["since_step"], metadata["step"]) == (str(turn), str(turn + 1))
            assert exported.rows <= (200 if turn == 3 else 100)
            gone += len([rows.pop(key) for key in tensors["removed"].tolist()])
        rows |= by_id(tensors)
        table.export(tmp_path / "full", dtype=dtype)
        assert rows == by_id(load(tmp_path / "full")[0])
        last = saved
    assert (gone > 0) == keyed


def test_a_keyed_table_may_read_unknown_ids_as_zeros_and_trains_as_it_would(fleet):
    results = []
    for zeros in (False, True):
        rule = {"dim": 3, "optimizer": es.SGD(1), "admit_after": 2, "unknown_as_zeros": zeros}
        table = fleet.table("t", capacity=99, **rule)
        for ids in ([1, 2], [1]):
            table.lookup([1, 2, 3])
            table.update(ids, np.ones((len(ids), 3)))
        results.append(table.lookup([1, 2, 3]))
        pooled = table.lookup([1, 2, 3], offsets=[0, 3], pooling="sum")
        fleet.drop("t")
    assert results[0].all()
    assert np.array_equal(results[1], results[0] * [[1], [0], [0]])
    assert np.array_equal(pooled, results[1][:1])


def refusals(fleet):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        fleet.metrics_urls[0]
    ) as page:
        return re.findall(r'.*code="PERMISSION_DENIED".*} [1-9]', page.read().decode())


def test_a_read_only_token_can_export_and_cannot_save(tmp_path):
    flags = []
    for name in ("token_file", "read_only_token_file"):
        (tmp_path / name).write_text(f"{name}-0123456789abcdef\n")
        flags.append(f"--{name}={tmp_path / name}")
    writer, reader = (
        es.Credentials(token_file=tmp_path / name)
        for name in ("token_file", "read_only_token_file")
    )
    with es.local_fleet(2, DEVICE, tmp_path, server_flags=flags, credentials=writer) as fleet:
        own = es.connect(fleet.addresses, credentials=reader)
        with pytest.raises(es.Error, match="'t'"):
            own.table("t")
        table = fleet.table("t", capacity=99, dim=2, optimizer=es.SGD(), sharding="rows")
        table.update([7, 8], np.ones((2, 2)))
        assert own.table("t").export(tmp_path / "t") == es.Exported(1, 2, 0)
        assert not refusals(fleet)  # One would raise an alert.
        for refused in (lambda: own.save("s"), own.reset, lambda: own.table("t").alter(step=3)):
            with pytest.raises(es.Error, match="may only look up"):
                refused()
        assert refusals(fleet)
        table.update([7], np.ones((1, 2)))


def test_failures_name_their_cause_and_leave_the_file_as_it_was(fleet, tmp_path):
    table = fleet.table("t", rows=9, dim=2, optimizer=es.SGD())
    table.write([4], weights=[[1e6, 0]])
    fleet.save("saved")
    saved, path = es.open_checkpoint(tmp_path / "saved", "saved"), tmp_path / "out"
    path.write_text("before")
    fleet.drop("t")
    wider = fleet.table("t", rows=9, dim=3, optimizer=es.SGD())
    (part,) = (tmp_path / "saved/parts").glob("*/*.safetensors")

    def damaged():
        part.write_bytes(part.read_bytes()[:-1] + b"!")
        saved.export("t", path)

    for call, message in [
        (lambda: saved.export("t", path, dtype="float16"), "id 4 has values that float16 cannot"),
        (lambda: saved.export("t", path, dtype="int4"), "'int8'"),
        (lambda: saved.export("u", path), "does not have it, but has 't'"),
        (lambda: saved.export("t", path, since="none"), "no checkpoint is named 'none'"),
        (lambda: saved.export("t", tmp_path / "no/out"), "No such file"),
        (lambda: wider.export(path, since=saved), "has it with dim 2"),
        (lambda: wider.export(path, since="saved"), "from open_checkpoint"),
        (lambda: es.open_checkpoint(tmp_path, "../saved"), "checkpoint name"),
        (damaged, f"{part.name} is damaged"),
    ]:
        with pytest.raises(es.Error, match=message):
            call()
    assert path.read_text() == "before"
    assert sorted(own.name for own in tmp_path.iterdir()) == ["out", "saved"]


def test_the_command_line_exports_a_checkpoint_s_changes_with_no_fleet(start, tmp_path):
    cluster, _ = start(1, 1)
    fleet = cluster.connect(namespace="a")
    table = fleet.table("t", rows=9, dim=2, optimizer=es.SGD(1))
    for step in range(2):
        table.update([step], [[1.0, 2]])
        fleet.save(f"step-{step}")
    cluster.stop(*cluster.names)
    (directory,) = (own.parent for own in tmp_path.rglob("namespaces"))
    flags = [f"--checkpoint_dir={directory}", "--checkpoint=step-1", "--since=step-0"]
    done = cluster.cli("export", "t", f"{tmp_path}/d", *flags, "--dtype=int8", "--namespace=a")
    assert "1 rows have changed" in done.stdout
    assert load(tmp_path / "d")[0]["ids"].tolist() == [1]
    assert (
        "Python's export" in cluster.cli("export", "t", "d.parquet", *flags, "--namespace=a").stderr
    )


@pytest.mark.parametrize("size", [{"rows": 100_000}, {"capacity": 200_000}, {"capacity": 9}])
def test_inspect_gives_the_spread_and_changes_nothing(start, size):
    cluster, fleet = start(2, 1)
    table = fleet.table("t", dim=4, optimizer=es.Adam(), sharding="rows", **size)
    count = min(table.rows, 100_000)
    if table.keyed:
        assert table.inspect().rows == table.inspect().sampled == 0
    values = np.repeat(np.linspace(0, 1, count, dtype="f")[:, None], 4, axis=1)
    table.write(np.arange(count), weights=values, exp_avg_sq=3 * values)
    before = fleet.status()["t"]
    summary = table.inspect()
    assert (summary.rows, summary.step) == (count, 0)
    assert summary.sampled == 9 if count == 9 else 15_000 < summary.sampled <= 16_384
    # A keyed table is sampled in 16 places, and these values follow the order of admission.
    assert summary.norms.median == pytest.approx(1, abs=0.13)
    assert summary.accumulators.p90 == pytest.approx(2.7, abs=0.2)
    assert (fleet.status()["t"].rows, fleet.status()["t"].steps) == (before.rows, before.steps)
    shown = cluster.cli("inspect", "t", f"--ids=0,{count - 1}").stdout
    assert f"{count} of {table.rows} rows in use" in shown
    assert "weights: 1 1 1 1\n  exp_avg: 0 0 0 0\n  exp_avg_sq: 3 3 3 3" in shown


def test_changes_that_remove_ids_cannot_be_imported(fleet, tmp_path):
    table = fleet.table("t", capacity=9, dim=2, optimizer=es.SGD(), time_to_live=1)
    table.update([7], np.ones((1, 2)))
    fleet.save("first")
    table.update([8], np.ones((1, 2)))
    fleet.save("second")
    saved = es.open_checkpoint(tmp_path / "saved", "second")
    assert saved.export("t", tmp_path / "changes", since="first").removed == 1
    other = fleet.table("u", capacity=9, dim=2, optimizer=es.SGD())
    with pytest.raises(es.InvalidArgumentError, match="removes 1 ids"):
        other.import_(tmp_path / "changes")
    assert len(other.ids()) == 0

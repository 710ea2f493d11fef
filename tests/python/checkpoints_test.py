"""Checkpoints, and files of one table's weights."""

import embedshard as es
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

IDS = np.arange(50)


def make_table(fleet, **options):
    rule = es.RowwiseAdagrad(0.1)
    return fleet.table("t", rows=50, dim=4, optimizer=rule, sharding="rows", **options)


def train(table, seed):
    random = np.random.default_rng(seed)
    table.update(random.integers(50, size=20), random.normal(size=(20, 4)))


def state_of(table):
    return {field: values.tolist() for field, values in table.read(IDS).items()}


def test_a_checkpoint_restores_onto_another_number_of_shards(tmp_path):
    reports = []
    with es.local_fleet(2, "cpu", tmp_path) as fleet:
        train(make_table(fleet), 0)
        before = state_of(fleet.table("t"))
        checkpoint = fleet.save("first", progress=lambda *report: reports.append(report))
    assert (checkpoint.name, checkpoint.shard_count, checkpoint.steps) == ("first", 2, {"t": 1})
    assert reports[-1][0] > 0
    with es.local_fleet(3, "cpu", tmp_path) as fleet:
        assert fleet.checkpoints() == [checkpoint]
        assert fleet.restore() == checkpoint
        assert state_of(fleet.table("t")) == before


def test_after_a_restore_other_connections_must_refresh(saving_fleet):
    table = make_table(saving_fleet)
    saving_fleet.save("start")
    before = state_of(table)
    with es.connect(saving_fleet.addresses) as other:
        theirs = other.table("t")
        train(theirs, 0)
        saving_fleet.restore("start")
        with pytest.raises(es.Error, match="restored"):
            theirs.lookup([0])
        other.refresh()
        assert state_of(theirs) == state_of(table) == before


def test_increments_are_smaller_and_outlive_the_names_before_them(saving_fleet):
    table = saving_fleet.table("t", rows=10_000, dim=4, optimizer=es.SGD())
    for step in range(3):
        train(table, step)
        last = saving_fleet.save(f"step-{step}", incremental=True, keep=2)
    assert last.increments == 2 and last.written_bytes < last.bytes / 10
    assert [saved.name for saved in saving_fleet.checkpoints()] == ["step-1", "step-2"]
    saving_fleet.delete_checkpoint("step-1")
    before = state_of(table)
    saving_fleet.reset()
    assert saving_fleet.tables() == {}
    saving_fleet.restore()
    assert state_of(saving_fleet.table("t")) == before


def test_a_local_fleet_starts_with_the_tables_that_the_last_one_left(tmp_path):
    with es.local_fleet(2, "cpu", tmp_path / "new") as fleet:
        train(make_table(fleet), 0)
        before = state_of(fleet.table("t"))
    with es.local_fleet(2, "cpu", tmp_path / "new") as fleet:
        assert state_of(fleet.table("t")) == before


def test_a_killed_shard_names_the_checkpoint_to_restore(tmp_path):
    with es.local_fleet(1, "cpu", tmp_path) as fleet:
        table = make_table(fleet)
        fleet.save("good")
        before = state_of(table)
        train(table, 0)
        fleet.processes[0].kill()
    with es.local_fleet(1, "cpu", tmp_path) as fleet:
        with pytest.raises(es.Error, match="good") as caught:
            make_table(fleet)
        assert caught.value.code == "DATA_LOSS"
        fleet.restore()
        assert state_of(fleet.table("t")) == before


def test_an_exception_from_progress_reaches_the_caller(saving_fleet):
    table = make_table(saving_fleet)
    with pytest.raises(ZeroDivisionError):
        saving_fleet.save("cut", progress=lambda done, total: 1 / 0)
    train(table, 0)  # The fleet is not left paused.
    assert saving_fleet.status()["t"].steps == [1, 1]


def test_the_safetensors_package_opens_the_parts(tmp_path):
    with es.local_fleet(2, "cpu", tmp_path) as fleet:
        table = make_table(fleet)
        train(table, 0)
        fleet.save("first")
        parts = [safetensors.numpy.load_file(file) for file in tmp_path.rglob("*.safetensors")]
        want = state_of(table)["weights"]
    assert len(parts) == 2
    assert sorted(row for part in parts for row in part["weights"].tolist()) == sorted(want)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_export_makes_a_torch_embedding(fleet, tmp_path, dtype):
    table = make_table(fleet, dtype=dtype)
    train(table, 0)
    table.export(tmp_path / "t.safetensors")
    weight = safetensors.torch.load_file(tmp_path / "t.safetensors")["weight"]
    ids = torch.tensor([49, 0, 7])
    assert torch.equal(torch.nn.Embedding.from_pretrained(weight)(ids).float(), table.lookup(ids))


def test_a_table_starts_from_a_file(fleet, tmp_path):
    table, weights = make_table(fleet), np.arange(200, dtype=np.float32).reshape(50, 4)
    np.save(tmp_path / "t.npy", weights)
    table.import_(tmp_path / "t.npy")
    assert np.array_equal(table.lookup(IDS), weights)
    safetensors.numpy.save_file({"a": weights, "b": -weights}, tmp_path / "t.safetensors")
    table.import_(tmp_path / "t.safetensors", tensor="b")
    assert np.array_equal(table.lookup(IDS), -weights)

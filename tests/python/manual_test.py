"""The manual's Python samples, as printed. Those that need PyTorch's modules are in pytorch/."""

import embedshard as es
import numpy as np
from manual import samples


def test_the_guide_trains_one_table_and_then_two_at_once(fleet):
    first, second = samples("docs/python.md")
    names = {}
    exec(first, names)
    assert names["pooled"].shape == (2, 64)
    assert names["state"]["accumulator"].tolist() == [0.25, 0.25, 1]

    names["fleet"] = fleet
    exec(second, names)
    assert np.allclose(names["users"].lookup([5]), names["out"][:1, 64:] - 0.1)
    assert {name: table.steps for name, table in fleet.status().items()} == {
        "items": [1, 1],
        "users": [1, 1],
    }


def test_the_large_tables_are_made(fleet):
    (sample,) = samples("docs/large-tables.md")
    exec(sample, {"es": es, "fleet": fleet})
    assert fleet.table("users").keyed
    assert fleet.table("items").definition.gpu_budget_bytes == 64 << 20


def test_a_killed_primary_loses_no_update():
    (sample,) = samples("docs/replicas.md")
    names = {}
    exec(sample, names)
    assert (names["rows"] == 2).all()


def test_a_fleet_grows():
    (sample,) = samples("docs/resizing.md")
    names = {}
    exec(sample, names)
    assert (names["before"] == names["after"]).all()
    assert {shard for (shard,) in names["shards"].values()} == {0, 1, 2}


def test_two_experiments_share_a_fleet():
    (sample,) = samples("docs/sharing.md")
    names = {}
    exec(sample, names)
    assert (names["summary"].rows, names["summary"].step) == (1000, 2)


def test_changes_are_served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (sample,) = samples("docs/serving.md")
    names = {}
    exec(sample, names)
    assert names["changes"]["ids"].tolist() == [3, 7]
    assert np.allclose(names["pooled"], -0.2, atol=0.08)  # The rows start within 0.04 of 0.


def test_a_save_is_begun(saving_fleet, monkeypatch):
    monkeypatch.setenv("EMBEDSHARD_ADDRESSES", saving_fleet.addresses)
    (sample,) = samples("docs/checkpoints.md")
    exec(sample, {})
    assert [saved.name for saved in saving_fleet.checkpoints()] == ["step-0"]


def test_a_checkpoint_is_read_without_embedshard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with es.local_fleet(2, "cpu", "checkpoints") as fleet:
        table = fleet.table("items", rows=9, dim=4, optimizer=es.SGD(1), sharding="rows")
        fleet.save("epoch-2")
        table.update([3], np.ones((1, 4)))
        fleet.save("epoch-3", incremental=True)
        wanted = table.lookup(range(9))
    (sample,) = samples("docs/checkpoint-format.md")
    names = {}
    exec(sample, names)
    assert np.array_equal(names["weights"], wanted)

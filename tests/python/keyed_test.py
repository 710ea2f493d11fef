"""Tables in which any 64-bit value is an id."""

import embedshard as es
import numpy as np
import pytest
import safetensors.numpy
import torch

EXTREMES = [-(2**63), -1, 0, 2**63 - 1]
ONE = [[1.0]]


def keyed(fleet, name="t", capacity=100, **options):
    fixed = {"dim": 1, "optimizer": es.SGD(1), "init": es.Constant(0), "sharding": "table"}
    return fleet.table(name, capacity=capacity, **fixed | options)


def test_signed_and_unsigned_ids_of_the_same_bits_share_a_row(fleet):
    table = keyed(fleet, sharding="rows")
    table.update(EXTREMES, [[-1.0], [-2.0], [-3.0], [-4.0]])
    unsigned = np.array(EXTREMES).view(np.uint64)
    for ids in (unsigned, torch.from_numpy(unsigned), [2**63, -1, 0, 2**63 - 1]):
        assert table.lookup(ids).tolist() == [[1], [2], [3], [4]]
    assert table.lookup([5]).tolist() == [[0]]
    assert table.ids().tolist() == EXTREMES
    assert fleet.status()["t"].rows == 4


def test_attaching_gives_back_the_options(fleet):
    options = {"when_full": "evict_least_frequent", "admit_after": 2, "time_to_live": 9}
    table = keyed(fleet, **options, gpu_budget_bytes=1 << 20)
    definition = vars(fleet.table("t").definition)
    assert definition.items() >= {**options, "rows": None, "gpu_budget_bytes": 1 << 20}.items()
    assert fleet.table(**definition).keyed and repr(table) == "Table('t', capacity=100, dim=1)"
    assert table.ids().tolist() == []


def test_a_full_table_refuses_or_evicts(fleet):
    refusing = keyed(fleet, "refusing", 2)
    evicting = keyed(fleet, "evicting", 2, when_full="evict_least_recent")
    for table in (refusing, evicting):
        table.update([10], ONE)
        table.update([20], ONE)
    with pytest.raises(es.Error) as caught:
        refusing.update([30], ONE)
    assert caught.value.code == "RESOURCE_EXHAUSTED"
    evicting.update([30], ONE)
    assert (refusing.ids().tolist(), evicting.ids().tolist()) == ([10, 20], [20, 30])


def test_an_id_is_admitted_late_and_expires(fleet):
    table = keyed(fleet, admit_after=2, time_to_live=3)
    for want in ([], [10]):
        table.update([10], ONE)
        assert table.ids().tolist() == want
    for _ in range(4):
        table.update([20], ONE)
    assert table.ids().tolist() == [20]


def test_an_export_has_the_ids_beside_the_weights(fleet, tmp_path):
    table, path = keyed(fleet, sharding="rows"), tmp_path / "t.safetensors"
    table.write(EXTREMES, weights=[[1.0], [2.0], [3.0], [4.0]])
    table.export(path)
    tensors = safetensors.numpy.load_file(path)
    assert tensors["ids"].tolist() == EXTREMES
    assert tensors["weight"].tolist() == [[1], [2], [3], [4]]
    copy = keyed(fleet, "copy")
    copy.import_(path)
    assert copy.lookup(EXTREMES).tolist() == [[1], [2], [3], [4]]

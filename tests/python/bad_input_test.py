import embedshard as es
import numpy as np
import pytest
import torch

ONES = np.ones((2, 3), np.float32)
UNALIGNED = np.zeros(17, np.uint8)[1:].view(np.int64)


def lookup_into(table, *outputs):
    table.fleet.lookup([es.Feature(table, [0, 1])], outputs)


def define(table, **changes):
    table.fleet.table("new", **{"rows": 4, "dim": 2, "optimizer": es.SGD()} | changes)


BAD_CALLS = {
    "'t'.*10": lambda t: t.update([0, 10], ONES),
    "'t'.*ids has type float32": lambda t: t.update([0.0, 1.0], ONES),
    "ids has type uint8": lambda t: t.lookup(np.zeros(2, np.uint8)),
    "ids has type bool": lambda t: t.lookup(torch.ones(2, dtype=torch.bool)),
    r"ids has shape \(1, 2\)": lambda t: t.lookup(np.zeros((1, 2), np.int64)),
    "ids has 2 dimensions": lambda t: t.update([[0, 1]], ONES),
    "NoneType for ids": lambda t: t.lookup(None),
    "ids cannot be used: got NoneType": lambda t: t.update(None, ONES),
    "native order": lambda t: t.lookup(np.ones(2, ">i8")),
    "ids cannot be used": lambda t: t.update(torch.ones(2, dtype=torch.long, device="meta"), ONES),
    "aligned": lambda t: t.lookup(UNALIGNED),
    "offsets": lambda t: t.lookup([0], offsets=[]),
    "pooling is 'avg'": lambda t: t.lookup([0], offsets=[0, 1], pooling="avg"),
    "0 per_sample_weights": lambda t: t.lookup(
        [0], offsets=[0, 1], pooling="sum", per_sample_weights=[]
    ),
    "need sum": lambda t: t.lookup([0], offsets=[0, 1], per_sample_weights=[1.0]),
    "2 x 3, want 1 x 3": lambda t: t.update([0], ONES),
    "gradient has type int64": lambda t: t.update([0, 1], ONES.astype(np.int64)),
    "nan": lambda t: t.update([0, 1], ONES * np.nan),
    "lr is 'fast'": lambda t: t.update([0, 1], ONES, lr="fast"),
    "exp_avg": lambda t: t.write([0, 1], weights=ONES, exp_avg=ONES),
    "0 outputs": lookup_into,
    "writable": lambda t: lookup_into(t, np.broadcast_to(ONES, (2, 3))),
    "output has type float64": lambda t: lookup_into(t, np.ones((2, 3))),
    "strides 0 and 1": lambda t: lookup_into(t, torch.ones(3).expand(2, 3)),
    "want an embedshard.Feature": lambda t: t.fleet.update([(t, [0, 1])], [ONES]),
    "'new'.*rows is 1.5": lambda t: define(t, rows=1.5),
    "seed is -1": lambda t: define(t, seed=-1),
    "dtype is 'int8'": lambda t: define(t, dtype="int8"),
    "optimizer is 'sgd'": lambda t: define(t, optimizer="sgd"),
    "one of rows and capacity": lambda t: t.fleet.table("t", dim=3),
    "dim, optimizer and one of": lambda t: define(t, capacity=4),
    "need a capacity": lambda t: define(t, admit_after=2),
    "when_full is 'lru'": lambda t: define(t, rows=None, capacity=4, when_full="lru"),
    "want an array of numbers": lambda t: t.lookup([2**64]),
    "path is 3": lambda t: t.export(3),
    "progress is 'yes'": lambda t: t.fleet.save("a", progress="yes"),
    "name is ''": lambda t: t.fleet.restore(""),
    r"\.\./a": lambda t: t.fleet.save("../a"),
    "wire_dtype is 'int8'": lambda t: es.connect(t.fleet.addresses, wire_dtype="int8"),
    "str for credentials": lambda t: es.connect(t.fleet.addresses, credentials="secret"),
    "timeout is 0": lambda t: es.connect(t.fleet.addresses, timeout=0),
    "shards is 0": lambda t: es.local_fleet(0),
    "device is 'gpu'": lambda t: es.local_fleet(1, "gpu"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named_and_changes_nothing(fleet, message):
    table = fleet.table("t", rows=10, dim=3, optimizer=es.Adagrad(), init=es.Constant(0))
    with pytest.raises(es.Error, match=message) as caught:
        BAD_CALLS[message](table)
    assert isinstance(caught.value, ValueError)
    assert not caught.value.may_have_been_applied
    assert not any(values.any() for values in table.read(range(10)).values())
    assert list(fleet.tables()) == ["t"]

"""Saving the fleet beside the dense state, and going on from there."""

import copy

import embedshard as es
import pytest
import torch
from twins import Model, Side, batch, rows_of


def start(fleet, **options):
    torch.manual_seed(0)
    model = Model()
    return Side(model, es.torch.offload(model, fleet, es.Adam(lr=0.1), **options), None)


def train(side, seeds):
    for seed in seeds:
        side.model(*batch(seed)).backward()
        side.step()
    tensors = rows_of(side.model.users), rows_of(side.model.tags), side.model.head.weight
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize(("dtype", "pipelined"), [("float32", False), ("bfloat16", True)])
def test_a_new_launch_resumes_bit_identically(saving_fleet, dtype, pipelined):
    options = {"table_options": {"dtype": dtype, "sharding": "rows"}, "pipelined": pipelined}
    first = start(saving_fleet, **options)
    train(first, range(3))
    assert first.sparse.save("step-3").steps == {"users": 3, "tags": 3}
    dense, sparse = copy.deepcopy((first.model.state_dict(), first.sparse.state_dict()))
    undisturbed = train(first, range(3, 6))

    saving_fleet.reset()
    with es.connect(saving_fleet.addresses) as fleet:
        es.torch.restore(fleet)
        second = start(fleet, **options)
        second.model.load_state_dict(dense)
        second.sparse.load_state_dict(sparse)
        assert train(second, range(3, 6)) == undisturbed
    saving_fleet.refresh()


def test_a_save_that_is_begun_is_of_that_step(saving_fleet):
    side = start(saving_fleet, pipelined=True)
    train(side, range(3))
    saving = side.sparse.begin_save("step-3")
    dense, sparse = copy.deepcopy((side.model.state_dict(), side.sparse.state_dict()))
    undisturbed = train(side, range(3, 6))
    assert saving.wait().steps == {"users": 3, "tags": 3} and saving.done()
    side.sparse.restore("step-3")
    side.model.load_state_dict(dense)
    side.sparse.load_state_dict(sparse)
    assert train(side, range(3, 6)) == undisturbed


def test_a_state_of_another_step_is_refused_until_the_fleet_is_restored(saving_fleet):
    side = start(saving_fleet)
    train(side, [0])
    side.sparse.save("step-1")
    dense, sparse = copy.deepcopy((side.model.state_dict(), side.sparse.state_dict()))
    undisturbed = train(side, [1])
    with pytest.raises(ValueError, match=r"'users' is at step 2.*step 1"):
        side.sparse.load_state_dict(sparse)

    side.model(*batch(9)).backward()
    es.torch.clip_grad_norm_(side.model, 1.0)
    with pytest.raises(ValueError, match="cannot save"):
        side.sparse.save("staged")
    side.sparse.restore("step-1")  # Drops that update.
    side.dense.zero_grad()
    side.model.load_state_dict(dense)
    side.sparse.load_state_dict(sparse)
    assert train(side, [1]) == undisturbed

"""Ordinary PyTorch gives the result of local tables, or one warning or error that names the remedy.

Any other warning of ours fails a test, here as in all of these files.
"""

import contextlib
import copy
import gc
import inspect
import io
import math

import embedshard as es
import embedshard.torch
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from twins import (
    Model,
    PackedModel,
    assert_close,
    assert_same_weights,
    batch,
    fleet_on,
    jagged_of,
    make_twins,
    rows_of,
)

both_models = pytest.mark.parametrize("kind", [Model, PackedModel])


@contextlib.contextmanager
def warns_once(pattern):
    with pytest.warns(es.EmbedshardWarning, match=pattern) as caught:
        yield
    assert len(caught) == 1
    assert str(caught[0].message).startswith("table '")


def train(side, steps=1):
    for step in range(steps):
        side.model(*batch(step)).backward()
        side.step()


@both_models
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_a_loop_that_steps_only_its_own_optimizer(fleet, kind, options):
    _, side = make_twins(fleet, model_type=kind)
    dense = torch.optim.Adam(side.model.parameters(), **options)
    with warns_once("not being trained.*combine"):
        for step in range(10):
            dense.zero_grad()
            side.model(*batch(step)).backward()
            dense.step()


@pytest.mark.parametrize("kept", [True, False])
def test_a_loop_whose_optimizer_does_not_hold_the_flags(fleet, kept):
    model = Model()
    dense = torch.optim.SGD(model.parameters(), 0.1)
    sparse = [es.torch.offload(model, fleet, es.SGD(0.1))][:kept]
    gc.collect()
    with pytest.warns(es.EmbedshardWarning, match="not being trained") as caught:
        for step in range(100):
            dense.zero_grad()
            model.zero_grad()
            model(*batch(step)).backward()
            dense.step()
    assert len(caught) == 1
    assert len(sparse) == kept


def test_long_accumulation_and_frozen_tables_give_no_warning(fleet):
    plain, ours = make_twins(fleet)
    for side in (plain, ours):
        for step in range(110):
            (side.model(*batch(step)) / 110).backward()
        side.step()
    assert_same_weights(plain, ours)
    ours.model.users.requires_grad_(False)
    ours.model.tags.requires_grad_(False)
    dense = torch.optim.SGD(ours.model.parameters(), 0.1)
    for step in range(10):
        ours.model(*batch(step)).backward()
        dense.step()


@both_models
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_pytorchs_own_clipping(fleet, kind, clip):
    _, side = make_twins(fleet, model_type=kind)
    side.model(*batch(0)).backward()
    clip(side.model.head.parameters(), 0.01)
    with warns_once("clipped.*es.torch.clip_grad_norm_.*combine"):
        clip(side.model.parameters(), 1e6)


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def rebuilt(state):
    return {key: value.clone() for key, value in state.items()}


@both_models
@pytest.mark.parametrize("keep", [copy.deepcopy, saved_and_loaded, rebuilt])
def test_old_dense_weights_over_new_rows(saving_fleet, kind, keep):
    _, side = make_twins(saving_fleet, model_type=kind)
    train(side, 2)
    side.sparse.save("best")
    best = keep(side.model.state_dict())
    assert list(best) == ["head.weight", "head.bias"]
    side.model.load_state_dict(best)
    train(side, 3)
    with warns_once("of step 2, but the table is at step 5.*restore.*full_state_dict"):
        side.model.load_state_dict(best)
    side.sparse.restore("best")
    side.model.load_state_dict(best)


def test_a_partial_load_a_frozen_copy_and_a_function_named_step_give_no_warning(fleet):
    _, side = make_twins(fleet)

    def step(number):
        side.model(*batch(number)).backward()
        return [parameter.grad.norm() for parameter in side.model.parameters()]

    side.model.state_dict()
    assert len([step(number) for number in range(8)]) == 8
    side.step()
    side.model.load_state_dict({"head.bias": torch.zeros(1)}, strict=False)
    side.model.requires_grad_(False).head.requires_grad_(True)
    teacher = copy.deepcopy(side.model)
    want = teacher(*batch(0))
    train(side)
    assert teacher(*batch(0)) == want


def test_loading_rows_into_a_copy(fleet):
    _, side = make_twins(fleet)
    with pytest.warns(es.EmbedshardWarning, match=r"replaces the original's.*onload"):
        copy.deepcopy(side.model).load_state_dict(es.torch.full_state_dict(side.model))


def test_two_models_that_share_a_weight_are_offloaded_in_turn(fleet):
    first, second = nn.Embedding(4, 2), nn.Embedding(4, 2)
    second.weight = first.weight
    for job, model in (("a", first), ("b", second)):
        es.torch.offload(model, fleet, es.SGD(), if_exists="attach", job=job)
    assert list(fleet.tables()) == ["embedding"]


def test_the_dense_state_outlasts_the_connection(fleet):
    with es.connect(fleet.addresses) as own:
        _, side = make_twins(own)
    side.model.load_state_dict(state := side.model.state_dict())
    assert list(state) == ["head.weight", "head.bias"]


@both_models
def test_a_copy_that_is_taken_for_a_snapshot(fleet, kind):
    _, side = make_twins(fleet, model_type=kind)
    best, follower = copy.deepcopy(side.model), copy.deepcopy(side.model)
    best(*batch(0))
    train(side)
    follower.load_state_dict(side.model.state_dict())
    assert_close(follower(*batch(0)), side.model(*batch(0)))
    with pytest.warns(es.EmbedshardWarning, match="no snapshot.*full_state_dict"):
        best(*batch(0))
    best(*batch(0))


@both_models
@pytest.mark.parametrize("size", [lambda p: p.square().sum(), lambda p: p.abs().sum(), torch.norm])
def test_a_penalty_over_all_parameters(fleet, kind, size):
    _, side = make_twins(fleet, model_type=kind)
    with warns_once("goes over model.parameters.*weight_decay"):
        for step in range(2):
            penalty = 1e-7 * sum(map(size, side.model.parameters()))
            (side.model(*batch(step)) + penalty).backward()
            side.step()


def test_a_penalty_over_the_weight_from_before(fleet):
    model = Model()
    weight = model.users.weight
    sparse = es.torch.offload(model, fleet, es.SGD(0.1))
    with warns_once("'users'.*before offload.*gather"):
        for step in range(2):
            (model(*batch(step)) + weight.square().sum()).backward()
            sparse.step()


def test_a_second_model_under_the_same_names(saving_fleet):
    _, side = make_twins(saving_fleet)
    side.sparse.save("first")
    with warns_once("'users' is on the fleet already.*if_exists"):
        es.torch.offload(Model(), saving_fleet, es.SGD(0.1))
    es.torch.offload(Model(), saving_fleet, es.SGD(0.1), if_exists="attach")
    es.torch.restore(saving_fleet)
    train(make_twins(saving_fleet)[1])
    with warns_once("already"):
        es.torch.offload(Model(), saving_fleet, es.SGD(0.1))
    assert inspect.signature(es.torch.offload).parameters["if_exists"].default == "attach"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Model, {"synchronous": False, "reduction": "sum"}),
        (Model, {"gather_limit": 100}),
        (Model, {"include": ["users"], "table_options": {"seed": 1, "init": es.Constant(0)}}),
        (PackedModel, {"defer": True}),
    ],
)
def test_an_option_that_does_nothing(fleet, kind, options):
    with warns_once("nothing"):
        es.torch.offload(kind(), fleet, es.SGD(0.1), **options)


def test_a_relaunch_at_another_rate(fleet):
    plain, ours = make_twins(fleet)
    train(plain)
    train(ours)
    ours.model = Model()
    ours.model.head = plain.model.head
    es.torch.offload(ours.model, fleet, es.SGD(0.01), if_exists="attach")
    sparse = es.torch.Optimizer(ours.model)
    for group in plain.sparse.param_groups:
        group["lr"] = 0.01
    for model, optimizer in ((plain.model, plain.sparse), (ours.model, sparse)):
        model(*batch(5)).backward()
        optimizer.step()
    assert_same_weights(plain, ours)

    table = fleet.table("t", rows=1, dim=1, optimizer=es.SGD(1), init=es.Constant(0))
    slower = fleet.table("t", rows=1, dim=1, optimizer=es.SGD(0.25), init=es.Constant(0))
    for handle in (table, slower):
        handle.update([0], torch.ones(1, 1))
    assert table.lookup([0]).item() == -1.25


class Directions(nn.Module):
    """Its gradients are NaN wherever an output is all zeros."""

    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.way = way
        if way in ("ids", "packed ids"):
            self.members = {name: nn.Embedding(9, 4, padding_idx=0) for name in "ab"}
        else:
            self.members = {
                "a": nn.EmbeddingBag(9, 4, padding_idx=0, include_last_offset=True),
                "b": nn.EmbeddingBag(9, 3, include_last_offset=True),
            }
        packed = way.startswith("packed")
        kind = es.torch.PackedCollection if packed else es.torch.EmbeddingBagCollection
        self.collection = kind(self.members)

    def forward(self, ids, offsets):
        features = {"b": (ids.flip(0), offsets), "a": (ids, offsets)}
        if self.way in ("ids", "bags") or not hasattr(self.members["a"], "table"):
            count = 1 if "ids" in self.way else 2
            outputs = [self.members[name](*features[name][:count]) for name in "ab"]
        else:
            outputs = [*map(self.collection(jagged_of(features)).__getitem__, "ab")]
        total = 0
        for rows in outputs:
            length = rows.square().sum(1, keepdim=True).sqrt()
            total = total + torch.where(length > 0, rows / length, 0).sum(0).square().sum()
        return total


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("way", ["ids", "bags", "collection", "packed", "packed ids"])
@pytest.mark.parametrize(("scaled", "onset"), [(False, 0), (False, 2), (True, 0)])
def test_nans_at_padding_and_in_empty_bags_are_dropped(request, device, way, scaled, onset):
    plain, ours = Directions(way).to(device), Directions(way).to(device)
    sparse = es.torch.offload(ours, fleet_on(request, device), es.SGD(0.1))
    clean = torch.tensor([[1, 2, 3, 4, 5], [0, 1, 2, 4, 5]], device=device)
    padded = torch.tensor([[1, 0, 0, 4, 5], [0, 1, 3, 3, 5]], device=device)
    for model, optimizer in ((plain, torch.optim.SGD(plain.parameters(), 0.1)), (ours, sparse)):
        scaler = torch.amp.GradScaler(device, init_scale=4, enabled=scaled)
        for step in range(4):
            scaler.scale(model(*(clean if step < onset else padded))).backward()
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
    for name in "ab":
        assert_close(rows_of(ours.members[name]), plain.members[name].weight)

    (ours(*padded) * math.nan).backward()
    with pytest.raises(es.InvalidArgumentError, match=r"finite|NaN"):
        sparse.step()


@both_models
def test_pickling_exporting_and_distributed_checkpoints_name_the_remedy(fleet, kind):
    _, side = make_twins(fleet, model_type=kind)
    with pytest.raises(es.Error, match=r"cannot be pickled.*full_state_dict"):
        torch.save(side.model, io.BytesIO())
    with pytest.raises(es.Error, match=r"cannot be exported.*onload"):
        torch.export.export(side.model, batch(0), strict=False)
    with pytest.raises(es.Error, match="combine"):
        get_state_dict(side.model, side.sparse)


def test_nans_in_bags_of_padding_are_dropped_after_a_call_in_inference_mode(fleet):
    module = nn.EmbeddingBag(5, 2, mode="sum", padding_idx=0)
    sparse = es.torch.offload(module, fleet, es.SGD(1))
    before = rows_of(module)
    ids = torch.zeros(2, 37, dtype=torch.int64)  # No other test has cached this shape's offsets.
    ids[0, 0] = 1
    with torch.inference_mode():
        module(ids)
    module(ids).backward(torch.tensor([[1, 1], [math.nan, math.nan]]))
    sparse.step()
    assert_close(rows_of(module)[1], before[1] - 1)

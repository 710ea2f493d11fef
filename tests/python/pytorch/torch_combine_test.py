"""One combined optimizer trains as one plain optimizer over local tables does."""

import copy
import math

import embedshard as es
import embedshard.torch
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler
from twins import Model, PackedModel, assert_close, assert_same_weights, batch, fleet_on, make_twins

everywhere = pytest.mark.parametrize(
    ("device", "kind"), [(d, kind) for d in ("cpu", "cuda") for kind in (Model, PackedModel)]
)


def combined_twins(fleet, device="cpu", kind=Model, **options):
    plain, ours = make_twins(fleet, device, kind, **options)
    plain.both = torch.optim.SGD(plain.model.parameters(), 0.1)
    ours.both = es.torch.combine(torch.optim.SGD(ours.model.parameters(), 0.1), ours.sparse)
    return plain, ours


def by_hand(parameters, limit):
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = sum(gradient.data.pow(2).sum() for gradient in gradients).sqrt()
    for parameter in parameters:
        parameter.grad /= 2 * max(norm.item() / limit, 1)
        parameter.grad.view(-1).float().mul_(2)
    return norm


@everywhere
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, by_hand])
def test_clipping_counts_and_scales_the_rows(request, device, kind, clip):
    norms = []
    for side in (twins := combined_twins(fleet_on(request, device), device, kind)):
        for step, limit in enumerate((0.01, 100, 0.2)):
            for part in range(2):
                side.model(*batch(2 * step + part, device)).backward()
            own = [p for group in side.both.param_groups for p in group["params"]]
            norms.append(clip(list(side.model.parameters()) if step else own, limit))
            norms.append(clip(own, math.inf))
            side.both.step()
            side.both.zero_grad(set_to_none=step == 0)
    assert_close(norms[:6], norms[6:])
    assert_same_weights(*twins)


@everywhere
def test_a_grad_scaler_unscales_and_skips(request, device, kind):
    scales = []
    for side in (twins := combined_twins(fleet_on(request, device), device, kind)):
        scaler = torch.amp.GradScaler(device)
        for step in range(6):
            loss = side.model(*batch(step, device))
            scaler.scale(loss * math.inf if step in (1, 4) else loss).backward()
            if step > 2:
                scaler.unscale_(side.both)
                nn.utils.clip_grad_norm_(side.model.parameters(), 0.1)
            scaler.step(side.both)
            scaler.update()
            side.model.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [2**14] * 2
    assert_same_weights(*twins)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda both: lr_scheduler.LambdaLR(both, lambda step: step / 3),
        lambda both: lr_scheduler.OneCycleLR(both, 0.5, total_steps=6, cycle_momentum=False),
    ],
)
def test_a_scheduler_and_a_closure(fleet, schedule):
    for side in (twins := combined_twins(fleet, kind=PackedModel, pipelined=True)):
        scheduler = schedule(side.both)
        for step in range(5):

            def closure(side=side, step=step):
                side.both.zero_grad()
                (loss := side.model(*batch(step))).backward()
                return loss

            assert side.both.step(closure) > 0
            scheduler.step()
    assert_same_weights(*twins)


def test_the_tables_of_one_flag_keep_their_rates_in_proportion(fleet):
    model = PackedModel()
    options = {"table_options": lambda path, _: {"optimizer": es.SGD(1 if "tags" in path else 4)}}
    sparse = es.torch.offload(model, fleet, es.SGD(), **options)
    both = es.torch.combine(torch.optim.SGD(model.parameters()), sparse)
    assert both.param_groups[1]["tables"] == ["packed.users", "packed.tags"]
    both.param_groups[1]["lr"] /= 2
    rates = []
    sparse.register_step_pre_hook(lambda *_: rates.extend(g["lr"] for g in sparse.param_groups))
    both.step()
    es.torch.combine(both.dense, sparse).step()  # It starts afresh.
    assert rates == [2, 0.5, 4, 1]


def test_a_cyclic_scheduler_finds_its_keys_and_one_of_the_dense_part_warns(fleet):
    side = adam_side(fleet)
    lr_scheduler.OneCycleLR(side.both, 0.5, total_steps=6)
    assert [group["lr"] for group in side.both.param_groups] == pytest.approx([0.02] * 3)
    with pytest.warns(es.EmbedshardWarning, match="scheduler of the dense"):
        es.torch.combine(side.both.dense, side.sparse)


def adam_side(fleet, **options):
    side = make_twins(fleet, **options)[1]
    side.both = es.torch.combine(torch.optim.Adam(side.model.parameters()), side.sparse)
    return side


def train(side, steps):
    for step in steps:
        side.model(*batch(step)).backward()
        side.both.step()
        side.both.zero_grad()
    return copy.deepcopy(es.torch.full_state_dict(side.model))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("distributed", [False, True])
def test_its_state_resumes_and_is_refused_at_another_step(saving_fleet, tmp_path, distributed):
    first = adam_side(saving_fleet)
    first.both.param_groups[1]["lr"] = 0.3
    train(first, range(2))
    first.sparse.save("two")
    states = copy.deepcopy((first.model.state_dict(), first.both.state_dict()))
    if distributed:
        model, both = get_state_dict(first.model, first.both)
        dcp.save({"model": model, "both": both}, checkpoint_id=tmp_path)
    want = train(first, range(2, 4))
    with pytest.raises(es.InvalidArgumentError, match=r"at step 4, but .* of step 2"):
        first.both.load_state_dict(states[1])

    es.torch.restore(saving_fleet, "two")
    second = adam_side(saving_fleet)
    if distributed:
        model, both = get_state_dict(second.model, second.both)
        dcp.load({"model": model, "both": both}, checkpoint_id=tmp_path)
        set_state_dict(second.model, second.both, model_state_dict=model, optim_state_dict=both)
    else:
        second.model.load_state_dict(states[0])
        second.both.load_state_dict(states[1])
    assert_close(train(second, range(2, 4)), want, 0)


def test_what_it_cannot_do_is_refused_and_changes_nothing(fleet):
    plain, ours = combined_twins(fleet)
    for dense in (ours.sparse, ours.both, torch.optim.LBFGS(ours.model.parameters()), ours.model):
        with pytest.raises(es.InvalidArgumentError, match="want"):
            es.torch.combine(dense, ours.sparse)
    with pytest.raises(es.InvalidArgumentError, match="from combine"):
        ours.both.load_state_dict(plain.both.state_dict())
    for side in (plain, ours):
        side.model(*batch(0)).backward()
    with pytest.raises(es.InvalidArgumentError, match=r"'users'.*not by value"):
        nn.utils.clip_grad_value_(ours.model.parameters(), 1e6)
    with pytest.raises(es.InvalidArgumentError, match="written to"):
        torch.clamp(gradient := ours.model.users.flag.grad, -1, 1, out=gradient)
    with pytest.raises(es.InvalidArgumentError, match="order inf"):
        nn.utils.clip_grad_norm_(ours.model.parameters(), 1e6, math.inf)
    for side in (plain, ours):
        side.both.step()
    assert_same_weights(plain, ours)


@pytest.mark.parametrize("cleared", [False, True])
@pytest.mark.parametrize("overflow", [math.inf, math.nan])
def test_a_step_that_is_skipped_for_a_dense_overflow_can_be_saved(saving_fleet, cleared, overflow):
    plain, ours = combined_twins(saving_fleet)
    for side in (plain, ours):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(2):
            side.model.zero_grad()
            scaler.scale(side.model(*batch(step))).backward()
            if step == 0:
                side.model.head.weight.grad.fill_(overflow)
            scaler.unscale_(side.both)
            nn.utils.clip_grad_norm_(side.model.parameters(), 0.1)
            scaler.step(side.both)
            scaler.update()
            if cleared:
                side.model.zero_grad()
            if side is ours:
                ours.sparse.save(f"step-{step}")
    assert_same_weights(plain, ours)

"""Each training loop runs on plain PyTorch and on the fleet, and must end with the same weights."""

import contextlib
import copy
import math

import embedshard as es
import pytest
import torch
from scrape import metric
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.checkpoint import checkpoint
from twins import (
    Model,
    PackedModel,
    assert_close,
    assert_same_weights,
    batch,
    make_twins,
    near_and_far,
    rows_of,
)


def accumulation(side, data):
    for seed in range(6):
        side.model(*data(seed)).backward()
        if seed % 3 == 2:
            side.step()


def module_called_twice(side, data):
    (side.model(*data(0)) + 2 * side.model(*data(1))).backward()
    side.step()


def backward_twice_through_one_graph(side, data):
    loss = side.model(*data(0))
    for _ in range(3):
        loss.backward(retain_graph=True)
    side.step()


def unused_output(side, data):
    users, tags = data(0)
    side.model.tags(tags)
    side.model.users(users).sum().backward()
    side.step()


def zero_grad(side, data):
    for seed, owner in enumerate([side.model, side.sparse]):
        for set_to_none in (True, False):
            side.model(*data(seed)).mul(math.inf if seed else 1).backward()
            loss = side.model(*data(seed + 5))
            side.dense.zero_grad()
            owner.zero_grad(set_to_none=set_to_none)
            loss.backward()
            side.step()


def autograd_grad_keeps_nothing(side, data):
    side.model(*data(0)).backward()
    torch.autograd.grad(side.model(*data(1)), list(side.model.parameters()))
    side.model(*data(2)).backward(inputs=[side.model.head.weight])
    side.step()


def evaluation_between_backward_and_step(side, data):
    side.model(*data(0)).backward()
    results = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            results.append(side.model(*data(1)).item())
    side.step()
    return results


def scheduler(side, data):
    rates = torch.optim.lr_scheduler.LambdaLR(side.sparse, [lambda n: 0.5**n, lambda n: n])
    for seed in range(3):
        side.model(*data(seed)).backward()
        side.step()
        rates.step()


def closure(side, data):
    def compute():
        loss = side.model(*data(0))
        loss.backward()
        return loss

    return side.sparse.step(compute)


def freezing(side, data):
    for seed in range(3):
        side.model.users.requires_grad_(seed == 1)
        side.model(*data(seed)).backward()
        side.step()


def autocast(side, data):
    with torch.autocast(data(0)[0].device.type, torch.bfloat16):
        loss = side.model(*data(0))
    loss.backward()
    side.step()


def clipping(side, data):
    norms = []
    for seed, limit in enumerate([0.1, 100.0]):
        (side.model(*data(seed)) + side.model(*data(seed + 5))).backward()
        norms += [side.clip(limit), side.clip(limit / 2)]
        side.sparse.param_groups[0]["lr"] *= 2
        side.step()
    return norms


def more_gradients_after_clipping(side, data):
    side.model(*data(0)).backward()
    side.clip(0.1)
    side.model(*data(1)).backward()
    side.step()


def more_gradients_after_scaling_one_table(side, data):
    side.model(*data(0)).backward()
    side.sparse.param_groups[1]["params"][0].grad.mul_(0.25)
    side.model(*data(1)).backward()
    side.step()


def reentrant_checkpoint_beside_a_plain_call(side, data):
    one = torch.ones((), device=data(0)[0].device, requires_grad=True)
    first = side.model(*data(0))
    inner = checkpoint(lambda factor: factor * side.model(*data(1)), one, use_reentrant=True)
    (first + inner + side.model(*data(2))).backward()
    side.step()


def backward_that_fails_half_way(side, data):
    def fail(_):
        raise MemoryError

    first, second = side.model(*data(0)), side.model(*data(1))
    first.register_hook(fail)  # Autograd takes the later call first.
    with pytest.raises(MemoryError):
        (first + second).backward()
    side.model.zero_grad()
    side.model(*data(2)).backward()
    side.step()


def clipped_step_abandoned(side, data):
    for seed, owner in enumerate([side.model, side.sparse]):
        side.model(*data(seed)).backward()
        side.clip(0.1)
        side.dense.zero_grad()
        owner.zero_grad()
        side.model(*data(seed + 5)).backward()
        side.step()


def loss_scaling(side, data, clip=False):
    scaler = torch.amp.GradScaler(data(0)[0].device.type)
    scales = []
    for seed in range(4):
        scaler.scale(side.model(*data(seed)) * (1e38 if seed == 1 else 1)).backward()
        if clip:
            scaler.unscale_(side.dense)
            scaler.unscale_(side.sparse)
            side.clip(0.1)
        scaler.step(side.dense)
        scaler.step(side.sparse)
        scaler.update()
        side.model.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [65536, 32768, 32768, 32768]


def loss_scaling_and_clipping(side, data):
    loss_scaling(side, data, clip=True)


LOOPS = [
    accumulation,
    module_called_twice,
    backward_twice_through_one_graph,
    unused_output,
    zero_grad,
    autograd_grad_keeps_nothing,
    evaluation_between_backward_and_step,
    scheduler,
    closure,
    freezing,
    autocast,
    clipping,
    more_gradients_after_clipping,
    more_gradients_after_scaling_one_table,
    reentrant_checkpoint_beside_a_plain_call,
    backward_that_fails_half_way,
    clipped_step_abandoned,
    loss_scaling,
    loss_scaling_and_clipping,
]


STYLES = {"separate": {}, "deferred": {"defer": True}, "packed": {"model_type": PackedModel}}
in_every_style = pytest.mark.parametrize("style", STYLES)


@near_and_far
@pytest.mark.parametrize(
    ("style", "loop"),
    # A packed collection has one output.
    [(s, loop) for s in STYLES for loop in LOOPS if (s, loop) != ("packed", unused_output)],
)
def test_loop_matches_plain_pytorch(way_fleet, device, style, loop):
    plain, ours = make_twins(way_fleet, device, **STYLES[style])
    before = rows_of(ours.model.users)
    want, got = (loop(side, lambda seed: batch(seed, device)) for side in (plain, ours))
    if want is not None:
        assert_close(got, want)
    assert_same_weights(plain, ours)
    assert not torch.equal(rows_of(ours.model.users), before)


@in_every_style
@pytest.mark.parametrize("way", ["two-shards", "same-host", "in-process"])
@pytest.mark.parametrize("device", ["cuda"])
def test_lookups_and_updates_follow_a_side_stream(way_fleet, style):
    plain, ours = make_twins(way_fleet, "cuda", **STYLES[style])
    batches = [batch(seed, "cuda") for seed in range(3)]
    torch.cuda.synchronize()
    for side in (plain, ours):
        with torch.cuda.stream(torch.cuda.Stream()):
            for users, tags in batches:
                late = torch.zeros_like(users)
                torch.cuda._sleep(20_000_000)  # Another stream would still read zeros.
                loss = side.model(late.copy_(users), tags)
                torch.cuda._sleep(20_000_000)
                loss.backward()
                side.step()
        torch.cuda.synchronize()
    assert_same_weights(plain, ours)


@pytest.mark.parametrize("way", ["in-process"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_gradients_memory_is_free_once_the_step_has_returned(way_fleet, device, elsewhere):
    """Its update takes long enough on a GPU for the write to overtake it."""
    table = way_fleet.table("t", rows=4, dim=512, optimizer=es.SGD(1), init=es.Constant(0))
    packed = es.torch.PackedCollection({"a": es.torch.Embedding(table)}).to(device)
    sparse, count = es.torch.Optimizer(packed), 1 << (18 if device == "cuda" else 4)
    ids = torch.arange(count, device=device) % 4
    jagged = es.torch.Jagged(["a"], ids, torch.tensor([0, count], device=device))
    for _ in range(3):
        gradient = torch.ones(count, 512, device=device)
        packed(jagged).values().backward(gradient)
        with contextlib.ExitStack() as stack:
            if elsewhere and device == "cuda":
                torch.cuda.synchronize()
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            sparse.step()
        gradient[count // 2 :] = 7
    assert metric(way_fleet, "embedshard_rows_updated_total", 'table="t"') == 12
    assert table.read(torch.arange(4))["weights"].eq(-3 * count / 4).all()


@near_and_far
@in_every_style
def test_compiled_model_matches_plain_pytorch(way_fleet, device, style):
    torch.compiler.reset()
    plain, ours = make_twins(way_fleet, device, **STYLES[style])
    # Inductor needs a compiler and half a minute. This back end traces the same graphs.
    compiled = torch.compile(ours.model, backend="aot_eager")
    for side, model in ((plain, plain.model), (ours, compiled)):
        for seed in range(4):
            model(*batch(seed, device)).backward()
            if seed % 2:
                side.step()
    assert_same_weights(plain, ours)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@in_every_style
def test_evaluation_saves_nothing_for_an_update(fleet, mode, style):
    plain, ours = make_twins(fleet, **STYLES[style])
    before = metric(fleet, "embedshard_ticket_bytes")
    with mode():
        assert_close(ours.model(*batch(0)), plain.model(*batch(0)))
    assert metric(fleet, "embedshard_ticket_bytes") <= before  # Old tickets may expire.
    assert ours.model(*batch(0)).isfinite()
    assert metric(fleet, "embedshard_ticket_bytes") != before


def test_groups_follow_the_modules_and_survive_a_state_dict(fleet):
    _, ours = make_twins(fleet)
    assert isinstance(ours.sparse, torch.optim.Optimizer)
    assert [group["table"] for group in ours.sparse.param_groups] == ["users", "tags"]
    ours.sparse.param_groups[1]["lr"] = 7.0
    again = es.torch.Optimizer(ours.model)
    again.load_state_dict(ours.sparse.state_dict())
    assert [group["lr"] for group in again.param_groups] == pytest.approx([0.1, 7.0])
    with pytest.raises(ValueError, match="users"):
        es.torch.Optimizer(ours.model.tags).load_state_dict(again.state_dict())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_step_after_the_model_is_cleared_warns_and_changes_no_row(fleet, set_to_none):
    plain, ours = make_twins(fleet)
    ours.model(*batch(0)).backward()
    ours.model.zero_grad(set_to_none)
    with pytest.warns(es.EmbedshardWarning, match="cleared before step"):
        ours.sparse.step()
    assert_same_weights(plain, ours, 0)


@near_and_far
@in_every_style
@pytest.mark.parametrize("clip", [False, True])
def test_overflow_without_a_scaler_is_refused_and_the_next_step_works(
    way_fleet, device, style, clip
):
    plain, ours = make_twins(way_fleet, device, **STYLES[style])
    (ours.model(*batch(0, device)) * math.nan).backward()
    if clip:
        assert ours.clip(1.0).isnan()
    with pytest.raises(es.InvalidArgumentError):
        ours.sparse.step()
    ours.model.zero_grad()
    for side in (plain, ours):
        accumulation(side, lambda seed: batch(seed, device))
    assert_same_weights(plain, ours)


def test_a_dense_optimizer_may_hold_the_flags(fleet):
    plain, ours = make_twins(fleet)
    for side, parameters in ((plain, plain.model.head), (ours, ours.model)):
        options = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True}
        side.dense = torch.optim.SGD(parameters.parameters(), **options)
        accumulation(side, batch)
    assert_same_weights(plain, ours)


def test_a_gradient_reaches_the_client_uncopied_and_is_never_written(fleet, monkeypatch):
    _, ours = make_twins(fleet)
    sent, handle = [], ours.sparse._writer._handle

    class Spy:
        def __getattr__(self, name):
            return getattr(handle, name)

        def step(self, features, gradients, *options):
            sent.extend(gradient.data_ptr() for gradient in gradients)
            return handle.step(features, gradients, *options)

    monkeypatch.setattr(ours.sparse._writer, "_handle", Spy())
    gradient = torch.ones(4, 6).T
    ours.model.users(batch(0)[0]).backward(gradient)
    ours.clip(0.1)
    ours.model.zero_grad()
    ours.model.users(batch(0)[0]).backward(gradient)
    ours.sparse.step()
    assert sent == [gradient.data_ptr()]

    output = ours.model.users(batch(0)[0])
    buffers = set()
    for _ in range(4):
        output.backward(gradient, retain_graph=True)
        buffers |= {e.gradient.data_ptr() for e in ours.model.users._pending.entries.values()}
    ours.sparse.step()
    assert len(buffers) == 2  # The caller's, then one of the client's.
    assert gradient._version == 0 and gradient.eq(1).all()


def test_a_gradient_that_the_caller_overwrites_is_refused(fleet):
    plain, ours = make_twins(fleet)
    gradient = torch.ones(6, 4)
    ours.model.users(batch(0)[0]).backward(gradient)
    gradient.mul_(2)
    with pytest.raises(es.Error, match=r"'users'.*changed in place"):
        ours.sparse.step()
    assert_same_weights(plain, ours, 0)


class WithPositions(Model):
    """Autograd hands `positions` the very memory that holds the gradient of `users`."""

    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(24))

    def forward(self, users, tags):
        return (self.users(users) + self.positions.view(6, 4)).square().sum()


def test_accumulating_a_dense_gradient_does_not_reach_a_pending_one(fleet):
    plain, ours = make_twins(fleet, model_type=WithPositions)
    for side in (plain, ours):
        accumulation(side, batch)
    assert_same_weights(plain, ours)


class Batches(torch.utils.data.Dataset):
    def __init__(self, module=None):
        self.module = module

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return batch(index) if self.module is None else self.module(batch(index)[0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_training_goes_on_beside_a_forking_loader_whose_workers_cannot_use_the_client(fleet):
    plain, ours = make_twins(fleet)
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "fork"}
    with pytest.raises(Exception, match="fork"):
        next(iter(torch.utils.data.DataLoader(Batches(ours.model.users), timeout=60, **options)))
    for side in (plain, ours):
        for inputs in torch.utils.data.DataLoader(Batches(), timeout=60, **options):
            side.model(*inputs).backward()
            side.step()
    assert_same_weights(plain, ours)


def test_a_copy_of_the_model_does_not_add_to_its_step(fleet):
    plain, ours = make_twins(fleet)
    for side in (plain, ours):
        side.model(*batch(0)).backward()
        copy.deepcopy(side.model)(*batch(1)).backward()
        side.step()
    assert_same_weights(plain, ours)


def test_gradients_that_are_replaced_through_the_param_groups_still_scale_the_step(fleet):
    sides = make_twins(fleet)
    for side in sides:
        scaler = torch.amp.GradScaler("cpu")
        for seed in range(2):
            scaler.scale(side.model(*batch(seed))).backward()
            for group in side.sparse.param_groups:
                for parameter in group["params"]:
                    parameter.grad = torch.nan_to_num(parameter.grad) / 4
            scaler.step(side.sparse)
            scaler.update()
            side.model.zero_grad()
    assert_same_weights(*sides)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.filterwarnings("ignore:.*has clipped")
def test_clipping_the_param_groups_is_refused(fleet, clip, foreach):
    _, ours = make_twins(fleet)
    ours.model(*batch(0)).backward()
    parameters = [p for group in ours.sparse.param_groups for p in group["params"]]
    with pytest.raises(es.Error, match=r"use es\.torch\.clip_grad_norm_"):
        clip(parameters, 0.1, foreach=foreach)


def test_a_gradient_of_zeros_that_has_no_memory_is_a_step(fleet):
    plain, ours = make_twins(fleet)
    ours.model.users(batch(0)[0]).sgn().sum().backward()
    ours.sparse.step()
    assert fleet.status()["users"].steps == [1, 1]
    assert_same_weights(plain, ours)


def test_step_hooks_and_the_profiler_see_a_step(fleet):
    _, ours = make_twins(fleet)
    seen = []
    for register in (
        ours.sparse.register_step_pre_hook,
        ours.sparse.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda optimizer, *_: seen.append(optimizer)):
            ours.sparse.step()
    assert seen == [ours.sparse] * 4
    with torch.autograd.profiler.profile() as profile:
        ours.sparse.step()
    assert "Optimizer.step#Optimizer.step" in [event.name for event in profile.function_events]

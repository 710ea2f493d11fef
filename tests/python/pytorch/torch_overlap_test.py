"""Pipelined steps and prefetched lookups."""

import embedshard as es
import pytest
import torch
from embedshard.torch import _joint_lookup
from scrape import lookups
from twins import (
    assert_same_weights,
    batch,
    fleet_on,
    jagged_of,
    make_twins,
    on_both_devices,
    on_every_way,
)


@on_both_devices
def test_pipelined_steps_equal_plain_ones(request, device):
    sides = make_twins(fleet_on(request, device), device, pipelined=True)
    for side in sides:
        for seed in range(4):
            side.model(*batch(seed, device)).backward()
            side.step()
    assert_same_weights(*sides)


def test_the_next_lookup_raises_a_pipelined_failure_once(fleet):
    module = es.torch.Embedding(fleet.table("t", capacity=2, dim=1, optimizer=es.SGD()))
    sparse = es.torch.Optimizer(module, pipelined=True)
    module(torch.arange(10)).sum().backward()
    sparse.step()
    with pytest.raises(es.Error) as caught:
        module(torch.tensor([7]))
    assert caught.value.code == "RESOURCE_EXHAUSTED"
    module(torch.tensor([7])).sum().backward()
    sparse.step()
    sparse.wait()
    assert module.table.ids().tolist() == [7]


def one_row(fleet, kind, device):
    """Returns a module of that kind, its input, and how to get the one number of its output."""
    table = fleet.table("t", rows=2, dim=1, optimizer=es.SGD(1), init=es.Constant(0))
    bag, ids = es.torch.EmbeddingBag(table).to(device), torch.tensor([[1]], device=device)
    if kind == "module":
        return bag, ids, lambda output: output
    if kind == "collection":
        return es.torch.EmbeddingBagCollection({"a": bag}), {"a": ids}, lambda output: output["a"]
    return es.torch.PackedCollection({"a": bag}), jagged_of({"a": ids}), lambda out: out.values()


of_every_kind = pytest.mark.parametrize("kind", ["module", "collection", "packed"])


@on_every_way
@of_every_kind
@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize(("exact", "rows"), [(True, [0, -1, -2, -3]), (False, [0, 0, -1, -2])])
def test_only_an_exact_prefetch_has_the_step_after_it(
    way_fleet, device, kind, pipelined, exact, rows
):
    module, inputs, pick = one_row(way_fleet, kind, device)
    sparse, seen = es.torch.Optimizer(module, pipelined=pipelined), []
    before = lookups(way_fleet)
    ahead = module.prefetch(inputs)  # No step comes before its use.
    for _ in range(4):
        output, ahead = pick(module(ahead)), module.prefetch(inputs, exact=exact)
        seen.append(output.item())
        output.sum().backward()
        sparse.step()
    assert seen == rows
    assert lookups(way_fleet) - before <= 5  # None is fetched twice.


@on_every_way
@of_every_kind
def test_an_exact_prefetch_has_every_change_before_its_use(way_fleet, device, kind):
    module, inputs, pick = one_row(way_fleet, kind, device)
    sparse, table = es.torch.Optimizer(module), way_fleet.table("t")

    def step():
        pick(module(inputs)).sum().backward()
        sparse.step()

    def write():
        table.write([1], weights=[[7.0]])

    def update():
        table.update([1], [[2.0]])

    for changes in ([], [step, step], [step, write], [update], [write, step], [step, update]):
        ahead = module.prefetch(inputs, exact=True)
        for change in changes:
            change()
        assert pick(module(ahead)).item() == table.lookup([1]).item(), changes


def test_a_model_takes_prefetched_inputs_once_and_at_their_own_modules(fleet):
    plain, ours = make_twins(fleet)
    users, tags = batch(0)
    ahead = ours.model.users.prefetch(users), ours.model.tags.prefetch(tags)
    with pytest.raises(ValueError, match="another module"):
        ours.model(*ahead[::-1])
    for side, inputs in ((plain, (users, tags)), (ours, ahead)):
        side.model(*inputs).backward()
        side.step()
    assert_same_weights(plain, ours)
    with pytest.raises(ValueError, match="used before"):
        ours.model(*ahead)


def test_a_cuda_prefetch_on_a_side_stream_waits_for_what_used_its_memory(cuda_fleet, monkeypatch):
    table = cuda_fleet.table("t", rows=2, dim=128, optimizer=es.SGD(), init=es.Constant(3))
    bags = es.torch.EmbeddingBagCollection({"a": es.torch.Embedding(table)}).cuda()
    side, allocated, allocate = torch.cuda.Stream(), [], _joint_lookup._allocate
    monkeypatch.setattr(
        _joint_lookup, "_allocate", lambda asked: allocated.append(allocate(asked)) or allocated[-1]
    )
    for _ in range(2):  # The first time allocates and loads kernels, which wait for the GPU.
        with torch.cuda.stream(side):
            ahead = bags.prefetch({"a": torch.tensor([1], device="cuda")})
            # As a tensor that was freed before the outputs took its place.
            torch.cuda._sleep(200_000_000)
            allocated[-1][0][0].fill_(-1)
        output = bags(ahead)["a"]
        torch.cuda.synchronize()
        assert output.unique().tolist() == [3]

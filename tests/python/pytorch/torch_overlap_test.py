"""Pipelined steps and prefetched lookups."""

import embedshard as es
import pytest
import torch
from twins import assert_same_weights, batch, fleet_on, make_twins, on_both_devices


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


@on_both_devices
@pytest.mark.parametrize("pipelined", [False, True])
def test_a_batch_prefetched_before_a_step_is_stale_by_that_step(request, device, pipelined):
    fleet = fleet_on(request, device)
    table = fleet.table("t", rows=2, dim=1, optimizer=es.SGD(1), init=es.Constant(0))
    bags = es.torch.EmbeddingBagCollection({"a": es.torch.EmbeddingBag(table)}).to(device)
    sparse = es.torch.Optimizer(bags, pipelined=pipelined)
    features, seen = {"a": torch.tensor([[1]], device=device)}, []
    ahead = bags.prefetch(features)
    for _ in range(4):
        output, ahead = bags(ahead)["a"], bags.prefetch(features)
        seen.append(output.item())
        output.sum().backward()
        sparse.step()
    assert seen == [0, 0, -1, -2]
    assert table.lookup([1]).item() == -4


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


def test_a_cuda_prefetch_on_a_side_stream_waits_for_what_used_its_memory(cuda_fleet):
    table = cuda_fleet.table("t", rows=2, dim=128, optimizer=es.SGD(), init=es.Constant(3))
    module, side = es.torch.Embedding(table).cuda(), torch.cuda.Stream()
    for _ in range(2):  # The first time allocates and loads kernels, which wait for the GPU.
        with torch.cuda.stream(side):
            ahead = module.prefetch(torch.tensor([1], device="cuda"))
            # As a tensor that was freed before the outputs took its place.
            torch.cuda._sleep(200_000_000)
            ahead._outputs[0].fill_(-1)
        output = module(ahead)
        torch.cuda.synchronize()
        assert output.unique().tolist() == [3]

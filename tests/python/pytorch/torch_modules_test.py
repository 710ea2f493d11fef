"""The modules against their namesakes in torch.nn, and against the conformance cases."""

import copy

import embedshard as es
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from twins import assert_close, fleet_on, on_both_devices, rows_of

ROWS = 7
examples = settings(
    max_examples=60, deadline=None, suppress_health_check=list(HealthCheck), database=None
)
index_types = st.sampled_from([torch.int32, torch.int64])
paddings = st.sampled_from([None, 0, -1])


def compare(fleet, device, plain, ids, offsets=None, weights=None):
    """Takes a step with the module on the fleet, and with `plain` on the CPU."""
    nn.init.normal_(plain.weight)  # The padding row too.
    ours = copy.deepcopy(plain).to(device)
    sparse = es.torch.offload(ours, fleet, es.SGD(lr=1.0), if_exists="replace")
    results = []
    for module, place in ((plain, "cpu"), (ours, device)):
        args = [None if x is None else x.to(place, copy=True) for x in (ids, offsets, weights)]
        if weights is not None:
            args[2].requires_grad_()
        output = module(*args) if isinstance(plain, nn.EmbeddingBag) else module(args[0])
        output.backward(torch.arange(output.numel(), device=place).sin().view(output.shape))
        results.append([output] + ([] if weights is None else [args[2].grad]))
    sparse.step()
    assert results[1][0].device.type == device
    assert_close(results[1], results[0])
    assert_close(rows_of(ours), plain.weight - plain.weight.grad)


@on_both_devices
@examples
@given(st.lists(st.integers(0, 3), max_size=3), index_types, paddings, st.booleans(), st.integers())
def test_embedding_matches_nn(request, device, shape, dtype, padding, by_frequency, seed):
    torch.manual_seed(seed % 2**32)
    plain = nn.Embedding(ROWS, 3, padding, scale_grad_by_freq=by_frequency)
    ids = torch.randint(ROWS, shape, dtype=dtype)
    compare(fleet_on(request, device), device, plain, ids.permute(*range(len(shape))[::-1] or [()]))


@on_both_devices
@examples
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=5),
    st.sampled_from(["sum", "weighted", "mean", "max"]),
    st.sampled_from(["starts", "starts and end", "2-D"]),
    index_types,
    paddings,
    st.integers(),
)
def test_bag_matches_nn(request, device, lengths, mode, layout, dtype, padding, seed):
    torch.manual_seed(seed % 2**32)
    plain = nn.EmbeddingBag(
        ROWS,
        5,
        mode=mode.replace("weighted", "sum"),
        include_last_offset=layout == "starts and end",
        padding_idx=padding,
    )
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(dtype)
    ids = torch.randint(ROWS, (sum(lengths),), dtype=dtype)
    if layout == "2-D":
        ids, offsets = torch.randint(ROWS, (len(lengths), lengths[0] + 1), dtype=dtype), None
    elif layout == "starts":
        offsets = offsets[:-1]
    weights = torch.randn(ids.shape) if mode == "weighted" else None
    compare(fleet_on(request, device), device, plain, ids, offsets, weights)


IDS = torch.tensor([1, 2, 3])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((IDS,), "1-D ids without offsets"),
        ((IDS[None], IDS), "2-D ids with offsets"),
        ((IDS.float(), IDS), "float32 for ids"),
        ((IDS, [0]), "list for offsets"),
        ((IDS[None], None, torch.ones(3)), "per_sample_weights has shape"),
        ((IDS[None], None, torch.ones(1, 3)), "needs mode 'sum'"),
        ((IDS, torch.tensor([0, 9])), "9"),
        ((IDS[None] + 20,), "21"),
    ],
)
def test_a_bad_call_names_the_table_and_the_cause(fleet, args, message):
    bag = es.torch.EmbeddingBag(fleet.table("items", rows=ROWS, dim=2, optimizer=es.SGD()))
    with pytest.raises(es.InvalidArgumentError, match=f"items.*{message}"):
        bag(*args)


def test_a_frozen_bag_still_gives_gradients_to_per_sample_weights(fleet):
    bag = nn.EmbeddingBag.from_pretrained(torch.arange(8.0).view(4, 2), mode="sum")
    sparse = es.torch.offload(bag, fleet, es.SGD(lr=1.0))
    weights = torch.ones(1, 3, requires_grad=True)
    bag(IDS[None], per_sample_weights=weights).sum().backward()
    sparse.step()
    assert weights.grad.tolist() == [[5, 9, 13]]
    assert rows_of(bag).flatten().tolist() == list(range(8))


def test_a_nested_tensor_is_a_batch_of_bags(fleet):
    plain = nn.EmbeddingBag(ROWS, 2, include_last_offset=True)
    ours = copy.deepcopy(plain)
    es.torch.offload(ours, fleet, es.SGD())
    bags = torch.nested.nested_tensor([IDS, IDS[:1]], layout=torch.jagged)
    assert_close(ours(bags), plain(bags))

"""However a step reaches its shard, and whichever modules make it, it has the same bits."""

import embedshard as es
import pytest
import torch
from scrape import metric
from torch import nn
from twins import WAYS, jagged_of, on_every_way, rows_of

ROWS, DIM, BAGS = 200_000, 16, 3000


def train(fleet, device, style, steps=3):
    """Returns the outputs and then the rows. Few ids repeat, so the shard pools on every way."""
    shape = {"rows": ROWS, "dim": DIM, "optimizer": es.RowwiseAdagrad(lr=0.1)}
    modes = {"a": "sum", "b": "mean", "c": "sum"}
    bags = {n: es.torch.EmbeddingBag(fleet.table(n, **shape), mode) for n, mode in modes.items()}
    kinds = {"collection": es.torch.EmbeddingBagCollection, "packed": es.torch.PackedCollection}
    model = kinds.get(style, nn.ModuleDict)(bags).to(device)
    sparse = es.torch.Optimizer(model, defer=style == "deferred")
    generator, results = torch.Generator().manual_seed(0), []
    for _ in range(steps):
        ids = {n: torch.randint(ROWS, (BAGS, 4), generator=generator).to(device) for n in bags}
        if style == "packed":
            output = model(jagged_of(ids)).values()
        elif style == "collection":
            output = torch.cat(list(model(ids).values()), 1)
        else:
            output = torch.cat([bags[name](own) for name, own in ids.items()], 1)
        results.append(output.detach().cpu())
        output.sin().sum().backward()
        sparse.step()
    results += [rows_of(bag) for bag in bags.values()]
    for name in bags:
        fleet.drop(name)
    return results


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_way_to_one_shard_and_every_module_gives_the_same_bits(lone_shards, device):
    want = train(lone_shards(device, "tcp"), device, "collection")
    for way in [*WAYS[1:], *(["other-gpu"] if device == "cuda" else [])]:
        for style in ("separate", "deferred", "collection", "packed"):
            got = train(lone_shards(device, way), device, style)
            assert all(map(torch.equal, got, want)), (way, style)


@pytest.mark.parametrize(
    ("device", "way"),
    [("cpu", "same-host"), ("cpu", "in-process"), ("cuda", "other-gpu"), ("cuda", "same-host")],
)
@pytest.mark.parametrize("style", ["deferred", "packed"])
def test_on_one_host_no_byte_of_a_step_goes_by_grpc(way_fleet, device, way, style):
    module = es.torch.Embedding(way_fleet.table("t", rows=ROWS, dim=DIM, optimizer=es.SGD()))
    model = (es.torch.PackedCollection({"a": module}) if style == "packed" else module).to(device)
    sparse, before = es.torch.Optimizer(model, defer=style == "deferred"), way_fleet.statistics()
    for count in (1, 100, 50_000):
        ids = torch.arange(count, device=device)[None]
        output = model(jagged_of({"a": ids})).values() if style == "packed" else model(ids)
        output.square().sum().backward()
        sparse.step()
    after = way_fleet.statistics()
    assert (after.sent_bytes, after.received_bytes) == (before.sent_bytes, before.received_bytes)
    assert after.shared_bytes - before.shared_bytes >= 2 * 50_000 * DIM * 4
    # Only a trainer on another GPU copies its payloads.
    assert (after.download_seconds > before.download_seconds) == (way == "other-gpu")


@on_every_way
@pytest.mark.parametrize("style", ["separate", "packed"])
def test_the_ids_of_a_step_are_sorted_before_its_gradients_come(way_fleet, device, style):
    before = metric(way_fleet, "embedshard_sorts_total", 'when="early"')
    train(way_fleet, device, style, steps=12)
    # The first step teaches the shard which lookups make an update. Far from the trainer, it sorts
    # on another thread, which an update may overtake.
    assert metric(way_fleet, "embedshard_sorts_total", 'when="early"') - before >= 3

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


@pytest.mark.parametrize("way", ["tcp", "two-shards"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_ids_that_are_sorted_ahead_serve_only_an_update_of_their_own_lookup(way_fleet, device):
    """The batches repeat their ids so often that the client sums their gradients."""
    tables = [
        way_fleet.table(name, rows=50, dim=32, optimizer=es.SGD(1), init=es.Constant(0))
        for name in "ab"
    ]
    packed = es.torch.PackedCollection({t.name: es.torch.EmbeddingBag(t, "sum") for t in tables})
    sparse, wanted = es.torch.Optimizer(packed.to(device)), torch.zeros(2, 50)
    generator = torch.Generator().manual_seed(0)
    # Each step's lookups, and which of them get a gradient.
    for step, used in enumerate([[1], [1], [1, 1], [1], [1, 0], [0, 1], [1], [1], [1]]):
        packed["a"].requires_grad_(step != 7)
        ids = torch.randint(50, (len(used), 2, 2048, 3), generator=generator)
        batches = [jagged_of(dict(zip("ab", own.to(device), strict=True))) for own in ids]
        outputs = [packed(packed.prefetch(b) if step % 2 else b).values() for b in batches]
        for own, output, use in zip(ids, outputs, used, strict=True):
            sums = wanted.gather(1, own.flatten(1)).view_as(own).sum(2)
            assert output[:, ::32].T.tolist() == sums.tolist()
            if use:
                output.backward(torch.arange(2048, device=device)[:, None].expand(-1, 64) % 4.0)
        for own in ids[torch.tensor(used, dtype=torch.bool)]:
            terms = (torch.arange(2048) % 4.0).repeat_interleave(3)
            for place in range(int(step == 7), 2):
                wanted[place].index_add_(0, own[place].flatten(), -terms)
        sparse.step()
    assert [t.read(torch.arange(50))["weights"][:, 0].tolist() for t in tables] == wanted.tolist()

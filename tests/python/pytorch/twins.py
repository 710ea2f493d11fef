"""A model in plain PyTorch and its copy on a fleet, trained side by side."""

import copy
import itertools

import embedshard as es
import embedshard.torch
import pytest
import torch
from torch import nn

# Runs a test with CPU shards and tensors, and again with GPU shards and CUDA tensors on both paths.
on_both_devices = pytest.mark.parametrize(
    "device", ["cpu", "cuda", pytest.param("cuda", id="cuda-direct")]
)

WAYS = ["two-shards", "tcp", "same-host", "in-process"]
# These run a test on the `way_fleet` of each way that a call can take, or of the two extremes.
on_every_way = pytest.mark.parametrize(
    ("device", "way"), [*itertools.product(["cpu", "cuda"], WAYS), ("cuda", "other-gpu")]
)
near_and_far = pytest.mark.parametrize(
    ("device", "way"), list(itertools.product(["cpu", "cuda"], ["two-shards", "in-process"]))
)


def fleet_on(request, device):
    return request.getfixturevalue("cuda_fleet" if device == "cuda" else "fleet")


def assert_close(got, want, tolerance=1e-5):
    """The default allows for float32 sums of a few dozen terms near 1, in another order."""
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance, check_device=False)


def rows_of(module):
    return module.table.read(torch.arange(module.num_embeddings))["weights"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(12, 4)
        self.tags = nn.EmbeddingBag(9, 4, mode="mean", padding_idx=0)
        self.head = nn.Linear(8, 1)

    def forward(self, users, tags):
        both = torch.cat([self.users(users), self.tags(tags)], dim=1)
        return self.head(both).float().square().mean()


def jagged_of(features, weights=None):
    """From each key's 2-D ids, or its 1-D ids and their offsets with the last."""
    ids, lengths = [], []
    for feature in features.values():
        if isinstance(feature, tuple):
            ids.append(feature[0])
            lengths.append(feature[1].diff())
        else:
            ids.append(feature.flatten())
            lengths.append(feature.new_full(feature.shape[:1], feature.shape[1]))
    offsets = nn.functional.pad(torch.cat(lengths).cumsum(0), (1, 0))
    return es.torch.Jagged(list(features), torch.cat(ids), offsets, weights)


class PackedModel(nn.Module):
    """Computes what `Model` does. Once it is offloaded, it does so through one collection."""

    users = property(lambda self: self.bags["users"])
    tags = property(lambda self: self.bags["tags"])

    def __init__(self):
        super().__init__()
        self.bags = {
            "users": nn.EmbeddingBag(12, 4, mode="sum"),
            "tags": nn.EmbeddingBag(9, 4, mode="mean", padding_idx=0),
        }
        self.packed = es.torch.PackedCollection(self.bags)
        self.head = nn.Linear(8, 1)

    def forward(self, users, tags):
        if isinstance(self.users, nn.EmbeddingBag):
            both = torch.cat([self.users(users[:, None]), self.tags(tags)], dim=1)
        else:
            both = self.packed(jagged_of({"tags": tags, "users": users[:, None]})).values()
        return self.head(both).float().square().mean()


def batch(seed, device="cpu", size=6):
    generator = torch.Generator().manual_seed(seed)
    users = torch.randint(12, (size,), generator=generator)
    return users.to(device), torch.randint(9, (size, 3), generator=generator).to(device)


class Side:
    """A model with one optimizer for its embeddings and one for the rest."""

    def __init__(self, model, sparse, clip):
        self.model, self.sparse, self.clip = model, sparse, clip
        self.dense = torch.optim.SGD(model.head.parameters(), lr=0.1)

    def step(self):
        self.dense.step()
        self.sparse.step()
        self.model.zero_grad()


def plain_side(model):
    # SGD, unlike Adagrad, shows a gradient that is wrong by a constant factor.
    groups = [{"params": [m.weight]} for m in (model.users, model.tags)]

    def clip(limit):
        return nn.utils.clip_grad_norm_(model.parameters(), limit)

    return Side(model, torch.optim.SGD(groups, lr=0.1), clip)


def make_twins(fleet, device="cpu", model_type=Model, **options):
    """Returns the plain side and the fleet's."""
    torch.manual_seed(0)
    plain = model_type().to(device)
    model = copy.deepcopy(plain)
    sparse = es.torch.offload(model, fleet, es.SGD(lr=0.1), **options)
    return plain_side(plain), Side(model, sparse, lambda x: es.torch.clip_grad_norm_(model, x))


def assert_same_weights(plain, ours, tolerance=1e-5):
    assert_close(rows_of(ours.model.users), plain.model.users.weight, tolerance)
    assert_close(rows_of(ours.model.tags), plain.model.tags.weight, tolerance)
    assert_close(ours.model.head.weight, plain.model.head.weight, tolerance)

"""A model in plain PyTorch and its copy on a fleet, trained side by side."""

import copy

import embedshard as es
import embedshard.torch
import pytest
import torch
from torch import nn

# Runs a test with CPU shards and tensors, and again with GPU shards and CUDA tensors on both paths.
on_both_devices = pytest.mark.parametrize(
    "device", ["cpu", "cuda", pytest.param("cuda", id="cuda-direct")]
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

"""TorchRec's collections, offloaded in place, beside the same on local tables."""

import copy

import embedshard as es
import embedshard.torch
import pytest
import torch
import torchrec
from scrape import lookups
from torch.testing import assert_close
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper


def bags(weighted=False, device=None, **options):
    second = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    configs = [
        torchrec.EmbeddingBagConfig(900, 8, "a", feature_names=["x", "y"], **options),
        torchrec.EmbeddingBagConfig(900, 4, "b", feature_names=["y", "z"], pooling=second),
    ]
    return torchrec.EmbeddingBagCollection(configs, weighted, device)


def sequences(device=None):
    configs = [
        torchrec.EmbeddingConfig(900, 4, name, feature_names=keys)
        for name, keys in (("a", ["x", "y"]), ("b", ["y", "z"]))
    ]
    return torchrec.EmbeddingCollection(configs, device, need_indices=True)


def batch(seed):
    torch.manual_seed(seed)
    lengths = torch.randint(4, (4 * 5,))
    ids = torch.randint(30, (int(lengths.sum()),))
    return torchrec.KeyedJaggedTensor(list("zwxy"), ids, torch.rand(len(ids)), lengths)


def tensors_of(output):
    if isinstance(output, torchrec.KeyedTensor):
        return output.to_dict()
    return {name: (one.values(), one.lengths(), one.weights()) for name, one in output.items()}


@pytest.mark.parametrize("make", [bags, lambda: bags(weighted=True), sequences])
def test_a_collection_trains_in_a_combined_optimizer_with_one_round_trip(fleet, make):
    plain = make()
    ours, before = copy.deepcopy(plain), copy.deepcopy(plain.state_dict())
    sparse = es.torch.offload(ours, fleet, es.SGD(0.1))
    makers = [
        lambda dense: torch.optim.SGD(dense, 0.1),
        lambda dense: es.torch.combine(torch.optim.SGD(dense, 0.1), sparse),
    ]
    outputs = []
    for model, maker in zip((plain, ours), makers, strict=True):
        optimizer = CombinedOptimizer(
            [KeyedOptimizerWrapper(dict(model.named_parameters()), maker)]
        )
        for step in range(3):
            outputs.append(output := model(batch(step)))
            parts = output.to_dict() if hasattr(output, "to_dict") else output
            values = [one if torch.is_tensor(one) else one.values() for one in parts.values()]
            sum((value + 1).square().sum() for value in values).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert lookups(fleet) <= 3 * fleet.shard_count
    assert isinstance(ours, type(plain))
    assert [type(output) for output in outputs[3:]] == [type(output) for output in outputs[:3]]
    assert_close(*([tensors_of(output) for output in some] for some in (outputs[3:], outputs[:3])))
    assert_close(es.torch.full_state_dict(ours), plain.state_dict())

    ours.load_state_dict(before)
    es.torch.onload(ours)
    assert type(ours) is type(plain)
    assert_close(tensors_of(ours(batch(0))), tensors_of(outputs[0]))


def test_tables_on_the_meta_device_start_from_their_configs(fleet):
    meta = torch.device("meta")
    model = torch.nn.ModuleList([bags(device=meta, init_fn=torch.nn.init.ones_), sequences(meta)])
    es.torch.offload(model, fleet, es.SGD())
    own, *usual = es.torch.full_state_dict(model).values()
    assert own.eq(1).all()
    for weight in usual:
        assert 0.99 / 30 < weight.abs().max() <= 1 / 30

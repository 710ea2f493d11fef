"""Weight decay, and an optimizer's state that goes to the tables, beside PyTorch's optimizers."""

import copy
import functools

import embedshard as es
import pytest
import torch
from torch import nn, optim
from twins import assert_close, fleet_on, rows_of

DECAY = {"lr": 0.1, "weight_decay": 0.3}
DECOUPLED = {**DECAY, "weight_decay_mode": "decoupled"}


def train(module, optimizer, seeds, ids=None):
    """Unless `ids` says otherwise, every step names every row."""
    device = next(module.parameters()).device
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        chosen = torch.arange(10) if ids is None else ids(generator)
        target = torch.randn(len(chosen), 4, generator=generator)
        (module(chosen.to(device)) - target.to(device)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def some_ids(generator):
    return torch.randint(10, (6,), generator=generator)


def new_module(device="cpu", sparse=False):
    torch.manual_seed(0)
    return nn.Embedding(10, 4, sparse=sparse).to(device)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (optim.SGD, es.SGD(**DECAY)),
        (optim.SGD, es.SGD(**DECOUPLED)),
        (optim.Adagrad, es.Adagrad(**DECAY)),
        # Dense Adam adds its eps at another point than SparseAdam, so these have next to none.
        (functools.partial(optim.Adam, eps=1e-15), es.Adam(eps=1e-15, **DECAY)),
        (functools.partial(optim.AdamW, eps=1e-15), es.Adam(eps=1e-15, **DECOUPLED)),
    ],
)
def test_decay_is_pytorchs_on_the_rows_that_a_step_names(request, device, theirs, ours):
    plain = new_module(device)
    model = copy.deepcopy(plain)
    sparse = es.torch.offload(model, fleet_on(request, device), ours)
    assert model.table.definition.optimizer == ours
    train(plain, theirs(plain.parameters(), **DECAY), range(5))
    train(model, sparse, range(5))
    before = rows_of(model)
    assert_close(before, plain.weight)
    train(model, sparse, [5], lambda _: torch.tensor([3]))
    assert (rows_of(model) != before).any(1).nonzero().tolist() == [[3]]


def test_a_decay_with_no_mode_warns(fleet):
    with pytest.warns(es.EmbedshardWarning, match="'t': weight_decay does nothing"):
        fleet.table("t", rows=2, dim=2, optimizer=es.RowwiseAdagrad(weight_decay=0.1))
    with pytest.warns(es.EmbedshardWarning, match="'t': weight_decay does nothing"):
        fleet.table("t").alter(optimizer=es.RowwiseAdagrad(weight_decay=0.2))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("theirs", "ours", "ids"),
    [
        (optim.Adagrad, es.Adagrad(0.1), some_ids),
        (optim.SparseAdam, es.Adam(0.1), some_ids),
        (optim.Adam, es.Adam(0.1), None),
        (optim.AdamW, es.Adam(0.1, weight_decay=0.01, weight_decay_mode="decoupled"), None),
    ],
)
def test_training_goes_on_as_if_it_had_never_moved(request, device, theirs, ours, ids):
    plain, model = (new_module(device, sparse=theirs is optim.SparseAdam) for _ in range(2))
    train(plain, theirs(list(plain.parameters()), lr=0.1), range(7), ids)
    old = theirs(list(model.parameters()), lr=0.1)
    train(model, old, range(4), ids)
    fleet = fleet_on(request, device)
    sparse = es.torch.offload(model, fleet, ours, optimizer_state=old)
    assert fleet.status()["embedding"].steps == [4, 4]
    train(model, sparse, range(4, 7), ids)
    assert_close(rows_of(model), plain.weight)


def test_row_wise_adagrad_takes_the_means_and_a_relaunch_keeps_its_own(fleet):
    model, later = new_module(), new_module()
    old = optim.Adagrad(model.parameters())
    train(model, old, range(3))
    sums = old.state[model.weight]["sum"]
    es.torch.offload(model, fleet, es.RowwiseAdagrad(), optimizer_state=old)
    unused = optim.Adagrad(later.parameters())
    es.torch.offload(later, fleet, es.RowwiseAdagrad(), if_exists="attach", optimizer_state=unused)
    assert_close(later.table.read(torch.arange(10))["accumulator"], sums.mean(1))


def test_the_step_is_saved_and_restored(saving_fleet):
    model = new_module()
    old = optim.Adam(model.parameters())
    train(model, old, range(3))
    sparse = es.torch.offload(model, saving_fleet, es.Adam(), optimizer_state=old)
    sparse.save("moved")
    train(model, sparse, [3])
    sparse.restore("moved")
    assert saving_fleet.status()["embedding"].steps == [3, 3]


def test_state_that_does_not_fit_is_refused_and_nothing_changes(fleet):
    def refused(problem, make, rule, spoil=lambda old: old):
        model = new_module()
        old = make(model.parameters())
        train(model, old, [0])
        with pytest.raises(es.InvalidArgumentError, match=problem):
            es.torch.offload(model, fleet, rule, optimizer_state=spoil(old))
        assert type(model) is nn.Embedding and not fleet.tables()

    def overflowed(old):
        next(iter(old.state.values()))["sum"][0] = torch.inf
        return old

    refused("es.Adagrad cannot take the state of Adam", optim.Adam, es.Adagrad())
    refused("Adam with amsgrad", lambda p: optim.Adam(p, amsgrad=True), es.Adam())
    refused("the state of SGD", lambda p: optim.SGD(p, momentum=0.9), es.SGD())
    refused("want the optimizer itself", optim.Adam, es.Adam(), lambda old: old.state_dict())
    refused("not of a copy", optim.Adam, es.Adam(), copy.deepcopy)
    refused("accumulator is not finite", optim.Adagrad, es.Adagrad(), overflowed)


def test_a_dense_optimizers_state_from_before_offload_names_the_remedy(fleet):
    model = new_module()
    old = optim.Adam(model.parameters())
    train(model, old, [0])
    es.torch.offload(model, fleet, es.Adam())
    with pytest.raises(es.InvalidArgumentError, match=r"from before offload.*optimizer_state"):
        optim.Adam(model.parameters()).load_state_dict(old.state_dict())

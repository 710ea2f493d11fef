"""A PyTorch trainer takes an altered optimizer's rate at every step, and after it has resumed."""

import copy

import embedshard as es
import embedshard.torch
import pytest
import torch
import torch.distributed.checkpoint as dcp
from cluster import DEVICE
from jobs import IDS, counter, counts
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

BATCH = torch.tensor(IDS)


@pytest.fixture
def fleet(tmp_path):
    with es.local_fleet(2, DEVICE, tmp_path / "rows", cpu_threads=1) as started:
        yield started


class Trainer:
    """Each step adds a table's rate to all of its values. It has a connection of its own."""

    def __init__(self, fleet, combined, names=("t",), **options):
        own = es.connect(fleet.addresses)
        self.members = {name: es.torch.Embedding(own.table(name)) for name in names}
        packed = len(names) > 1
        self.model = es.torch.PackedCollection(self.members) if packed else self.members[names[0]]
        self.optimizer = self.sparse = es.torch.Optimizer(self.model, **options)
        if combined:
            self.model = nn.ModuleList([self.model, nn.Linear(1, 1).requires_grad_(False)])
            self.optimizer = es.torch.combine(torch.optim.SGD(self.model.parameters()), self.sparse)
        self.tables = self.model[0] if combined else self.model

    def backward(self):
        if (count := len(self.members)) == 1:
            rows = self.tables(BATCH)
        else:
            offsets = torch.arange(count + 1) * len(BATCH)
            batch = es.torch.Jagged(list(self.members), BATCH.repeat(count), offsets)
            rows = self.tables(batch).values()
        (-rows.sum()).backward()

    def step(self):
        self.backward()
        self.optimizer.step()


@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize("overtaken", [False, True])
def test_clipped_steps_take_the_new_rate(fleet, combined, overtaken):
    table = counter(fleet, "t")
    trainer = Trainer(fleet, combined)
    if not overtaken:
        table.alter(optimizer=es.SGD(100))
    for step in range(3):
        trainer.backward()
        if overtaken and step == 0:
            table.alter(optimizer=es.SGD(100))
        es.torch.clip_grad_norm_(trainer.model, 1e9)
        trainer.optimizer.step()
    assert counts(table) == {300}


def test_the_step_behind_an_overtaken_pipelined_one_takes_the_new_rate(fleet):
    table = counter(fleet, "t")
    trainer = Trainer(fleet, False, pipelined=True)
    for rate in range(2, 22):  # Whether the first step has heard of the alter by then is a race.
        (before,) = counts(table)
        losses = [-trainer.model(trainer.model.prefetch(BATCH)).sum() for _ in range(2)]
        table.alter(optimizer=es.SGD(rate))
        for loss in losses:
            loss.backward()
            trainer.optimizer.step()
        trainer.optimizer.wait()
        assert counts(table) == {before + 2 * rate}


def test_a_step_whose_deferred_lookup_hears_of_the_alter_takes_the_new_rate(fleet):
    table = counter(fleet, "t")
    trainer = Trainer(fleet, False, defer=True)
    trainer.backward()
    unread = trainer.model(BATCH)
    table.alter(optimizer=es.SGD(100))
    trainer.optimizer.step()
    assert (unread.sum().item(), counts(table)) == (0, {100})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["alone", "combined", "distributed"])
@pytest.mark.parametrize("steps_before_saving", [0, 1])
def test_a_resumed_trainer_has_the_new_rate(fleet, tmp_path, way, steps_before_saving):
    tables, names = [counter(fleet, name) for name in "ab"], ("a", "b")
    first = Trainer(fleet, way != "alone", names)
    first.step()
    tables[0].alter(optimizer=es.SGD(100))
    for _ in range(steps_before_saving):
        first.step()
    if way == "distributed":
        dcp.save(get_optimizer_state_dict(first.model, first.optimizer), checkpoint_id=tmp_path)
    state = copy.deepcopy(first.optimizer.state_dict())

    second = Trainer(fleet, way != "alone", names)
    if way == "distributed":
        state = get_optimizer_state_dict(second.model, second.optimizer)
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(second.model, second.optimizer, state)
    else:
        second.optimizer.load_state_dict(state)
    second.step()
    steps = steps_before_saving + 1
    assert [counts(table) for table in tables] == [{1 + 100 * steps}, {1 + steps}]


@pytest.mark.filterwarnings("ignore::embedshard.EmbedshardWarning")
def test_going_back_to_before_the_alter_goes_back_to_the_old_rate(fleet):
    table = counter(fleet, "t")
    trainer = Trainer(fleet, True)
    trainer.sparse.save("start")
    state = copy.deepcopy(trainer.optimizer.state_dict())
    assert state["param_groups"][-1]["tables"] == ["t"]
    table.alter(optimizer=es.SGD(100))
    trainer.step()
    trainer.sparse.restore("start")
    trainer.optimizer.load_state_dict(state)
    trainer.step()
    fleet.refresh()
    assert counts(table) == {1}


@pytest.mark.parametrize("combined", [False, True])
def test_a_table_that_was_paused_by_a_rate_of_zero_trains_again(fleet, combined):
    table = counter(fleet, "t")
    trainer = Trainer(fleet, combined)
    for rate in (0, 5):
        table.alter(optimizer=es.SGD(rate))
        for _ in range(3):
            trainer.step()
    assert counts(table) == {15}


def test_a_group_at_a_rate_of_zero_says_that_it_cannot_follow(fleet):
    table = counter(fleet, "t")
    table.alter(optimizer=es.SGD(0))
    trainer = Trainer(fleet, True)
    table.alter(optimizer=es.SGD(5))
    with pytest.warns(es.EmbedshardWarning, match="'t'.*param group"):
        trainer.step()


@pytest.mark.filterwarnings("ignore::embedshard.EmbedshardWarning")
def test_a_new_trainer_that_goes_back_to_before_the_alter_has_the_old_rates(fleet):
    tables, names = [counter(fleet, name) for name in "ab"], ("a", "b")
    first = Trainer(fleet, True, names)
    first.sparse.save("start")
    state = copy.deepcopy(first.optimizer.state_dict())
    tables[0].alter(optimizer=es.SGD(100))
    second = Trainer(fleet, True, names)
    second.sparse.restore("start")
    second.optimizer.load_state_dict(state)
    second.step()
    fleet.refresh()
    assert [counts(table) for table in tables] == [{1}, {1}]

"""A table is changed in place, on all shards or on none, while it trains."""

import random
import subprocess
import time

import embedshard as es
import embedshard.torch
import numpy as np
import pytest
import torch
from cluster import DEVICE, primary, until
from embedshard._programs import find
from jobs import IDS, ONES, RULES, counter, counts

BUDGETS = [None, 3000]


@pytest.fixture(scope="module", params=["three-shards", "in-process"])
def shared(request):
    lone = request.param == "in-process"
    with es.local_fleet(1 if lone else 3, DEVICE, in_process=lone, cpu_threads=1) as own:
        yield own


@pytest.fixture
def fleet(shared):
    yield shared
    for name in shared.tables():
        shared.drop(name)


def teach(table, ids, steps=3):
    for step in range(steps):
        table.update(ids, np.sin(table.lookup(ids) * 50 + step))


def bits(table, ids):
    return {field: rows.tobytes() for field, rows in table.read(ids).items()}


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_enlarged_table_has_the_bits_of_one_that_was_large_from_the_start(fleet, dtype, budget):
    rule = {"dim": 5, "optimizer": es.Adagrad(0.1, initial_accumulator=0.5), "sharding": "rows"}
    rule |= {"dtype": dtype, "gpu_budget_bytes": budget}
    results = []
    for rows in (100, 700_000):
        table = fleet.table("t", rows=rows, **rule)
        teach(table, np.arange(100))
        table.alter(rows=700_000)
        teach(table, np.arange(50, 700_000, 999))
        results.append((bits(table, np.arange(700_000)), fleet.status()["t"].steps))
        fleet.drop("t")
    assert results[0] == results[1]


def test_another_connection_may_use_the_new_rows_at_once(fleet):
    table = fleet.table("t", rows=10, dim=2, optimizer=es.SGD(1), init=es.Constant(1))
    other = es.connect(fleet.addresses).table("t")
    module = es.torch.PackedCollection({"f": es.torch.EmbeddingBag(other, "sum")})
    uses = [
        lambda id: module(
            es.torch.Jagged(["f"], torch.tensor([id]), torch.tensor([0, 1]))
        ).values(),
        lambda id: other.lookup([id]),
        lambda id: other.read([id])["weights"],
    ]
    for last, use in enumerate(uses * 2, 10):
        with pytest.raises(es.InvalidArgumentError):
            use(last)
        table.alter(rows=last + 1)
        assert use(last).tolist() == [[1, 1]]
    assert other.rows == 16


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_full_table_is_enlarged_made_to_evict_and_made_to_refuse_again(fleet, budget):
    table = fleet.table("t", capacity=100, dim=4, optimizer=es.Adam(0.1), gpu_budget_bytes=budget)
    teach(table, np.arange(100))
    before = bits(table, np.arange(100))
    with pytest.raises(es.Error, match="alter it to have a larger capacity"):
        teach(table, np.arange(100, 150))
    table.alter(capacity=150)
    teach(table, np.arange(100, 150))
    assert bits(table, np.arange(100)) == before
    with pytest.raises(es.Error, match="a shard has 150 of its rows, and would have room for 60"):
        table.alter(capacity=60)
    assert table.rows == fleet.tables()["t"].capacity == 150

    table.alter(capacity=60, when_full="evict_least_recent")
    teach(table, np.arange(150, 160), 1)
    assert table.ids().tolist() == list(range(100, 160))
    table.alter(when_full="refuse")
    with pytest.raises(es.Error, match="it is full"):
        teach(table, [1000])


@pytest.mark.parametrize("step", [None, 0, 1_000_000])
def test_a_time_to_live_counts_the_updates_before_it_whatever_the_new_step(fleet, step):
    table = fleet.table("t", capacity=100, dim=1, optimizer=es.SGD(), sharding="rows")
    for key in range(10):
        teach(table, [key], 1)
    table.alter(time_to_live=5, step=step)
    teach(table, [10], 1)
    assert table.ids().tolist() == [6, 7, 8, 9, 10]
    assert set(fleet.status()["t"].steps) == {(10 if step is None else step) + 1}


@pytest.mark.parametrize("when_full", ["evict_least_recent", "evict_least_frequent"])
def test_the_order_of_eviction_outlasts_a_smaller_step(fleet, when_full):
    options = {"capacity": 200_000, "when_full": when_full, "sharding": "table"}
    table = fleet.table("t", dim=1, optimizer=es.SGD(), **options)
    for first in range(0, 10_000, 1000):  # A higher id is used later, and more often.
        teach(table, np.arange(first, 200_000), 1)
    table.alter(step=0)
    teach(table, np.arange(200_000, 207_000), 1)
    assert np.array_equal(table.ids(), np.arange(7000, 207_000))


@pytest.mark.parametrize("size", [{"rows": 5000}, {"capacity": 9000}])
def test_a_gpu_budget_comes_and_goes_and_changes_no_bit(fleet, size):
    results = []
    for budgets in ([None] * 5, [3000, 90_000, None, 0, 1 << 40]):
        table = fleet.table("t", dim=8, optimizer=es.Adam(0.1), sharding="rows", **size)
        for turn, budget in enumerate(budgets):
            teach(table, np.arange(turn, 5000, 3 + turn))
            table.alter(gpu_budget_bytes=budget)
            in_host = fleet.status()["t"].host_memory_bytes > 0
            assert in_host == (DEVICE != "cpu" and budget in (3000, 90_000, 0))
        results.append(bits(table, np.arange(5000)))
        fleet.drop("t")
    assert results[0] == results[1]


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("size", [{"rows": 300}, {"capacity": 900}])
def test_settings_keep_the_state_and_another_optimizer_starts_its_own(fleet, size, budget):
    ids = np.arange(300)
    options = {"dim": 3, "sharding": "rows", "gpu_budget_bytes": budget, **size}
    table = fleet.table("t", optimizer=es.RowwiseAdagrad(0.1), **options)
    teach(table, ids)
    before = bits(table, ids)
    table.alter(optimizer=es.RowwiseAdagrad(0.2, max_norm=1))
    assert bits(table, ids) == before

    for rule in (
        es.Adam(0.3),
        es.Ftrl(0.1, l1=0.01, initial_accumulator=2),
        es.SGD(1),
        es.Adagrad(),
    ):
        twin = fleet.table("twin", optimizer=rule, **options)
        twin.write(ids, weights=table.lookup(ids))
        table.alter(optimizer=rule, step=0)
        assert table.definition.optimizer == rule
        for own in (table, twin):
            teach(own, ids)
        assert bits(table, ids) == bits(twin, ids)
        fleet.drop("twin")


@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize("moment", ["before the lookup", "before the step"])
def test_a_trainer_takes_the_new_rate_unless_it_has_set_its_own(fleet, moment, combined):
    tables = [counter(fleet, name) for name in ("follows", "own")]
    trainer = es.connect(fleet.addresses)
    model = torch.nn.ModuleList(es.torch.Embedding(trainer.table(own.name)) for own in tables)
    optimizer = es.torch.Optimizer(model)
    optimizer.param_groups[1]["lr"] = 3
    if combined:
        dense = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        optimizer = es.torch.combine(dense, optimizer)
    for step in range(3):
        for now in ("before the lookup", "before the step"):
            for table in tables * (step == 0 and now == moment):
                table.alter(optimizer=es.SGD(100))
            if now == "before the lookup":
                (-sum(module(torch.tensor(IDS)).sum() for module in model)).backward()
        optimizer.step()
    assert [counts(table) for table in tables] == [{300}, {9}]


def test_bad_changes_are_refused_with_their_cause(fleet):
    table = counter(fleet, "t")
    keyed = fleet.table("k", capacity=10, dim=1, optimizer=es.SGD())
    before = fleet.tables()
    for own, change, message in [
        (table, {}, "nothing to alter"),
        (table, {"rows": 3}, "from 64 to 3: they can only grow"),
        (table, {"rows": 1.5}, "rows is 1.5"),
        (table, {"capacity": 100}, "are for keyed tables"),
        (table, {"step": -1}, "step is -1"),
        (table, {"optimizer": es.Ftrl(l1=-1)}, "optimizer.l1 is -1"),
        (table, {"optimizer": "adam"}, "want one of embedshard's"),
        (table, {"rows": 1 << 45}, "use more shards"),
        (keyed, {"rows": 100}, "alter its capacity"),
        (keyed, {"capacity": 0}, "capacity is 0"),
        (keyed, {"when_full": "evict"}, "evict_least_recent"),
    ]:
        with pytest.raises(es.InvalidArgumentError, match=f"table '{own.name}'.*{message}"):
            own.alter(**change)
    assert fleet.tables() == before
    with pytest.raises(es.Error, match="with capacity 10, not 20; alter it, drop it"):
        fleet.table("k", capacity=20, dim=1, optimizer=es.SGD())
    with pytest.raises(es.Error, match="with dim 1, not 2; drop it"):
        fleet.table("k", capacity=10, dim=2, optimizer=es.SGD())
    fleet.drop("k")
    with pytest.raises(es.Error, match="dropped"):
        keyed.alter(capacity=20)


def test_what_one_shard_has_no_memory_for_changes_none(fleet):
    table = fleet.table("t", rows=10, dim=4096, optimizer=es.SGD(1), init=es.Constant(0))
    saved = fleet.lookup([es.Feature(table, [1])], [np.empty((1, 4096), "f")], save=True)
    with pytest.raises(es.Error, match="table 't'") as failure:
        table.alter(rows=1 << 31)
    assert failure.value.code == "RESOURCE_EXHAUSTED"
    fleet.update(saved, [np.ones((1, 4096), "f")])
    assert (fleet.tables()["t"].rows, table.lookup([1])[0, 0]) == (10, -1)


def disturb(fleet, names=("plain", "recent", "refusing", "cached")):
    """Alters the model's tables and puts them back, in ways that change no bit of training."""
    for name in names:
        table = fleet.table(name)
        table.alter(gpu_budget_bytes=5000)
        table.alter(gpu_budget_bytes=RULES[name].get("gpu_budget_bytes"))


def test_jobs_go_on_with_the_same_bits_through_alters_failovers_and_fills(start, train):
    cluster, fleet = start(2, 2)
    jobs = train(cluster.connect)
    for shard in (0, 1):
        victim = primary(fleet, shard)
        cluster.kill(victim)
        cluster.start(victim)
        disturb(fleet)
        fleet.wait_until_replicated()
        disturb(fleet)
        fleet.switchover(shard)
        jobs.advance()
    jobs.check(fleet)
    assert [cluster.metric(name, "replica_divergences_total") for name in cluster.names] == [0] * 4


def test_its_client_is_killed_at_any_moment(start):
    cluster, fleet = start(3, 1)
    table = counter(fleet, "t")
    chance = random.Random(1)
    for rows in range(100, 102):
        command = [find("embedshard"), "alter", "t", f"--addresses={fleet.addresses}"]
        with subprocess.Popen([*command, f"--rows={rows}"]) as client:
            until(lambda: cluster.metric((0, 0), "resizing") or client.poll() is not None)
            time.sleep(chance.uniform(0, 0.003))
            client.kill()
        table.update(IDS, -ONES)
        seen = cluster.connect().table("t")
        assert len(seen.lookup(np.arange(seen.rows))) in (len(IDS), rows - 1, rows)
        table.alter(rows=rows)
    assert counts(table) == {2}


def test_it_is_saved_and_a_restore_says_what_it_changes(start):
    cluster, fleet = start(2, 1)
    table = fleet.table("t", capacity=500, dim=4, optimizer=es.SGD(0.1), sharding="rows")
    teach(table, np.arange(400))
    fleet.save("small")
    table.alter(capacity=5000, optimizer=es.Ftrl(0.1))
    teach(table, np.arange(300, 3000))
    wanted = bits(table, table.ids())
    fleet.save("large", incremental=True)
    cluster.stop(*cluster.names)
    cluster.start()
    assert bits(table, table.ids()) == wanted

    with pytest.warns(es.EmbedshardWarning, match="capacity from 5000 to 500, optimizer.kind from"):
        fleet.restore("small")
    assert (table.rows, table.definition.optimizer) == (500, es.SGD(0.1))
    with pytest.warns(es.EmbedshardWarning, match="alter it to go back"):
        fleet.restore("large")
    assert bits(table, table.ids()) == wanted


def test_the_command_line_alters_only_what_was_typed(start):
    cluster, fleet = start(2, 1)
    fleet.table("t", capacity=9, dim=2, optimizer=es.Adam(0.5, beta1=0.5))
    done = cluster.cli("alter", "t", "--capacity=20", "--unknown_as_zeros", "--settings=eps=0.25")
    assert "capacity: 9 -> 20" in done.stdout
    assert fleet.tables()["t"].optimizer == es.Adam(0.5, beta1=0.5, eps=0.25)
    cluster.cli("alter", "t", "--optimizer=ftrl", "--lr", "0.01", "--settings=l1=2,beta=0")
    assert fleet.tables()["t"].optimizer == es.Ftrl(0.01, l1=2, beta=0)
    assert fleet.tables()["t"].unknown_as_zeros
    for flag, message in [
        ("--capacity=1e6", "want a whole number"),
        ("--settings=gamma=1", "want one of"),
        ("--optimizer=lion", "adam, ftrl"),
        ("--json", "nothing to alter"),
    ]:
        assert message in cluster.cli("alter", "t", flag).stderr

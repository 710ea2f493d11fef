"""A save that is taken while training goes on has the bits of a run that stopped at its step."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import embedshard as es
import numpy as np
import pytest

DIM = 64
BATCH = 1500
ROWS = 60_000
KEYS = 4000  # A few steps evict them all.
BUDGETS = {"ample": "1GiB", "tight": "1MiB", "none": "0"}


def make_tables(fleet):
    common = {"dim": DIM, "sharding": "rows", "optimizer": es.RowwiseAdagrad(0.1)}
    evicting = {"capacity": KEYS, "when_full": "evict_least_recent"}
    budget = {"gpu_budget_bytes": KEYS * DIM}
    return [
        fleet.table("indexed", rows=ROWS, **common | {"optimizer": es.Adam(0.1)}),
        fleet.table("narrow", rows=ROWS, dtype="float16", padding_id=3, **common | {"dim": 3}),
        fleet.table("tiered", rows=ROWS, **budget, **common),
        fleet.table("keyed", **evicting, **common),
        fleet.table("picky", **evicting, admit_after=2, time_to_live=6, **common),
        fleet.table("tiered-keyed", **evicting, **budget, **common),
    ]


def step(fleet, tables, number):
    """Also looks up ids that it does not update, which borrows the slots of evicted rows."""
    random = np.random.default_rng(number)
    features, gradients = [], []
    for table in tables:
        ids = random.integers(3 * KEYS if table.keyed else ROWS, size=BATCH)
        table.lookup(ids[:200] + 10**9 * table.keyed)
        features.append(es.Feature(table, ids))
        gradients.append(random.standard_normal((BATCH, table.definition.dim), np.float32))
    fleet.update(features, gradients)


def bits_of(tables):
    bits = {}
    for table in tables:
        ids = table.ids() if table.keyed else np.arange(ROWS)
        for field, values in {"ids": ids, **table.read(ids)}.items():
            bits[table.name, field] = hash(values.tobytes())
    return bits


def undisturbed(fleet, stops):
    """Returns the bits after each of these numbers of steps, and leaves no tables."""
    tables, bits = make_tables(fleet), {}
    for number in range(max(stops)):
        step(fleet, tables, number)
        if number + 1 in stops:
            bits[number + 1] = bits_of(tables)
    fleet.reset()
    return bits


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_restore_has_the_bits_of_a_run_that_stopped_at_the_cut(tmp_path, device, shards, budget):
    flags = [f"--max_snapshot_bytes={BUDGETS[budget]}"]
    with es.local_fleet(shards, device, tmp_path, cpu_threads=1, server_flags=flags) as fleet:
        wanted = undisturbed(fleet, {5, 10, 15, 20})
        tables = make_tables(fleet)
        saves = []
        for number in range(20):
            if number in (5, 10, 15):
                saves.append(fleet.begin_save(f"step-{number}", incremental=True))
            step(fleet, tables, number)
        assert [save.wait().increments for save in saves] == [0, 1, 2]
        assert bits_of(tables) == wanted[20]
        for cut in (5, 10, 15):
            assert set(fleet.restore(f"step-{cut}").steps.values()) == {cut}
            assert bits_of(tables) == wanted[cut]
            for number in range(cut, cut + 5):  # Ages and sightings decide what these evict.
                step(fleet, tables, number)
            assert bits_of(tables) == wanted[cut + 5]
        fleet.reset()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_so_has_a_save_that_another_client_asks_for(tmp_path, device):
    with es.local_fleet(2, device, tmp_path, cpu_threads=1) as fleet, ThreadPoolExecutor() as pool:
        tables = make_tables(fleet)
        step(fleet, tables, 0)
        other = es.connect(fleet.addresses, cpu_threads=1)
        saves = pool.submit(lambda: [other.save(f"s{n}", incremental=n > 0) for n in range(3)])
        for number in range(1, 60):
            if not saves.done():
                step(fleet, tables, number)
        cuts = {saved.name: saved.steps["keyed"] for saved in saves.result()}
        fleet.reset()
        wanted = undisturbed(fleet, set(cuts.values()))
        for name, cut in cuts.items():
            fleet.restore(name)
            assert bits_of([fleet.table(table.name) for table in tables]) == wanted[cut]
        fleet.reset()


def begin_doomed_save(fleet):
    """It fails at its commit, as a save of no tables may not replace one that has some."""
    fleet.table("t", rows=4, dim=4, optimizer=es.SGD())
    fleet.save("s")
    fleet.drop("t")
    return fleet.begin_save("s")


@pytest.mark.parametrize("teller", ["wait", "save", "begin_save", "close"])
def test_a_failure_after_the_cut_is_printed_and_raised_once(saving_fleet, capfd, teller):
    fleet = es.connect(saving_fleet.addresses)
    saving = begin_doomed_save(fleet)
    tell = {
        "wait": saving.wait,
        "save": lambda: fleet.save("other"),
        "begin_save": lambda: fleet.begin_save("other"),
        "close": fleet.close,
    }[teller]
    with pytest.raises(es.Error, match=r"the save of 's' has failed: .* no tables") as caught:
        tell()
    assert caught.value.code == "ALREADY_EXISTS" and saving.done()
    assert "the save of 's' has failed" in capfd.readouterr().err
    fleet.close()


def test_a_table_that_is_dropped_during_a_save_is_still_in_it(saving_fleet):
    tables = make_tables(saving_fleet)
    step(saving_fleet, tables, 0)
    wanted = bits_of(tables)
    saving = saving_fleet.begin_save("s")
    for table in tables:
        saving_fleet.drop(table.name)
    saving.wait()
    saving_fleet.restore("s")
    assert bits_of([saving_fleet.table(table.name) for table in tables]) == wanted


def test_a_program_that_ends_finishes_its_save_first(tmp_path):
    program = (
        "import embedshard as es, sys; fleet = es.local_fleet(2, 'cpu', sys.argv[1]);"
        "fleet.table('t', rows=200_000, dim=64, optimizer=es.SGD()); fleet.begin_save('s')"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert (tmp_path / "s.manifest.json").exists()
    shutil.rmtree(tmp_path)

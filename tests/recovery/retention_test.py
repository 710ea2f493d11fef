"""What saves delete, and what they must not."""

import shutil
import subprocess

import embedshard as es
import pytest
from embedshard._programs import find
from shards import count, counter, counts, flip, names


@pytest.fixture
def fleet(shards):
    return shards.connect()


@pytest.mark.parametrize("emptied", ["reset", "dropped"])
def test_saves_of_no_tables_neither_push_out_nor_replace_nor_pass_for_real_ones(fleet, emptied):
    count(counter(fleet))
    fleet.save("s-1")
    fleet.reset() if emptied == "reset" else fleet.drop("t")
    for number in range(2, 6):
        fleet.save(f"s-{number}", keep=2)
    assert names(fleet) == ["s-1", "s-4", "s-5"]
    with pytest.raises(es.Error, match="would lose those of checkpoint 's-1'"):
        fleet.save("s-1")
    assert fleet.restore().name == "s-1"
    assert counts(fleet.table("t")) == {1}
    fleet.save("s-6", keep=1)
    assert names(fleet) == ["s-6"]


def test_an_empty_save_is_not_advised_and_does_not_freshen_the_metric(shards, fleet):
    fleet.save("empty")
    assert shards.metric("checkpoint_last_success_timestamp_seconds") == 0
    with pytest.raises(es.Error, match="no checkpoint with tables"):
        fleet.restore()
    count(counter(fleet))
    fleet.save("real")
    fleet.reset()
    fleet.save("empty")
    shards.kill(0)
    shards.start(0)
    assert "restore checkpoint 'real'" in shards.complaint()


def test_untrained_tables_do_not_push_out_trained_ones(fleet):
    count(counter(fleet))
    fleet.save("s-1")
    fleet.reset()
    table = counter(fleet)
    for number in range(2, 5):
        fleet.save(f"s-{number}", keep=1)
    assert names(fleet) == ["s-1", "s-4"]
    count(table)
    fleet.save("s-5", keep=1)
    assert names(fleet) == ["s-5"]


def test_scheduled_saves_skip_an_empty_fleet(shards, fleet):
    result = shards.cli("save", "--keep=1")
    assert (result.returncode, "no tables" in result.stdout) == (0, True)
    command = [find("embedshard"), "save", "x", "--every=1s", f"--addresses={shards.addresses}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as timer:
        line = timer.stdout.readline()
        timer.terminate()
    assert "no tables" in line
    assert names(fleet) == []


@pytest.mark.parametrize(
    ("earlier", "later", "one_series"),
    [
        ("step-900", "step-1000", True),
        ("9", "10", True),
        ("run1-epoch1.ema", "run1-epoch2.ema", True),
        ("auto-20260101", "auto-20260102120000", True),
        ("auto-20251231-235959", "auto-20260101-000000", True),
        ("auto-20251231-235959", "auto-20260101000000", True),
        ("run1-20260101000000", "run2-20260101000000", False),
        ("run1-100", "run2-100", False),
        ("exp-1-100", "exp-2-100", False),
        ("v1.0", "v2.0", False),
        ("step", "step-1", False),
        ("step_1", "step-2", False),
    ],
)
def test_a_series_differs_only_in_its_last_number(start, earlier, later, one_series):
    fleet = start(1).connect()
    counter(fleet)
    fleet.save(earlier)
    fleet.save(later, keep=1)
    assert names(fleet) == ([later] if one_series else [earlier, later])


@pytest.mark.parametrize("own", [False, True])
def test_parts_that_are_copied_in_wait_for_their_manifest(start, tmp_path, own):
    source = start()
    target = source if own else start()
    count(counter(source.connect()))
    source.connect().save("guest")
    backup = shutil.copytree(source.directory, tmp_path / "backup")
    source.connect().delete_checkpoint("guest")

    fleet = target.connect()
    count(counter(fleet, "other"))
    shutil.copytree(backup / "parts", target.directory / "parts", dirs_exist_ok=True)
    for name in ["s-1", "s-2"]:
        fleet.save(name, keep=1)
    fleet.delete_checkpoint("s-2")
    shutil.copy(backup / "guest.manifest.json", target.directory)
    fleet.restore("guest")
    assert counts(fleet.table("t")) == {1}
    fleet.delete_checkpoint("guest")
    assert list((target.directory / "parts").iterdir()) == []


@pytest.mark.parametrize("damaged", ["s-1", "s-2"])
def test_an_increment_on_unnoticed_damage_does_not_cost_the_last_good_one(shards, fleet, damaged):
    table = counter(fleet)
    for name, incremental in [("s-0", False), ("s-1", False), ("s-2", True)]:
        count(table)
        fleet.save(name, incremental=incremental)
    flip(shards.files(damaged)[-1])
    count(table)
    assert fleet.save("s-3", incremental=True, keep=1).increments == 0
    assert names(fleet) == ["s-3"]
    fleet.restore()
    assert counts(table) == {4}


def test_an_increment_replaces_a_name_only_if_it_is_whole(shards, fleet):
    table = counter(fleet)
    for name in ["best", "step-1"]:
        count(table)
        fleet.save(name)
    assert fleet.save("best", incremental=True).increments == 1
    assert names(fleet) == ["step-1", "best"]

    fleet.save("step-2")
    flip(shards.files("step-2")[0])
    assert fleet.save("best", incremental=True).increments == 0
    assert [name[:9] for name in names(fleet)] == ["step-1", "replaced-", "step-2", "best"]
    fleet.verify("best")
    fleet.verify(names(fleet)[1])

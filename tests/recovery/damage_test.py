"""Damage to checkpoints is found, remembered and shown."""

import embedshard as es
import pytest
from shards import count, counter, counts, flip, names

HARMS = {
    "flipped": flip,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "removed": lambda path: path.unlink(),
}


@pytest.fixture
def fleet(shards):
    fleet = shards.connect()
    for name, incremental in [("s-0", False), ("s-1", False), ("s-2", True)]:
        count(counter(fleet))
        fleet.save(name, incremental=incremental)
    return fleet


def damaged(fleet):
    return [checkpoint.name for checkpoint in fleet.checkpoints() if checkpoint.damage]


@pytest.mark.parametrize(
    ("finder", "harm"), [("restore", "flipped"), *(("verify", h) for h in HARMS)]
)
def test_damage_is_shown_everywhere_and_outlasts_restarts(shards, fleet, finder, harm):
    path = shards.files("s-1")[1]
    HARMS[harm](path)
    with pytest.raises(es.Error, match=path.name) as caught:
        getattr(fleet, finder)("s-1")
    assert caught.value.code == "DATA_LOSS"
    assert shards.metric("damaged_checkpoints") == 2
    assert "checkpoint 's-2' cannot be restored" in shards.log(0)
    with pytest.warns(es.EmbedshardWarning, match="checkpoint 's-[12]' is damaged"):
        assert fleet.save("other", incremental=True).increments == 0

    for index in range(2):
        shards.restart(index)
    assert shards.metric("damaged_checkpoints") == 2
    assert damaged(fleet) == ["s-1", "s-2"]
    assert shards.cli("checkpoints").stdout.count(path.name) == 2
    assert "checkpoint 's-1' is damaged" in shards.cli("save", "other").stderr


def test_a_damaged_manifest_is_shown_and_not_built_on(shards, fleet):
    flip(shards.manifest_path("s-2"))
    result = shards.cli("verify")
    assert (result.returncode, "checkpoint 's-2' is damaged" in result.stderr) == (1, True)
    assert shards.metric("damaged_checkpoints") == 1
    assert "checkpoint 's-2' cannot be restored" in shards.log(0)
    assert "checkpoint 's-2' is damaged" in shards.cli("save", "s-3", "--incremental").stderr
    assert fleet.checkpoints()[-1].increments == 0
    for name in names(fleet):
        fleet.delete_checkpoint(name)
    assert list((shards.directory / "parts").iterdir()) == []
    assert shards.metric("damaged_checkpoints") == 0


def test_damaged_checkpoints_do_not_count_towards_keep(shards, fleet):
    flip(shards.files("s-1")[0])
    with pytest.raises(es.Error, match="the latest that is not known to be damaged is 's-0'"):
        fleet.restore()
    fleet.save("s-3", incremental=True, keep=2)
    assert names(fleet) == ["s-0", "s-1", "s-2", "s-3"]
    fleet.save("s-4", incremental=True, keep=2)
    assert names(fleet) == ["s-3", "s-4"]
    assert list((shards.directory / "damaged").iterdir()) == []


def test_a_killed_shard_advises_a_checkpoint_that_is_not_damaged(shards, fleet):
    flip(shards.files("s-2")[-1])
    assert shards.cli("verify", "s-2").returncode == 1
    shards.kill(1)
    shards.start(1)
    assert "restore checkpoint 's-1'" in shards.complaint()


def test_a_repaired_file_clears_the_record(shards, fleet):
    path = shards.files("s-1")[0]
    good = path.read_bytes()
    flip(path)
    assert shards.cli("verify").returncode == 1
    path.write_bytes(good)
    assert shards.cli("verify").returncode == 0
    assert damaged(fleet) == []
    assert shards.metric("damaged_checkpoints") == 0


def test_verifying_reads_each_file_once_and_changes_nothing(shards, fleet):
    table, reports = counter(fleet), []
    writer = es.Writer(fleet, [table])
    count(table, writer)
    paused = shards.metric("paused_seconds_total")
    fleet.verify(progress=lambda *report: reports.append(report))
    total = sum(checkpoint.written_bytes for checkpoint in fleet.checkpoints())
    assert reports[-1] == (total, total)
    assert shards.metric("paused_seconds_total") == paused
    count(table, writer)
    assert counts(table) == {5}
    with pytest.raises(es.Error, match="no checkpoint is named 'absent'"):
        fleet.verify("absent")
    with pytest.raises(es.InvalidArgumentError, match="checkpoint name"):
        fleet.verify("../s-0")

"""Each procedure of docs/recovery.md, as printed, on a fleet that has the trouble."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import embedshard as es
import pytest
from embedshard._programs import find
from half_steps import leave_half_a_step
from shards import PATIENCE, count, counter, counts, flip, names

PAGE = (Path(__file__).parents[2] / "docs/recovery.md").read_text()


def samples(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```(sh|python)\n(.*?)```", section, re.DOTALL)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "backup").mkdir()

    def run(shards, sample):
        language, text = sample
        environment = os.environ | {
            "PATH": f"{find('embedshard').parent}:{os.environ['PATH']}",
            "EMBEDSHARD_ADDRESSES": shards.addresses,
            "CHECKPOINTS": str(shards.directory),
            "BACKUP": str(tmp_path / "backup"),
        }
        program = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
        return subprocess.check_output(
            [*program, text], env=environment, text=True, timeout=PATIENCE
        )

    return run


def trained(shards, *checkpoints, rows=64):
    """Returns a table that has been counted once before each checkpoint, and once after."""
    table = counter(shards.connect(), rows=rows)
    for name in checkpoints:
        count(table)
        table.fleet.save(name)
    count(table)
    return table


def current_counts(shards):
    return counts(shards.connect().table("t"))


def test_a_shard_has_lost_updates(shards, run):
    (restore,) = samples("A shard has lost updates")
    trained(shards, "step-800")
    shards.kill(1)
    shards.start(1)
    assert "needs a restore" in shards.complaint()
    run(shards, restore)
    assert current_counts(shards) == {1}


def test_a_volume_is_lost_under_running_shards(shards, run):
    save, _, _ = samples("A lost volume")
    trained(shards, "step-800")
    shutil.rmtree(shards.directory)
    assert "has been lost or emptied" in shards.complaint()
    shards.directory.mkdir()
    run(shards, save)
    shards.kill(0)
    shards.start(0)
    assert "restore checkpoint 'rescued'" in shards.complaint()
    shards.connect().restore()
    assert current_counts(shards) == {2}


def test_a_volume_is_lost_with_its_shards(start, run):
    _, back_up, restore = samples("A lost volume")
    lost = start()
    trained(lost, "step-800")
    run(lost, back_up)
    lost.close()
    shutil.rmtree(lost.directory)
    shards = start()
    run(shards, restore)
    assert current_counts(shards) == {2}


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("victim", ["part", "manifest"])
def test_a_damaged_checkpoint(shards, run, killed, victim):
    look, save, go_back = samples("A damaged checkpoint")
    trained(shards, "step-800", "step-900")
    flip(shards.files("step-900")[0] if victim == "part" else shards.manifest_path("step-900"))
    if killed:
        shards.kill(0)
        shards.start(0)
    assert re.search("step-900 +damaged", run(shards, look))
    run(shards, go_back if killed else save)
    assert current_counts(shards) == ({1} if killed else {3})


@pytest.mark.parametrize("kind", ["job", "plain"])
def test_half_a_step(shards, run, kind):
    (accept,) = samples("Half a step")
    leave_half_a_step(shards, kind)
    assert "half a step" in shards.complaint()
    run(shards, accept)
    assert shards.complaint() is None
    assert current_counts(shards) == {0, 1}
    assert shards.connect().status()["t"].steps == [1, 1]


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 5 MiB, mounted in a namespace of its own."""
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=5m none "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "disk"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs user namespaces")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}/disk")


def test_a_full_disk(small_disk, start, run):
    (make_room,) = samples("A full disk")
    shards = start(directory=small_disk)
    table = trained(shards, "step-800", "step-900", rows=80_000)  # Each is 1.9 MB.
    with pytest.raises(es.Error, match="No space left"):
        table.fleet.save("step-1000")
    assert "No space left on device" in shards.complaint()
    with pytest.raises(OSError, match="No space left"):
        (small_disk / "filler").write_bytes(bytes(5 << 20))  # Not a byte is left.
    run(shards, make_room)
    assert names(table.fleet) == ["step-900", "step-1000"]
    table.fleet.restore()
    assert counts(table) == {3}

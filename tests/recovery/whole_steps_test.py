"""Whenever a trainer dies, every shard ends with its last update or none does."""

import contextlib
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import embedshard as es
import pytest
from half_steps import leave_half_a_step, unfinished_update
from shards import count, counter, counts, until

KINDS = ["job", "async", "clipped", "plain", "write"]
KILLS = int(os.environ.get("EMBEDSHARD_KILLS", "40"))
HEALERS = {
    "writer": lambda shards, fleet: es.Writer(fleet, [counter(fleet)], job="j"),
    "plain": lambda shards, fleet: count(counter(fleet, "other")),
    "save": lambda shards, fleet: fleet.save("s"),
    "cli": lambda shards, fleet: shards.cli("heal").check_returncode(),
}


def state(fleet):
    return counts(counter(fleet)), fleet.status()["t"].steps


def whole(kind):
    return {1}, [0, 0] if kind == "write" else [1, 1]


@pytest.mark.parametrize("healer", HEALERS)
@pytest.mark.parametrize("kind", KINDS)
def test_an_update_that_one_shard_has_committed_reaches_the_rest(shards, kind, healer):
    with unfinished_update(shards, kind, committed=True):
        pass
    fleet = shards.connect()
    assert counts(counter(fleet)) == {0, 1}
    HEALERS[healer](shards, fleet)
    assert state(fleet) == whole(kind)
    count(counter(fleet), es.Writer(fleet, [counter(fleet)], job="j"))
    assert fleet.save("s").steps["t"] == 1 + (kind != "write")


@pytest.mark.parametrize("healer", HEALERS)
@pytest.mark.parametrize("kind", ["job", "plain"])
def test_an_update_that_no_shard_has_committed_is_on_none(shards, kind, healer):
    with unfinished_update(shards, kind, committed=False) as (_, call):
        pass
    assert "no shard applied the update" in str(call.exception())
    fleet = shards.connect()
    HEALERS[healer](shards, fleet)
    assert state(fleet) == ({0}, [0, 0])
    assert shards.complaint() is None


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_held_outlasts_restarts_and_the_writers_timeout(shards, kind):
    with unfinished_update(shards, kind, committed=True, timeout=1):
        pass
    assert "half a step" in shards.complaint()  # That takes longer than the timeout.
    for index in range(2):
        shards.restart(index)
    fleet = shards.connect()
    fleet.save("s")
    assert shards.complaint() is None
    fleet.restore("s")
    assert state(fleet) == whole(kind)


@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_save_does_not_disturb_a_writer_that_is_only_slow(shards, kind, committed):
    fleet = shards.connect()
    with unfinished_update(shards, kind, committed=committed) as (valve, call):
        assert fleet.save("s").steps == {"t": committed and kind != "write"}
        valve.open()
        call.result()
    assert state(fleet) == whole(kind)
    fleet.restore("s")
    assert counts(counter(fleet)) == {committed}


def test_a_relaunch_that_accepts_half_steps_still_completes_one(shards):
    with unfinished_update(shards, "job", committed=True):
        pass
    fleet = shards.connect()
    for accept in (True, False):
        es.Writer(fleet, [counter(fleet)], job="j", accept_half_step=accept)
    assert state(fleet) == ({1}, [1, 1])


@pytest.mark.parametrize("kind", ["job", "plain"])
def test_the_cli_accepts_what_an_earlier_release_has_left(shards, kind):
    leave_half_a_step(shards, kind)
    shards.cli("heal").check_returncode()
    assert "half a step" in shards.complaint()
    shards.cli("heal", "--accept_half_step").check_returncode()
    assert shards.complaint() is None
    fleet = shards.connect()
    es.Writer(fleet, [counter(fleet)], job="j")
    assert state(fleet) == ({0, 1}, [1, 0])


@pytest.mark.parametrize("ranks", [0, 1, 2], ids=["plain", "one-rank", "two-ranks"])
def test_killed_trainers_leave_whole_steps(start, ranks):
    shards = start(3)
    fleet = shards.connect()
    table = counter(fleet)
    chance = random.Random(ranks)
    command = [sys.executable, Path(__file__).with_name("killed_trainers.py"), shards.addresses]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    torn = 0
    with subprocess.Popen(command, **pipes) as launcher, contextlib.closing(launcher.stdin):
        for kill in range(KILLS):
            delays = [chance.uniform(0, 0.004) for _ in range(max(ranks, 1))]
            print(json.dumps([ranks, delays]), file=launcher.stdin)
            assert launcher.stdout.readline() == "killed\n"
            torn += len(set(fleet.status()["t"].steps)) > 1
            if ranks == 0 or kill % 4 == 0:
                fleet.save("s")
                fleet.restore("s")
            else:
                es.Writer(fleet, [table], job="j")
            values, steps = state(fleet)
            assert values == set(steps) and len(values) == 1, kill
    until(lambda: shards.complaint() is None)
    assert steps[0] >= KILLS
    print(f"{torn} of {KILLS} kills left a step to complete")

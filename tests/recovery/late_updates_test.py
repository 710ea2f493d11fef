"""A save holds an update on all shards or on none."""

import subprocess

import embedshard as es
import pytest
from embedshard._programs import find
from half_steps import held_update, leave_half_a_step
from shards import PATIENCE, count, counter, counts, names


@pytest.mark.parametrize("kind", ["plain", "write", "job"])
def test_a_save_waits_for_a_part_that_is_late(shards, kind):
    command = [find("embedshard"), "save", "s", f"--addresses={shards.addresses}"]
    with held_update(shards, kind) as (valve, update):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as saver:
            assert "waiting for an update" in saver.stderr.readline()
            count(counter(shards.connect(), "other"))  # The fleet is not paused meanwhile.
            valve.open()
            assert saver.wait(PATIENCE) == 0
        update.result()
    fleet = shards.connect()
    fleet.restore("s")
    assert counts(counter(fleet)) == {1}


def test_half_of_a_plain_update_is_saved_only_once_it_is_accepted(shards):
    leave_half_a_step(shards, "plain")
    for index in range(2):
        shards.restart(index)
    fleet = shards.connect(timeout=2)
    with pytest.raises(es.Error, match=r"shard 1 .* lacks a plain update") as caught:
        fleet.save("s")
    assert (caught.value.code, names(fleet)) == ("DEADLINE_EXCEEDED", [])
    es.Writer(fleet, [counter(fleet)], accept_half_step=True)
    fleet.save("s")
    shards.restart(0)
    assert shards.complaint() is None


def test_half_of_a_dead_jobs_update_is_data_loss(shards):
    leave_half_a_step(shards, "job")
    with pytest.raises(es.Error, match="half a step") as caught:
        shards.connect().save("s")
    assert caught.value.code == "DATA_LOSS"

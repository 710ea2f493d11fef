"""`embedshard status` fails on a broken fleet, names the cause, and passes a busy one."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import embedshard as es
import pytest
from half_steps import leave_half_a_step
from shards import cli, count, counter, counts, flip


@pytest.mark.parametrize("with_directory", [True, False])
@pytest.mark.parametrize(("trained", "cause"), [(True, "has lost its part"), (False, "lacks its")])
def test_a_table_that_a_shard_has_lost(start, with_directory, trained, cause):
    shards = start() if with_directory else start(directory=None)
    table = counter(shards.connect())
    if trained:
        count(table)
    assert shards.complaint() is None
    shards.kill(1)
    if with_directory:
        shutil.rmtree(shards.directory / "shards/1")
    shards.start(1)
    assert f"table 't': shard 1 ({shards.listen[1]}) {cause}" in shards.complaint()


@pytest.mark.parametrize(
    ("kind", "cause"), [("job", "job 'j' (1, 0)"), ("plain", "steps 1, 0"), ("write", "or write")]
)
def test_half_a_step(shards, kind, cause):
    leave_half_a_step(shards, kind)
    assert "half a step" in shards.complaint()
    assert cause in shards.complaint()
    shards.connect().drop("t")
    assert shards.complaint() is None


def test_half_a_step_while_another_client_trains_on(shards):
    leave_half_a_step(shards, "plain")
    with Trainers(shards):
        assert "half a step" in shards.complaint()


def test_saves_that_fail_until_one_succeeds(shards):
    fleet = shards.connect()
    count(counter(fleet))
    (shards.directory / "parts").write_text("in the way")
    with pytest.raises(es.Error):
        fleet.save("s")
    assert "a save has failed" in shards.log(0)
    for index in range(2):
        shards.restart(index)
    assert "its latest save has failed: cannot" in shards.complaint()
    (shards.directory / "parts").unlink()
    fleet.save("s")
    assert shards.complaint() is None


def test_damage_to_every_checkpoint_but_not_to_some(shards):
    fleet = shards.connect()
    counter(fleet)
    for name in "ab":
        fleet.save(name)
    for name, complaint in [
        ("a", None),
        ("b", "every checkpoint is damaged; run `embedshard save`"),
    ]:
        flip(shards.files(name)[0])
        shards.cli("verify")
        assert f"checkpoint '{name}' is damaged" in shards.cli("status").stderr
        assert shards.complaint() == complaint


@pytest.mark.parametrize("state", ["new", "trained", "killed", "no directory"])
def test_addresses_of_two_fleets(start, state):
    fleets = [start(directory=None) if state == "no directory" else start() for _ in range(2)]
    for shards in fleets if state != "new" else []:
        count(counter(shards.connect()))
    if state == "killed":
        fleets[1].kill(1)
        fleets[1].start(1)
    mixed = f"{fleets[0].listen[0]},{fleets[1].listen[1]}"
    for command in ["status"] if state == "new" else ["status", "reset", "tables"]:
        result = cli(mixed, command)
        assert (result.returncode, "two different fleets" in result.stderr) == (1, True)
    assert fleets[0].complaint() is None


def test_a_client_notices_that_an_address_has_gone_to_another_fleet(start):
    ours, theirs = start(), start()
    fleet = ours.connect()
    for shards in [ours, theirs]:
        counter(shards.connect())
        shards.stop(1)
    theirs.listen[1] = ours.listen[1]
    theirs.start(1)
    with pytest.raises(es.Error, match="two different fleets"):
        counter(fleet, "new")


class Trainers:
    """A plain client and a job, which train without a break."""

    def __init__(self, shards):
        self._tables = [counter(shards.connect()) for _ in range(2)]
        self._done, self._pool = threading.Event(), ThreadPoolExecutor()

    def __enter__(self):
        plain, own = self._tables
        writer = es.Writer(own.fleet, [own])
        self._runs = [self._pool.submit(self._train, *how) for how in [(plain,), (own, writer)]]

    def __exit__(self, *_):
        self._done.set()
        for run in self._runs:
            run.result()

    def _train(self, *how):
        while not self._done.is_set():
            count(*how)


def test_a_fleet_that_trains_and_saves_is_healthy(shards):
    fleet = shards.connect()
    with Trainers(shards):
        for _ in range(10):
            assert shards.cli("status").returncode == 0
            fleet.save("s")
    assert counts(counter(fleet)) != {0}

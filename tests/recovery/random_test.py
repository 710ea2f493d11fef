"""No sequence of saves, resets, restarts and damage leaves a user without a good checkpoint.

Only damage, and deleting or replacing by name, may take the last. EMBEDSHARD_SEED and
EMBEDSHARD_SEQUENCES choose other sequences.
"""

import contextlib
import os
import random

import embedshard as es
import numpy as np
import pytest
from shards import IDS, counter, flip

FIRST_SEED = int(os.environ.get("EMBEDSHARD_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("EMBEDSHARD_SEQUENCES", "4")))
ACTIONS = {
    "train": 6, "save": 14, "timed_save": 2, "reset": 1, "drop": 1, "restart": 1, "kill": 1,
    "damage": 3, "verify": 1, "restore": 2, "delete": 1,
}  # fmt: skip


class User:
    """Judges checkpoints by the harm that it has done itself, and not by what the fleet says."""

    def __init__(self, shards, seed):
        self.shards, self.fleet, self.random = shards, shards.connect(), random.Random(seed)
        self.harmed = set()  # Paths of parts.
        self.rows = {}  # That each checkpoint should hold, by its id.
        self.saves = 0
        self.replaced_by_untrained = False

    def manifests(self):
        found = {}
        for path in self.shards.directory.glob("*.manifest.json"):
            name = path.name.removesuffix(".manifest.json")
            with contextlib.suppress(ValueError):
                found[name] = self.shards.manifest(name)
        return dict(sorted(found.items(), key=lambda entry: int(entry[1]["sequence"])))

    def good(self, trained=False):
        return [
            name
            for name, manifest in self.manifests().items()
            if any(table.get("changed") or not trained for table in manifest.get("tables", []))
            and all(path.exists() and path not in self.harmed for path in self.shards.files(name))
        ]

    def snapshot(self):
        return {name: self.fleet.table(name).lookup(IDS).tolist() for name in self.fleet.tables()}

    def create(self):
        keyed = self.fleet.table("k", capacity=100, dim=4, optimizer=es.SGD(1.0), sharding="rows")
        return [counter(self.fleet), keyed]

    def train(self):
        for table in self.create():
            table.update(self.random.sample(range(len(IDS)), 8), np.ones((8, 4), np.float32))

    def note_saved(self):
        for manifest in self.manifests().values():
            if manifest["id"] not in self.rows:
                self.rows[manifest["id"]] = self.snapshot()

    def save(self):
        self.saves += 1
        name = self.random.choice(self.names_to_save(self.saves))
        self.replaced_by_untrained = name in self.good(trained=True)
        try:
            self.fleet.save(name, incremental=self.random.random() < 0.8, keep=self.keep())
        except es.Error as error:
            assert error.code == "ALREADY_EXISTS" and not self.fleet.tables()
        self.replaced_by_untrained &= name not in self.good(trained=True)
        self.note_saved()

    def timed_save(self):
        if self.names_to_save(0)[0].startswith("auto"):
            self.replaced_by_untrained = True  # A name has whole seconds.
            assert self.shards.cli("save", "--incremental", f"--keep={self.keep()}").returncode == 0
            self.note_saved()

    def reset(self):
        self.fleet.reset()
        if self.random.random() < 0.5:
            self.create()

    def drop(self):
        for name in self.fleet.tables():
            self.fleet.drop(name)

    def restart(self):
        self.shards.restart(self.random.randrange(2))

    def kill(self):
        self.create()
        index = self.random.randrange(2)
        self.shards.kill(index)
        self.shards.start(index)
        self.restore() if self.good() else self.reset()

    def damage(self):
        if not (names := list(self.manifests())):
            return
        name = self.random.choice(names[-2:])
        files = [path for path in self.shards.files(name) if path not in self.harmed]
        if not files or self.random.random() < 0.1:
            self.shards.manifest_path(name).write_text("{")
            return
        self.harmed.add(path := self.random.choice(files))
        flip(path) if self.random.random() < 0.8 else path.unlink()

    def verify(self):
        with contextlib.suppress(es.Error):
            self.fleet.verify()
        listed = [c.name for c in self.fleet.checkpoints() if c.steps and not c.damage]
        assert sorted(listed) == sorted(self.good())

    def restore(self):
        with contextlib.suppress(es.Error):
            self.fleet.restore()
        if good := self.good():
            self.fleet.restore(name := self.random.choice(good))
            assert self.snapshot() == self.rows[self.shards.manifest(name)["id"]]

    def delete(self):
        if checkpoints := self.fleet.checkpoints():
            self.fleet.delete_checkpoint(checkpoints[0].name)

    def keep(self):
        return self.random.choice([1, 1, 2, 3])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_user_who_had_a_good_checkpoint_still_has_one(shards, seed):
    user = User(shards, seed)
    # One way of naming at a time, or another series' checkpoints would hide a loss.
    user.names_to_save = [lambda n: [f"auto-{n}"], lambda n: ["best", "latest"]][seed % 2]
    history, at_risk = [], 0
    for action in user.random.choices(list(ACTIONS), list(ACTIONS.values()), k=300):
        history.append(action)
        had, had_trained = user.good(), user.good(trained=True)
        user.replaced_by_untrained = False
        getattr(user, action)()
        if action not in ("damage", "delete"):
            at_risk += len(had) == 1
            assert user.good() or not had, history
            assert user.good(trained=True) or not had_trained or user.replaced_by_untrained, history
    user.restore()
    assert at_risk > 0

"""A fleet and a job of two ranks, where each shard and each rank may be of any build."""

import contextlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from builds import environment

WRITER_IDS = itertools.count(1)


class Fleet(contextlib.ExitStack):
    def __init__(self, builds, folder):
        super().__init__()
        self._flags = f"--shard_count={len(builds)}", f"--checkpoint_dir={folder}", "--share_memory"
        self.shards = [self._start(build, index) for index, build in enumerate(builds)]
        self.addresses = ",".join(shard.address for shard in self.shards)

    def _start(self, build, index, *flags):
        return self.enter_context(build.shard(*self._flags, f"--shard_index={index}", *flags))

    def replace(self, index, build):
        """Stops a shard cleanly, and starts one of this build at its address and on its folder."""
        assert self.shards[index].stop() == 0
        self.shards[index] = self._start(build, index, f"--listen={self.shards[index].address}")


class Rank:
    """A process of trainer.py. `rank("method", ...)` makes a call and returns its result."""

    def __init__(self, build):
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("trainer.py")],
            env=environment(PYTHONPATH=str(build.folder / "python")),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert Path(self("package")).is_relative_to(build.folder)

    def begin(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)

    def result(self):
        line = self.process.stdout.readline()
        assert line, "the trainer has failed; see its standard error"
        return json.loads(line)

    def __call__(self, *call):
        self.begin(*call)
        return self.result()

    def close(self):
        with self.process:
            self.process.kill()


class Job(contextlib.ExitStack):
    def __init__(self, builds, fleet, folder):
        super().__init__()
        self._file = str(folder / "dump.npz")
        self.ranks = [self.enter_context(contextlib.closing(Rank(build))) for build in builds]
        for rank in self.ranks:
            rank("connect", fleet.addresses)

    def open(self):
        """Accepts any restore, makes or opens the tables, and opens a new writer."""
        writer_id = next(WRITER_IDS)
        for number, rank in enumerate(self.ranks):
            rank("refresh")
            rank("open", writer_id, number)

    def train(self, first, end):
        for rank in self.ranks:
            rank.begin("train", first, end)
        for rank in self.ranks:
            rank.result()

    def dump(self):
        """Each table's step, ids, weights and optimizer state."""
        self.ranks[0]("dump", self._file)
        with np.load(self._file) as arrays:
            return dict(arrays)

"""Trains on a fleet with replicas while faults befall it, and checks that no bit has changed.

The seed chooses the faults. When each strikes, within a step, is left to chance.
"""

import argparse
import collections
import contextlib
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import PATIENCE, Cluster, small_volume, until
from jobs import Jobs, counter, counts


class Soak:
    def __init__(self, cluster, arbiter, seed, timeout, has_volume):
        """`arbiter` is the link through which the copies reach theirs."""
        self._cluster, self._arbiter, self._timeout = cluster, arbiter, timeout
        self._lost = set()  # Incarnations that have been killed, and may still be listed.
        self._random = random.Random(seed)
        self.faults = collections.Counter()
        self._fleet = cluster.connect()
        self._saver = ThreadPoolExecutor(1)
        self._saves = []
        self._frozen = []
        self._sizes = range(max(cluster.shards - 1, 1), cluster.shards + 2)
        self._strikes = [self.kill] * 4 + [self.freeze, self.cut, self.cut_one_way] * 2
        self._strikes += [self.terminate, self.lose_arbiter] + [self.fill_volume] * has_volume

    def run(self, faults, progress=None):
        self._fleet.wait_until_replicated(PATIENCE)
        jobs = Jobs(self._cluster.connect)
        try:
            while self.faults.total() < faults:
                jobs.advance()
                self._round()
                self._fleet.wait_until_replicated(PATIENCE)
                if progress:
                    progress(f"{self.faults.total()}\n")
            jobs.advance()
            jobs.check(self._fleet)
        finally:
            jobs.abandon()
        self._check_saves()
        for name in self._cluster.names:
            assert "differs from its primary" not in self._cluster.log(name)
        return {"steps": jobs.steps, "faults": dict(self.faults)}

    def _round(self):
        """One fault, and often another during a failover, a fill, a save, a resize or an alter."""
        cluster, chance = self._cluster, self._random
        during = chance.choice([None, "failover", "fill", "save", "resize", "alter"])
        if during == "resize":
            shards = chance.choice([n for n in self._sizes if n != cluster.shards])
            addresses = cluster.grow(shards)
            # A new shard has a record, and a spare, before anything strikes it.
            until(lambda: all(map(self._has_spare, range(cluster.shards))))
            resizing = self._saver.submit(self._fleet.resize, addresses=addresses)
            self.faults["resize"] += 1
            time.sleep(chance.uniform(0, 0.06))
        if during == "alter":  # A budget changes no bit.
            table = self._fleet.table(chance.choice(["plain", "recent", "refusing"]))
            altering = self._saver.submit(table.alter, gpu_budget_bytes=5000)
            time.sleep(chance.uniform(0, 0.02))
        shard = chance.randrange(cluster.shards)
        if during == "save":
            self._saves.append(
                self._saver.submit(self._fleet.save, f"s-{len(self._saves)}", keep=2)
            )
            time.sleep(chance.uniform(0, 0.03))
        self._strike(shard, during if during in ("save", "resize", "alter") else None)
        if during == "failover":
            time.sleep(chance.choice([0.05, 1.5 * self._timeout]) * chance.random())
            self._strike(shard, during)
        time.sleep(chance.choice([0.05, 2 * self._timeout]) * chance.random())
        self._mend()
        if during == "fill":
            self._await_fill(shard)
            self._strike(shard, during)
            time.sleep(self._timeout * chance.random())
            self._mend()
        if during == "save":
            failure = self._saves[-1].exception(PATIENCE)
            assert failure is None or failure.code in ("RESOURCE_EXHAUSTED", "ABORTED"), failure
        if during == "resize":
            if failure := resizing.exception(PATIENCE):
                assert failure.code not in ("DATA_LOSS", "INVALID_ARGUMENT", "INTERNAL"), failure
                self.faults["failed resize"] += 1
                self._fleet.wait_until_replicated(PATIENCE)
                self._fleet.resize(addresses=addresses)
            cluster.shrink(shards)
        if during == "alter":
            if failure := altering.exception(PATIENCE):
                assert failure.code not in ("DATA_LOSS", "INVALID_ARGUMENT", "INTERNAL"), failure
            self._fleet.wait_until_replicated(PATIENCE)
            table.alter(gpu_budget_bytes=None)

    def _has_spare(self, shard):
        cluster = self._cluster
        own = [name for name in cluster.names if name[0] == shard]
        return any(cluster.metric(name, "replica_backups") == len(own) - 1 for name in own)

    def _await_fill(self, shard):
        until(
            lambda: (
                {copy.role for copy in self._fleet.copies()[shard]}
                <= {"primary", "backup", "filling"}
            )
        )

    def _strike(self, shard, during):
        cluster, chance = self._cluster, self._random
        strike = chance.choice(self._strikes)
        name = chance.choice(
            [cluster.listed(shard)[0], (shard, chance.randrange(cluster.replicas))]
        )
        if cluster.running(name) and strike(name) is not False:
            self.faults[strike.__name__ + (f" during a {during}" if during else "")] += 1

    def _mend(self):
        cluster = self._cluster
        self._point_arbiter(cluster.directory / "arbiter")
        cluster.free_volume()
        cluster.network.heal(lose=self._random.random() < 0.5)
        while self._frozen:
            cluster.thaw(self._frozen.pop())
        cluster.start()

    def _point_arbiter(self, target):
        self._arbiter.with_suffix(".new").symlink_to(target)
        self._arbiter.with_suffix(".new").replace(self._arbiter)

    def _incarnations(self, shard):
        record = self._cluster.record(shard)
        copies = [record["primary"], *record.get("backups", [])]
        return {(shard, copy.get("replica", 0)): copy["incarnation"] for copy in copies}

    def _is_spare(self, name):
        """Whether the shard outlasts the loss of this copy."""
        listed = self._incarnations(name[0]).items()
        return any(
            other != name and self._cluster.running(other) and incarnation not in self._lost
            for other, incarnation in listed
        )

    def kill(self, name):
        cluster = self._cluster
        cluster.freeze(name)  # So that the record cannot come to name it alone.
        if not self._is_spare(name):
            if name not in self._frozen:
                cluster.thaw(name)
            return False
        cluster.kill(name)
        self._lost.add(self._incarnations(name[0]).get(name))
        return True

    def terminate(self, name):
        cluster = self._cluster
        if name in self._frozen or (cluster.volume / "ballast").exists():
            return False  # It could not save its state.
        cluster.stop(name)
        self._lost.add(self._incarnations(name[0]).get(name))
        return True

    def freeze(self, name):
        self._cluster.freeze(name)
        self._frozen.append(name)

    def cut(self, name):
        self._cluster.isolate(name, clients=self._random.random() < 0.5)

    def cut_one_way(self, name):
        others = [other for other in self._cluster.names if other[0] == name[0] and other != name]
        way = [name, self._random.choice([*others, "client"])]
        self._random.shuffle(way)
        self._cluster.network.block(tuple(way))

    def lose_arbiter(self, _):
        self._point_arbiter("/dev/null")

    def fill_volume(self, _):
        self._cluster.fill_volume()

    def _check_saves(self):
        """Each that has been kept is whole, and of one step."""
        self._fleet.verify()
        for saved in self._fleet.checkpoints():
            self._fleet.restore(saved.name)
            assert len(counts(counter(self._fleet, "alone"))) == 1
            assert counts(counter(self._fleet, "asynchronous")) == {saved.steps["asynchronous"]}


def soak(folder, faults, seed, shards, replicas, timeout, progress=None):
    with small_volume(folder / "volume", 16) as volume:
        flags = {"failover_timeout": f"{timeout}s", "arbiter": f"file://{folder}/arbiter"}
        cluster = Cluster(folder, shards, replicas, volume=volume, proxied=True, **flags)
        (cluster.directory / "arbiter").mkdir(parents=True)
        (folder / "arbiter").symlink_to(cluster.directory / "arbiter")
        with contextlib.closing(cluster):
            cluster.start()
            return Soak(cluster, folder / "arbiter", seed, timeout, volume is not None).run(
                faults, progress
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--failover-timeout", type=float, default=0.2, help="in seconds")
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="embedshard-soak-"))
    print(f"seed {args.seed}; the logs are in {folder}", flush=True)
    options = args.faults, args.seed, args.shards, args.replicas, args.failover_timeout
    print(
        json.dumps(soak(folder, *options, (folder / "faults").write_text), indent=1, sort_keys=True)
    )


if __name__ == "__main__":
    main()

"""Times a save and a restore against plain file I/O, with their memory and how long calls wait.

The plain save writes and syncs as many bytes in one file. The plain restore reads that file twice,
as a restore checks its files before it loads them. Both restores start with nothing in the page
cache. Figures are medians over the repeats, apart from memory and waits, which are the largest.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import embedshard as es
import numpy as np

DIM = 128
BLOCK = 16 << 20
CHANGED_SHARE = 0.01


def seconds(work, *args, **options):
    start = time.perf_counter()
    work(*args, **options)
    return time.perf_counter() - start


def write_plain(path, size, block):
    with path.open("wb") as file:
        for start in range(0, size, BLOCK):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())


def read_twice(path, block):
    for _ in range(2):
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass


def uncache(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def sampling(measure, into, period=0.005):
    """Appends `measure()` to a list every `period` seconds."""
    stop = threading.Event()

    def run():
        while not stop.wait(period):
            into.append(measure())

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def extra_memory(fleet, into):
    """Samples the most MiB by which any shard has grown."""

    def resident():
        pages = [Path(f"/proc/{p.pid}/statm").read_text().split()[1] for p in fleet.processes]
        return np.array(pages, dtype=float) * os.sysconf("SC_PAGESIZE") / 2**20

    before = resident()
    return sampling(lambda: max(resident() - before), into)


def measure(fleet, folder, args):
    rows = int(args.gib * 2**30 / (4 * DIM + 4))
    table = fleet.table("t", rows=rows, dim=DIM, optimizer=es.RowwiseAdagrad(lr=0.1))
    random = np.random.default_rng(0)
    changed = random.choice(rows, int(rows * CHANGED_SHARE), replace=False)
    gradient = np.ones((len(changed), DIM), np.float32)
    few = changed[:64]
    block = memoryview(bytearray(random.bytes(BLOCK)))
    plain = folder / "plain"
    got = defaultdict(list)
    for _ in range(args.repeats):
        with extra_memory(fleet, got["save MiB"]):
            got["save"].append(seconds(fleet.save, "full"))
        size = fleet.checkpoints()[-1].bytes
        got["plain save"].append(seconds(write_plain, plain, size, block))
        uncache(folder)
        got["plain restore"].append(seconds(read_twice, plain, block))
        plain.unlink()
        with extra_memory(fleet, got["restore MiB"]):
            got["restore"].append(seconds(fleet.restore, "full"))

        table.update(changed, gradient)
        for kind in ("increment", "save"):
            with (
                sampling(lambda: seconds(table.update, few, gradient[:64]), got[f"{kind} update"]),
                sampling(lambda: seconds(table.lookup, few), got[f"{kind} lookup"]),
            ):
                fleet.save(kind, incremental=kind == "increment")
        for checkpoint in fleet.checkpoints():
            fleet.delete_checkpoint(checkpoint.name)
        os.sync()
    return size, got


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--gib", type=float, default=2.0, help="of weights and optimizer state")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure")
    args = parser.parse_args()

    with (
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
        es.local_fleet(args.shards, args.device, folder) as fleet,
    ):
        size, got = measure(fleet, Path(folder), args)
        fleet.reset()  # So that the shards have nothing to save as they stop.

    print(f"{size / 2**30:.2f} GiB on {args.shards} shards")
    for kind in ("save", "restore"):
        own, plain = statistics.median(got[kind]), statistics.median(got[f"plain {kind}"])
        print(
            f"{kind}: {own:.2f} s, plain {plain:.2f} s, {plain / own:.0%} of its speed;",
            f"{max(got[f'{kind} MiB']):.0f} MiB of extra memory on a shard",
        )
    for kind in ("save", "increment"):
        update, lookup = (1e3 * max(got[f"{kind} {call}"]) for call in ("update", "lookup"))
        print(f"longest call in one {kind}: update {update:.0f} ms, lookup {lookup:.0f} ms")


if __name__ == "__main__":
    main()

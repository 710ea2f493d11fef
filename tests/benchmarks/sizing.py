"""Predicts a synchronous step in milliseconds, for shard counts and link speeds.

    step = fixed + trips * round trip + load * (a trainer's bytes / min(link, host) + kernels)

The defaults are from one H100 host; take your own from fleet_scaling.py.
"""

import argparse

import numpy as np
from workloads import WORKLOADS, ids

# The client's rules, as docs/resizing.md and docs/wire.md state them.
WHOLE_BELOW_BYTES = 64 << 20  # With --sharding=rows, a smaller table still lies on one shard.
LEAST_SAVING = 0.1  # Of the bytes, for a feature to go by rows.


def is_large(workload, table):
    width = np.dtype(workload.dtype).itemsize
    return table.rows * (width * table.dim + 4) >= WHOLE_BELOW_BYTES


def partitions(workload, shards, sharding):
    """Returns a trainer's MB in a step for each partition, pooled or by rows as the client would.

    With "auto", it takes each table to fit one shard.
    """
    moved = []
    for index, table in enumerate(workload.tables):
        drawn = ids(workload, index, 0)
        width = 4 if workload.dtype == "float32" else 2
        parts = shards if is_large(workload, table) and sharding == "rows" else 1
        # Partial sums, and gradients that the client has summed, are float32.
        partial = parts > 1 and workload.pooling != "none"
        row_bytes = ((4 if partial else width) + width) * table.dim
        most = sent = drawn.size
        if workload.pooling != "none":
            most = workload.batch * min(table.bag, parts)
            sent = workload.batch * parts * (1 - (1 - 1 / parts) ** table.bag)
        by_rows = np.unique(drawn).size * (4 + (width + 4) * table.dim)
        goes_by_rows = by_rows < (1 - LEAST_SAVING) * (4 * drawn.size + most * row_bytes)
        total = by_rows if goes_by_rows else 4 * drawn.size + sent * row_bytes
        moved += [total / parts / 1e6] * parts
    return moved


def busiest_share(moved, shards):
    """Of all traffic, if each partition, largest first, goes to the idlest shard."""
    loads = np.zeros(shards)
    for own in sorted(moved, reverse=True):
        loads[loads.argmin()] += own
    return loads.max() / loads.sum()


def step_ms(moved, link, *, fixed_ms, host_gb_s, kernel_ms, load=1, round_trip_ms=0, shards=1):
    """`moved` is a trainer's MB, and `link` is in Gb/s."""
    trips = 2 if shards == 1 else 3  # Several shards hold an update, and then commit it.
    return fixed_ms + trips * round_trip_ms + load * (moved / min(link / 8, host_gb_s) + kernel_ms)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="dlrm-v2", choices=WORKLOADS)
    parser.add_argument("--trainers", type=int, default=64)
    parser.add_argument("--sharding", choices=["auto", "rows"], default="auto")
    parser.add_argument("--fixed_ms", type=float, default=6.1)
    parser.add_argument("--kernel_ms", type=float, default=0.5, help="for one trainer's batch")
    parser.add_argument("--host_gb_s", type=float, default=17.7, help="that one process moves")
    parser.add_argument("--round_trip_ms", type=float, default=0.0)
    parser.add_argument("--shards", type=int, nargs="+", default=[8, 16, 32, 64, 128, 256])
    args = parser.parse_args()
    links = (25, 50, 100, 200, 400)
    names = "fixed_ms", "host_gb_s", "kernel_ms", "round_trip_ms"
    constants = {name: getattr(args, name) for name in names}

    print("shards     MB", *(f"{link:4} Gb/s" for link in links))
    for shards in args.shards:
        own = partitions(WORKLOADS[args.workload], shards, args.sharding)
        moved, load = sum(own), max(1, args.trainers * busiest_share(own, shards))
        steps = [step_ms(moved, link, load=load, shards=shards, **constants) for link in links]
        print(f"{shards:6} {moved:6.0f}", *(f"{step:9.0f}" for step in steps))


if __name__ == "__main__":
    main()

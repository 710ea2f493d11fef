"""Predicts a synchronous step in milliseconds, for shard counts and link speeds.

    step = fixed + max(1, trainers / shards) * (a trainer's bytes / min(link, host) + kernels)

The defaults are from one H100 host; take your own from fleet_step.py.
"""

import argparse

import numpy as np
from workloads import WORKLOADS, ids

WHOLE_BELOW_BYTES = 64 << 20  # A smaller table lies on one shard.


def megabytes(workload, shards):
    """Returns a trainer's traffic in a step, choosing pooled or by rows as the client does."""
    total = 0
    for index, table in enumerate(workload.tables):
        drawn = ids(workload, index, 0)
        row_bytes = 2 * 4 * table.dim
        parts = shards if table.rows * (4 * table.dim + 4) >= WHOLE_BELOW_BYTES else 1
        most = sent = drawn.size
        if workload.pooling != "none":
            most = workload.batch * min(table.bag, parts)
            sent = workload.batch * parts * (1 - (1 - 1 / parts) ** table.bag)
        by_rows = np.unique(drawn).size * (4 + row_bytes)
        goes_by_rows = by_rows < 0.9 * (4 * drawn.size + most * row_bytes)
        total += by_rows if goes_by_rows else 4 * drawn.size + sent * row_bytes
    return total / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="dlrm-v2", choices=WORKLOADS)
    parser.add_argument("--trainers", type=int, default=32)
    parser.add_argument("--fixed_ms", type=float, default=4.5)
    parser.add_argument("--kernel_ms", type=float, default=0.5, help="for one trainer's batch")
    parser.add_argument("--host_gb_s", type=float, default=17.0, help="that one process moves")
    parser.add_argument("--shards", type=int, nargs="+", default=[8, 16, 32, 64])
    args = parser.parse_args()
    links = (25, 50, 100, 200, 400)

    print("shards     MB", *(f"{link:4} Gb/s" for link in links))
    for shards in args.shards:
        moved, load = megabytes(WORKLOADS[args.workload], shards), max(1, args.trainers / shards)
        busy = [moved / min(link / 8, args.host_gb_s) + args.kernel_ms for link in links]
        print(f"{shards:6} {moved:6.0f}", *(f"{args.fixed_ms + load * x:9.0f}" for x in busy))


if __name__ == "__main__":
    main()

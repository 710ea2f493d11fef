"""Times synchronous steps of one workload over TCP, for several counts of shards and trainers.

All run on this host and one device, and each trainer has a whole batch. Prints rank 0's median in
milliseconds, and the MB that it moves in a step.
"""

import argparse
import multiprocessing
import statistics
import time

import embedshard as es
from problem import SETS, Problem, create_tables, scaled
from workloads import WORKLOADS


def train(task):
    addresses, workload, args, writer = task
    fleet = es.connect(addresses, share_memory=False, wire_dtype=args.wire_dtype)
    tables = create_tables(fleet, workload, sharding=args.sharding)
    problem = Problem(workload, tables, args.device, writer["rank"])
    times = []
    with es.Writer(fleet, problem.tables, **writer) as steps:
        for number in range(SETS + args.steps):
            start = time.perf_counter()
            problem.step(steps, number)
            times.append(1e3 * (time.perf_counter() - start))
    moved = fleet.statistics().sent_bytes + fleet.statistics().received_bytes
    return statistics.median(times[SETS:]), moved / len(times) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="dlrm-v2", choices=WORKLOADS)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--trainers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rows", type=float, default=1.0, help="a factor")
    parser.add_argument("--batch", type=float, default=1.0, help="a factor")
    parser.add_argument("--sharding", choices=["auto", "rows"], default="auto")
    parser.add_argument("--wire_dtype", choices=["bfloat16", "float16"])
    args = parser.parse_args()
    workload = scaled(WORKLOADS[args.workload], args.rows, args.batch)

    print("shards trainers       ms       MB")
    with multiprocessing.get_context("spawn").Pool(max(args.trainers)) as pool:
        for shards in args.shards:
            with es.local_fleet(shards, args.device) as fleet:
                for count in args.trainers:
                    writers = [{"id": count, "rank": r, "world_size": count} for r in range(count)]
                    tasks = [(fleet.addresses, workload, args, writer) for writer in writers]
                    step, moved = pool.map(train, tasks, chunksize=1)[0]
                    print(f"{shards:6} {count:8} {step:8.2f} {moved:8.1f}", flush=True)


if __name__ == "__main__":
    main()

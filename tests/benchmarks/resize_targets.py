"""Measures the planner's layouts and what a resize costs, and prints JSON with the targets.

Times are in milliseconds. The trainer has a connection of its own, over TCP, and takes steps
without a break. A resize's time includes starting or stopping its servers.
"""

import argparse
import json
import statistics
import time

import embedshard as es
import numpy as np
from disturbances import steps_during
from floors import median_ms
from packed_step import make_step
from problem import SETS, create_tables, scaled
from targets import rounded, target
from workloads import WORKLOADS


def trainer_of(fleet, workload, device):
    own = es.connect(fleet.addresses, share_memory=False)
    return own, make_step(workload, create_tables(own, workload), device)


def megabytes(trainer, step, device):
    def so_far():
        return trainer.statistics().sent_bytes + trainer.statistics().received_bytes

    before = so_far()
    median_ms(step, device, SETS)
    return (so_far() - before) / SETS / 1e6


def on_each(tables, shards, field):
    own = [partition for table in tables.values() for partition in table.partitions]
    return [sum(getattr(p, field) for p in own if p.shard == shard) for shard in range(shards)]


def busiest(fleet):
    traffic = on_each(fleet.layout(), fleet.shard_count, "traffic")
    return max(traffic) / statistics.mean(traffic)


def layouts(args):
    workload, moved, figures = scaled(WORKLOADS["dlrm-v2"], args.rows, args.batch), {}, {}
    for shards in (1, 8, 32):
        with es.local_fleet(shards, args.device, cpu_threads=1, timeout=600) as fleet:
            trainer, step = trainer_of(fleet, workload, args.device)
            moved[shards] = megabytes(trainer, step, args.device)
            if shards == 1:
                continue
            before = busiest(fleet)
            fleet.resize()
            rebalanced = megabytes(trainer, step, args.device)
            figures[f"bytes_on_{shards}_over_one"] = target(
                max(moved[shards], rebalanced) / moved[1],
                at_most=1.3 if shards == 8 else 1.5,
                megabytes={"one": moved[1], "created": moved[shards], "rebalanced": rebalanced},
            )
            if shards == 8:
                figures["busiest_of_8_over_mean"] = target(
                    busiest(fleet), at_most=1.5, before=before
                )
    return figures


def growth(args):
    """Tables on each side of 64 MiB, which the planner places differently, with equal traffic."""
    figures, random = {}, np.random.default_rng(0)
    for name, rows in (("large", 300_000), ("small", 100_000)):
        with es.local_fleet(4, args.device, cpu_threads=1) as fleet:
            sizes, start = random.uniform(0.9, 1.1, 40) * rows, time.monotonic()
            tables = [
                fleet.table(f"t{i}", rows=int(size), dim=64, optimizer=es.SGD(0.1))
                for i, size in enumerate(sizes)
            ]
            # Traffic is a rate since a table was made, so the last would seem busiest at first.
            end = start + 20 * (time.monotonic() - start)
            while time.monotonic() < end:
                for table in tables:
                    table.lookup(random.integers(0, rows // 2, 4096))
            resized = fleet.resize(shards=5)
            held = on_each(resized.tables, 5, "bytes")
            figures[f"moved_from_4_to_5_{name}"] = target(
                resized.moved_bytes / statistics.mean(held),
                at_most=1.25,
                fullest_over_mean=max(held) / statistics.mean(held),
                new_over_mean=held[-1] / statistics.mean(held),
            )
    return figures


def under_load(args):
    # A quarter more rows, so that each resize moves 16 GiB or more.
    workload, figures = scaled(WORKLOADS["dlrm-v2"], 1.25 * args.rows, args.batch), {}
    with es.local_fleet(1, args.device) as fleet:
        _, step = trainer_of(fleet, workload, args.device)
        median_ms(step, args.device, 2 * SETS)
        for shards in (4, 1):

            def resize(shards=shards):
                start = time.perf_counter()
                return fleet.resize(shards=shards).moved_bytes, time.perf_counter() - start

            usual = median_ms(step, args.device, args.steps)
            times, (moved, seconds) = steps_during(resize, step, args.device)
            longest = sorted(range(len(times)), key=times.__getitem__)[-4:]
            figures[f"longest_step_over_usual_to_{shards}"] = target(
                max(times) - usual,
                at_most=200,
                usual=usual,
                mean=statistics.mean(times),
                steps=len(times),
                longest={place: times[place] for place in longest},
            )
            figures[f"gigabytes_a_second_to_{shards}"] = target(
                moved / seconds / 1e9, at_least=1, gibibytes=moved / 2**30
            )
    return figures


def main():
    parts = {part.__name__: part for part in (layouts, growth, under_load)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rows", type=float, default=1.0, help="a factor")
    parser.add_argument("--batch", type=float, default=1.0, help="a factor")
    args = parser.parse_args()
    figures = {key: value for name in args.parts for key, value in parts[name](args).items()}
    print(json.dumps(rounded(figures), indent=1))


if __name__ == "__main__":
    main()

"""Measures what a backup and its faults cost `dlrm-v2` over TCP, and prints JSON with the targets.

Times are in milliseconds. The trainer takes steps without a break, while another thread causes each
fault. The servers have their default settings. A fill is timed from when its process is ready.
"""

import argparse
import json
import signal
import statistics
import time

import embedshard as es
from disturbances import STEPS_AFTER, steps_during
from floors import median_ms
from packed_step import make_step
from problem import SETS, create_tables, scaled
from targets import rounded, target
from workloads import WORKLOADS

SIGNALS = {"kill": signal.SIGKILL, "hang": signal.SIGSTOP, "sigterm": signal.SIGTERM}


def faults(fleet, step, args):
    gigabytes = sum(table.memory_bytes for table in fleet.status().values()) / 1e9
    longest = {name: [] for name in ("switchover", *SIGNALS)}
    rates, filling, around = [], [], {}

    def refill():
        fleet.respawn()
        start = time.perf_counter()
        fleet.wait_until_replicated(600)
        return gigabytes / (time.perf_counter() - start)

    def note(name, event):
        before = [median_ms(step, args.device, 1) for _ in range(STEPS_AFTER)]
        times = steps_during(event, step, args.device)[0]
        longest[name].append(max(times))
        if max(times) == max(longest[name]):
            around[name] = [round(ms, 1) for ms in before + times]

    for _ in range(2 * args.rounds):
        note("switchover", lambda: fleet.switchover(0))
    for _ in range(args.rounds):
        for name, sign in SIGNALS.items():
            process = fleet.primary(0)
            note(name, lambda process=process, sign=sign: process.send_signal(sign))
            if name == "hang":
                process.kill()
            process.wait()
            times, rate = steps_during(refill, step, args.device)
            rates.append(rate)
            filling += times
    load = {"mean_step": statistics.mean(filling), "longest_step": max(filling)}
    fill = target(
        statistics.median(rates), at_least=1, gigabytes=gigabytes, least=min(rates), **load
    )
    return longest, fill, around


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=2, help="of the faults")
    parser.add_argument("--scale", type=float, default=1.0, help="of the rows and the batch")
    args = parser.parse_args()

    workload, medians = scaled(WORKLOADS["dlrm-v2"], args.scale, args.scale), {}
    for name, replicas in (("alone", 1), ("with_backup", 2)):
        with es.local_fleet(1, args.device, replicas=replicas, share_memory=False) as fleet:
            step = make_step(workload, create_tables(fleet, workload), args.device)
            median_ms(step, args.device, 2 * SETS)
            medians[name] = median_ms(step, args.device, args.steps)
            if replicas > 1:
                longest, fill, around = faults(fleet, step, args)
    usual = medians["with_backup"]
    each = {name: [round(ms) for ms in times] for name, times in longest.items()}
    figures = {
        "with_backup_over_alone": target(usual / medians["alone"], at_most=1.6, **medians),
        "kill": target(max(longest["kill"]), at_most=1000, each=each["kill"], steps=around["kill"]),
        "hang": target(max(longest["hang"]), at_most=5000, each=each["hang"]),
        "switchover_over_usual": target(
            max(longest["switchover"]) - usual, at_most=100, each=each["switchover"]
        ),
        "sigterm_over_usual": target(
            max(longest["sigterm"]) - usual, at_most=100, each=each["sigterm"]
        ),
        "fill_gigabytes_a_second": fill,
    }
    print(json.dumps(rounded(figures), indent=1))


if __name__ == "__main__":
    main()

"""Measures what saves and whole steps cost training, over TCP, and prints JSON with the targets.

snapshot: dlrm-v2's tables are scaled to --gib, and every step has fresh ids. A save is begun in the
trainer's thread, and the call counts as part of the next step. Each budget has a fleet of its own.
whole_steps: two shards, with updates held and with EMBEDSHARD_HOLD_UPDATES=0, in turns.
kept: the median of increments of 64 rows, each of which deletes the oldest checkpoint.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import embedshard as es
import numpy as np
import torch
from checkpoint_speed import extra_memory, sampling, seconds
from floors import median_ms
from packed_step import make_step
from problem import SETS, create_tables, jagged, modules_of, scaled, tables_of
from targets import rounded, target
from workloads import SCATTER, WORKLOADS


def fresh_batches(workload, device):
    """Yields batches with the distribution of `workloads.ids`, drawn on the device."""
    first = jagged(workload, 0, device)
    counts = torch.tensor([workload.batch * table.bag for table in workload.tables], device=device)
    rows = torch.tensor([t.rows for t in workload.tables], device=device).repeat_interleave(counts)
    power = 1 - workload.tables[0].skew
    span = (rows.double() + 1) ** power - 1
    while True:
        ranks = ((span * torch.rand_like(span) + 1) ** (1 / power)).long() - 1
        ids = torch.minimum(ranks.clamp(min=0), rows - 1) * SCATTER % rows
        yield es.torch.Jagged(first.keys(), ids, first.offsets())


def phases_ms(before, after):
    return {
        name.removesuffix("_seconds"): round(1e3 * (total - getattr(before, name)))
        for name, total in vars(after).items()
        if name.endswith("_seconds")
    }


def under_load(args, flags, with_idle):
    whole = WORKLOADS["dlrm-v2"]
    share = args.gib * 2**30 / sum(table.rows * (4 * table.dim + 4) for table in whole.tables)
    workload, device = scaled(whole, share, args.scale), args.device
    options = {"share_memory": False, "server_flags": flags}
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
        es.local_fleet(1, device, folder, **options) as fleet,
    ):
        packed = es.torch.PackedCollection(modules_of(workload, create_tables(fleet, workload)))
        sparse = es.torch.Optimizer(packed.to(device))
        batches = fresh_batches(workload, device)
        gradient = torch.randn(workload.batch, sum(t.dim for t in workload.tables), device=device)

        def step():
            torch.autograd.backward(packed(next(batches)).values(), gradient)
            sparse.step()
            sparse.zero_grad()

        def gpu_mib():
            return -torch.cuda.mem_get_info()[0] / 2**20 if device != "cpu" else 0

        usual = [1e3 * seconds(step) for _ in range(220)][20:]
        host, gpu, before = [], [], gpu_mib()
        with extra_memory(fleet, host), sampling(gpu_mib, gpu, period=1):
            start = time.perf_counter()
            saving = sparse.begin_save("loaded")
            cut = 1e3 * (time.perf_counter() - start)
            during, totals = [], [fleet.statistics()]
            while not during or not saving.done():
                during.append(1e3 * seconds(step) + (0 if during else cut))
                totals.append(fleet.statistics())
            duration = time.perf_counter() - start
        saving.wait()
        mean = statistics.mean(usual)
        figures = {
            "usual_ms": {"mean": mean, "longest": max(usual)},
            "cut_ms": cut,
            "longest_over_usual_ms": target(max(during) - mean, at_most=50),
            "longest_steps": {
                n: {"ms": during[n], **phases_ms(totals[n], totals[n + 1])}
                for n in np.argsort(during)[:-6:-1].tolist()
            },
            "steps": len(during),
            "mean_over_usual": target(statistics.mean(during) / mean, at_most=1.25),
            "seconds": duration,
            "extra_host_mib": max(host),
            "extra_gpu_mib": target(max(gpu) - before, at_most=1024),
        }
        if with_idle:
            fleet.delete_checkpoint("loaded")
            idle = seconds(fleet.save, "idle")
            figures["seconds_over_idle"] = target(duration / idle, at_most=1.3, idle=idle)
        fleet.reset()  # So that the shard has nothing to save as it stops.
    return figures


def snapshot(args):
    budget = f"--max_snapshot_bytes={int(args.gib * 2**30)}"
    return {"ample_budget": under_load(args, [budget], with_idle=True)}


def default_budget(args):
    return {"default_budget": under_load(args, [], with_idle=False)}


def whole_steps(args):
    figures = {}
    with es.local_fleet(2, args.device, share_memory=False) as fleet:
        os.environ["EMBEDSHARD_HOLD_UPDATES"] = "0"
        unheld = es.connect(fleet.addresses, share_memory=False)
        del os.environ["EMBEDSHARD_HOLD_UPDATES"]
        for name, most in [("dlrm-v2", 1.05), ("group55", 1.15)]:
            workload = scaled(WORKLOADS[name], args.scale, args.scale)
            times = {fleet: [], unheld: []}
            with tables_of(fleet, workload):
                for client in [fleet, unheld, unheld, fleet] * 3:
                    step = make_step(workload, create_tables(client, workload), args.device)
                    median_ms(step, args.device, SETS)
                    times[client].append(median_ms(step, args.device, 40))
            held, direct = map(statistics.median, times.values())
            figures[f"whole_steps_{name}"] = target(held / direct, at_most=most, ms=held)
    return figures


def kept(args):
    ids, medians = np.arange(64), {}
    for count in (10, 1000):
        with (
            tempfile.TemporaryDirectory(dir=args.folder) as folder,
            es.local_fleet(1, "cpu", Path(folder)) as fleet,
        ):
            table = fleet.table("t", rows=10_000, dim=16, optimizer=es.RowwiseAdagrad())
            times = []
            for number in range(count + 51):
                table.update(ids, np.ones((64, 16), np.float32))
                times.append(seconds(fleet.save, f"s{number}", incremental=True, keep=count))
            medians[f"ms_with_{count}"] = 1e3 * statistics.median(times[count:])
    few, many = medians.values()
    return {"kept_1000_over_10": target(many / few, at_most=2, **medians)}


def main():
    parts = {part.__name__: part for part in (snapshot, default_budget, whole_steps, kept)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--parts", default=",".join(parts))
    parser.add_argument("--gib", type=float, default=16.0, help="of weights and optimizer state")
    parser.add_argument("--scale", type=float, default=1.0, help="of batches, for a small machine")
    parser.add_argument("--folder", help="on the disk to measure")
    args = parser.parse_args()
    figures = {}
    for name in args.parts.split(","):
        figures |= parts[name](args)
    print(json.dumps(rounded(figures), indent=1))


if __name__ == "__main__":
    main()

"""Prints the memory of a trainer and its shard, in MiB, as they take steps of varying sizes."""

import argparse
import os
from pathlib import Path

import embedshard as es
import torch


def resident(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def children():
    lists = Path("/proc/self/task").glob("*/children")
    return [pid for path in lists for pid in path.read_text().split()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--share_memory", action="store_true")
    args = parser.parse_args()

    print("    step  trainer    shard      GPU")
    with es.local_fleet(1, args.device, share_memory=args.share_memory) as fleet:
        table = fleet.table("t", rows=1_000_000, dim=64, optimizer=es.RowwiseAdagrad())
        values = torch.empty(4096, 64, device=args.device)
        with es.Writer(fleet, [table]) as writer:
            for step in range(1, args.steps + 1):
                count = 1 + step * 997 % len(values)
                feature = es.Feature(table, torch.randint(1_000_000, (count,), device=args.device))
                writer.step(fleet.lookup([feature], [values[:count]], save=True), [values[:count]])
                if step % max(args.steps // 5, 1) == 0:
                    free, total = torch.cuda.mem_get_info() if values.is_cuda else (0, 0)
                    sizes = resident("self"), sum(map(resident, children())), total - free
                    print(f"{step:8}", *(f"{size >> 20:8}" for size in sizes), flush=True)


if __name__ == "__main__":
    main()

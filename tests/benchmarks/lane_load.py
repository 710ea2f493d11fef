"""Prints what lanes cost with 256 clients on a shard, and with 64 shards on a client.

Threads and resident memory are what the steps have added. Idle is the CPU time of the next seconds.
"""

import argparse
import concurrent.futures
import os
import re
import time
import urllib.request
from pathlib import Path

import embedshard as es
import torch
from fleet_memory import children, resident

ROWS, DIM, IDLE_SECONDS = 16384, 64, 5  # Each client moves 4 MiB to each shard, and back.


def threads(pid):
    return len(os.listdir(f"/proc/{pid}/task"))


def idle_percent(pid):
    def seconds():
        fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before = seconds()
    time.sleep(IDLE_SECONDS)
    return 100 * (seconds() - before) / IDLE_SECONDS


def gauge(fleet, name):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    pages = (opener.open(url).read().decode() for url in fleet.metrics_urls)
    return sum(float(re.search(rf"^embedshard_{name} (.*)", page, re.M)[1]) for page in pages)


def steps(table, ids, rows):
    for _ in range(3):
        table.fleet.update(table.fleet.lookup([es.Feature(table, ids)], [rows], save=True), [rows])


def report(what, pid, fleet, work):
    before = threads(pid), resident(pid), idle_percent(pid)
    work()
    print(
        f"{what}: {gauge(fleet, 'lanes'):.0f} lanes, {threads(pid) - before[0]} threads,",
        f"{(resident(pid) - before[1]) >> 20} MiB resident,",
        f"{gauge(fleet, 'staging_memory_bytes') / 2**20:.0f} MiB pinned by the shards;",
        f"idle at {idle_percent(pid):.1f}% of a core, and at {before[2]:.1f}% before",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="of the one shard, and the one client")
    args = parser.parse_args()
    options = {"dim": DIM, "optimizer": es.SGD(0.01), "sharding": "rows"}

    with es.local_fleet(1, args.device) as fleet:
        fleet.table("t", rows=ROWS, **options)
        clients = [
            es.connect(fleet.addresses, share_memory=False, cpu_threads=1) for _ in range(256)
        ]

        def train(client):
            steps(client.table("t"), torch.arange(ROWS), torch.empty(ROWS, DIM))

        with concurrent.futures.ThreadPoolExecutor(len(clients)) as pool:
            report("the shard", children()[0], fleet, lambda: list(pool.map(train, clients)))
        clients.clear()

    with es.local_fleet(64, "cpu", share_memory=False, cpu_threads=1) as fleet:
        table = fleet.table("t", rows=64 * ROWS, **options)
        ids = torch.arange(64 * ROWS, device=args.device)
        rows = torch.zeros(len(ids), DIM, device=args.device)
        report("the client", "self", fleet, lambda: steps(table, ids, rows))


if __name__ == "__main__":
    main()

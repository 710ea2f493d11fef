"""Times a step over TCP with all rows on the GPU, and with a budget of a tenth of each table.

Every step has fresh ids. The first steps fill the cache, and are not timed. Prints the median in
milliseconds, and the share of the timed steps' distinct ids whose rows were on the GPU.
"""

import argparse
import re
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import embedshard as es
from problem import Problem, create_tables, drawn, scaled
from workloads import WORKLOADS


def hits_and_misses(fleet):
    with urllib.request.urlopen(fleet.metrics_urls[0]) as page:
        text = page.read().decode()
    pattern = r'cache_lookups_total\S*"{}"\S* (\S+)'
    return [sum(map(float, re.findall(pattern.format(kind), text))) for kind in ("hit", "miss")]


def measure(workload, ids, gpu_share, args):
    with es.local_fleet(1, args.device, share_memory=False) as fleet:
        problem = Problem(workload, create_tables(fleet, workload, gpu_share), args.device)
        times = []
        with es.Writer(fleet, problem.tables) as writer:
            for number, own in enumerate(ids):
                if number == args.warm:
                    before = hits_and_misses(fleet)
                pairs = zip(problem.features[0], own, strict=True)
                problem.features[0] = [feature._replace(ids=fresh) for feature, fresh in pairs]
                start = time.perf_counter()
                problem.step(writer, 0)
                times.append(1e3 * (time.perf_counter() - start))
        hits, misses = (now - old for now, old in zip(hits_and_misses(fleet), before, strict=True))
    return statistics.median(times[args.warm :]), 1 - misses / max(hits + misses, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--warm", type=int, default=60)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--scale", type=float, default=1.0, help="of the rows and the batch")
    args = parser.parse_args()
    workload = scaled(WORKLOADS["dlrm-v2"], args.scale, args.scale)
    with ThreadPoolExecutor() as threads:
        steps = range(args.warm + args.steps)
        ids = list(threads.map(lambda step: drawn(workload, step, args.device), steps))

    whole, _ = measure(workload, ids, None, args)
    tenth, hit_rate = measure(workload, ids, 0.1, args)
    print(f"all on the GPU {whole:.2f}, a tenth {tenth:.2f}: {tenth / whole:.2f} times")
    print(f"hit rate {hit_rate:.0%}")


if __name__ == "__main__":
    main()

"""Times a remote step of each workload from Python, on one local shard.

A step is a lookup and an acknowledged update, with the tensors on the shard's device. Times are in
milliseconds. "client" calls `Fleet.lookup` and `Writer.step`; "torch" is the same step through
`EmbeddingBagCollection`, autograd and `Optimizer`.
"""

import argparse
import statistics
import time

import embedshard as es
import embedshard.torch
import torch
from problem import SETS, Problem, create_tables, scaled
from workloads import WORKLOADS

# FBGEMM 1.6.0's in-process step on an H100.
FBGEMM_MS = {
    "sequence": 0.268,
    "mortgage": 0.807,
    "group55": 0.254,
    "tbe": 0.415,
    "criteo-1hot": 0.369,
    "dlrm-v2": 1.038,
    "dlrm-v2-half": 1.004,
    "uniform": 2.637,
    "hot-row": 0.282,
}


def timed(step, args):
    """Returns the times of `args.steps` steps, or of as many as fit `args.seconds`."""
    for number in range(SETS):
        step(number)
    times, end = [], time.perf_counter() + args.seconds
    while len(times) < args.steps and (len(times) < 3 or time.perf_counter() < end):
        start = time.perf_counter()
        step(len(times))
        times.append(1e3 * (time.perf_counter() - start))
    return sorted(times)


def through_torch(problem, args):
    pooling = problem.workload.pooling
    modules = {
        table.name: es.torch.Embedding(table)
        if pooling == "none"
        else es.torch.EmbeddingBag(table, pooling, include_last_offset=True)
        for table in problem.tables
    }
    bags = es.torch.EmbeddingBagCollection(modules).to(args.device, problem.outputs[0].dtype)
    sparse = es.torch.Optimizer(bags)
    inputs = [
        {f.table.name: f.ids if f.offsets is None else (f.ids, f.offsets) for f in features}
        for features in problem.features
    ]

    def step(number):
        torch.autograd.backward(list(bags(inputs[number % SETS]).values()), problem.gradients)
        sparse.step()
        sparse.zero_grad()

    return statistics.median(timed(step, args))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=1.0, help="the most for one figure")
    parser.add_argument("--scale", type=float, default=1.0, help="of the rows and the batch")
    args = parser.parse_args()

    print(f"{'workload':13} {'client':>8} {'slowest':>8} {'torch':>8} {'FBGEMM':>8}")
    with es.local_fleet(1, args.device) as fleet:
        for name in args.workloads:
            workload = scaled(WORKLOADS[name], args.scale, args.scale)
            problem = Problem(workload, create_tables(fleet, workload), args.device)
            with es.Writer(fleet, problem.tables) as writer:
                times = timed(lambda n, p=problem, w=writer: p.step(w, n), args)
            figures = statistics.median(times), times[-1], through_torch(problem, args)
            print(f"{name:13}", *(f"{x:8.2f}" for x in (*figures, FBGEMM_MS[name])), flush=True)
            for table in problem.tables:
                fleet.drop(table.name)


if __name__ == "__main__":
    main()

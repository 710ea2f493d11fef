"""Times a remote step of each workload from Python, on one local shard.

A step is a lookup and an acknowledged update, with the tensors on the shard's device. Times are in
milliseconds. "p50" and "p99" call `Fleet.lookup` and `Writer.step`; "torch" is the same step
through `EmbeddingBagCollection`, autograd and `Optimizer`. The last columns are means of the
client's stages, from `Fleet.statistics`.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time

import embedshard as es
import embedshard.torch
import raw_tcp
import torch
from floors import FBGEMM_STEP_MS
from problem import SETS, Problem, create_tables, modules_of, scaled
from wire_targets import self_signed
from workloads import WORKLOADS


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
    modules = modules_of(problem.workload, problem.tables)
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


STAGES = ("route", "upload", "call", "download", "combine", "shard_check", "shard_kernel")


def measure(fleet, workload, args):
    """Returns a line of figures, by heading."""
    tables = [fleet.table(f"t{index}") for index in range(len(workload.tables))]
    problem = Problem(workload, tables, args.device)
    with es.Writer(fleet, tables) as writer:
        times = timed(lambda number: problem.step(writer, number), args)
        before = dataclasses.asdict(fleet.statistics())
        for number in range(SETS):
            problem.step(writer, number)
    mean = {k: (v - before[k]) / SETS for k, v in dataclasses.asdict(fleet.statistics()).items()}
    moved = mean["sent_bytes"] + mean["received_bytes"] + mean["shared_bytes"]
    return {
        "p50": statistics.median(times),
        "p99": times[-(-99 * len(times) // 100) - 1],
        "torch": through_torch(problem, args),
        "MB": moved / 1e6,
        "GB/s": moved / 1e6 / statistics.median(times),
        **{stage.removeprefix("shard_"): 1e3 * mean[f"{stage}_seconds"] for stage in STAGES},
    }


def print_latencies(fleet, args):
    many = argparse.Namespace(steps=2000, seconds=args.seconds)
    empty = statistics.median(timed(lambda _: fleet.status(), many))  # Lists no tables.
    table = fleet.table("small", rows=100_000, dim=128, optimizer=es.RowwiseAdagrad())
    features = [es.Feature(table, torch.randint(100_000, (100,), device=args.device))]
    outputs = [torch.empty(100, 128, device=args.device)]
    lookup = statistics.median(timed(lambda _: fleet.lookup(features, outputs), many))
    print(f"a call that does no work: {empty:.3f}; a lookup of 100 ids: {lookup:.3f}")
    fleet.drop(table.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=1.0, help="the most for one figure")
    parser.add_argument("--scale", type=float, default=1.0, help="of the rows and the batch")
    parser.add_argument("--connections", type=int, default=8)
    parser.add_argument("--tls", action="store_true")
    args = parser.parse_args()

    print(f"raw TCP: {raw_tcp.rate(args.connections, args.seconds) / 1e9:.1f} GB/s")
    folder = tempfile.TemporaryDirectory()
    flags, credentials = self_signed(folder.name) if args.tls else ([], es.Credentials())
    with (
        folder,
        es.local_fleet(1, args.device, server_flags=flags, credentials=credentials) as shared,
    ):
        tcp = es.connect(
            shared.addresses,
            credentials=credentials,
            share_memory=False,
            connections=args.connections,
        )
        print_latencies(tcp, args)
        for name in args.workloads:
            workload = scaled(WORKLOADS[name], args.scale, args.scale)
            tables = create_tables(shared, workload)
            for path, fleet in {"tcp": tcp, "shared": shared}.items():
                line = {"FBGEMM": FBGEMM_STEP_MS[name], **measure(fleet, workload, args)}
                if (name, path) == (args.workloads[0], "tcp"):
                    print(" " * 20, *(f"{heading:>8}" for heading in line))
                print(f"{name:13} {path:6}", *(f"{x:8.2f}" for x in line.values()), flush=True)
            for table in tables:
                shared.drop(table.name)


if __name__ == "__main__":
    main()

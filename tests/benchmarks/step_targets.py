"""Prints, as JSON, what a user's step costs on one GPU, beside its floors and its targets.

Times are in milliseconds. docs/steps.md says what each figure is.
"""

import argparse
import itertools
import json
import statistics
import sys

import embedshard as es
import feeds
import floors
import torch
from models import WARM, dlrm_ms, mortgage_rate
from packed_step import step_ms
from problem import SETS, jagged, scaled, tables_of
from workloads import WORKLOADS, Workload


def target(value, *, at_most=None, at_least=None, **parts):
    met = value <= at_most if at_least is None else value >= at_least
    bound = {"at_most": at_most} if at_least is None else {"at_least": at_least}
    return {"value": value, **bound, "met": met, **parts}


def workloads(fleets, args):
    device, names = args.device, args.workloads
    kernels = floors.kernels(device, names, args.scale)
    # A CPU runs both processes at once.
    switches = 0 if device == "cpu" else floors.transfers()["no-payload"]
    in_process, same_gpu = {}, {}
    for name in names:
        workload, fbgemm = scaled(WORKLOADS[name], args.scale, args.scale), floors.FBGEMM_STEP_MS
        autograd = floors.autograd_floor(device)  # Again each time, as the host's speed drifts.
        own, other = (step_ms(fleet, workload, device, args.steps) for fleet in fleets)
        parts = {"kernels": kernels[name], "autograd_floor": autograd}
        in_process[name] = target(
            own, at_most=fbgemm[name] + autograd, fbgemm=fbgemm[name], **parts
        )
        ideal = kernels[name] + autograd + switches
        same_gpu[name] = {"step": other, "ideal": ideal, "transfer_floor": switches, **parts}
    mean = statistics.geometric_mean(one["step"] / one["ideal"] for one in same_gpu.values())
    return {"in_process": in_process, "same_gpu_over_ideal": target(mean, at_most=1.5, **same_gpu)}


def many_tables(fleets, args):
    """`group55`'s tables. Both steps have as many ids, and as large an output."""
    shape, times = WORKLOADS["group55"], {}
    for count in (5, 500):
        workload = Workload(shape.tables[:1] * count, shape.batch * 500 // count, shape.pooling)
        workload = scaled(workload, args.scale, args.scale)
        times[f"tables_{count}"] = step_ms(fleets[0], workload, args.device, args.steps)
    ratio = times["tables_500"] / times["tables_5"]
    return {"tables_500_over_5": target(ratio, at_most=1.5, **times)}


def dlrm(fleets, args):
    workload = scaled(WORKLOADS["dlrm-v2"], args.scale, args.scale)
    batches = [jagged(workload, step, args.device) for step in range(WARM + args.model_steps)]

    def timed(feed):
        return dlrm_ms(workload, *feed, args.device, args.model_steps)

    ways = {"dense": timed(feeds.in_memory(workload, args.device))}
    for place, fleet in zip(("in_process", "same_gpu"), fleets, strict=True):
        with tables_of(fleet, workload) as tables:
            problem = workload, tables, batches
            ways[place] = timed(feeds.packed(*problem))
            ways[f"{place}_deferred"] = timed(feeds.separate(*problem, defer=True))
            ways[f"{place}_separate"] = timed(feeds.separate(*problem))
    return {
        "dlrm": ways,
        "dlrm_in_process_over_dense": target(ways["in_process"] - ways["dense"], at_most=1.5),
        "dlrm_same_gpu_over_dense": target(ways["same_gpu"] - ways["dense"], at_most=3.5),
        "dlrm_deferred_over_packed": target(
            ways["same_gpu_deferred"] - ways["same_gpu"], at_most=5
        ),
    }


def mortgage(fleets, args):
    workload = scaled(WORKLOADS["mortgage"], args.scale, args.scale)
    (shape,) = workload.tables
    sets = [jagged(workload, step, args.device) for step in range(SETS)]
    batches = list(itertools.islice(itertools.cycle(sets), WARM + args.model_steps))

    def rate(feed, parameters=()):
        return mortgage_rate(workload, *feed, args.device, args.model_steps, parameters)

    local = torch.nn.EmbeddingBag(shape.rows, shape.dim, mode=workload.pooling, device=args.device)
    outputs = ([local(batch.values().view(-1, shape.bag))] for batch in batches)
    rates = {"pytorch": rate((outputs, None), local.parameters())}
    rates["no_embedding"] = rate(feeds.in_memory(workload, args.device))
    with tables_of(fleets[0], workload) as tables:
        rates["in_process"] = rate(feeds.packed(workload, tables, batches))
    ratio = rates["in_process"] / rates["pytorch"]
    return {"mortgage_over_pytorch": target(ratio, at_least=2.6, million_examples_a_second=rates)}


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return round(value, 3) if isinstance(value, float) else value


def main():
    parts = {part.__name__: part for part in (workloads, many_tables, dlrm, mortgage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--model-steps", type=int, default=40)
    parser.add_argument("--scale", type=float, default=1.0, help="of the rows and the batch")
    args = parser.parse_args()

    figures = {"device": "cpu" if args.device == "cpu" else torch.cuda.get_device_name(args.device)}
    with (
        es.local_fleet(1, args.device, in_process=True) as in_process,
        es.local_fleet(1, args.device) as same_gpu,
    ):
        for name in args.parts:
            print(f"measuring {name}", file=sys.stderr, flush=True)
            figures |= parts[name]((in_process, same_gpu), args)
    print(json.dumps(rounded(figures), indent=1))


if __name__ == "__main__":
    main()

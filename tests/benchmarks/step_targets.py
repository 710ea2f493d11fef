"""Prints, as JSON, what a user's step costs on one GPU, beside its floors and its targets.

Times are in milliseconds. docs/steps.md says what each figure is.
"""

import argparse
import json
import statistics
import sys
import types

import embedshard as es
import feeds
import floors
import torch
import wire_targets
from models import DlrmTrial, MortgageTrial
from packed_step import step_ms
from problem import scaled, tables_of
from targets import rounded, target
from workloads import WORKLOADS, Workload


def workloads(fleets, args):
    device, names = args.device, args.workloads
    kernels = floors.kernels(device, names, args.scale)
    switches = floors.transfers(device)["no-payload"]
    in_process, same_gpu = {}, {}
    for name in names:
        workload, fbgemm = scaled(WORKLOADS[name], args.scale, args.scale), floors.FBGEMM_STEP_MS
        autograd = floors.autograd_floor(device)  # Again each time, as the host's speed drifts.
        own = step_ms(fleets.in_process, workload, device, args.steps)
        other = step_ms(fleets.same_gpu, workload, device, args.steps)
        parts = {"kernels": kernels[name], "autograd_floor": autograd}
        busy = floors.autograd_floor_around(fbgemm[name], device)
        peer = {"fbgemm": fbgemm[name], "autograd_floor_around_fbgemm": busy}
        in_process[name] = target(own, at_most=fbgemm[name] + autograd, **peer, **parts)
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
        times[f"tables_{count}"] = step_ms(fleets.in_process, workload, args.device, args.steps)
    ratio = times["tables_500"] / times["tables_5"]
    return {"tables_500_over_5": target(ratio, at_most=1.5, **times)}


def dlrm(fleets, args):
    trial = DlrmTrial(args)
    ways = {"dense": trial.dense()}
    for place in ("in_process", "same_gpu"):
        with tables_of(getattr(fleets, place), trial.workload) as tables:
            ways[place] = trial(feeds.packed, tables)
            ways[f"{place}_deferred"] = trial(feeds.separate, tables, defer=True)
            ways[f"{place}_separate"] = trial(feeds.separate, tables)
    return {
        "dlrm": ways,
        "dlrm_in_process_over_dense": target(ways["in_process"] - ways["dense"], at_most=1.5),
        "dlrm_same_gpu_over_dense": target(ways["same_gpu"] - ways["dense"], at_most=3.5),
        "dlrm_deferred_over_packed": target(
            ways["same_gpu_deferred"] - ways["same_gpu"], at_most=5
        ),
    }


def mortgage(fleets, args):
    trial = MortgageTrial(args)
    rates = {"pytorch": trial.pytorch(), "no_embedding": trial.dense()}
    with tables_of(fleets.in_process, trial.workload) as tables:
        rates["in_process"] = trial(feeds.packed, tables)
    ratio = rates["in_process"] / rates["pytorch"]
    return {"mortgage_over_pytorch": target(ratio, at_least=2.6, million_examples_a_second=rates)}


def main():
    every = workloads, many_tables, dlrm, mortgage, *wire_targets.PARTS
    parts = {part.__name__: part for part in every}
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
        es.connect(same_gpu.addresses, share_memory=False) as tcp,
    ):
        fleets = types.SimpleNamespace(in_process=in_process, same_gpu=same_gpu, tcp=tcp)
        for name in args.parts:
            print(f"measuring {name}", file=sys.stderr, flush=True)
            figures |= parts[name](fleets, args)
    print(json.dumps(rounded(figures), indent=1))


if __name__ == "__main__":
    main()

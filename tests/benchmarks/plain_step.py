"""Times fleet_step.py's step without the client, in milliseconds, on one local shard.

Python's grpcio sends each call as one message, with the tensors in `bytes` fields. The shard pools.
"""

import argparse
import statistics
import time
from pathlib import Path

import embedshard as es
import grpc
import torch
from google.protobuf import descriptor_pb2, message_factory
from problem import SETS, Problem, create_tables, scaled
from workloads import WORKLOADS

PROTOCOL = Path(__file__).parents[2] / "proto/released.binpb"
MESSAGES = message_factory.GetMessages(
    descriptor_pb2.FileDescriptorSet.FromString(PROTOCOL.read_bytes()).file
)


def call(channel, method, **fields):
    request = MESSAGES[f"embedshard.v1.{method}Request"](**fields)
    reply = channel.unary_unary(f"/embedshard.v1.Shard/{method}")(request.SerializeToString())
    return MESSAGES[f"embedshard.v1.{method}Response"].FromString(reply)


def type_of(tensor):
    return str(tensor.dtype).removeprefix("torch.").upper()


def encoded(tensor):
    return {"dtype": type_of(tensor), "data": tensor.cpu().view(torch.uint8).numpy().tobytes()}


def step(channel, problem, number):
    features = []
    for index, feature in enumerate(problem.features[number % SETS]):
        features.append({"table": index, "ids": encoded(feature.ids)})
        if feature.offsets is not None:
            features[-1] |= {
                "pooling": feature.pooling.upper(),
                "offsets": encoded(feature.offsets),
            }
    tables = [{"name": table.name} for table in problem.tables]
    wanted = [feature | {"output_dtype": type_of(problem.outputs[0])} for feature in features]
    reply = call(channel, "Lookup", tables=tables, features=wanted)
    for output, tensor in zip(problem.outputs, reply.outputs, strict=True):
        output.view(-1).copy_(torch.frombuffer(bytearray(tensor.data), dtype=output.dtype))
    steps = [{"table": table} for table in tables]
    gradients = [encoded(gradient) for gradient in problem.gradients]
    call(channel, "Update", tables=steps, features=features, gradients=gradients)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=3, help="after one that is not timed")
    parser.add_argument("--scale", type=float, default=1.0, help="of the rows and the batch")
    args = parser.parse_args()

    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with (
        es.local_fleet(1, args.device) as fleet,
        grpc.insecure_channel(fleet.addresses, options) as channel,
    ):
        for name in args.workloads:
            workload = scaled(WORKLOADS[name], args.scale, args.scale)
            problem = Problem(workload, create_tables(fleet, workload), args.device)
            times = []
            for number in range(args.steps + 1):
                start = time.perf_counter()
                step(channel, problem, number)
                times.append(1e3 * (time.perf_counter() - start))
            print(f"{name:13} {statistics.median(times[1:]):8.1f}", flush=True)
            for table in problem.tables:
                fleet.drop(table.name)


if __name__ == "__main__":
    main()

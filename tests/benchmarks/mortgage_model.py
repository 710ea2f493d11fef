"""Prints the millions of examples a second at which the Mortgage model trains.

The model is the `mortgage` bag, ReLU, four layers of 600 and one output, with TF32 and fused Adam.
In-process PyTorch takes a dense gradient for the bag. The fleet is one local shard, over TCP.
"""

import argparse
import time

import embedshard as es
import embedshard.torch
import torch
from problem import SETS, create_tables, drawn, scaled
from torch import nn
from workloads import WORKLOADS


def rate(workload, args, embed, parameters=(), sparse=None):
    """`embed(step)` returns the bags of that step."""
    layers = [nn.ReLU()]
    for width in (workload.tables[0].dim, 600, 600, 600):
        layers += [nn.Linear(width, 600), nn.ReLU()]
    head = nn.Sequential(*layers, nn.Linear(600, 1)).to(args.device)
    dense = torch.optim.Adam([*head.parameters(), *parameters], fused=True)
    optimizers = [dense] if sparse is None else [dense, sparse]
    labels = torch.rand(workload.batch, 1, device=args.device)
    for steps in (range(5), range(5, 5 + args.steps)):  # The first warm up.
        start = time.perf_counter()
        for step in steps:
            loss = nn.functional.mse_loss(head(embed(step)), labels)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        if sparse is not None:
            sparse.wait()
        next(head.parameters()).sum().item()
    return args.steps * workload.batch / (time.perf_counter() - start) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--scale", type=float, default=1.0, help="of the batch")
    args = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    workload = scaled(WORKLOADS["mortgage"], batch=args.scale)
    (shape,) = workload.tables
    ids = [drawn(workload, step, args.device)[0].view(-1, shape.bag) for step in range(SETS)]

    local = nn.EmbeddingBag(shape.rows, shape.dim, mode=workload.pooling, device=args.device)
    print(
        f"PyTorch: {rate(workload, args, lambda n: local(ids[n % SETS]), local.parameters()):.2f}"
    )

    with es.local_fleet(1, args.device, share_memory=False) as fleet:
        bag = es.torch.EmbeddingBag(create_tables(fleet, workload)[0], workload.pooling)
        bags = es.torch.EmbeddingBagCollection({"bag": bag}).to(args.device)
        sparse = es.torch.Optimizer(bags)
        print(f"fleet: {rate(workload, args, lambda n: bag(ids[n % SETS]), (), sparse):.2f}")

        ahead = [bags.prefetch({"bag": ids[0]})]

        def prefetching(step):
            output = bags(ahead.pop())["bag"]
            ahead.append(bags.prefetch({"bag": ids[(step + 1) % SETS]}))
            return output

        sparse = es.torch.Optimizer(bags, pipelined=True)
        print(
            f"fleet, pipelined and prefetching: {rate(workload, args, prefetching, (), sparse):.2f}"
        )


if __name__ == "__main__":
    main()

"""The training loop of both examples, for one process or for many under torchrun."""

import argparse
import contextlib
import csv
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import embedshard as es
import embedshard.torch
import torch
import torch.distributed as dist
from resume import Saver, drop_spare_flags
from torch import Tensor, nn
from tqdm import tqdm

Data = tuple[Tensor, ...]  # The model's inputs, then the targets. One row for each example.


def parse_arguments(description: str, epochs: int, **switches: str) -> argparse.Namespace:
    """`switches` are the example's own, each with its help."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("file", nargs="?", type=Path, help="the default is generated data")
    parser.add_argument(
        "--addresses",
        default=os.environ.get("EMBEDSHARD_ADDRESSES"),
        help="a fleet, on which the example's tables are replaced; the default is in this process",
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--batch-size", type=int, default=256, help="of each rank")
    parser.add_argument("--wire-dtype", choices=["bfloat16", "float16"], help="halves the traffic")
    parser.add_argument(
        "--checkpoint-dir",
        "--checkpoint_dir",
        type=Path,
        help="save here, and resume from here, which replaces all of the fleet's tables",
    )
    parser.add_argument(
        "--checkpoint-every", "--checkpoint_every", type=int, default=1000, help="steps"
    )
    for name, text in switches.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    arguments = parser.parse_args()
    if min(arguments.batch_size, arguments.checkpoint_every) < 1 or arguments.epochs < 0:
        parser.error("want --batch-size and --checkpoint-every from 1, and --epochs from 0")
    return arguments


def load(file: Path | None, read: Callable[[Path], Data], generate: Callable[[], Data]) -> Data:
    torch.manual_seed(0)
    try:
        data = generate() if file is None else read(file)
    except (OSError, EOFError, ValueError, csv.Error) as error:
        sys.exit(f"error: {error}")
    if len(data[-1]) < 5:
        sys.exit(f"error: {file} has {len(data[-1])} examples, want at least 5")
    return data


def choose_device(name: str) -> tuple[torch.device, str]:
    """Returns this rank's device, and the back end for the process group."""
    device = torch.device(name)
    if device.type != "cuda" or device.index is not None:
        return device, "gloo"
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    torch.cuda.set_device(device)
    shared = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpus
    return device, "gloo" if shared else "nccl"  # NCCL cannot share a GPU.


def join_ranks(backend: str, rank: int, world: int) -> None:
    """Makes the default process group, after a restart too."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        dist.init_process_group(backend)
        return
    # torchrun's own store outlives a restart, and still has the last attempt's addresses. Each node
    # counts its own restarts, so only on one can that count keep the attempts apart.
    nodes, restarts = (
        os.environ[name] for name in ("GROUP_WORLD_SIZE", "TORCHELASTIC_MAX_RESTARTS")
    )
    if nodes != "1" and restarts != "0" and rank == 0:
        print(
            "warning: a restart on several nodes will hang, unless torchrun is started with "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 and --rdzv-backend=c10d",
            file=sys.stderr,
        )
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store = dist.PrefixStore(attempt, next(dist.rendezvous("env://"))[0])  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)


def train(
    model: nn.Module,
    data: Data,
    loss: Callable[[Tensor, Tensor], Tensor],
    arguments: argparse.Namespace,
    table_options: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor] | None:
    """Trains on four fifths of the data. Rank 0 returns the rest's predictions and targets."""
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device, backend = choose_device(arguments.device)
    job, directory = type(model).__name__, arguments.checkpoint_dir

    with contextlib.ExitStack() as stack:
        addresses = [arguments.addresses]
        if rank == 0 and not arguments.addresses:
            local = es.local_fleet(1, str(device), directory, in_process=True)
            addresses = [stack.enter_context(local).addresses]
        if world > 1:
            join_ranks(backend, rank, world)
            stack.callback(dist.destroy_process_group)
            dist.broadcast_object_list(addresses)
        fleet = stack.enter_context(es.connect(addresses[0], wire_dtype=arguments.wire_dtype))

        saver = None if directory is None else Saver(directory, job)
        saved = None if saver is None else saver.restore_fleet(fleet)
        # A PackedCollection makes one round trip as it is.
        defer = not any(isinstance(part, es.torch.PackedCollection) for part in model.modules())
        sparse = es.torch.offload(
            model.to(device),
            fleet,
            es.RowwiseAdagrad(lr=0.02),
            f"{job}/",
            if_exists="replace" if saved is None else "attach",
            table_options=table_options,
            defer=defer,
        )
        dense = torch.optim.Adam(model.parameters(), lr=0.003)
        stateful: dict[str, Any] = {"model": model, "dense": dense, "sparse": sparse}
        done = 0
        if saved is not None:
            drop_spare_flags(saved["dense"], dense)
            for name, part in stateful.items():
                part.load_state_dict(saved[name])
            done = saved["step"]
            if rank == 0:
                print(f"resuming after step {done}")
        ddp = nn.parallel.DistributedDataParallel(model) if world > 1 else None

        split = len(data[-1]) * 4 // 5
        for epoch in range(arguments.epochs):
            order = torch.randperm(split, generator=torch.Generator().manual_seed(epoch))
            # Every rank takes every step, or their dense optimizers' states would drift apart.
            batches = [
                b for b in torch.split(order, arguments.batch_size * world) if len(b) >= world
            ]
            steps = [(n, b) for n, b in enumerate(batches, epoch * len(batches) + 1) if n > done]
            for step, batch in tqdm(steps, f"epoch {epoch + 1}", disable=rank > 0):
                *inputs, targets = (column[batch[rank::world]].to(device) for column in data)
                loss((ddp or model)(*inputs), targets).backward()  # type: ignore[no-untyped-call]
                dense.step()
                sparse.step()
                model.zero_grad()
                if saver is not None and step % arguments.checkpoint_every == 0:
                    saver.save(sparse, step, {n: part.state_dict() for n, part in stateful.items()})

        if rank > 0:
            return None
        with torch.inference_mode():
            parts = zip(*(torch.split(x[split:], 8192) for x in data[:-1]), strict=True)
            predictions = [model(*(x.to(device) for x in inputs)).cpu() for inputs in parts]
        return torch.cat(predictions), data[-1][split:]

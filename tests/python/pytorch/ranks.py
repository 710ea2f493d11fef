"""One of two ranks under torchrun. Writes each scenario's outcome to a file of its own.

Usage: ranks.py ADDRESSES DEVICE FOLDER SCENARIO,... SCENARIO_AFTER_THE_RESTART,...
"""

import contextlib
import copy
import datetime
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

import embedshard as es
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from twins import (
    Model,
    PackedModel,
    Side,
    assert_close,
    assert_same_weights,
    batch,
    plain_side,
    rows_of,
)

RANK = int(os.environ["RANK"])
FLEET = es.connect(sys.argv[1], cpu_threads=1, timeout=30)
DEVICE, FOLDER = sys.argv[2], Path(sys.argv[3])
STYLE = ""  # Of the twins' model. A scenario's name may end in ":packed" or ":deferred".


def twins(name, rule=None, ddp_options=None, ddp=True, **options):
    """Returns one plain process's side, this rank's side, and its model in DDP."""
    torch.manual_seed(0)
    plain = (PackedModel if STYLE == "packed" else Model)().to(DEVICE)
    name, options = name + STYLE, options | {"defer": STYLE == "deferred"}
    model = copy.deepcopy(plain)
    if RANK == 1:
        nn.init.zeros_(model.users.weight)  # Only rank 0's weights may be uploaded.
    sparse = es.torch.offload(model, FLEET, rule or es.SGD(lr=0.1), f"{name}/", **options)
    ours = Side(model, sparse, lambda limit: es.torch.clip_grad_norm_(model, limit))
    wrapped = ddp and nn.parallel.DistributedDataParallel(model, **(ddp_options or {}))
    return plain_side(plain), ours, wrapped


def own(step, rank=RANK):
    return batch(2 * step + rank, DEVICE)


def joined(step):
    return [torch.cat(parts) for parts in zip(own(step, 0), own(step, 1), strict=True)]


def equals_one_process_on_the_joined_batch():
    plain, ours, ddp = twins("joined", ddp_options={"gradient_as_bucket_view": True})
    for step in range(6):
        plain.model(*joined(step)).backward()
        with contextlib.nullcontext() if step % 2 else ddp.no_sync():
            ddp(*own(step)).backward()
        if step % 2:
            plain.step()
            ours.step()
            assert_same_weights(plain, ours)  # With no barrier: the next read sees the step.


def one_combined_optimizer_clips_and_skips_as_one_process_does():
    plain, ours, ddp = twins("combined")
    plain.both = torch.optim.SGD(plain.model.parameters(), 0.1)
    ours.both = es.torch.combine(torch.optim.SGD(ddp.parameters(), 0.1), ours.sparse)
    for side, model, batches in ((plain, plain.model, joined), (ours, ddp, own)):
        scaler = torch.amp.GradScaler(DEVICE)
        for step in range(4):
            overflows = step == 1 and (side is plain or RANK == 1)
            scaler.scale(model(*batches(step)) * (torch.inf if overflows else 1)).backward()
            scaler.unscale_(side.both)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            scaler.step(side.both)
            scaler.update()
            model.zero_grad()
    assert_same_weights(plain, ours)


def trains_under_fsdp_as_under_ddp():
    plain, ours, _ = twins("fsdp", ddp=False)
    fully_shard(ours.model, mesh=dist.init_device_mesh(DEVICE, (2,)))
    ours.dense = torch.optim.SGD(ours.model.parameters(), 0.1)
    for step in range(3):
        for side, batches in ((plain, joined), (ours, own)):
            side.model(*batches(step)).backward()
            side.clip(0.05)
            side.step()
    assert_close(rows_of(ours.model.users), plain.model.users.weight)
    assert_close(ours.model.head.weight.full_tensor(), plain.model.head.weight)


def sums_on_request():
    for reduction, accumulator in (("mean", 0.0625), ("sum", 0.25)):
        table = FLEET.table(
            reduction, rows=2, dim=4, optimizer=es.RowwiseAdagrad()
        )  # Both at once.
        module = es.torch.Embedding(table).to(DEVICE)
        sparse = es.torch.Optimizer(module, reduction=reduction)
        module(torch.tensor([RANK], device=DEVICE)).sum().mul(0.5).backward()
        sparse.step()
        assert table.read([0, 1])["accumulator"].tolist() == [accumulator] * 2


def is_bit_identical_whichever_rank_is_late():
    results = []
    for late in range(2):
        _, ours, ddp = twins(f"late{late}", es.RowwiseAdagrad(lr=0.1))
        for step in range(4):
            ddp(*batch(2 * step + RANK, DEVICE, size=200)).backward()
            if late == RANK:  # Round trips, which give the other rank a head start.
                for _ in range(20):
                    rows_of(ours.model.tags)
            ours.step()
        results.append(torch.cat([rows_of(ours.model.users), rows_of(ours.model.tags)]))
    assert torch.equal(*results)


def overflow_on_one_rank_skips_the_step_on_all():
    for clip in (False, True):
        plain, ours, ddp = twins(f"overflow{clip}")
        scaler = torch.amp.GradScaler(DEVICE)
        for step in range(3):
            scaler.scale(ddp(*own(step)) * (1e38 if step == RANK == 1 else 1)).backward()
            if clip:
                scaler.unscale_(ours.dense)
                scaler.unscale_(ours.sparse)
                norm = ours.clip(0.1)
            scaler.step(ours.dense)
            scaler.step(ours.sparse)
            scaler.update()
            ddp.zero_grad()
            if step != 1:
                plain.model(*joined(step)).backward()
                if clip:
                    assert_close(norm, plain.clip(0.1))
                plain.step()
        assert scaler.get_scale() == 32768
        assert_same_weights(plain, ours)


def overflow_without_a_scaler_raises_on_all():
    plain, ours, ddp = twins("refused")
    (ddp(*own(0)) * (torch.inf if RANK else 1)).backward()
    with pytest.raises(es.Error, match="refused/users" if RANK else "rank 1"):
        ours.sparse.step()
    assert_same_weights(plain, ours, 0)


def uneven_batches_work_under_join():
    for by_world in (True, False):
        plain, ours, ddp = twins(f"join{by_world}")
        for short in range(2):  # Two epochs. Each step is clipped, and has two batches.
            with Join([ddp, ours.sparse], divide_by_initial_world_size=by_world):
                for step in range(2 if short == RANK else 6):
                    with contextlib.nullcontext() if step % 2 else ddp.no_sync():
                        ddp(*own(step)).backward()
                    if step % 2:
                        ours.clip(0.5)
                        ours.step()
            for step in range(6):
                if step < 2:
                    plain.model(*joined(step)).backward()
                else:
                    (plain.model(*own(step, 1 - short)) / (2 if by_world else 1)).backward()
                if step % 2:
                    plain.clip(0.5)
                    plain.step()
            assert_same_weights(plain, ours)
            dist.barrier()


def a_16_bit_allreduce_under_join_loses_no_step():
    table = FLEET.table("half", rows=1, dim=1, optimizer=es.SGD(lr=1.0), init=es.Constant(0))
    ddp = nn.parallel.DistributedDataParallel(es.torch.Embedding(table).to(DEVICE))
    ddp.register_comm_hook(None, fp16_compress_hook)
    sparse = es.torch.Optimizer(ddp)
    with Join([ddp, sparse]):
        for _ in range(1 + 2 * RANK):
            ddp(torch.tensor([0], device=DEVICE)).sum().backward()
            sparse.step()
            ddp.zero_grad(set_to_none=False)
    assert rows_of(ddp.module).item() == -2


def a_join_can_be_entered_again_and_loses_no_pipelined_step():
    # Over TCP, so large a step is still on its way when the ranks leave the Join.
    fleet, rows = es.connect(sys.argv[1], cpu_threads=1, share_memory=False), 200_000
    table = fleet.table("again", rows=rows, dim=64, optimizer=es.SGD(lr=1.0), init=es.Constant(0))
    ddp = nn.parallel.DistributedDataParallel(es.torch.Embedding(table).to(DEVICE))
    sparse = es.torch.Optimizer(ddp, pipelined=True)
    join = Join([ddp, sparse], divide_by_initial_world_size=False)
    for _ in range(2):
        with join:
            for _ in range(1 + RANK):
                ddp(torch.arange(rows, device=DEVICE)).sum().backward()
                sparse.step()
                ddp.zero_grad()
    assert rows_of(ddp.module).unique().tolist() == [-4]
    dist.barrier()
    if RANK == 0:
        fleet.drop("again")


def asynchronous_ranks_wait_only_for_the_staleness_bound():
    table = FLEET.table("async", rows=1, dim=1, optimizer=es.SGD(lr=1.0), init=es.Constant(0))
    module = es.torch.Embedding(table).to(DEVICE)

    def step(sparse):
        module(torch.tensor([0], device=DEVICE)).sum().neg().backward()
        sparse.step()
        return rows_of(module).item()

    sparse = es.torch.Optimizer(module, synchronous=False)
    for turn in range(2):
        if turn == RANK:
            assert [step(sparse) for _ in range(3)] == [3 * turn + n for n in (1, 2, 3)]
        dist.barrier()
    sparse = es.torch.Optimizer(module, synchronous=False, max_staleness=1, timeout=1)
    if RANK == 0:
        assert step(sparse) == 7
        with pytest.raises(es.Error, match=r"rank\D*1"):
            step(sparse)


def pipelined_ranks_resume_bit_identically():
    keyed = {"capacity": 100, "sharding": "rows"}
    _, ours, ddp = twins("resume", es.Adam(lr=0.1), pipelined=True, table_options=keyed)

    def train(steps):
        for step in steps:
            ddp(*own(step)).backward()
            ours.step()

    train(range(2))
    assert ours.sparse.save("step-2").steps["resume/users"] == 2
    dense, sparse = copy.deepcopy((ours.model.state_dict(), ours.sparse.state_dict()))
    train(range(2, 4))
    undisturbed = rows_of(ours.model.users)
    ours.sparse.restore("step-2")
    ours.model.load_state_dict(dense)
    ours.sparse.load_state_dict(sparse)
    train(range(2, 4))
    assert torch.equal(rows_of(ours.model.users), undisturbed)
    with pytest.raises(es.Error, match="absent"):
        ours.sparse.restore("absent")


def a_refusal_on_rank_0_raises_on_all():
    with pytest.raises(es.Error, match="already has"):
        twins("joined", if_exists="error")


def a_dead_rank_is_named():
    _, ours, ddp = twins("restart")
    ddp(*own(0)).backward()
    ours.step()
    sparse = es.torch.Optimizer(ddp, timeout=2)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Or torchrun would stop this rank first.
    ddp(*own(1)).backward()
    dist.barrier()
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(es.Error, match=r"rank\D*1"):
        sparse.step()


def the_restarted_job_goes_on():
    plain, ours, ddp = twins("restart", if_exists="attach")
    plain.model(*joined(0)).backward()
    plain.step()
    ours.model.head.load_state_dict(plain.model.head.state_dict())
    plain.model(*joined(1)).backward()
    plain.step()
    ddp(*own(1)).backward()
    ours.step()
    assert_same_weights(plain, ours)


def main():
    global STYLE
    warnings.simplefilter("error", es.EmbedshardWarning)
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.init_process_group(
        "gloo",
        f"file://{FOLDER}/store{attempt}",
        datetime.timedelta(seconds=60),
        world_size=2,
        rank=RANK,
    )
    for name in sys.argv[4 + attempt].split(","):
        dist.barrier()
        outcome = "passed"
        try:
            scenario, _, STYLE = name.partition(":")
            globals()[scenario]()
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
        (FOLDER / f"{name}.{RANK}").write_text(outcome)
    if attempt == 0:
        os._exit(1)  # The other rank is dead, and cannot help to shut the group down.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Two ranks under torchrun. One launch runs all the scenarios of ranks.py, as starting is slow."""

from pathlib import Path

import embedshard as es
import pytest
import torch
import torch.distributed as dist
from launch import launch
from torch.distributed.fsdp import fully_shard
from twins import Model, PackedModel, assert_close, batch, make_twins, rows_of

IN_EVERY_STYLE = [
    "equals_one_process_on_the_joined_batch",
    "overflow_on_one_rank_skips_the_step_on_all",
    "uneven_batches_work_under_join",
    "one_combined_optimizer_clips_and_skips_as_one_process_does",
    "trains_under_fsdp_as_under_ddp",
]
SCENARIOS = [
    *(name + style for name in IN_EVERY_STYLE for style in ("", ":deferred", ":packed")),
    "sums_on_request",
    "is_bit_identical_whichever_rank_is_late",
    "overflow_without_a_scaler_raises_on_all",
    "a_16_bit_allreduce_under_join_loses_no_step",
    "a_join_can_be_entered_again_and_loses_no_pipelined_step",
    "asynchronous_ranks_wait_only_for_the_staleness_bound",
    "pipelined_ranks_resume_bit_identically",
    "a_refusal_on_rank_0_raises_on_all",
    "a_dead_rank_is_named",
]
AFTER_RESTART = "the_restarted_job_goes_on"


@pytest.mark.parametrize(("device", "shards_on"), [("cpu", "cpu"), ("cuda", "cuda:0")])
@pytest.mark.parametrize("shards", [1, 2])
def test_every_scenario_passes_on_both_ranks(device, shards_on, shards, tmp_path):
    # Two ranks on one GPU cannot use NCCL, and on Gloo PyTorch's full_tensor() crashes there.
    # PyTorch 2.6's FSDP does not run on CPUs.
    has_fsdp = device == "cpu" and hasattr(torch.cpu.Stream, "record_event")
    scenarios = [name for name in SCENARIOS if has_fsdp or "fsdp" not in name]
    with es.local_fleet(shards, shards_on, tmp_path / "checkpoints", cpu_threads=2) as fleet:
        args = fleet.addresses, device, tmp_path, ",".join(scenarios), AFTER_RESTART
        launch(Path(__file__).with_name("ranks.py"), *args, ranks=2, restarts=1)
    files = [f"{name}.{rank}" for name in [*scenarios, AFTER_RESTART] for rank in range(2)]
    files.remove("a_dead_rank_is_named.1")
    outcomes = {file: (tmp_path / file).read_text() for file in files}
    failures = [f"{file}: {text}" for file, text in outcomes.items() if text != "passed"]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("kind", [Model, PackedModel])
def test_fsdp_trains_on_one_cuda_rank(cuda_fleet, kind, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        plain, ours = make_twins(cuda_fleet, "cuda", kind)
        fully_shard(ours.model)
        ours.dense = torch.optim.SGD(ours.model.parameters(), 0.1)
        for step in range(3):
            for side in (plain, ours):
                side.model(*batch(step, "cuda")).backward()
                side.clip(0.05)
                side.step()
        assert_close(rows_of(ours.model.users), plain.model.users.weight)
        assert_close(ours.model.head.weight.full_tensor(), plain.model.head.weight)
    finally:
        dist.destroy_process_group()

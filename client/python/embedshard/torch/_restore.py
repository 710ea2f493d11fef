"""Restores a fleet for all the ranks of a job."""

import torch.distributed as dist

from embedshard import Checkpoint, Fleet, Progress
from embedshard.torch._ranks import Ranks


def restore(
    fleet: Fleet,
    name: str | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    *,
    progress: Progress | None = None,
) -> Checkpoint:
    """As `Fleet.restore`, but every rank must call it. Rank 0 restores, and tells its `progress`.

    A job that resumes calls this before `offload`, which fails on a fleet that has lost updates.
    Once there is an `Optimizer`, call its `restore` instead.
    """
    ranks = Ranks(process_group)
    checkpoint = ranks.on_first(lambda: fleet.restore(name, progress=progress))
    ranks.gather(fleet.refresh)
    return checkpoint

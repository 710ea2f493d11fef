"""Saves a job's dense state beside the fleet's, so that a new launch goes on where it left off."""

import os
from pathlib import Path
from typing import Any

import embedshard as es
import embedshard.torch
import torch
import torch.distributed as dist


class Saver:
    """Every rank makes the same calls. The file names the checkpoint that belongs with it."""

    def __init__(self, directory: Path, job: str) -> None:
        self._job = job
        self._file = directory / f"{job}.pt"

    def restore_fleet(self, fleet: es.Fleet) -> dict[str, Any] | None:
        """Puts the fleet back to the last save, and returns the state that was saved with it."""
        if self._file.exists():
            state: dict[str, Any] = torch.load(self._file, map_location="cpu")
            es.torch.restore(fleet, state["checkpoint"])
            return state
        if _is_first_rank() and _has_lost_updates(fleet):
            fleet.reset()
        if dist.is_initialized():
            dist.barrier()
        fleet.refresh()
        return None

    def save(self, sparse: es.torch.Optimizer, step: int, state: dict[str, Any]) -> None:
        """A crash at any point leaves a file whose checkpoint is one of the two that are kept."""
        checkpoint = sparse.save(f"{self._job}-{step}", incremental=True, keep=2)
        if not _is_first_rank():
            return
        self._file.parent.mkdir(parents=True, exist_ok=True)
        partial = self._file.with_suffix(".partial")
        with partial.open("wb") as file:
            torch.save(state | {"step": step, "checkpoint": checkpoint.name}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._file)


def drop_spare_flags(saved: dict[str, Any], dense: torch.optim.Optimizer) -> None:
    """The DLRM of version 0.1.0 began with a flag for each table, where it now has one for all."""
    numbers = saved["param_groups"][0]["params"]
    while len(numbers) > len(dense.param_groups[0]["params"]):
        saved["state"].pop(numbers.pop(0), None)


def _is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def _has_lost_updates(fleet: es.Fleet) -> bool:
    try:
        fleet.tables()
    except es.Error as error:
        if error.code != "DATA_LOSS":
            raise
        return True
    return False

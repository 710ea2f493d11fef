"""Saves and restores a fleet's rows with Lightning's checkpoints."""

import uuid
import weakref
from typing import Any

from lightning.pytorch import Callback as _Callback
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from embedshard import Error, Fleet
from embedshard.torch._callbacks import restore_model, save_model

_KEY = "embedshard_checkpoint"


class Callback(_Callback):  # type: ignore[misc,unused-ignore]
    """Saves the fleet whenever the trainer saves, and restores it whenever the trainer loads.

    Args:
        keep: Keeps only this many of the run's checkpoints on the fleet, the latest. 0 keeps all.
    """

    def __init__(self, fleet: Fleet, *, keep: int = 0) -> None:
        self._fleet = fleet
        self._keep = keep
        fleet._callbacks.add(self)
        # By trainer. A fit or a load ends a series, as its steps may then come again.
        self._series: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def _belongs_to(self, caller: object) -> bool:
        return isinstance(caller, _CheckpointConnector) and self in caller.trainer.callbacks  # type: ignore[attr-defined,unused-ignore]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Each fit has checkpoints of its own."""
        self._series.pop(trainer, None)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Restores the rows that were saved with it."""
        if _KEY not in checkpoint:
            raise Error("the trainer's checkpoint was saved without this callback, so has no rows")
        restore_model(pl_module, self._fleet, checkpoint[_KEY])
        self._series.pop(trainer, None)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Saves the rows first, so that no file names a checkpoint that is missing."""
        series = self._series.setdefault(trainer, f"lightning-{uuid.uuid4().hex[:12]}")
        name = f"{series}-{trainer.global_step}"
        checkpoint[_KEY] = save_model(pl_module, self._fleet, name, self._keep)

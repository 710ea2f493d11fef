"""Saves and restores a fleet's rows with the checkpoints of Hugging Face's `Trainer`."""

import os
import uuid
from typing import Any

from transformers import Trainer, TrainerCallback

from embedshard import Error, Fleet
from embedshard.torch._callbacks import restore_model, save_model

# In the trainer's state, which it saves as JSON. A run's checkpoints on the fleet are a "series",
# which goes with the trainer's "folder". "earlier" has the last step and the series of each run
# that this one was resumed from, oldest first.
_KEY = "embedshard"


class Callback(TrainerCallback):  # type: ignore[misc,unused-ignore]
    """Saves the fleet whenever the trainer saves, and restores it on resuming or loading the best.

    Args:
        keep: Keeps only this many of the run's checkpoints on the fleet, the latest. 0 keeps all.
    """

    def __init__(self, fleet: Fleet, *, keep: int = 0) -> None:
        self._fleet = fleet
        self._keep = keep
        fleet._callbacks.add(self)
        self._saved_step = -1

    def _belongs_to(self, caller: object) -> bool:
        return isinstance(caller, Trainer) and self in caller.callback_handler.callbacks

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Restores the rows, if the trainer has resumed."""
        self._saved_step = -1
        folder, earlier = os.path.realpath(args.output_dir), []
        if state.global_step > 0:
            if (run := state.stateful_callbacks.get(_KEY)) is None:
                raise Error(
                    "the trainer's checkpoint was saved without this callback, so has no rows"
                )
            restore_model(parts["model"], self._fleet, _name(state, state.global_step))
            if run.get("folder") == folder:  # The trainer replaces its own later checkpoints too.
                return
            earlier = [*run.get("earlier", []), [state.global_step, run["series"]]]
        series = f"trainer-{uuid.uuid4().hex[:12]}"
        state.stateful_callbacks[_KEY] = {"series": series, "folder": folder, "earlier": earlier}

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Saves before the trainer does, so that none of its checkpoints lacks its rows."""
        if control.should_save:
            self.on_save(args, state, control, **parts)

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """For a save that the trainer decides on later, such as that of a new best model."""
        if self._saved_step != state.global_step:
            name = f"{state.stateful_callbacks[_KEY]['series']}-{state.global_step}"
            save_model(parts["model"], self._fleet, name, self._keep)
            self._saved_step = state.global_step

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """Restores the rows of the best model, if the trainer has loaded that."""
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            step = int(state.best_model_checkpoint.rpartition("-")[2])
            restore_model(parts["model"], self._fleet, _name(state, step))


def _name(state: Any, step: int) -> str:
    """Returns that of the checkpoint with the rows of this step, which may be an earlier run's."""
    run = state.stateful_callbacks[_KEY]
    series = next((one for last, one in run.get("earlier", []) if step <= last), run["series"])
    return f"{series}-{step}"

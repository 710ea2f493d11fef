"""The steps that a `state_dict` was taken at, which show when it meets other rows.

They lie in its `_metadata`, so that its keys stay those of the dense parameters.
"""

import sys
import traceback
import weakref
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

from torch import nn

from embedshard import Error, Fleet
from embedshard._warnings import warn
from embedshard.torch._misuse import warn_once
from embedshard.torch._pending import Pending

_KEY = "embedshard_steps"

# For the latest state that was taken, so that all of its modules share one call.
_latest: list[tuple["weakref.ref[Any]", "weakref.ref[Fleet]", dict[str, int]]] = []


def steps_of(fleet: Fleet) -> dict[str, int]:
    """Returns each table's step."""
    return {name: max(status.steps) for name, status in fleet.status().items()}


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def callback_will_restore(fleet: Fleet) -> bool:
    """Whether a trainer is loading a state, and has a callback for this fleet.

    A trainer loads the dense state before it gives any callback a turn, so only the stack shows it.
    """
    return bool(fleet._callbacks) and any(
        callback._belongs_to(frame.f_locals.get("self"))
        for frame in _callers()
        for callback in fleet._callbacks
    )


def _loads_only_a_part() -> bool:
    """PyTorch tells a module that every load is strict."""
    load = next((f for f in _callers() if f.f_code is nn.Module.load_state_dict.__code__), None)
    return load is not None and not load.f_locals["strict"]


def _steps_if_known(pending: Pending) -> dict[str, int]:
    """The dense state must be saved and loaded even when the fleet has gone."""
    owner = pending.optimizer()
    if pending.fleet._open_client is None or (owner is not None and owner._independent):
        return {}
    if owner is not None:
        owner.wait()  # A failed step must raise.
    try:
        return steps_of(pending.fleet)
    except Error as error:
        warn(f"table '{pending.tables[0].name}': its step is unknown: {error}")
        return {}


def record(pending: Pending, state: Any, prefix: str) -> None:
    """Adds the steps of a module's tables to a state that is being made."""
    if not hasattr(state, "_metadata"):
        return
    if not _latest or _latest[0][0]() is not state or _latest[0][1]() is not pending.fleet:
        _latest[:] = [(weakref.ref(state), weakref.ref(pending.fleet), _steps_if_known(pending))]
    steps = {t.name: _latest[0][2][t.name] for t in pending.tables if t.name in _latest[0][2]}
    state._metadata[prefix[:-1]][_KEY] = steps
    pending.recorded = pending.fleet._restores, steps


def check(pending: Pending, metadata: dict[str, Any], with_rows: Collection[str]) -> None:
    """Warns unless the tables are where they were, but for those whose rows the state has."""
    if pending.copied_at is not None:
        pending.copied_at = pending.clock.changes
    saved = metadata.get(_KEY)
    if saved is None:  # It has been rebuilt key by key, and is likely to be the latest taken.
        restores, latest = pending.recorded
        saved = latest if restores == pending.fleet._restores and not _loads_only_a_part() else {}
    saved = {name: step for name, step in saved.items() if name not in with_rows}
    if not saved or callback_will_restore(pending.fleet):
        return
    steps = _steps_if_known(pending)
    for name, step in saved.items():
        if steps.get(name, step) != step:
            warn_once(
                pending,
                ("state", step, steps[name]),
                f"the state that is being loaded has no rows, and is of step {step}, but the table "
                f"is at step {steps[name]}. First restore the checkpoint that was saved with it, "
                "or keep es.torch.full_state_dict(model), which has the rows",
                table=name,
            )
            return

"""The warnings for programs that run, and give another model than they would on local tables."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from torch import Tensor

from embedshard._warnings import warn

if TYPE_CHECKING:
    from embedshard.torch._pending import Pending

# Backward passes with no step: if another optimizer has stepped the flag after each, and otherwise.
_FEW_PASSES, _MANY_PASSES = 3, 100


def warn_once(pending: "Pending", kind: Hashable, message: str, table: str | None = None) -> None:
    """Once for each kind and each optimizer, however many tables it has."""
    if kind not in pending.warned:
        pending.warned.add(kind)
        warn(f"table '{table or pending.tables[0].name}': {message}")


def note_pass_without_step(pending: "Pending") -> None:
    """For each backward pass after the first since a step. Most are gradient accumulation."""
    pending.other_steps += pending.other_has_stepped
    passes, untrained = pending.passes, pending.other_steps >= _FEW_PASSES
    if passes in (_MANY_PASSES // 2, _MANY_PASSES) and pending.owner is not None:
        owner = pending.optimizer()
        earlier = pending.dense_sample
        pending.dense_sample = None if owner is None else owner._dense_sample()
        untrained |= passes == _MANY_PASSES and (owner is None or earlier != pending.dense_sample)
    if untrained:
        warn_once(
            pending,
            "untrained",
            f"it is not being trained: the model has had {passes} backward passes, and nothing has "
            "stepped the optimizer that offload returned. Give the loop one optimizer for both, "
            "es.torch.combine(dense, sparse), or freeze the table with requires_grad_(False)",
        )


def note_clipping(pending: "Pending") -> None:
    """For when `torch.nn.utils` clips a flag."""
    warn_once(
        pending,
        "unclipped",
        "torch.nn.utils has clipped the model's parameters, which leaves the rows' gradients out. "
        "Use es.torch.clip_grad_norm_(model, ...), or step through es.torch.combine(dense, sparse)",
    )


def note_penalty(pending: "Pending") -> None:
    """For when a flag has a gradient that no lookup gave it."""
    warn_once(
        pending,
        "penalty",
        "a term of the loss, or a change to the gradients, goes over model.parameters(), which "
        "leaves the rows out. Use the table's weight_decay, or offload with weight='gather' and "
        "put the module's .weight in that term",
    )


def watch_old_weight(pending: "Pending", weight: Tensor) -> None:
    """Warns if the parameter that the module had before `offload` is ever trained."""
    name, warned = pending.tables[0].name, False

    def hook(_: Tensor) -> None:
        nonlocal warned
        if not warned:
            warned = True
            warn(
                f"table '{name}': the loss uses the weight that its module had before offload, "
                "which is no longer the table's. Offload with weight='gather', and read the "
                "module's .weight at each step"
            )

    if weight.requires_grad:
        weight.register_hook(hook)  # type: ignore[no-untyped-call,unused-ignore]


def has_users_hooks(weight: Tensor) -> bool:
    """Those of `watch_old_weight` do not count."""
    hooks = (weight._backward_hooks or {}).values()
    theirs = [hook for hook in hooks if getattr(hook, "__module__", None) != __name__]
    return bool(theirs or weight._post_accumulate_grad_hooks)


def note_load_into_copy(pending: "Pending") -> None:
    """For when rows are loaded into a deep copy of a module."""
    warn_once(
        pending,
        "load into copy",
        "this module is a copy, and shares its rows with the original, so loading them replaces "
        "the original's too. For a model of its own, first es.torch.onload(the copy)",
    )


def check_copy(pending: "Pending") -> None:
    """For a lookup through a deep copy of a module."""
    if pending.clock.changes != pending.copied_at:
        pending.copied_at = None
        warn_once(
            pending,
            "copy",
            "this module is a copy of one that has been trained since. A copy is no snapshot: it "
            "reads the table's present rows. Keep es.torch.full_state_dict(model), or save and "
            "restore the fleet",
        )

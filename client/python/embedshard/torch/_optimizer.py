"""The optimizer of a model's tables, and what its ranks do together between steps."""

import contextlib
import sys
import weakref
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook

from embedshard import (
    Checkpoint,
    Error,
    InvalidArgumentError,
    Progress,
    Saving,
    Writer,
    new_writer_id,
)
from embedshard._errors import make_error
from embedshard._warnings import warn
from embedshard.torch._modules import FlagModule, TableModule
from embedshard.torch._packed import PackedCollection
from embedshard.torch._pending import Pending
from embedshard.torch._ranks import Ranks
from embedshard.torch._restore import restore
from embedshard.torch._step_records import callback_will_restore, steps_of
from embedshard.torch._stepping import Stepping


def pendings_of(model: nn.Module) -> list[Pending]:
    """Returns one for each module on a fleet, or set of tied ones, in the order of `modules()`."""
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"got {type(model).__name__}, want the model itself")
    for collection in [m for m in model.modules() if isinstance(m, PackedCollection)]:
        collection._adopt()
    flagged = (m for m in model.modules() if isinstance(m, FlagModule) and "flag" in m._parameters)
    return list(dict.fromkeys(module._pending for module in flagged))


def check_options(synchronous: bool, reduction: str, max_staleness: int | None) -> None:
    """Raises for options that `Optimizer` does not take."""
    if reduction not in ("mean", "sum"):
        raise InvalidArgumentError(f"got reduction {reduction!r}, want 'mean' or 'sum'")
    if max_staleness is not None and (synchronous or max_staleness < 0):
        raise InvalidArgumentError(
            f"got max_staleness={max_staleness}; it needs synchronous=False, and to be at least 0"
        )


def _check_trainable(pendings: list[Pending]) -> None:
    if not pendings:
        raise InvalidArgumentError("the model has no module of embedshard.torch; see offload")
    if any(pending.fleet is not pendings[0].fleet for pending in pendings):
        raise InvalidArgumentError("the model's tables must all come from one connection")
    for pending in pendings:
        if pending.read_only:
            raise InvalidArgumentError(
                f"table '{pending.tables[0].name}' was attached; offload to train it"
            )


class Optimizer(Stepping, Joinable):
    """Trains all of a model's tables, with one update a step. Every rank must construct it.

    It has one param group for each table, in the order of `model.modules()`, with the keys "table"
    and "lr". The rule and its state belong to the table. A step uses its gradients up.

    Args:
        process_group: The trainers. The default is the default group, if there is one.
        synchronous: A step is one update over all ranks' batches. Otherwise each rank's step is an
            update of its own, which is not divided by anything.
        reduction: Whether the ranks' gradients are averaged, as DDP does, or summed.
        max_staleness: If not synchronous, how many steps a rank may be ahead of the slowest.
        pipelined: `step` returns once it has copied the gradients. The next lookup still sees the
            update, and raises if it has failed.
        job: A new optimizer ends any earlier one of the same job that shares a table with it.
        timeout: How many seconds a rank waits for the others. The default is the fleet's.
        accept_half_step: Goes on even if an earlier launch died between two shards of one update.
        defer: The model's `Embedding` and `EmbeddingBag` modules share round trips. Each returns at
            once, and the first operation that needs the values of one fetches those of all.
    """

    def __init__(
        self,
        model: nn.Module,
        process_group: "dist.ProcessGroup | None" = None,
        synchronous: bool = True,
        reduction: Literal["mean", "sum"] = "mean",
        max_staleness: int | None = None,
        *,
        pipelined: bool = False,
        job: str = "",
        timeout: float | None = None,
        accept_half_step: bool = False,
        defer: bool = False,
    ) -> None:
        check_options(synchronous, reduction, max_staleness)
        pendings = pendings_of(model)
        _check_trainable(pendings)
        Stepping.__init__(
            self, model, pendings, Ranks(process_group), synchronous, reduction, pipelined
        )
        Joinable.__init__(self)  # type: ignore[no-untyped-call,unused-ignore]
        self._fleet = pendings[0].fleet
        self._chosen_reduction = reduction
        self._writer_options: dict[str, Any] = {
            "job": job,
            "synchronous": synchronous,
            "max_staleness": max_staleness,
            "timeout": timeout,
        }
        self._open_writer(accept_half_step)
        for pending in self._pendings:
            pending.owner, pending.warned = weakref.ref(self), self._pendings[0].warned
            pending.copied_at = pending.stand_ins = None
            pending.is_copy = False
        separate = [module for module in model.modules() if isinstance(module, TableModule)]
        for module in separate:
            module._pending.defer = bool(defer)
        name = next(iter(self._tables))
        if defer and not separate:
            warn(f"table '{name}': defer=True does nothing for a PackedCollection")
        if reduction == "sum" and not synchronous:
            warn(f"table '{name}': reduction does nothing without synchronous=True")

    def _open_writer(self, accept_half_step: bool = False) -> None:
        ranks = self._ranks

        def open_writer() -> None:
            self._writer = Writer(
                self._fleet,
                list(self._tables.values()),
                id=ids[0],
                rank=ranks.rank,
                world_size=ranks.size,
                accept_half_step=accept_half_step,
                **self._writer_options,
            )

        ids = ranks.gather(new_writer_id)
        ranks.gather(open_writer)

    def __getstate__(self) -> dict[str, Any]:
        raise Error("the optimizer cannot be copied or pickled; save its state_dict()")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuses: the groups are the model's tables."""
        if len(self.param_groups) == len(self._tables):
            raise InvalidArgumentError("dense parameters need an optimizer of their own")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Returns each table's group, with the "step" that the fleet has reached on it.

        Asynchronous ranks never are at one step, and record none.
        """
        if sys._getframe(1).f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            raise Error("torch.distributed.checkpoint needs es.torch.combine(dense, sparse)")
        state = super().state_dict()
        steps, groups = self._steps_to_record(), state["param_groups"]
        for group, lr in zip(groups, self._rate_watch.peek(groups), strict=True):
            group["lr"] = lr
            if steps:
                group["step"] = steps[group["table"]]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the learning rates, of the same tables in the same order.

        Raises if a group has a "step" and its table is at another.
        """
        groups = [dict(group) for group in state_dict["param_groups"]]
        names = [group.get("table") for group in groups]
        if names != list(self._tables):
            raise InvalidArgumentError(f"got the state of {names}, want {list(self._tables)}")
        self._check_steps(
            {group["table"]: group.pop("step") for group in groups if "step" in group}
        )
        # The flags hold no state, and a model may have gone from separate ones to a packed one.
        for group, own in zip(groups, super().state_dict()["param_groups"], strict=True):
            group["params"] = own["params"]
        super().load_state_dict(state_dict | {"param_groups": groups})

    def _steps(self) -> dict[str, int]:
        steps = steps_of(self._fleet)
        if missing := [name for name in self._tables if name not in steps]:
            raise make_error("NOT_FOUND", f"the fleet no longer has the tables {missing}")
        return steps

    def _steps_to_record(self) -> dict[str, int]:
        return {} if self._independent else self._steps()

    def _check_steps(self, saved: dict[str, int]) -> None:
        steps = self._steps()
        for name, step in saved.items():
            if steps[name] != step and not callback_will_restore(self._fleet):
                raise InvalidArgumentError(
                    f"table '{name}' is at step {steps[name]}, but the optimizer's state is of "
                    f"step {step}; first restore the checkpoint that was saved with it"
                )

    def wait(self) -> None:
        """Waits for a pipelined step, and raises if it has failed."""
        self._writer.wait()

    def save(
        self,
        name: str,
        *,
        incremental: bool = False,
        keep: int = 0,
        progress: Progress | None = None,
    ) -> Checkpoint:
        """As `Fleet.save`, but every rank must call it, between steps. Rank 0 saves."""
        self._ranks.gather(self._arrive_to_save)
        return self._ranks.on_first(
            lambda: self._fleet.save(name, incremental=incremental, keep=keep, progress=progress)
        )

    def begin_save(self, name: str, *, incremental: bool = False, keep: int = 0) -> Saving:
        """As `save`, but returns at the cut. Every rank must call the result's methods together."""
        ranks, begun = self._ranks, []
        ranks.gather(self._arrive_to_save)
        ranks.on_first(
            lambda: begun.append(self._fleet.begin_save(name, incremental=incremental, keep=keep))
        )
        return Saving(
            lambda: ranks.on_first(lambda: begun[0].done()),
            lambda: ranks.on_first(lambda: begun[0].wait()),
        )

    def _arrive_to_save(self) -> None:
        # GradScaler skips a combined step without calling it. The gradients have then been cleared,
        # which reading drops, or clipped by a norm that is not finite: a factor of 0 or NaN.
        if self._writer.staged and not all(scale > 0 for scale in self._read().scales):
            self._unstage()
        if self._writer.staged:
            raise InvalidArgumentError("cannot save between clip_grad_norm_() and step()")
        self.wait()

    def restore(self, name: str | None = None, *, progress: Progress | None = None) -> Checkpoint:
        """As `Fleet.restore`, but every rank must call it. Drops the pending gradients.

        Training can then go on, even after an error that had ended it.
        """

        def arrive() -> None:
            with contextlib.suppress(Error):  # The restore undoes whatever has failed.
                self.wait()
            with contextlib.suppress(Error):
                self._unstage()
            self.zero_grad()

        self._ranks.gather(arrive)
        for pending in self._pendings:
            pending.clock.changes += 1
        checkpoint = restore(self._fleet, name, self._ranks.group, progress=progress)
        self._open_writer()
        return checkpoint

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For `Join([ddp_model, optimizer])`."""
        # It can stay so after the Join, which may be entered again: the two means differ only once
        # a rank has left.
        of_active = not kwargs.get("divide_by_initial_world_size", True)
        is_mean = self._chosen_reduction == "mean"
        self._reduction = "mean_of_active" if is_mean and of_active else self._chosen_reduction
        return _Leave(self)

    @property
    def join_device(self) -> torch.device:
        """Join asks only the first of its joinables, which has to announce each batch."""
        raise InvalidArgumentError("put the DDP model first: Join([ddp_model, optimizer])")

    @property
    def join_process_group(self) -> Any:
        """The trainers."""
        return self._ranks.group


class _Leave(JoinHook):
    """Lets the other ranks step without one that has run out of batches."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._left = False

    def main_hook(self) -> None:
        if not self._left:
            self._left = True
            self._optimizer._forget()
            self._optimizer._writer.leave()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._left = False
        # A new writer would end the pipelined step that another rank still has under way.
        self._optimizer._ranks.gather(self._optimizer.wait)
        self._optimizer._open_writer()

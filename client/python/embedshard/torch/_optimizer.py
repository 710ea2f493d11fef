"""The optimizer that sends a model's pending gradients to the fleet."""

import contextlib
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from embedshard import (
    Checkpoint,
    Error,
    InvalidArgumentError,
    Progress,
    Reduction,
    Saving,
    StepResult,
    Writer,
    new_writer_id,
)
from embedshard._errors import make_error
from embedshard._warnings import warn
from embedshard._writer import Verb
from embedshard.torch._flags import mark_of, raw_stream, set_mark
from embedshard.torch._modules import FlagModule, TableModule
from embedshard.torch._packed import PackedCollection
from embedshard.torch._pending import Pending, review
from embedshard.torch._probes import Probes
from embedshard.torch._ranks import Ranks
from embedshard.torch._rates import RateWatch
from embedshard.torch._restore import restore
from embedshard.torch._step_records import callback_will_restore, steps_of

_requires_grad = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


class _Reading(NamedTuple):
    """All that a step needs from the device."""

    dropped: bool  # This and the next are as `review` says.
    finite: bool
    scales: tuple[float, ...]  # For each table. Empty if all are 1.
    overflow: bool  # GradScaler has found one.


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


class Optimizer(torch.optim.Optimizer, Joinable):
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

    # GradScaler then calls `step` even on overflow, so that the other ranks hear of the skip.
    _step_supports_amp_scaling = True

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
        self._model = model
        self._pendings = pendings_of(model)
        if not self._pendings:
            raise InvalidArgumentError("the model has no module of embedshard.torch; see offload")
        self._tables = {table.name: table for pending in self._pendings for table in pending.tables}
        self._fleet = self._pendings[0].fleet
        if any(pending.fleet is not self._fleet for pending in self._pendings):
            raise InvalidArgumentError("the model's tables must all come from one connection")
        for pending in self._pendings:
            if pending.read_only:
                raise InvalidArgumentError(
                    f"table '{pending.tables[0].name}' was attached; offload to train it"
                )
        self._probes = Probes(list(self._tables), self._pendings[0].flag.device)
        groups: dict[str, dict[str, Any]] = {
            name: {"params": [probe], "table": name, "lr": table.definition.optimizer.lr}
            for (name, table), probe in zip(self._tables.items(), self._probes.params, strict=True)
        }
        for pending in self._pendings:
            groups[pending.tables[0].name]["params"].append(pending.flag)
        defaults = {"lr": self._pendings[0].tables[0].definition.optimizer.lr}
        torch.optim.Optimizer.__init__(self, groups.values(), defaults)
        Joinable.__init__(self)  # type: ignore[no-untyped-call,unused-ignore]

        self._rate_watch = RateWatch(list(self._tables.values()))
        self._ranks = Ranks(process_group)
        self._independent = not synchronous and self._ranks.size > 1
        self._pipelined = pipelined
        self._chosen_reduction = reduction
        self._reduction: Reduction = reduction
        self._writer_options: dict[str, Any] = {
            "job": job,
            "synchronous": synchronous,
            "max_staleness": max_staleness,
            "timeout": timeout,
        }
        self._staged: tuple[StepResult, tuple[float, ...]] | None = None  # And its scales.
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

    def _dense_sample(self) -> list[float]:
        """Changes when an optimizer steps the model's dense parameters."""
        trained = [
            p for p in self._model.parameters() if type(p) is nn.Parameter and p.requires_grad
        ]
        return [value for p in trained[-2:] for value in p.detach().flatten()[:64].tolist()]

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

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the pending gradients."""
        self._unstage()
        self._forget()
        for pending in self._pendings:
            if set_to_none:
                set_mark(pending.flag, None)
            elif (mark := mark_of(pending.flag)) is not None:
                mark.zero_()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the pending gradients as one update, which every later lookup sees."""
        # PyTorch's wrapper costs a tenth of a small step, even when it has nothing to do.
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        ):
            return self._observed_step() if closure is None else self._observed_step(closure)
        return self._plain_step(closure)

    step.hooked = True

    def _plain_step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._step(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        except BaseException:
            for name in ("grad_scale", "found_inf"):  # GradScaler would use them again.
                vars(self).pop(name, None)
            raise
        finally:
            self._staged = None
            self._forget()
            for pending in self._pendings:
                pending.passes = pending.other_steps = 0
                pending.clock.changes += _requires_grad(pending.flag)
                if pending.apart:  # The model's zero_grad() does not reach it.
                    set_mark(pending.flag, None)
        return loss

    _observed_step = torch.optim.Optimizer.profile_hook_step(_plain_step)

    def _step(self, loss_scale: Tensor | None, found_inf: Tensor | None) -> None:
        reading = self._read(loss_scale, found_inf)
        if reading.dropped:
            warn(
                "the tables' gradients were cleared before step(); zero_grad() of the model, or of "
                "an optimizer over model.parameters(), must come after it"
            )
        scaled = found_inf is not None
        if not reading.finite:
            self._clean()
        if self._staged is not None and self._staged[0].skipped:
            if not scaled:
                raise InvalidArgumentError("a table's gradient is not finite; no row has changed")
        elif scaled and (reading.overflow or not all(map(math.isfinite, reading.scales))):
            self._writer.skip()
        elif self._staged is not None:
            followed = map(float, self._rate_watch.follow(self.param_groups))
            rates = dict(zip(self._tables, followed, strict=True))
            self._writer.commit(lr=rates, gradient_scale=self._since_staging(reading.scales))
        else:
            self._send("begin_step" if self._pipelined else "step", reading, skip_non_finite=scaled)

    def _read(self, loss_scale: Tensor | None = None, found_inf: Any = None) -> _Reading:
        """Drops the gradients that have been cleared. Waits for the device at most once."""
        others = [self._probes.factors()] if self._probes.exposed else []
        if loss_scale is not None or found_inf is not None:
            others += [t.reshape(1) for t in (loss_scale, found_inf) if isinstance(t, Tensor)]
        dropped, finite, values = review(self._pendings, others)
        if dropped:
            self._unstage()
        overflow = bool(values.pop() if isinstance(found_inf, Tensor) else found_inf)
        if loss_scale is not None:
            divisor = values.pop()
            values = [factor / divisor for factor in values or [1.0] * len(self._tables)]
        return _Reading(dropped, finite, tuple(values), overflow)

    def _clean(self) -> None:
        for pending in self._pendings:
            pending.clean()

    def _learn_from_overflow(self) -> None:
        """For when `GradScaler` may skip a step without calling it."""
        if not self._read().finite:
            self._clean()

    def _send(self, verb: Verb, reading: _Reading, skip_non_finite: bool) -> Any:
        """Returns the fields of a StepResult."""
        features, gradients, known_finite = [], [], reading.finite
        try:
            for pending in self._pendings:
                for entry in pending.entries.values():
                    pending.check(entry)
                    features.append(entry.feature)
                    gradients.append(entry.gradient)
                    known_finite &= not entry.owned  # A sum or a product may have overflowed.
        except Error as error:
            self._writer.fail(str(error))
            raise
        # The deferred lookups and the last step may yet hear of an alter, so the rates come after.
        handle = self._writer._changing
        if self._pipelined:
            handle.wait()
        watch, groups = self._rate_watch, self.param_groups
        rates = watch.peek(groups) if verb == "stage" else watch.follow(groups)
        # On another stream, PyTorch could give the gradient's memory away while it is read.
        in_order = len(gradients) == 1 and entry.stream == raw_stream(entry.gradient.device)
        options = (rates, reading.scales, self._reduction, skip_non_finite, known_finite, in_order)
        return getattr(handle, verb)(features, gradients, *options)

    def _squared_norms(self) -> dict[str, float]:
        """Stages the update. Returns each table's squared norm, which is NaN after an overflow."""
        if self._independent:
            raise InvalidArgumentError(
                "clip_grad_norm_ needs synchronous=True: the ranks would clip the dense gradients "
                "by different norms"
            )
        reading = self._read()
        if self._staged is None:
            if not reading.finite:
                self._clean()
            staged = StepResult(*self._send("stage", reading, skip_non_finite=True))
            self._staged = staged, reading.scales
        result = self._staged[0]
        if result.skipped:
            return dict.fromkeys(self._tables, math.nan)
        since = self._since_staging(reading.scales)
        return {name: value * since[name] ** 2 for name, value in result.squared_norms.items()}

    def _since_staging(self, scales: tuple[float, ...]) -> dict[str, float]:
        assert self._staged is not None
        ones = (1.0,) * len(self._tables)
        triples = zip(self._tables, scales or ones, self._staged[1] or ones, strict=True)
        return {name: new / old if old else 1.0 for name, new, old in triples}

    def _unstage(self) -> None:
        staged, self._staged = self._staged, None
        if staged is not None and not staged[0].skipped:
            self._writer.skip()

    def _forget(self) -> None:
        for pending in self._pendings:
            pending.entries.clear()
        self._probes.reset()

    def _before_gradients(self, device: torch.device) -> None:
        """Called in `backward`, whose new gradients must not take a factor meant for older ones."""
        self._unstage()
        if any(pending.entries for pending in self._pendings) and (scales := self._read().scales):
            factors = dict(zip(self._tables, scales, strict=True))
            for pending in self._pendings:
                pending.scale(factors)
        self._probes.reset(device)

    def _after_gradients(self) -> None:
        """Autograd may give a parameter the memory of a pending gradient, and write to it later."""
        kept = set()
        for pending in self._pendings:
            for entry in pending.entries.values():
                storage = entry.gradient.untyped_storage()
                if torch._C._storage_Use_Count(storage._cdata) > 2:  # It and the gradient.
                    kept.add(storage.data_ptr())
        if not kept:
            return
        for parameter in self._model.parameters():
            grad = mark_of(parameter)
            is_plain = type(grad) is Tensor and grad.layout is torch.strided
            if grad is not None and is_plain and grad.untyped_storage().data_ptr() in kept:
                parameter.grad = grad.clone()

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

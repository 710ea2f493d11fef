"""Turns a model's pending gradients into one update: at once, or staged for clipping first."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from embedshard import Error, InvalidArgumentError, Reduction, StepResult, Writer
from embedshard._warnings import warn
from embedshard._writer import Verb
from embedshard.torch._flags import mark_of, raw_stream, set_mark
from embedshard.torch._pending import Pending, review
from embedshard.torch._probes import Probes
from embedshard.torch._ranks import Ranks
from embedshard.torch._rates import RateWatch

_requires_grad = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


class _Reading(NamedTuple):
    """All that a step needs from the device."""

    dropped: bool  # This and the next are as `review` says.
    finite: bool
    scales: tuple[float, ...]  # For each table. Empty if all are 1.
    overflow: bool  # GradScaler has found one.


class Stepping(torch.optim.Optimizer):
    """The part of `Optimizer` that runs in each step. The subclass opens the writer."""

    _writer: Writer

    # GradScaler then calls `step` even on overflow, so that the other ranks hear of the skip.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        pendings: list[Pending],
        ranks: Ranks,
        synchronous: bool,
        reduction: Reduction,
        pipelined: bool,
    ) -> None:
        self._model = model
        self._pendings = pendings
        self._tables = {table.name: table for pending in pendings for table in pending.tables}
        self._probes = Probes(list(self._tables), pendings[0].flag.device)
        groups: dict[str, dict[str, Any]] = {
            name: {"params": [probe], "table": name, "lr": table.definition.optimizer.lr}
            for (name, table), probe in zip(self._tables.items(), self._probes.params, strict=True)
        }
        for pending in pendings:
            groups[pending.tables[0].name]["params"].append(pending.flag)
        defaults = {"lr": pendings[0].tables[0].definition.optimizer.lr}
        torch.optim.Optimizer.__init__(self, groups.values(), defaults)
        self._rate_watch = RateWatch(list(self._tables.values()))
        self._ranks = ranks
        self._independent = not synchronous and ranks.size > 1
        self._pipelined = pipelined
        self._reduction = reduction
        self._staged: tuple[StepResult, tuple[float, ...]] | None = None  # And its scales.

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

    def _dense_sample(self) -> list[float]:
        """Changes when an optimizer steps the model's dense parameters."""
        trained = [
            p for p in self._model.parameters() if type(p) is nn.Parameter and p.requires_grad
        ]
        return [value for p in trained[-2:] for value in p.detach().flatten()[:64].tolist()]

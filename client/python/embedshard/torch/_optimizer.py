"""The optimizer that sends a model's pending gradients to the fleet."""

import contextlib
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Joinable, JoinHook

from embedshard import (
    Checkpoint,
    Error,
    InvalidArgumentError,
    Progress,
    Reduction,
    StepResult,
    Writer,
    new_writer_id,
)
from embedshard._errors import make_error
from embedshard.torch._lookup import after_backward
from embedshard.torch._modules import TableModule
from embedshard.torch._pending import Pending, drop_cleared
from embedshard.torch._probes import Probes
from embedshard.torch._ranks import Ranks
from embedshard.torch._restore import restore

T = TypeVar("T")


def pendings_of(model: nn.Module) -> list[Pending]:
    """Returns one for each module on a fleet, or set of tied ones, in the order of `modules()`."""
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"got {type(model).__name__}, want the model itself")
    return list(dict.fromkeys(m._pending for m in model.modules() if isinstance(m, TableModule)))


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
    ) -> None:
        check_options(synchronous, reduction, max_staleness)
        self._model = model
        self._pendings = pendings_of(model)
        if not self._pendings:
            raise InvalidArgumentError("the model has no module of embedshard.torch; see offload")
        self._tables = {pending.table.name: pending.table for pending in self._pendings}
        self._fleet = self._pendings[0].table.fleet
        if any(pending.table.fleet is not self._fleet for pending in self._pendings):
            raise InvalidArgumentError("the model's tables must all come from one connection")
        self._probes = Probes(list(self._tables), self._pendings[0].flag.device)
        groups: dict[str, dict[str, Any]] = {
            name: {"params": [probe], "table": name, "lr": table.definition.optimizer.lr}
            for (name, table), probe in zip(self._tables.items(), self._probes.params, strict=True)
        }
        for pending in self._pendings:
            groups[pending.table.name]["params"].append(pending.flag)
        defaults = {"lr": self._pendings[0].table.definition.optimizer.lr}
        torch.optim.Optimizer.__init__(self, groups.values(), defaults)
        Joinable.__init__(self)  # type: ignore[no-untyped-call,unused-ignore]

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
        self._staged: tuple[StepResult, dict[str, float]] | None = None  # And its scales.
        self._backward_pass = -1
        self._open_writer(accept_half_step)
        for pending in self._pendings:
            pending.owner = weakref.ref(self)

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
        state = super().state_dict()
        if not self._independent:
            steps = self._steps()
            for group in state["param_groups"]:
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
        for group, (name, step) in zip(groups, self._steps().items(), strict=True):
            if (saved := group.pop("step", step)) != step:
                raise InvalidArgumentError(
                    f"table '{name}' is at step {step}, but the optimizer's state is of step "
                    f"{saved}; first restore the checkpoint that was saved with it"
                )
        super().load_state_dict(state_dict | {"param_groups": groups})

    def _steps(self) -> dict[str, int]:
        status = self._fleet.status()
        if missing := [name for name in self._tables if name not in status]:
            raise make_error("NOT_FOUND", f"the fleet no longer has the tables {missing}")
        return {name: max(status[name].steps) for name in self._tables}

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

        def arrive() -> None:
            if self._writer.staged:
                raise InvalidArgumentError("cannot save between clip_grad_norm_() and step()")
            self.wait()

        self._ranks.gather(arrive)
        return self._ranks.on_first(
            lambda: self._fleet.save(name, incremental=incremental, keep=keep, progress=progress)
        )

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
                pending.flag.grad = None
            elif pending.flag.grad is not None:
                pending.flag.grad.zero_()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the pending gradients as one update, which every later lookup sees."""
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
        return loss

    def _step(self, loss_scale: Tensor | None, found_inf: Tensor | None) -> None:
        if self._drop_cleared():
            warnings.warn(
                "the tables' gradients were cleared before step(); zero_grad() of the model, or of "
                "an optimizer over model.parameters(), must come after it",
                stacklevel=2,
            )
        scales = self._probes.read(1.0 if loss_scale is None else float(loss_scale))
        scaled = found_inf is not None
        finite = all(map(math.isfinite, scales.values()))
        if self._staged is not None and self._staged[0].skipped:
            if not scaled:
                raise InvalidArgumentError("a table's gradient is not finite; no row has changed")
        elif scaled and (bool(found_inf) or not finite):
            self._writer.skip()
        elif self._staged is not None:
            self._writer.commit(lr=self._rates(), gradient_scale=self._since_staging(scales))
        else:
            send = self._writer.begin_step if self._pipelined else self._writer.step
            self._send(send, scales, skip_non_finite=scaled)

    def _rates(self) -> dict[str, float]:
        return {group["table"]: float(group["lr"]) for group in self.param_groups}

    def _send(self, call: Callable[..., T], scales: dict[str, float], skip_non_finite: bool) -> T:
        entries = [(p, entry) for p in self._pendings for entry in p.entries.values()]
        try:
            for pending, entry in entries:
                pending.check(entry)
        except Error as error:
            self._writer.fail(str(error))
            raise
        return call(
            [entry.feature for _, entry in entries],
            [entry.gradient for _, entry in entries],
            lr=self._rates(),
            gradient_scale=scales,
            reduction=self._reduction,
            skip_non_finite=skip_non_finite,
        )

    def _squared_norms(self) -> dict[str, float]:
        """Stages the update. Returns each table's squared norm, which is NaN after an overflow."""
        if self._independent:
            raise InvalidArgumentError(
                "clip_grad_norm_ needs synchronous=True: the ranks would clip the dense gradients "
                "by different norms"
            )
        self._drop_cleared()
        scales = self._probes.read()
        if self._staged is None:
            self._staged = self._send(self._writer.stage, scales, skip_non_finite=True), scales
        result = self._staged[0]
        if result.skipped:
            return dict.fromkeys(self._tables, math.nan)
        since = self._since_staging(scales)
        return {name: value * since[name] ** 2 for name, value in result.squared_norms.items()}

    def _since_staging(self, scales: dict[str, float]) -> dict[str, float]:
        assert self._staged is not None
        return {name: scales[name] / old if old else 1.0 for name, old in self._staged[1].items()}

    def _unstage(self) -> None:
        staged, self._staged = self._staged, None
        if staged is not None and not staged[0].skipped:
            self._writer.skip()

    def _drop_cleared(self) -> bool:
        if dropped := drop_cleared(self._pendings):
            self._unstage()
        return dropped

    def _forget(self) -> None:
        for pending in self._pendings:
            pending.entries.clear()
        self._probes.reset()

    def _before_gradients(self, device: torch.device) -> None:
        """Called in `backward`, whose new gradients must not take a factor meant for older ones."""
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass == self._backward_pass:
            return
        self._backward_pass = backward_pass
        self._unstage()
        drop_cleared(self._pendings)
        if waiting := [pending for pending in self._pendings if pending.entries]:
            scales = self._probes.read()
            for pending in waiting:
                if scales[pending.table.name] != 1:
                    pending.scale(scales[pending.table.name])
        self._probes.reset(device)
        after_backward(self._separate_dense_gradients)

    def _separate_dense_gradients(self) -> None:
        """Autograd may give a parameter the memory of a pending gradient, and write to it later."""
        entries = (entry for pending in self._pendings for entry in pending.entries.values())
        kept = {entry.gradient.untyped_storage().data_ptr() for entry in entries}
        for parameter in self._model.parameters():
            grad = parameter.grad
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

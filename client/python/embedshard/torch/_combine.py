"""One optimizer for the dense parameters and the tables."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from embedshard import Error, InvalidArgumentError
from embedshard._warnings import warn
from embedshard.torch._optimizer import Optimizer
from embedshard.torch._rates import Shares
from embedshard.torch._stand_in import StandIns


def combine(dense: torch.optim.Optimizer, sparse: Optimizer) -> "CombinedOptimizer":
    """Returns one optimizer that steps both, for a trainer that takes only one.

    From then on, `torch.nn.utils.clip_grad_norm_` over the model's parameters counts and scales the
    rows' gradients too. Step, unscale and schedule the result, and not its parts.

    Args:
        dense: Any optimizer of the other parameters. The tables' flags are taken out of its groups.
        sparse: What `offload` has returned.
    """
    if not isinstance(sparse, Optimizer) or isinstance(dense, Optimizer | CombinedOptimizer):
        raise InvalidArgumentError(
            f"got {type(dense).__name__} and {type(sparse).__name__}, want the optimizer of the "
            "dense parameters, and then the one that offload has returned"
        )
    if not isinstance(dense, torch.optim.Optimizer) or isinstance(dense, torch.optim.LBFGS):
        raise InvalidArgumentError(
            f"got {type(dense).__name__} for the dense optimizer, want a torch.optim.Optimizer "
            "that evaluates the loss at most once a step"
        )
    if any("initial_lr" in group for group in dense.param_groups):
        warn(
            f"table '{next(iter(sparse._tables))}': a scheduler of the dense optimizer does not "
            "change the tables' rates. Make it on the optimizer that combine returns"
        )
    return CombinedOptimizer(dense, sparse)


class CombinedOptimizer(torch.optim.Optimizer):
    """What `combine` returns.

    Its param groups are those of `dense`, and then one for each flag, with the keys "tables" and
    "lr". Where a flag has many tables, "lr" is their highest, and the rest keep in proportion.
    A table that follows an alter changes its proportion to "lr", which stays.

    Attributes:
        dense: The optimizer of the dense parameters.
        sparse: That of the tables, whose `save`, `restore` and `wait` are still the ones to call.
    """

    def __init__(self, dense: torch.optim.Optimizer, sparse: Optimizer) -> None:
        self.dense, self.sparse = dense, sparse
        self._stand_ins = StandIns(sparse)
        self._own_groups: list[dict[str, Any]] = []
        group_of_each_table = []
        for pending, places in self._stand_ins.places.items():
            groups = sparse.param_groups[places]
            lr = max((float(group["lr"]) for group in groups), default=0.0)
            names = [group["table"] for group in groups]
            # Schedulers expect every group to have every key.
            own = dense.defaults | {"params": [pending.flag], "tables": names, "lr": lr}
            self._own_groups.append(own)
            group_of_each_table += [own] * len(groups)
            pending.stand_ins = weakref.ref(self._stand_ins)
        self._shares = Shares(sparse._rate_watch, group_of_each_table, sparse.param_groups)

        flags = {pending.flag for pending in sparse._pendings}
        for group in dense.param_groups:
            for place in reversed([n for n, p in enumerate(group["params"]) if p in flags]):
                dense.state.pop(group["params"].pop(place), None)
                del group.get("param_names", [])[place : place + 1]
        super().__init__([{"params": []}], {})
        self.defaults = dense.defaults
        self._share()

    def _share(self) -> None:
        self.state = self.dense.state
        self.param_groups[:] = [*self.dense.param_groups, *self._own_groups]

    def __getstate__(self) -> dict[str, Any]:
        raise Error("the optimizer cannot be copied or pickled; save its state_dict()")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds it to the dense optimizer."""
        if param_group["params"] != []:
            self.dense.add_param_group(param_group)
            self._share()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients of both."""
        self.sparse.zero_grad(set_to_none)
        self.dense.zero_grad(set_to_none)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps the tables and then, unless that has failed, the dense parameters."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._shares.step(self.sparse.param_groups, self.sparse.step)
        self.sparse.zero_grad()
        self.dense.step()
        return loss

    def _first_flag(self) -> int:
        return sum(len(group["params"]) for group in self.dense.param_groups)

    def state_dict(self) -> dict[str, Any]:
        """Returns the dense optimizer's state and, for each flag, the "steps" of its tables."""
        dense, steps = self.dense.state_dict(), self.sparse._steps_to_record()
        state, groups = dict(dense["state"]), list(dense["param_groups"])
        shares = self._shares.to_save()
        for number, group in enumerate(self._own_groups, self._first_flag()):
            own = [steps.get(name, -1) for name in group["tables"]]
            state[number] = {"steps": torch.tensor(own, dtype=torch.int64, device="cpu")}
            # Not under a key of their own: torch.distributed.checkpoint loads only the keys that a
            # new optimizer has, and refuses a checkpoint that lacks one.
            tables = [(name, shares[name]) if shares else name for name in group["tables"]]
            groups.append(group | {"params": [number], "tables": tables})
        return dense | {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raises, and loads nothing, if a table is at another step than the state records."""
        groups, state = list(map(dict, state_dict["param_groups"])), dict(state_dict["state"])
        count = len(self.dense.param_groups)
        shares: dict[str, float] = {}
        for group in groups[count:]:
            if (tables := group.get("tables")) and not isinstance(tables[0], str):
                shares.update(tables)
                group["tables"] = [name for name, _ in tables]
        got, want = ([g.get("tables") for g in some] for some in (groups[count:], self._own_groups))
        if got != want:
            raise InvalidArgumentError(
                f"got a state with the tables {got}, want {want}: it must be that of an optimizer "
                "from combine, for the same model"
            )
        saved: dict[str, int] = {}
        for group in groups[count:]:
            if steps := state.pop(group["params"][0], None):
                saved.update(zip(group["tables"], steps["steps"].tolist(), strict=True))
        self.sparse._check_steps({name: step for name, step in saved.items() if step >= 0})

        self.dense.load_state_dict(state_dict | {"state": state, "param_groups": groups[:count]})
        for own, group in zip(self._own_groups, groups[count:], strict=True):
            own.update(group, params=own["params"])
        self._shares.load(shares)
        self._share()

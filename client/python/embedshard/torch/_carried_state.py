"""What a table takes over from the optimizer that trained its weight before `offload`."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

import embedshard as es

_ADAMS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SparseAdam)


class CarriedState(NamedTuple):
    """`fields` are arguments of `Table.write`, for the ids from 0 on."""

    fields: Mapping[str, Tensor]
    step: int


def carried_states(
    old: torch.optim.Optimizer | None,
    weights: Mapping[str, Tensor],
    rules: Mapping[str, es.Optimizer],
) -> dict[str, CarriedState]:
    """Returns one for each table whose weight `old` has state for. Raises if one cannot take it."""
    if old is None:
        return {}
    if not isinstance(old, torch.optim.Optimizer):
        raise es.InvalidArgumentError(
            f"got {type(old).__name__} for optimizer_state, want the optimizer itself; load a "
            "saved state into one that was made before offload"
        )
    trained = {parameter for group in old.param_groups for parameter in group["params"]}
    if trained.isdisjoint(weights.values()):
        raise es.InvalidArgumentError(
            f"optimizer_state has none of the weights of {list(weights)}; want the optimizer of "
            "this very model, and not of a copy"
        )
    return {
        name: _carry(name, old, weight, rules[name])
        for name, weight in weights.items()
        if not weight.is_meta and any(v is not None for v in old.state.get(weight, {}).values())
    }


def _carry(
    name: str, old: torch.optim.Optimizer, weight: Tensor, rule: es.Optimizer
) -> CarriedState:
    state = old.state[weight]
    if isinstance(old, torch.optim.Adagrad) and isinstance(rule, es.Adagrad | es.RowwiseAdagrad):
        sums = state["sum"]
        rowwise = isinstance(rule, es.RowwiseAdagrad)
        fields = {"accumulator": sums.mean(1, dtype=torch.float32) if rowwise else sums}
    elif isinstance(old, _ADAMS) and isinstance(rule, es.Adam) and "max_exp_avg_sq" not in state:
        fields = {field: state[field] for field in ("exp_avg", "exp_avg_sq")}
    else:
        amsgrad = " with amsgrad" if "max_exp_avg_sq" in state else ""
        raise es.InvalidArgumentError(
            f"table '{name}': es.{type(rule).__name__} cannot take the state of "
            f"{type(old).__name__}{amsgrad}. Adagrad's goes to es.Adagrad or es.RowwiseAdagrad, "
            "and that of Adam, AdamW or SparseAdam to es.Adam; leave optimizer_state out to start "
            "afresh"
        )
    for field, values in fields.items():
        if len(values) != len(weight) or not values.isfinite().all():
            raise es.InvalidArgumentError(
                f"table '{name}': optimizer_state's {field} is not finite, or is not of "
                f"{len(weight)} rows"
            )
    return CarriedState(fields, int(state["step"]))

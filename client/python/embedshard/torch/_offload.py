"""Moves a model's embeddings to a fleet."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import embedshard as es
from embedshard._warnings import warn
from embedshard.torch import _torchrec
from embedshard.torch._carried_state import CarriedState, carried_states
from embedshard.torch._convert import WeightOption, convert, limit_of, members_of_collections
from embedshard.torch._gathered import DEFAULT_LIMIT
from embedshard.torch._optimizer import Optimizer, check_options
from embedshard.torch._ranks import Ranks
from embedshard.torch._rows import upload
from embedshard.torch._survey import Group, Include, Local, survey

# A table with this after another's name exists while that one's weights are being uploaded, so
# that a launch which dies meanwhile does not leave it to pass for complete.
_UPLOADING = "#uploading"

TableOptions: TypeAlias = Mapping[str, Any] | Callable[[str, nn.Module], Mapping[str, Any]] | None
_TABLE_OPTIONS = {
    "optimizer",
    "dtype",
    "sharding",
    "init",
    "seed",
    "capacity",
    "when_full",
    "admit_after",
    "time_to_live",
    "gpu_budget_bytes",
    "unknown_as_zeros",
}
_LEFT_AS_THEY_ARE = ("sharding", "init", "seed", "gpu_budget_bytes")


class _Default(str):
    """A value that the caller has not given."""


_ATTACH: Any = _Default("attach")


def offload(
    model: nn.Module,
    fleet: es.Fleet,
    optimizer: es.Optimizer,
    prefix: str = "",
    include: Include = None,
    if_exists: Literal["attach", "replace", "error"] = _ATTACH,
    *,
    table_options: TableOptions = None,
    weight: WeightOption = None,
    gather_limit: int = DEFAULT_LIMIT,
    optimizer_state: torch.optim.Optimizer | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    synchronous: bool = True,
    reduction: Literal["mean", "sum"] = "mean",
    max_staleness: int | None = None,
    pipelined: bool = False,
    job: str = "",
    timeout: float | None = None,
    accept_half_step: bool = False,
    defer: bool = False,
) -> Optimizer:
    """Converts each `nn.Embedding` and `nn.EmbeddingBag` in place, and returns their optimizer.

    Every rank must call it, before DDP and before making the dense optimizer. Rank 0 uploads the
    weights of the tables that it creates. A module on the meta device gets N(0, 1) from the shards,
    or what its TorchRec config says. The options from `process_group` on are those of `Optimizer`.

    Args:
        optimizer: The tables' update rule.
        prefix: A table's name is this, then its module's path.
        include: The paths to convert, or a function of a path and its module. The default is all.
        if_exists: Whether to keep a table of that name, to start it afresh, or to raise. Unless
            it is given, keeping a table that has not just been restored gives a warning.
        table_options: More arguments for `Fleet.table`, or a function of a path and its module that
            returns them. A `capacity` makes the table keyed; the module's rows go to ids 0 and on.
        weight: With "gather", each module keeps a `.weight`, which looks all of its rows up.
        gather_limit: The most bytes, in float32, of a table whose `.weight` may be read.
        optimizer_state: The Adagrad, Adam, AdamW or SparseAdam that has trained the model so far.
            The tables that are created take its state for their weights, and its step.
    """
    check_options(synchronous, reduction, max_staleness)
    if if_exists not in ("attach", "replace", "error"):
        raise es.InvalidArgumentError(
            f"got if_exists {if_exists!r}, want 'attach', 'replace' or 'error'"
        )
    ranks = Ranks(process_group)
    limit = limit_of(weight, gather_limit)
    groups: dict[str, Group] = {}
    carried: dict[str, CarriedState] = {}
    fills = _torchrec.initializers(model)

    def find() -> dict[str, dict[str, Any]]:
        groups.update(survey(model, include, prefix, with_heads=limit is not None))
        collected, found = members_of_collections(model), {}
        for name, group in groups.items():
            found[name] = _definition(*group.embeddings[0], optimizer, table_options)
            if group.first.weight.is_meta and isinstance(fills.get(group.first), es.Uniform):
                found[name].setdefault("init", fills[group.first])
            if _trains_its_padding(group, found[name], limit, collected):
                found[name]["padding_id"] = None
        weights = {name: group.first.weight for name, group in groups.items()}
        rules = {name: definition["optimizer"] for name, definition in found.items()}
        carried.update(carried_states(optimizer_state, weights, rules))
        return found

    definitions = ranks.gather(find)
    for rank, other in enumerate(definitions):
        if other != definitions[0]:
            raise es.InvalidArgumentError(f"rank {rank}'s embeddings differ from rank 0's")
    if limit is None and gather_limit != DEFAULT_LIMIT:
        warn(f"table '{next(iter(groups))}': gather_limit does nothing without weight='gather'")
    modules = {name: group.first for name, group in groups.items()}
    ranks.on_first(lambda: _create(fleet, modules, definitions[0], fills, carried, if_exists))

    tables = {name: _open(fleet, name, definitions[0][name]["optimizer"]) for name in groups}
    for name, group in groups.items():
        convert(group, tables[name], limit)
    _torchrec.join(model)
    return Optimizer(
        model,
        process_group,
        synchronous,
        reduction,
        max_staleness,
        pipelined=pipelined,
        job=job,
        timeout=timeout,
        accept_half_step=accept_half_step,
        defer=defer,
    )


def _open(fleet: es.Fleet, name: str, optimizer: es.Optimizer) -> es.Table:
    """A table that was there may have been made with another rate."""
    table = fleet.table(name)
    if np.float32(table.definition.optimizer.lr) == np.float32(optimizer.lr):
        return table
    return fleet.table(**vars(dataclasses.replace(table.definition, optimizer=optimizer)))


def _trains_its_padding(
    group: Group, definition: dict[str, Any], limit: int | None, collected: set[nn.Module]
) -> bool:
    """PyTorch trains the padding row through `.weight`, and a table never trains its own."""
    if limit is None or definition["rows"] is None:
        return False
    plain = all(isinstance(m, nn.Embedding) and m not in collected for _, m in group.embeddings)
    return plain and bool(4 * definition["rows"] * definition["dim"] <= limit)


def _definition(
    path: str, module: Local, optimizer: es.Optimizer, table_options: TableOptions
) -> dict[str, Any]:
    given = table_options(path, module) if callable(table_options) else table_options
    options = dict(given or {})
    if unknown := options.keys() - _TABLE_OPTIONS:
        raise es.InvalidArgumentError(
            f"got the table_options {sorted(unknown)}, want any of {sorted(_TABLE_OPTIONS)}"
        )
    rows, capacity = module.weight.shape[0], options.get("capacity")
    if isinstance(capacity, int) and capacity < rows and not module.weight.is_meta:
        raise es.InvalidArgumentError(
            f"cannot offload '{path}': its {rows} rows do not fit a capacity of {capacity}"
        )
    if (
        capacity is None
        and not module.weight.is_meta
        and (idle := options.keys() & {"init", "seed"})
    ):
        warn(
            f"table '{path}': {' and '.join(sorted(idle))} will do nothing, as the module's own "
            "weights are uploaded. Build the module on the meta device to have the shards draw them"
        )
    return {
        "rows": rows if capacity is None else None,
        "dim": module.weight.shape[1],
        "optimizer": optimizer,
        "dtype": str(module.weight.dtype).removeprefix("torch."),
        "padding_id": module.padding_idx,
        **options,
    }


def _create(
    fleet: es.Fleet,
    modules: dict[str, Local],
    definitions: dict[str, dict[str, Any]],
    fills: dict[nn.Module, Any],
    carried: dict[str, CarriedState],
    if_exists: str,
) -> None:
    status = fleet.status()
    existing = {name: table.definition for name, table in status.items()}
    complete = [name for name in modules if name in existing and name + _UPLOADING not in existing]
    if complete and if_exists == "error":
        error = es.InvalidArgumentError(f"the fleet already has the tables {complete}")
        error.code = "ALREADY_EXISTS"
        raise error
    attached = complete if if_exists == "attach" else []
    for name in attached:  # Raises if the definitions differ in anything that the caller fixes.
        free = {key: getattr(existing[name], key) for key in _LEFT_AS_THEY_ARE}
        fleet.table(name, **free | definitions[name])
    unasked = [n for n in attached if fleet._steps_when_restored.get(n) != status[n].steps]
    if unasked and if_exists is _ATTACH:
        warn(
            f"table '{unasked[0]}' is on the fleet already, so the model takes those rows and not "
            "its own. Pass if_exists='attach' if that is meant, or else 'replace' or another prefix"
        )

    for name, module in modules.items():
        if name in attached:
            continue
        fleet.table(name + _UPLOADING, rows=1, dim=1, optimizer=es.SGD())
        if name in existing:
            fleet.drop(name)
        fields, step = carried.get(name, ({}, 0))
        wanted = es.TableDefinition(name, **{"init": es.Normal(0, 1), **definitions[name]})
        table = fleet._create(wanted, step)
        if not module.weight.is_meta:
            upload(table, module.weight)
        elif callable(fill := fills.get(module)) and "init" not in definitions[name]:
            fill(rows := torch.empty_like(module.weight, device="cpu"))
            upload(table, rows)
        elif module.padding_idx is not None:
            table.write([module.padding_idx], weights=torch.zeros(1, table.dim, device="cpu"))
        for field, values in fields.items():
            upload(table, values, field)
        fleet.drop(name + _UPLOADING)

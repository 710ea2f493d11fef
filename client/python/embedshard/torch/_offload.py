"""Moves a model's embeddings to a fleet."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, cast

import torch
import torch.distributed as dist
from torch import nn

import embedshard as es
from embedshard.torch._flags import new_flag
from embedshard.torch._modules import Embedding, EmbeddingBag, TableModule, upload
from embedshard.torch._optimizer import Optimizer, check_options
from embedshard.torch._pending import Pending
from embedshard.torch._ranks import Ranks
from embedshard.torch._survey import Include, Local, survey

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
}
_LEFT_AS_THEY_ARE = ("sharding", "init", "seed", "gpu_budget_bytes")


def offload(
    model: nn.Module,
    fleet: es.Fleet,
    optimizer: es.Optimizer,
    prefix: str = "",
    include: Include = None,
    if_exists: Literal["attach", "replace", "error"] = "attach",
    *,
    table_options: TableOptions = None,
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
    weights of the tables that it creates. A module on the meta device gets N(0, 1) from the shards.
    The options from `process_group` on are those of `Optimizer`.

    Args:
        optimizer: The tables' update rule.
        prefix: A table's name is this, then its module's path.
        include: The paths to convert, or a function of a path and its module. The default is all.
        if_exists: Whether to keep a table of that name, to start it afresh, or to raise.
        table_options: More arguments for `Fleet.table`, or a function of a path and its module that
            returns them. A `capacity` makes the table keyed; the module's rows go to ids 0 and on.
    """
    check_options(synchronous, reduction, max_staleness)
    if if_exists not in ("attach", "replace", "error"):
        raise es.InvalidArgumentError(
            f"got if_exists {if_exists!r}, want 'attach', 'replace' or 'error'"
        )
    ranks = Ranks(process_group)
    groups: dict[str, list[tuple[str, Local]]] = {}

    def find() -> dict[str, dict[str, Any]]:
        for group in survey(model, include):
            groups[prefix + (group[0][0].replace("_orig_mod.", "") or "embedding")] = group
        return {name: _definition(*g[0], optimizer, table_options) for name, g in groups.items()}

    definitions = ranks.gather(find)
    for rank, other in enumerate(definitions):
        if other != definitions[0]:
            raise es.InvalidArgumentError(f"rank {rank}'s embeddings differ from rank 0's")
    modules = {name: group[0][1] for name, group in groups.items()}
    ranks.on_first(lambda: _create(fleet, modules, definitions[0], if_exists))

    tables = {name: fleet.table(name) for name in groups}
    for name, group in groups.items():
        _convert(group, tables[name])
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
    if_exists: str,
) -> None:
    existing = fleet.tables()
    complete = [name for name in modules if name in existing and name + _UPLOADING not in existing]
    if complete and if_exists == "error":
        error = es.InvalidArgumentError(f"the fleet already has the tables {complete}")
        error.code = "ALREADY_EXISTS"
        raise error
    attached = complete if if_exists == "attach" else []
    for name in attached:  # Raises if the definitions differ in anything that the caller fixes.
        free = {key: getattr(existing[name], key) for key in _LEFT_AS_THEY_ARE}
        fleet.table(name, **free | definitions[name])

    for name, module in modules.items():
        if name in attached:
            continue
        fleet.table(name + _UPLOADING, rows=1, dim=1, optimizer=es.SGD())
        if name in existing:
            fleet.drop(name)
        table = fleet.table(name, **{"init": es.Normal(0, 1), **definitions[name]})
        if not module.weight.is_meta:
            upload(table, module.weight)
        elif module.padding_idx is not None:
            table.write([module.padding_idx], weights=torch.zeros(1, table.dim, device="cpu"))
        fleet.drop(name + _UPLOADING)


def _convert(group: list[tuple[str, Local]], table: es.Table) -> None:
    """Changes the modules' class, so that their hooks and all references to them stay good."""
    weight = group[0][1].weight
    pending = Pending([table], new_flag(weight.dtype, weight.device))
    pending.flag.requires_grad_(weight.requires_grad)
    for path, module in group:
        del module.weight
        converted = cast(TableModule, module)
        converted.__class__ = EmbeddingBag if isinstance(module, nn.EmbeddingBag) else Embedding
        converted._attach(pending, path or table.name)

"""A model that only reads tables which exist."""

from torch import nn

from embedshard import Fleet, InvalidArgumentError
from embedshard.torch import _torchrec
from embedshard.torch._convert import WeightOption, convert, limit_of
from embedshard.torch._gathered import DEFAULT_LIMIT
from embedshard.torch._optimizer import pendings_of
from embedshard.torch._survey import Include, survey


def attach(
    model: nn.Module,
    fleet: Fleet,
    prefix: str = "",
    include: Include = None,
    *,
    weight: WeightOption = None,
    gather_limit: int = DEFAULT_LIMIT,
) -> None:
    """As `offload`, but for evaluation: the modules are frozen, and read tables that exist.

    It changes nothing on the fleet, so a read-only token will do, and a trainer can go on.
    """
    limit = limit_of(weight, gather_limit)
    groups = survey(model, include, prefix, with_heads=limit is not None)
    tables = {name: fleet.table(name) for name in groups}
    for name, group in groups.items():
        table, module = tables[name], group.first
        rows, dim = module.weight.shape
        pooled = any(isinstance(one, nn.EmbeddingBag) for _, one in group.embeddings)
        padding_id = table.definition.padding_id
        if (table.dim, table.keyed or table.rows) not in ((dim, rows), (dim, True)):
            problem = f"it is {table.rows} by {table.dim}, and its module {rows} by {dim}"
        elif pooled and padding_id != module.padding_idx:
            problem = f"its padding_id is {padding_id}, and its module's {module.padding_idx}"
        elif pooled and any(one.max_norm is not None for _, one in group.embeddings):
            problem = "an EmbeddingBag with max_norm would change its rows"
        else:
            continue
        raise InvalidArgumentError(f"cannot attach to table '{name}': {problem}")
    for name, group in groups.items():
        convert(group, tables[name], limit, read_only=True)
    _torchrec.join(model)
    pendings_of(model)  # A PackedCollection takes its members up.

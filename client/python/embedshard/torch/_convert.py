"""Changes modules' classes in place, so that their hooks and all references to them stay good."""

from typing import Literal, TypeAlias, cast

from torch import nn

from embedshard import InvalidArgumentError, Table
from embedshard.torch import _torchrec
from embedshard.torch._collection import EmbeddingBagCollection
from embedshard.torch._flags import new_flag
from embedshard.torch._gathered import GatheredEmbedding, GatheredEmbeddingBag, tie
from embedshard.torch._misuse import watch_old_weight
from embedshard.torch._modules import Embedding, EmbeddingBag, TableModule
from embedshard.torch._packed import PackedCollection
from embedshard.torch._pending import Pending
from embedshard.torch._survey import Group

WeightOption: TypeAlias = Literal["gather"] | None


def limit_of(weight: WeightOption, gather_limit: int) -> int | None:
    """Returns the most bytes that `.weight` may fetch, or None if there is to be no `.weight`."""
    if weight not in ("gather", None):
        raise InvalidArgumentError(f"got weight={weight!r}, want 'gather' or None")
    if not isinstance(gather_limit, int) or gather_limit < 0:
        raise InvalidArgumentError(f"got gather_limit={gather_limit!r}, want a number of bytes")
    return None if weight is None else gather_limit


def members_of_collections(model: nn.Module) -> set[nn.Module]:
    """Returns the modules whose own `forward` is passed over."""
    own = [m for m in model.modules() if isinstance(m, EmbeddingBagCollection | PackedCollection)]
    theirs = [member for _, members in _torchrec.collections_of(model) for member in members]
    return {*theirs, *(member for collection in own for member in collection.children())}


def convert(group: Group, table: Table, limit: int | None, *, read_only: bool = False) -> None:
    """Puts the group's modules on the table. `limit` is from `limit_of`."""
    weight = group.first.weight
    pending = Pending([table], new_flag(weight.dtype, weight.device))
    pending.flag.requires_grad_(weight.requires_grad and not read_only)
    pending.read_only = read_only
    watch_old_weight(pending, weight)
    kinds = (
        (Embedding, EmbeddingBag) if limit is None else (GatheredEmbedding, GatheredEmbeddingBag)
    )
    for path, module in group.embeddings:
        padding_idx = module.padding_idx
        del module.weight
        converted = cast(TableModule, module)
        converted.__class__ = kinds[isinstance(module, nn.EmbeddingBag)]
        converted._attach(pending, path or table.name)
        if table.definition.padding_id is None:
            converted.padding_idx = converted._own_padding = padding_idx
        if limit is not None:
            converted._gather_limit = limit
    for head in group.heads:
        tie(head, group.first)

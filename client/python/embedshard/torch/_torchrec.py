"""TorchRec's two collections, in one round trip. TorchRec is imported only by its own users."""

import functools
import sys
from typing import Any

import torch
from torch import nn

from embedshard import Uniform
from embedshard.torch._joint_lookup import lookup_all
from embedshard.torch._modules import TableModule


def _source() -> Any:
    return sys.modules.get("torchrec.modules.embedding_modules")


def _members(module: Any) -> list[tuple[nn.Module, Any]]:
    """Returns each table's module and config, or nothing if this is no such collection."""
    if _source() is None:
        return []
    if isinstance(module, _source().EmbeddingBagCollection):
        return [(module.embedding_bags[c.name], c) for c in module.embedding_bag_configs()]
    if isinstance(module, _source().EmbeddingCollection):
        return [(module.embeddings[c.name], c) for c in module.embedding_configs()]
    return []


def initializers(model: nn.Module) -> dict[nn.Module, Any]:
    """Returns each config's initial values: a `Uniform`, or else a function that fills a tensor."""
    found = {}
    for member, config in (pair for module in model.modules() for pair in _members(module)):
        fill = config.init_fn
        if getattr(fill, "func", None) is nn.init.uniform_ and fill.keywords.keys() == {"a", "b"}:
            fill = Uniform(fill.keywords["a"], fill.keywords["b"])
        found[member] = fill
    return found


def _features(collection: Any, batch: Any) -> list[tuple[Any, Any]]:
    """Returns each feature's module, and its part of the batch."""
    by_key = batch.to_dict()
    tables = zip(_members(collection), collection._feature_names, strict=True)
    return [(member, by_key[key]) for (member, _), keys in tables for key in keys]


def _pooled(collection: Any, batch: Any) -> Any:
    weighted = collection.is_weighted()
    requests = [
        member._request(own.values(), own.offsets(), own.weights() if weighted else None)
        for member, own in _features(collection, batch)
    ]
    values = torch.cat([output.float() for output in lookup_all(requests)], dim=1)
    return _source().KeyedTensor(
        collection._embedding_names, collection._lengths_per_embedding, values
    )


def _sequences(collection: Any, batch: Any) -> dict[str, Any]:
    features = _features(collection, batch)
    outputs = lookup_all([member._request(own.values()) for member, own in features])
    names = [name for names in collection.embedding_names_by_table() for name in names]
    return {
        name: _source().JaggedTensor(
            values=output.float(),
            lengths=own.lengths(),
            weights=own.values() if collection.need_indices() else None,
        )
        for name, output, (_, own) in zip(names, outputs, features, strict=True)
    }


class _Joint:
    """Marks the classes that `join` gives."""


@functools.cache
def _joint_class(original: Any) -> type:
    look_up = _pooled if original is _source().EmbeddingBagCollection else _sequences

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self: Any, features: Any) -> Any:
        plain = isinstance(features, _source().KeyedJaggedTensor)
        if plain and features.inverse_indices_or_none() is None:
            return look_up(self, features)
        return original.forward(self, features)

    methods = {"forward": forward}
    return type(original.__name__, (original, _Joint), methods)


def collections_of(model: nn.Module) -> list[tuple[nn.Module, list[nn.Module]]]:
    """Returns each with its members. A subclass may compute something else, and is left out."""
    if _source() is None:
        return []
    kinds = _source().EmbeddingBagCollection, _source().EmbeddingCollection
    return [(m, [one for one, _ in _members(m)]) for m in model.modules() if type(m) in kinds]


def join(model: nn.Module) -> None:
    """Gives one round trip to each collection that is wholly on a fleet."""
    for collection, members in collections_of(model):
        if all(isinstance(one, TableModule) and one.max_norm is None for one in members):
            collection.__class__ = _joint_class(type(collection))  # type: ignore[arg-type]


def part(module: nn.Module) -> None:
    """The inverse, for one module."""
    if isinstance(module, _Joint):
        module.__class__ = type(module).__bases__[0]

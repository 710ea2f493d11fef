"""The modules of `weight="gather"`, which still have a `.weight`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from embedshard.torch._modules import Embedding, EmbeddingBag, NoWeightError, TableModule
from embedshard.torch._weight import Weight, gather

DEFAULT_LIMIT = 256 << 20


class _Gathered(TableModule):
    _gather_limit: int

    @property
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def weight(self) -> Tensor:
        """All the rows, from a lookup of their own."""
        if self.table.keyed or self._bytes() > self._gather_limit:
            raise self._no_weight()
        return gather(self._pending)

    def _bytes(self) -> int:
        return 4 * self.table.rows * self.table.dim

    def _no_weight(self) -> NoWeightError:
        problem = (
            "is keyed"
            if self.table.keyed
            else f"has {self._bytes()} bytes, and gather_limit is {self._gather_limit}"
        )
        return NoWeightError(
            f"'{self._path}' has no weight: table '{self.table.name}' {problem}; call the module "
            "with the ids that you need"
        )

    def _set_weight(self, value: Any) -> None:
        if isinstance(value, Weight) and value.fetched.pending is self._pending:
            return
        raise NoWeightError(
            f"'{self._path}' cannot take another weight, as its rows are in table "
            f"'{self.table.name}'; tie modules before offload, or set .weight.data"
        )


class GatheredEmbedding(_Gathered, Embedding, nn.Embedding):  # type: ignore[override]
    """An `nn.Embedding` to `isinstance`."""


class GatheredEmbeddingBag(_Gathered, EmbeddingBag, nn.EmbeddingBag):  # type: ignore[override,misc]
    """An `nn.EmbeddingBag` to `isinstance`."""


class Tied:
    """Marks a module whose `weight` was also an embedding's."""

    _embedding: tuple[_Gathered]  # In a tuple, so that it is not among the module's own.


@functools.cache
def _tied_class(original: Any) -> type:
    class WithWeight(original, Tied):  # type: ignore[misc]
        @property
        def weight(self) -> Any:
            return self._embedding[0].weight

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "weight":
                self._embedding[0]._set_weight(value)
            else:
                super().__setattr__(name, value)

        def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
            if (weight := state_dict.pop(prefix + "weight", None)) is not None:
                self._embedding[0]._load_rows(weight, prefix, rest[-1])
            super()._load_from_state_dict(state_dict, prefix, *rest)

    WithWeight.__name__ = original.__name__
    return WithWeight


def tie(module: nn.Module, embedding: nn.Module) -> None:
    """Makes the module's `weight` that of a converted embedding."""
    del module.weight
    module.__class__ = _tied_class(type(module))  # type: ignore[arg-type]
    module._embedding = (embedding,)  # type: ignore[assignment]

"""Many features' ids as one tensor, and their outputs as another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import register_pytree_node

from embedshard import InvalidArgumentError


class Jagged:
    """A batch of features, laid out as TorchRec's `KeyedJaggedTensor` is.

    Args:
        keys: The features' names, in any order.
        values: The ids of one key after another.
        offsets: Where each bag begins in `values`, and then where the last ends. Every key has the
            same number of bags.
        weights: One for each id, if all features are pooled by "sum".
    """

    def __init__(
        self, keys: Sequence[str], values: Tensor, offsets: Tensor, weights: Tensor | None = None
    ) -> None:
        if isinstance(keys, str):
            raise InvalidArgumentError(f"got the keys {keys!r}, want a list of names")
        self._keys = list(keys)
        self._values = values
        self._offsets = offsets
        self._weights = weights

    def keys(self) -> list[str]:
        """Returns the features' names."""
        return self._keys

    def values(self) -> Tensor:
        """Returns the ids."""
        return self._values

    def offsets(self) -> Tensor:
        """Returns the bounds of the bags."""
        return self._offsets

    def weights_or_none(self) -> Tensor | None:
        """Returns the ids' weights, if they have any."""
        return self._weights

    def to(self, device: Any, non_blocking: bool = False) -> "Jagged":
        """Returns the same batch on that device."""
        tensors = (t.to(device, non_blocking=non_blocking) for t in self._tensors())
        return Jagged(self._keys, *tensors)

    def pin_memory(self) -> "Jagged":
        """For a `DataLoader` with `pin_memory=True`."""
        return Jagged(self._keys, *(tensor.pin_memory() for tensor in self._tensors()))

    def _tensors(self) -> list[Tensor]:
        return [self._values, self._offsets, *([] if self._weights is None else [self._weights])]


def unpack(jagged: Any) -> tuple[Sequence[str], Tensor, Tensor, Tensor | None]:
    """Returns the keys, ids, offsets and weights of a `Jagged` or a `KeyedJaggedTensor`."""
    if type(jagged) is Jagged:
        return jagged._keys, jagged._values, jagged._offsets, jagged._weights
    if not all(hasattr(jagged, method) for method in ("keys", "values", "offsets")):
        raise InvalidArgumentError(
            f"got {type(jagged).__name__}, want an es.torch.Jagged or a KeyedJaggedTensor"
        )
    if hasattr(jagged, "variable_stride_per_key") and jagged.variable_stride_per_key():
        raise InvalidArgumentError("the KeyedJaggedTensor's keys must have one batch size")
    weights = jagged.weights_or_none() if hasattr(jagged, "weights_or_none") else None
    return jagged.keys(), jagged.values(), jagged.offsets(), weights


def places_of(names: Sequence[str], keys: Sequence[str]) -> list[int]:
    """Returns where each name is among a batch's keys."""
    places = {key: place for place, key in enumerate(keys)}
    if missing := [name for name in names if name not in places]:
        raise InvalidArgumentError(f"the batch lacks the features {missing}")
    return [places[name] for name in names]


class Layout(NamedTuple):
    """How a packed matrix is cut along `axis`. The lists have an entry for each feature."""

    names: list[str]
    tables: list[str]
    sizes: list[int]
    axis: int


@dataclass(eq=False, repr=False)  # DDP looks for tensors in dataclasses.
class PackedOutput:
    """What a `PackedCollection` returns: one matrix, and its features' parts by name."""

    _values: Tensor
    _layout: Layout

    def values(self) -> Tensor:
        """Returns the matrix. Pooled features lie side by side, and others one below another."""
        return self._values

    def keys(self) -> list[str]:
        """Returns the features' names, in the order of the collection."""
        return list(self._layout.names)

    def length_per_key(self) -> list[int]:
        """Returns each feature's number of columns if it is pooled, and otherwise of rows."""
        return list(self._layout.sizes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.names)

    def __getitem__(self, name: str) -> Tensor:
        """Returns a view. For many features `to_dict` is quicker, above all in `backward`."""
        names, _, sizes, axis = self._layout
        if name not in names:
            raise KeyError(f"no feature is named {name!r}; have {names}")
        place = names.index(name)
        return self._values.narrow(axis, sum(sizes[:place]), sizes[place])

    def to_dict(self) -> dict[str, Tensor]:
        """Returns a view for each feature."""
        names, _, sizes, axis = self._layout
        return dict(zip(names, self._values.split_with_sizes(sizes, axis), strict=True))

    def __repr__(self) -> str:
        return f"PackedOutput(keys={self._layout.names}, shape={tuple(self._values.shape)})"


register_pytree_node(
    PackedOutput,
    lambda output: ([output._values], output._layout),
    lambda values, layout: PackedOutput(next(iter(values)), layout),
)

"""Many features in one round trip."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from embedshard import InvalidArgumentError
from embedshard.torch._jagged import places_of, unpack
from embedshard.torch._joint_lookup import Request, lookup_all, prefetch_all
from embedshard.torch._lookup import Prefetched
from embedshard.torch._modules import EmbeddingBag, TableModule


def check_members(modules: Mapping[str, nn.Module]) -> None:
    """Raises unless these can be a collection's features."""
    for name, module in modules.items():
        if not isinstance(name, str) or not name or "." in name:
            raise InvalidArgumentError(f"got the feature name {name!r}, want one with no '.'")
        if not isinstance(module, TableModule | nn.EmbeddingBag | nn.Embedding):
            raise InvalidArgumentError(
                f"feature '{name}': got {type(module).__name__}, "
                "want an EmbeddingBag or an Embedding"
            )


def member(modules: Mapping[str, nn.Module | None], name: str) -> TableModule:
    """Returns a feature's module, which must be on a fleet."""
    module = modules.get(name)
    if module is None:
        raise InvalidArgumentError(f"no feature is named {name!r}; have {list(modules)}")
    if not isinstance(module, TableModule):
        raise InvalidArgumentError(f"feature '{name}' is not on a fleet; offload the model")
    module._check_plain("be in a collection")
    return module


class EmbeddingBagCollection(nn.Module):
    """Looks up many features in one round trip, as one autograd node over one allocation.

    Args:
        modules: Each feature's `EmbeddingBag` or `Embedding`. Features may share one. Those of
            `torch.nn` will do if the model is offloaded before it is called.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        check_members(modules)
        self._modules.update(modules)  # add_module would refuse names such as "type".

    def __getitem__(self, name: str) -> TableModule:
        return member(self._modules, name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, features: Any) -> dict[str, Tensor]:
        """Returns each feature's output by name.

        Args:
            features: A mapping from any of the names to the arguments of that module: a tensor, or
                a tuple such as `(ids, offsets)`. Or a `Jagged` or `KeyedJaggedTensor` that has all
                the names. Or what `prefetch` has returned.
        """
        if isinstance(features, Prefetched):
            return features._finish(self)  # type: ignore[no-any-return]
        requests = self._requests(features)
        return dict(zip(requests, lookup_all(list(requests.values())), strict=True))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, features: Any, *, exact: bool = False) -> Prefetched:
        """Begins the lookup, as the other modules' `prefetch` does."""
        requests = self._requests(features)
        finish = prefetch_all(list(requests.values()), bool(exact))
        return Prefetched(self, lambda: dict(zip(requests, finish(), strict=True)))

    def _requests(self, features: Any) -> dict[str, Request]:
        if isinstance(features, Mapping):
            return {
                name: self[name]._request(*(args if isinstance(args, tuple | list) else (args,)))
                for name, args in features.items()
            }
        if all(hasattr(features, method) for method in ("keys", "values", "offsets")):
            return self._jagged_requests(features)
        raise InvalidArgumentError(
            f"got {type(features).__name__}, want a dict of features or a KeyedJaggedTensor"
        )

    def _jagged_requests(self, jagged: Any) -> dict[str, Request]:
        keys, ids, offsets, weights = unpack(jagged)
        places = places_of(list(self._modules), keys)
        batch, extra = divmod(len(offsets) - 1, max(len(keys), 1))
        steps = torch.arange(len(keys) + 1, device=offsets.device) * batch
        bounds = [] if extra or batch < 0 else offsets[steps].tolist()
        if not bounds or bounds[0] != 0 or bounds[-1] != len(ids):
            raise InvalidArgumentError(
                f"the KeyedJaggedTensor's {len(offsets)} offsets do not fit its {len(keys)} keys "
                f"and {len(ids)} values"
            )
        requests = {}
        for name, place in zip(self._modules, places, strict=True):
            module = self[name]
            span = slice(bounds[place], bounds[place + 1])
            if isinstance(module, EmbeddingBag):
                own = offsets[place * batch : (place + 1) * batch + 1] - span.start
                own_weights = None if weights is None else weights[span]
                requests[name] = module._bags(ids[span], own, own_weights)
            else:
                requests[name] = module._request(ids[span])
        return requests

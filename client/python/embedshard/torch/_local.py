"""From a model on a fleet back to a plain one."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from embedshard import InvalidArgumentError
from embedshard.torch import _torchrec
from embedshard.torch._collection import EmbeddingBagCollection
from embedshard.torch._gathered import Tied
from embedshard.torch._modules import EmbeddingBag, TableModule
from embedshard.torch._packed import PackedCollection
from embedshard.torch._rows import download

_ADDED = "table _pending _path _packings _parts _own_padding _gather_limit _embedding".split()  # noqa: SIM905


def _holders(model: nn.Module) -> Iterator[tuple[str, Any, TableModule]]:
    """Yields each module whose weight is a table, with its path and the table's own module."""
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, TableModule):
            yield path, module, module
        elif isinstance(module, Tied):
            yield path, module, module._embedding[0]
        elif isinstance(module, PackedCollection) and not module._modules:
            for name in module._members:
                yield f"{path}.{name}".lstrip("."), module[name], module[name]


def _weights(model: nn.Module) -> dict[str, Tensor]:
    modules = {module.table.name: module for _, _, module in _holders(model)}
    return {name: download(m.table).to(m._pending.flag.dtype) for name, m in modules.items()}


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Returns `model.state_dict()` with each table's rows, on the CPU, as its module's "weight".

    It loads into the model as it was before `offload`, and into this one, whose rows it replaces.
    Take it between steps. It has no optimizer state.
    """
    state, weights = model.state_dict(), _weights(model)
    for path, _, module in _holders(model):
        state[f"{path}.weight".lstrip(".")] = weights[module.table.name]
    return state


def onload(model: nn.Module) -> None:
    """Makes each module a `torch.nn` one again, with its table's rows. The tables stay as they are.

    Make the model's optimizers again afterwards.
    """
    for path, module in model.named_modules():
        if isinstance(module, EmbeddingBagCollection | PackedCollection):
            raise InvalidArgumentError(
                f"cannot onload '{path}': a {type(module).__name__} works only on a fleet; use "
                "full_state_dict"
            )
    holders = {module: source._pending for _, module, source in _holders(model)}
    for fleet in {pending.fleet for pending in holders.values()}:
        fleet.status()  # Another client may have altered a table's rows.
    weights, parameters = _weights(model), {}
    for module, pending in holders.items():
        name, flag = pending.tables[0].name, pending.flag
        if name not in parameters:
            parameters[name] = nn.Parameter(weights[name].to(flag.device), flag.requires_grad)
        for attribute in _ADDED:
            vars(module).pop(attribute, None)
        if isinstance(module, TableModule):
            del module._parameters["flag"]
            vars(module).setdefault("sparse", False)
            vars(module)["num_embeddings"] = len(weights[name])
            module.__class__ = nn.EmbeddingBag if isinstance(module, EmbeddingBag) else nn.Embedding  # type: ignore[assignment]
        else:
            module.__class__ = type(module).__bases__[0]
        # First, as it was: an optimizer's state goes by the order of the parameters.
        module._parameters = {"weight": parameters[name], **module._parameters}
    for module in model.modules():
        _torchrec.part(module)

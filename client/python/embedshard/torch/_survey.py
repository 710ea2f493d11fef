"""Finds the modules that `offload` converts, and refuses those that it cannot reproduce."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from embedshard import InvalidArgumentError
from embedshard.torch._misuse import has_users_hooks
from embedshard.torch._modules import TableModule

Local: TypeAlias = nn.Embedding | nn.EmbeddingBag
Include: TypeAlias = Iterable[str] | Callable[[str, nn.Module], bool] | None

_MAX_DIM = 4096


class Group(NamedTuple):
    """The modules that share one weight."""

    embeddings: list[tuple[str, Local]]  # With their paths.
    heads: list[nn.Module]  # Those of other kinds.

    @property
    def first(self) -> Local:
        """The one that the table is named after."""
        return self.embeddings[0][1]


def survey(model: nn.Module, include: Include, prefix: str, with_heads: bool) -> dict[str, Group]:
    """Returns the chosen modules, by the names of their tables."""
    paths = list(model.named_modules(remove_duplicate=False))
    found = [(path, m) for path, m in paths if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    found = [(path, module) for path, module in found if not isinstance(module, TableModule)]
    if callable(include):
        found = [(path, module) for path, module in found if include(path, module)]
    elif include is not None:
        names = {include} if isinstance(include, str) else set(include)
        if unknown := names - {path for path, _ in found}:
            raise InvalidArgumentError(
                f"include names {sorted(unknown)}, but the model's embeddings are "
                f"{[path for path, _ in found]}"
            )
        found = [(path, module) for path, module in found if path in names]
    if not found:
        raise InvalidArgumentError("the model has no nn.Embedding or nn.EmbeddingBag to offload")
    chosen: dict[Local, str] = {}
    for path, module in found:
        chosen.setdefault(module, path)

    groups: dict[Tensor, Group] = {}
    for module, path in chosen.items():
        if problem := _problem(module):
            raise _refusal(path, problem)
        group = groups.setdefault(module.weight, Group([], [])).embeddings
        if group and group[0][1].padding_idx != module.padding_idx:
            raise _refusal(path, f"it is tied to '{group[0][0]}', whose padding_idx differs")
        group.append((path, module))
    for path, other in paths:
        if isinstance(other, nn.parallel.DistributedDataParallel):
            raise InvalidArgumentError("offload the model before wrapping it in DDP")
        for name, parameter in other.named_parameters(path, recurse=False, remove_duplicate=False):
            if parameter not in groups or other in chosen or other in groups[parameter].heads:
                continue
            is_head = name.rpartition(".")[2] == "weight" and not isinstance(other, Local)
            if not (is_head and with_heads):
                remedy = ", unless it is offloaded with weight='gather'" if is_head else ""
                problem = f"its weight is also '{name}', which stays{remedy}"
                raise _refusal(groups[parameter].embeddings[0][0], problem)
            groups[parameter].heads.append(other)
    return {
        prefix + (group.embeddings[0][0].replace("_orig_mod.", "") or "embedding"): group
        for group in groups.values()
    }


def _problem(module: Local) -> str | None:
    if type(module) not in (nn.Embedding, nn.EmbeddingBag):
        return f"it is a {type(module).__name__}, a subclass that may compute something else"
    if "forward" in vars(module):
        return "its forward has been replaced"
    if type(module.weight) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if has_users_hooks(module.weight):
        return "its weight has gradient hooks"
    if module.weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"its weight is {module.weight.dtype}, want float32, float16 or bfloat16"
    if not 1 <= module.weight.shape[1] <= _MAX_DIM:
        return f"its dim is {module.weight.shape[1]}, want 1 to {_MAX_DIM}"
    return None


def _refusal(path: str, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"cannot offload '{path}': {problem}; leave it out with `include`")

"""Clipping by the norm of the dense and the sparse gradients together."""

import math

import torch
from torch import Tensor, nn

from embedshard import Error, InvalidArgumentError
from embedshard.torch._optimizer import Optimizer, pendings_of


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_` over the model's parameters and tables.

    A row's gradient is summed over all features and ranks before it is squared, so every rank must
    call this. Under `GradScaler`, unscale both optimizers first. Returns the norm before clipping.
    """
    if norm_type != 2:
        raise InvalidArgumentError(f"got norm_type {norm_type}, want 2")
    if not max_norm >= 0:
        raise InvalidArgumentError(f"got max_norm {max_norm}, want at least 0")
    pendings = pendings_of(model)
    tables: dict[Optimizer, set[str]] = {}
    for pending in pendings:
        owner = pending.optimizer()
        if isinstance(owner, Optimizer):
            tables.setdefault(owner, set()).update(table.name for table in pending.tables)
        elif pending.flag.requires_grad:
            raise Error(f"table '{pending.tables[0].name}': make its Optimizer before clipping")

    flags = {pending.flag for pending in pendings}
    dense = [p for p in model.parameters() if p not in flags and p.grad is not None]
    dense_norm = nn.utils.get_total_norm([p.grad for p in dense if p.grad is not None])
    if hasattr(dense_norm, "full_tensor"):  # Under FSDP, each rank has had a part.
        dense_norm = dense_norm.full_tensor()
    squares = 0.0
    for optimizer, names in tables.items():
        squares += sum(value for name, value in optimizer._squared_norms().items() if name in names)
    norm = math.sqrt(squares + float(dense_norm) ** 2)
    if error_if_nonfinite and not math.isfinite(norm):
        raise Error(f"the norm of the gradients is {norm}, so they cannot be clipped")

    device = next((p.device for p in model.parameters()), None)
    total = torch.tensor(norm, dtype=torch.float32, device=device)
    nn.utils.clip_grads_with_norm_(dense, max_norm, total)
    factor = min(1.0, max_norm / (norm + 1e-6)) if math.isfinite(norm) else math.nan
    for optimizer, names in tables.items():
        optimizer._probes.scale(names, factor)
    return total

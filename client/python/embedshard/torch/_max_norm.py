"""`max_norm`, which shortens the rows that a lookup names before it reads them."""

import torch
from torch import Tensor

from embedshard import Error
from embedshard.torch._pending import Pending


def limit_norms(rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Returns the rows as PyTorch would leave them."""
    norms = torch.linalg.vector_norm(rows, norm_type, dim=-1, keepdim=True)
    return torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)


@torch.no_grad()
def renorm(pending: Pending, ids: Tensor, max_norm: float, norm_type: float) -> None:
    """Writes those that are too long back to the table."""
    table, owner = pending.tables[0], pending.optimizer()
    if owner is not None and owner._independent:
        raise Error(
            f"table '{table.name}': max_norm needs synchronous=True, or it could write over "
            "another rank's update"
        )
    distinct = torch.unique(ids.view(torch.int64) if ids.dtype is torch.uint64 else ids)
    rows = table.read(distinct)["weights"]
    limited = limit_norms(rows, max_norm, norm_type)
    if (changed := (limited != rows).any(dim=1)).any():
        table.write(distinct[changed], weights=limited[changed])
        pending.clock.changes += 1

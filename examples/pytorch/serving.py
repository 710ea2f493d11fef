"""A table in plain PyTorch, kept up to date from embedshard's int8 exports. It needs no fleet."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn


class ServedTable(nn.Module):
    """The rows of a keyed table, in a quarter of the memory. An id without one reads as zeros."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.step: str | None = None
        self.ids = torch.empty(0, dtype=torch.int64)  # Ascending.
        self.rows = torch.zeros(1, dim + 8, dtype=torch.uint8)  # The last is for unknown ids.

    def load(self, path: Path) -> None:
        """Takes the first export, or one that has the changes since the last."""
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            ids, rows = file.get_tensor("ids"), file.get_tensor("weight")
            since = metadata.get("since_step")
            removed = self.ids if since is None else file.get_tensor("removed")
        if since not in (None, self.step):
            raise ValueError(f"{path} goes on from step {since}, and the rows are of {self.step}")
        kept = ~torch.isin(self.ids, torch.cat([ids, removed]))
        self.ids, order = torch.cat([self.ids[kept], ids]).sort()
        self.rows = torch.cat([torch.cat([self.rows[:-1][kept], rows])[order], self.rows[-1:]])
        self.step = metadata["step"]

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.searchsorted(self.ids, ids.flatten())
        places[~torch.isin(ids.flatten(), self.ids)] = len(self.ids)
        rows: Tensor = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            self.rows, places, torch.arange(len(places))
        )
        return rows.view(*ids.shape, -1)

"""Parameters whose gradients start at 1, and so record all unscaling and clipping."""

from typing import Any

import torch
from torch import Tensor, nn

from embedshard import InvalidArgumentError


class _Factor(Tensor):
    """A probe's gradient. Its size says nothing of the rows' gradients, so it refuses clipping."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.endswith("norm") or "clamp" in name or "clip" in name:
            raise InvalidArgumentError(
                "the gradients in the param_groups of embedshard's Optimizer only stand for those "
                "of the rows, and cannot be measured or clipped; use es.torch.clip_grad_norm_"
            )
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


class Probes:
    """One probe for each table. Only the optimizer holds them."""

    def __init__(self, tables: list[str], device: torch.device) -> None:
        self._tables = tables
        self.params = [
            nn.Parameter(torch.zeros(1, dtype=torch.float32, device=device)) for _ in tables
        ]
        self._move(device)

    def _move(self, device: torch.device) -> None:
        self._factors = torch.ones(len(self.params), dtype=torch.float32, device=device)
        self._views = [view.as_subclass(_Factor) for view in self._factors.unsqueeze(1)]
        for probe, factor in zip(self.params, self._views, strict=True):
            probe.grad = None
            probe.data = probe.data.to(device)
            probe.grad = factor

    def _strays(self) -> list[tuple[Tensor, Tensor]]:
        """Returns the probes whose gradients someone has cleared or replaced, with their own."""
        pairs = zip(self.params, self._views, strict=True)
        return [(probe, view) for probe, view in pairs if probe.grad is not view]

    def _adopt(self) -> None:
        for probe, view in self._strays():
            if probe.grad is not None:
                view.copy_(probe.grad.detach())
                probe.grad = view

    def reset(self, device: torch.device | None = None) -> None:
        """Sets every factor to 1, on the device where GradScaler will look for it."""
        device = device or self._factors.device
        if device != self._factors.device or self._strays():
            self._move(device)
        else:
            self._factors.fill_(1)

    def read(self, divisor: float = 1.0) -> dict[str, float]:
        """Returns the factors by table name."""
        self._adopt()
        factors = self._factors.tolist()
        return {name: factor / divisor for name, factor in zip(self._tables, factors, strict=True)}

    def scale(self, tables: set[str], factor: float) -> None:
        """Multiplies the factors of these tables."""
        self._adopt()
        self._factors.mul_(
            self._factors.new_tensor([factor if name in tables else 1.0 for name in self._tables])
        )

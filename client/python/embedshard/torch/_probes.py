"""Parameters whose gradients start at 1, and so record all unscaling and clipping."""

import weakref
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
                "of the rows, and cannot be measured or clipped; use es.torch.clip_grad_norm_, or "
                "es.torch.combine(dense, sparse)"
            )
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


_gradient: Any = Tensor.grad


class _Probe(nn.Parameter):
    """Notes when anyone reaches for its gradient."""

    probes: "weakref.ref[Probes]"

    @property  # type: ignore[override,unused-ignore]
    def grad(self) -> Any:
        self._expose()
        return _gradient.__get__(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        self._expose()
        _gradient.__set__(self, value)

    def _expose(self) -> None:
        if (probes := self.probes()) is not None:
            probes.exposed = True


class Probes:
    """One probe for each table. Only the optimizer holds them.

    Attributes:
        exposed: False while nothing has ever seen a factor. All are then 1, and cost nothing.
    """

    def __init__(self, tables: list[str], device: torch.device) -> None:
        self._tables = tables
        self.exposed = False
        self.params = [_Probe(torch.zeros(1, dtype=torch.float32, device=device)) for _ in tables]
        for probe in self.params:
            probe.probes = weakref.ref(self)
        self._move(device)

    def _move(self, device: torch.device) -> None:
        self._factors = torch.ones(len(self.params), dtype=torch.float32, device=device)
        self.device = self._factors.device
        self._views = [view.as_subclass(_Factor) for view in self._factors.unsqueeze(1)]
        for probe, factor in zip(self.params, self._views, strict=True):
            _gradient.__set__(probe, None)
            probe.data = probe.data.to(device)
            _gradient.__set__(probe, factor)

    def _strays(self) -> list[tuple[Tensor, Tensor]]:
        """Returns the probes whose gradients someone has cleared or replaced, with their own."""
        pairs = zip(self.params, self._views, strict=True)
        return [(probe, view) for probe, view in pairs if _gradient.__get__(probe) is not view]

    def reset(self, device: torch.device | None = None) -> None:
        """Sets every factor to 1, on the device where GradScaler will look for it."""
        device = device or self.device
        if device != self.device or (self.exposed and self._strays()):
            self._move(device)
        elif self.exposed:
            self._factors.fill_(1)

    def factors(self) -> Tensor:
        """Returns one for each table."""
        for probe, view in self._strays():
            if probe.grad is not None:
                view.copy_(probe.grad.detach())
                probe.grad = view
        return self._factors

    def scale(self, tables: set[str], factor: float) -> None:
        """Multiplies the factors of these tables."""
        self.exposed = True
        self.factors().mul_(
            self._factors.new_tensor([factor if name in tables else 1.0 for name in self._tables])
        )

"""The parts of a gradient that reach no row: those of padding, and of bags with nothing else.

PyTorch never reads them, so they may hold NaNs. They are found only once a NaN has been seen.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Part(NamedTuple):
    """One feature of a batch."""

    place: int  # Of its key.
    padding_id: int | None
    dim: int


class Source:
    """The ids that a gradient is for. They are the caller's, and are of no use once written to."""

    __slots__ = "_ids", "_keys", "_offsets", "_parts", "_pooled", "_version"

    def __init__(
        self, ids: Tensor, offsets: Tensor | None, parts: Sequence[Part], keys: int, pooled: bool
    ) -> None:
        self._ids, self._offsets = ids, offsets
        self._parts, self._keys, self._pooled = parts, keys, pooled
        self._version = self._present_version()

    def _present_version(self) -> int | None:
        try:
            return self._ids._version + (0 if self._offsets is None else self._offsets._version)
        except RuntimeError:  # They were made in inference mode.
            return None

    def clean(self, gradient: Tensor) -> Tensor:
        """Returns the gradient, which is a matrix, with zeros where it is ignored."""
        if self._version is None or self._version != self._present_version():
            return gradient
        masks = [self._mask(part) for part in self._parts]
        return gradient.masked_fill(torch.cat(masks, int(self._pooled)).to(gradient.device), 0)

    def mended(self, gradient: Tensor) -> Tensor | None:
        """Returns it cleaned, if it is not finite and that makes it so."""
        if gradient.isfinite().all():
            return None
        cleaned = self.clean(gradient)
        return cleaned if cleaned.isfinite().all() else None

    def _mask(self, part: Part) -> Tensor:
        ids, offsets = self._ids, self._offsets
        ids = ids.view(torch.int64) if ids.dtype is torch.uint64 else ids
        live = torch.ones_like(ids, dtype=torch.bool)
        if part.padding_id is not None:
            live = ids != part.padding_id
        if offsets is not None:
            bags = (len(offsets) - 1) // self._keys
            own = offsets[part.place * bags : (part.place + 1) * bags + 1].long()
            if self._pooled:
                live = torch.nn.functional.pad(live.cumsum(0), (1, 0))[own].diff() > 0
            else:
                live = live[own[0] : own[-1]]
        return ~live[:, None].expand(-1, part.dim)

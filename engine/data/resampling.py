"""Resizing one side of an array, of which only a part is read and only a part is computed."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Resize:
    """Resizes a side from `old` to `new` pixels as `F.interpolate` does, and gives the new pixels in `span`."""

    old: int
    new: int
    span: slice

    @property
    def sources(self) -> slice:
        """The old pixels that are needed."""
        if self.old == self.new:
            return self.span
        start = self.span.start * self.old // self.new - 1
        stop = self.span.stop * self.old // self.new + 2
        return slice(max(0, start), min(self.old, stop))

    def linear(self, values: Tensor, dim: int, first: int) -> Tensor:
        """Interpolates `values`, which hold old pixels from `first` on. Past their ends, the outermost stand in."""
        if self.old == self.new:
            return values.narrow(dim, self.span.start - first, self.span.stop - self.span.start)
        last = min(values.shape[dim], self.old - first) - 1
        centres = torch.arange(self.span.start, self.span.stop, dtype=torch.float64, device=values.device) + 0.5
        positions = (centres * self.old / self.new - 0.5 - first).clamp(0, last)
        before = positions.long()
        after = (before + 1).clamp(max=last)
        shares = (positions - before).to(values.dtype).view(-1, *[1] * (values.ndim - dim % values.ndim - 1))
        return torch.lerp(values.index_select(dim, before), values.index_select(dim, after), shares)

    def nearest(self, values: Tensor, dim: int, first: int) -> Tensor:
        """Returns the old pixel under each new one's centre."""
        if self.old == self.new:
            return self.linear(values, dim, first)
        pixels = torch.arange(self.span.start, self.span.stop)
        return values.index_select(dim, (2 * pixels + 1) * self.old // (2 * self.new) - first)

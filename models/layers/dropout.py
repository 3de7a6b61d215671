"""Dropout, with masks that repeat under activation checkpointing and after a resume."""

from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor

from ..parallel import IN_GRAPH, Grid, PartitionedLayer, RngKey, torch_seeded


class Dropout2D(PartitionedLayer):
    """Element-wise dropout. Its masks depend on the grid, the overlap and whether the block is compiled."""

    def __init__(self, rate: float, *, grid: Grid) -> None:
        super().__init__(grid)
        self.rate = rate

    @property
    def active(self) -> bool:
        return self.training and self.rate > 0

    @property
    def draws_masks(self) -> bool:
        return self.active

    def seeded(self, x: Tensor, key: RngKey | None, part: int = 0) -> AbstractContextManager[None]:
        """Returns a context in which torch's generator is seeded for this layer, rank and `part` of the input."""
        key = key or self.locate(x, part=part)
        shard = (self.columns.index, self.grid.token_axis.index)
        return torch_seeded(x.device, *self.identity, "dropout", *key, *shard, part)

    def forward(self, x: Tensor, key: RngKey | None = None, part: int = 0) -> Tensor:
        if not self.active:
            return x
        if key is IN_GRAPH:
            return F.dropout(x, self.rate)
        return self._drop_seeded(x, key, part)

    @torch.compiler.disable
    def _drop_seeded(self, x: Tensor, key: RngKey | None, part: int) -> Tensor:
        with self.seeded(x, key, part):
            return F.dropout(x, self.rate)

"""Sums over the whole grid. They stay on the device, so that the host need not wait for them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm

from .grid import Grid
from .slots import Slot, local


def sum_over_ranks(grid: Grid, values: Tensor) -> Tensor:
    total = values.to(grid.device, copy=True).contiguous()
    if grid.world.size > 1:
        dist.all_reduce(total)
    return total


@torch.no_grad()
def global_norm(grid: Grid, slots: Sequence[Slot], tensors: Sequence[Tensor]) -> Tensor:
    """The 2-norm of tensors that are split like the slots' parameters, in one collective."""
    squares = torch.zeros((), dtype=torch.float64, device=grid.device)
    for by_columns in (True, False):
        shards = [local(t) for slot, t in zip(slots, tensors, strict=True) if slot.layout.by_columns == by_columns]
        if shards := [shard for shard in shards if shard.numel()]:
            copies = grid.replicas * (1 if by_columns else grid.cols)
            squares += get_total_norm(shards).to(squares).square() / copies
    return sum_over_ranks(grid, squares[None])[0].sqrt()

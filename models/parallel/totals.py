"""Sums over the whole grid. They stay on the device, so that the host need not wait for them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .mesh import Mesh
from .slot import Slot
from .torch_internals import local, norm_of_each


def sum_over_ranks(grid: Mesh, values: Tensor) -> Tensor:
    total = values.to(grid.device, copy=True).contiguous()
    if grid.world.size > 1:
        dist.all_reduce(total)
    return total


def _copies(slot: Slot) -> int:
    """How many ranks hold each element."""
    return slot.grid.replicas * (1 if slot.layout.by_columns else slot.grid.cols)


def own_squares(tensors: Sequence[Tensor]) -> Tensor:
    """The squared 2-norm of each of this rank's shards, in float64."""
    return torch.stack(norm_of_each([local(tensor) for tensor in tensors])).double().square()


@torch.no_grad()
def global_norm(grid: Mesh, slots: Sequence[Slot], tensors: Sequence[Tensor]) -> Tensor:
    """The 2-norm of tensors that are split like the slots' parameters, in one collective."""
    by_copies: dict[int, list[Tensor]] = {}
    for slot, tensor in zip(slots, tensors, strict=True):
        by_copies.setdefault(_copies(slot), []).append(tensor)
    squares = torch.zeros(1, dtype=torch.float64, device=grid.device)
    for count, shards in by_copies.items():
        squares += own_squares(shards).sum().to(grid.device) / count
    return sum_over_ranks(grid, squares)[0].sqrt()

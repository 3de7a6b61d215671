"""How a grid's ranks reach each other, and the sizes of work that suit that way."""

from collections.abc import Sequence

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

# About four blocks of ViT-B on two columns. FSDP2 costs the host the same for a unit of any size.
_ELEMENTS_A_UNIT = 14_000_000
_FEWEST_UNITS = 3  # so that one unit's weights can travel while another computes
_MOST_PARTS = 4


class Transport:
    """The `native` transport: all that a GPU job does, on any device. `cpu.DirectTransport` is the other one."""

    name = "native"
    # Whether the host is ahead of the device, so that it must not ask for the current step's results.
    runs_ahead = True
    # Whether a block's two branches are units of their own.
    halves_blocks = False

    def group_name(self, group: dist.ProcessGroup) -> str:
        """The name under which functional collectives reach the ranks of `group`."""
        return group.group_name

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def parts(self, gathered_bytes: int, compiled: bool = False) -> int:
        """Into how many parts a branch cuts an input of this size, if the user has not said."""
        return max(1, min(_MOST_PARTS, gathered_bytes // self._smallest_part_bytes(compiled)))

    def _smallest_part_bytes(self, compiled: bool) -> int:
        """The device must work on a part for longer than the host takes to issue it, which compiling shortens."""
        return (32 if compiled else 96) * 2**20

    def blocks_per_group(self, elements_a_block: int, blocks: int) -> int:
        """How many blocks have their weights gathered together, given one block's elements in a column."""
        return max(1, min(-(-_ELEMENTS_A_UNIT // max(1, elements_a_block)), blocks // _FEWEST_UNITS))

    def route_rows(self, unit: nn.Module, shards: Sequence[nn.Parameter], rows: int, replicas: int, lag: int) -> None:
        """Sets how FSDP2 moves a unit's weights and gradients. Up to `lag` reductions may be left under way."""

    def prefetch(self, units: Sequence[nn.Module], ahead: int) -> None:
        """For units that run in this order. A host that runs ahead starts their gathers early by itself."""

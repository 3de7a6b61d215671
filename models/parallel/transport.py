"""How a grid's ranks communicate, and the sizes of work that suit that way."""

import math
from collections.abc import Sequence

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

# About four blocks of ViT-B on two columns. FSDP2 costs the host the same for a group of any size.
_ELEMENTS_PER_GROUP = 14_000_000
_MIN_GROUPS = 3  # so that one group's all-gather can overlap with another's computation
_MAX_PARTS = 4


class Transport:
    """The `native` transport: all that a GPU job does, on any device. `cpu.DirectTransport` is the other one."""

    name = "native"
    # Whether the host is ahead of the device, so that it must not ask for the current step's results.
    runs_ahead = True
    # Whether a block's attention and MLP are FSDP groups of their own.
    halves_blocks = False

    def group_name(self, group: dist.ProcessGroup) -> str:
        """Returns the name under which functional collectives reach the ranks of `group`."""
        return group.group_name

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def parts(self, gathered_bytes: int, compiled: bool = False) -> int:
        """Returns into how many parts a branch cuts an input of this size under `overlap="auto"`."""
        return max(1, min(_MAX_PARTS, gathered_bytes // self._smallest_part_bytes(compiled)))

    def _smallest_part_bytes(self, compiled: bool) -> int:
        # The device must work on a part for longer than the host takes to launch it, which compiling shortens.
        return (64 if compiled else 96) * 2**20

    def blocks_per_group(self, elements_per_block: int, blocks: int) -> int:
        """Returns how many blocks form an FSDP group, given one block's elements in a column."""
        wanted = math.ceil(_ELEMENTS_PER_GROUP / max(1, elements_per_block))
        return max(1, min(wanted, blocks // _MIN_GROUPS))

    def set_fsdp_collectives(
        self, module: nn.Module, shards: Sequence[nn.Parameter], rows: int, replicas: int, max_pending: int
    ) -> None:
        """Sets how FSDP2 communicates for `module`, with up to `max_pending` reduce-scatters left unfinished.

        The native transport keeps FSDP2's own collectives.
        """

    def set_fsdp_prefetching(self, modules: Sequence[nn.Module], ahead: int) -> None:
        """Starts the all-gathers of `modules`, which run in this order, `ahead` turns early.

        The native transport does nothing: a host that runs ahead of its device starts them early anyway.
        """

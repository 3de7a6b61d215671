"""The `direct` transport."""

from collections.abc import Sequence
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor, nn

from .. import torch_internals
from ..transport import Transport
from . import products
from .exchange import DirectGroup
from .fsdp_collectives import GradientReduceScatter, PendingReductions, WeightAllGather


class DirectTransport(Transport):
    """Uses gloo's point-to-point messages in place of its collectives, and computes while they are in flight."""

    name = "direct"
    runs_ahead = False

    def __init__(self, hosts: Sequence[object] = (), sharing: int = 1) -> None:
        """`hosts` says where each rank runs. `sharing` is the number of neighbouring ranks with the same samples."""
        groups = [hosts[first : first + sharing] for first in range(0, len(hosts), sharing)]
        self._activations_cross_a_network = any(len(set(group)) > 1 for group in groups)
        # Smaller FSDP groups have their gradients ready sooner, which keeps a slow link busy.
        self.halves_blocks = len(set(hosts)) > 1
        self._groups: list[dist.ProcessGroup] = []
        self._pending = PendingReductions()

    def group_name(self, group: dist.ProcessGroup) -> str:
        name = f"direct-{group.group_name}"
        self._groups.append(torch_internals.registered_group(name, lambda: DirectGroup(group)))
        return name

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return products.linear(x, weight, bias)

    def _smallest_part_bytes(self, compiled: bool) -> int:
        # Small parts slow the products. Within a host there is little to win, as the cores move the bytes too.
        return (1 if self._activations_cross_a_network else 16) * 2**20

    def blocks_per_group(self, elements_per_block: int, blocks: int) -> int:
        return 1

    def set_fsdp_collectives(
        self, module: nn.Module, shards: Sequence[nn.Parameter], rows: int, replicas: int, max_pending: int
    ) -> None:
        sharded = cast(Any, module)
        sharded.set_force_sum_reduction_for_comms(True)
        if rows == 1:
            return
        # A reduce-scatter may finish late only if FSDP2 just makes views of it. With replicas it reads it at once.
        if replicas > 1:
            max_pending = 0
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_custom_all_gather(WeightAllGather())
        sharded.set_custom_reduce_scatter(GradientReduceScatter(shards, rows * replicas, self._pending, max_pending))

    def set_fsdp_prefetching(self, modules: Sequence[nn.Module], ahead: int) -> None:
        for index, module in enumerate(modules):
            # The first module prefetches a whole window, and each later one moves it on by one.
            start = index + ahead if index else 1
            cast(Any, module).set_modules_to_forward_prefetch(list(modules[start : index + ahead + 1]))

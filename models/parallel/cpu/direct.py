"""The `direct` transport."""

from collections.abc import Sequence
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor, nn

from .. import torch_internals
from ..transport import Transport
from . import products
from .exchange import DirectGroup
from .row_traffic import GradientMean, GradientsUnderWay, WeightGather


class DirectTransport(Transport):
    """gloo's messages in place of its collectives, kept in flight while the processor computes."""

    name = "direct"
    runs_ahead = False

    def __init__(self, hosts: Sequence[object] = (), sharing: int = 1) -> None:
        """`hosts` tells for each rank where it runs. So many neighbours are `sharing` the same samples."""
        groups = [hosts[first : first + sharing] for first in range(0, len(hosts), sharing)]
        self._activations_cross_a_network = any(len(set(group)) > 1 for group in groups)
        # Smaller units have their gradients ready sooner, which keeps a slow link busy.
        self.halves_blocks = len(set(hosts)) > 1
        self._groups: list[dist.ProcessGroup] = []
        self._under_way = GradientsUnderWay()

    def group_name(self, group: dist.ProcessGroup) -> str:
        name = f"direct-{group.group_name}"
        self._groups.append(torch_internals.registered_group(name, lambda: DirectGroup(group)))
        return name

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return products.linear(x, weight, bias)

    def _smallest_part_bytes(self, compiled: bool) -> int:
        """Small parts slow the products. Within a host there is little to win, as the cores move the bytes too."""
        return (1 if self._activations_cross_a_network else 16) * 2**20

    def blocks_per_group(self, elements_a_block: int, blocks: int) -> int:
        return 1

    def route_rows(self, unit: nn.Module, shards: Sequence[nn.Parameter], rows: int, replicas: int, lag: int) -> None:
        sharded = cast(Any, unit)
        sharded.set_force_sum_reduction_for_comms(True)
        if rows == 1:
            return
        # A late sum rests on FSDP2 only making views of it. With replicas it reads the sum at once.
        if replicas > 1:
            lag = 0
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_custom_all_gather(WeightGather())
        sharded.set_custom_reduce_scatter(GradientMean(shards, rows * replicas, self._under_way, lag))

    def prefetch(self, units: Sequence[nn.Module], ahead: int) -> None:
        for position, unit in enumerate(units):
            # The first starts a whole window, and each later one moves it on by a unit.
            start = position + ahead if position else 1
            cast(Any, unit).set_modules_to_forward_prefetch(list(units[start : position + ahead + 1]))

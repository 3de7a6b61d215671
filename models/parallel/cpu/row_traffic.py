"""FSDP2's weight and gradient traffic as direct messages, which travel while the CPU computes.

On a GPU, FSDP2 overlaps communication by using streams. A CPU has none, so there it would wait for every collective.
"""

from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..torch_internals import after_backward_pass, has_gradient_hooks
from .exchange import Transfer, start_gather, start_sum


class _Buffers:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class WeightGather(_Buffers):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> Transfer:
        return start_gather(output_tensor, input_tensor, group)


class GradientsUnderWay:
    """Sums that have not finished. The backward pass ends only when all have."""

    def __init__(self) -> None:
        self._transfers: deque[Transfer] = deque()

    def add(self, transfer: Transfer, limit: int) -> None:
        """Leaves at most `limit` unfinished, since each holds a unit's unreduced gradients in memory."""
        self._transfers.append(transfer)
        self._finish(leaving=limit)
        after_backward_pass(self._finish)

    def _finish(self, leaving: int = 0) -> None:
        while len(self._transfers) > leaving:
            self._transfers.popleft().wait()


class GradientMean(_Buffers):
    """Reduces one unit's gradients. With a `lag`, the result may arrive after FSDP2 has moved on."""

    def __init__(self, shards: Sequence[nn.Parameter], divisor: int, under_way: GradientsUnderWay, lag: int) -> None:
        self._shards, self._divisor, self._under_way, self._lag = shards, divisor, under_way, lag

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: object, async_op: bool = False
    ) -> None:
        transfer = start_sum(output_tensor, input_tensor, group, self._divisor)
        if self._lag and self._only_viewed(output_tensor):
            self._under_way.add(transfer, self._lag)
        else:
            transfer.wait()

    def _only_viewed(self, output: Tensor) -> bool:
        """Whether FSDP2 will make the gradients views of `output` and read nothing from it."""
        return all(
            shard.grad is None and shard.dtype == output.dtype and not has_gradient_hooks(shard)
            for shard in self._shards
            if shard.requires_grad
        )

"""FSDP2's all-gather and reduce-scatter as direct messages, which overlap with the CPU's computation.

On a GPU, FSDP2 overlaps communication by using streams. A CPU has none, so there it would wait for every collective.
"""

from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..torch_internals import after_backward_pass, has_gradient_hooks
from .exchange import Transfer, start_all_gather, start_reduce_scatter


class _Buffers:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class WeightAllGather(_Buffers):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> Transfer:
        return start_all_gather(output_tensor, input_tensor, group)


class PendingReductions:
    """Reduce-scatters that have not finished. The backward pass ends only when all have."""

    def __init__(self) -> None:
        self._transfers: deque[Transfer] = deque()

    def add(self, transfer: Transfer, limit: int) -> None:
        """Leaves at most `limit` unfinished, since each holds an FSDP group's unreduced gradients in memory."""
        self._transfers.append(transfer)
        self.finish(leaving=limit)
        after_backward_pass(self.finish)

    def finish(self, leaving: int = 0) -> None:
        """Waits for the oldest ones, until no more than `leaving` are left."""
        while len(self._transfers) > leaving:
            self._transfers.popleft().wait()


class GradientReduceScatter(_Buffers):
    """Averages one FSDP group's gradients. Unless `max_pending` is 0, they may arrive after FSDP2 has moved on."""

    def __init__(
        self, shards: Sequence[nn.Parameter], divisor: int, pending: PendingReductions, max_pending: int
    ) -> None:
        self._shards = shards
        self._divisor = divisor
        self._pending = pending
        self._max_pending = max_pending

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: object, async_op: bool = False
    ) -> None:
        transfer = start_reduce_scatter(output_tensor, input_tensor, group, self._divisor)
        if self._max_pending and self._only_viewed(output_tensor):
            self._pending.add(transfer, self._max_pending)
        else:
            # FSDP2 adds this to the gradients. If the group ran twice in this pass, those may still be arriving.
            self._pending.finish()
            transfer.wait()

    def _only_viewed(self, output: Tensor) -> bool:
        """Returns whether FSDP2 will make the gradients views of `output` and read nothing from it."""
        return all(
            shard.grad is None and shard.dtype == output.dtype and not has_gradient_hooks(shard)
            for shard in self._shards
            if shard.requires_grad
        )

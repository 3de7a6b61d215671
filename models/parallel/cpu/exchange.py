"""All-gather, reduce-scatter and all-to-all as direct messages between ranks, for gloo.

gloo's own reduce-scatter sends twice the bytes that it needs to, and its all-gather makes early ranks wait before
anything travels. Here every receive is posted first, so data flows as soon as each peer has it.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_ALL_GATHER_TAG = 1
_REDUCE_SCATTER_TAG = 2
_ALL_TO_ALL_TAG = 3


class Transfer(dist.Work):
    """Unfinished messages, and what to do once they have arrived. FSDP2 waits only for instances of `Work`."""

    def __init__(self, messages: list[dist.Work], finish: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._messages = messages
        self._finish = finish

    def wait(self, timeout: timedelta | None = None) -> bool:
        while self._messages:
            self._messages.pop().wait()
        if self._finish is not None:
            finish = self._finish
            self._finish = None
            finish()
        return True


class DirectGroup(dist.ProcessGroup):
    """The ranks of a gloo group, for functional collectives. Compiled code reaches it as it reaches NCCL."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self._group = group

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> Transfer:
        return start_all_gather(outputs[0], inputs[0], self._group)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> Transfer:
        return start_reduce_scatter(outputs[0], inputs[0], self._group)

    def all_to_all_single(  # type: ignore[override]
        self, output: Tensor, flat: Tensor, received: list[int], sent: list[int], *_: Any
    ) -> Transfer:
        outgoing = flat.split(sent)
        incoming = output.split(received)
        messages = _post(outgoing, incoming, self._group, _ALL_TO_ALL_TAG)
        incoming[self.rank()].copy_(outgoing[self.rank()])
        return Transfer(messages)

    def allreduce(self, *arguments: Any) -> dist.Work:  # type: ignore[override]
        return self._group.allreduce(*arguments)

    # Their names before torch 2.14.
    alltoall_base = all_to_all_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]


def start_all_gather(output: Tensor, shard: Tensor, group: dist.ProcessGroup) -> Transfer:
    """Starts to fill `output` with every rank's `shard`, in rank order. Both are contiguous."""
    shard = shard.view(-1)
    incoming = output.view(group.size(), -1).unbind()
    messages = _post([shard] * group.size(), incoming, group, _ALL_GATHER_TAG)
    if incoming[group.rank()].data_ptr() != shard.data_ptr():
        incoming[group.rank()].copy_(shard)
    return Transfer(messages)


def start_reduce_scatter(output: Tensor, partial_sum: Tensor, group: dist.ProcessGroup, divisor: int = 1) -> Transfer:
    """Starts to fill `output` with this rank's shard of the ranks' sum, over `divisor`. Both tensors are contiguous."""
    rank = group.rank()
    output = output.view(-1)
    outgoing = partial_sum.view(group.size(), -1).unbind()
    # The first peer's message arrives in `output` itself. This rank's entry receives nothing.
    first_peer = (rank + 1) % group.size()
    incoming = [output if peer in (rank, first_peer) else torch.empty_like(output) for peer in range(group.size())]

    def add_up() -> None:
        for peer, received in enumerate(incoming):
            if peer != first_peer:
                output.add_(outgoing[rank] if peer == rank else received)
        if divisor != 1:
            output.div_(divisor)

    return Transfer(_post(outgoing, incoming, group, _REDUCE_SCATTER_TAG), add_up)


def _post(
    outgoing: Sequence[Tensor], incoming: Sequence[Tensor], group: dist.ProcessGroup, tag: int
) -> list[dist.Work]:
    """Starts to send `outgoing[peer]` to each peer, and to receive `incoming[peer]` from it."""
    # Each rank starts with another peer, so that no link takes all the first messages.
    peers = [(group.rank() + offset) % group.size() for offset in range(1, group.size())]
    with torch.profiler.record_function("vit2d::exchange"):
        receives = [group.recv([incoming[peer]], peer, tag) for peer in peers if incoming[peer].numel()]
        sends = [group.send([outgoing[peer]], peer, tag) for peer in peers if outgoing[peer].numel()]
    return receives + sends

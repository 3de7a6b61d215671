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

_GATHER_TAG, _SUM_TAG, _SWAP_TAG = 1, 2, 3


class Transfer(dist.Work):
    """Messages under way. FSDP2 waits only for instances of `Work`."""

    def __init__(self, messages: list[dist.Work], finish: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._messages = messages
        self._finish = finish

    def wait(self, timeout: timedelta | None = None) -> bool:
        while self._messages:
            self._messages.pop().wait()
        if self._finish is not None:
            finish, self._finish = self._finish, None
            finish()
        return True


class DirectGroup(dist.ProcessGroup):
    """The ranks of a gloo group, for functional collectives. Compiled code reaches it as it reaches NCCL."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self._group = group

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> Transfer:
        return start_gather(outputs[0], inputs[0], self._group)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> Transfer:
        return start_sum(outputs[0], inputs[0], self._group)

    def all_to_all_single(  # type: ignore[override]
        self, output: Tensor, flat: Tensor, received: list[int], sent: list[int], *_: Any
    ) -> Transfer:
        outgoing, incoming = flat.split(sent), output.split(received)
        messages = _post(outgoing, incoming, self._group, _SWAP_TAG)
        incoming[self.rank()].copy_(outgoing[self.rank()])
        return Transfer(messages)

    def allreduce(self, *arguments: Any) -> dist.Work:  # type: ignore[override]
        return self._group.allreduce(*arguments)

    # Their names before torch 2.14.
    alltoall_base = all_to_all_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]


def start_gather(whole: Tensor, own: Tensor, group: dist.ProcessGroup) -> Transfer:
    """Fills `whole` with every rank's `own`, in rank order. Both are contiguous."""
    pieces, own = whole.view(group.size(), -1).unbind(), own.view(-1)
    messages = _post([own] * group.size(), pieces, group, _GATHER_TAG)
    if pieces[group.rank()].data_ptr() != own.data_ptr():
        pieces[group.rank()].copy_(own)
    return Transfer(messages)


def start_sum(total: Tensor, terms: Tensor, group: dist.ProcessGroup, divisor: int = 1) -> Transfer:
    """Sends each rank its piece of `terms`, and leaves in `total` the sum of this rank's. Both are contiguous."""
    rank, pieces, total = group.rank(), terms.view(group.size(), -1).unbind(), total.view(-1)
    own = pieces[rank]
    first_peer = (rank + 1) % group.size()
    incoming = [total if peer in (rank, first_peer) else torch.empty_like(total) for peer in range(group.size())]

    def add_up() -> None:
        for peer, piece in enumerate(incoming):
            if peer != first_peer:
                total.add_(own if peer == rank else piece)
        if divisor != 1:
            total.div_(divisor)

    return Transfer(_post(pieces, incoming, group, _SUM_TAG), add_up)


def _post(
    outgoing: Sequence[Tensor], incoming: Sequence[Tensor], group: dist.ProcessGroup, tag: int
) -> list[dist.Work]:
    # Each rank starts with another peer, so that no link takes all the first messages.
    peers = [(group.rank() + offset) % group.size() for offset in range(1, group.size())]
    with torch.profiler.record_function("vit2d::exchange"):
        receives = [group.recv([incoming[peer]], peer, tag) for peer in peers if incoming[peer].numel()]
        sends = [group.send([outgoing[peer]], peer, tag) for peer in peers if outgoing[peer].numel()]
    return receives + sends

"""All-gather and reduce-scatter as direct messages between ranks, for gloo.

gloo's own reduce-scatter sends twice the bytes that it needs to, and its all-gather makes early ranks wait before
anything travels. Here every receive is posted first, so data flows as soon as each peer has it.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

_GATHER_TAG, _SUM_TAG = 1, 2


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


def start_gather(pieces: Sequence[Tensor], group: dist.ProcessGroup) -> Transfer:
    """Fills each peer's entry of `pieces` and sends this rank's entry to all. All must be contiguous."""
    return Transfer(_post([pieces[group.rank()]] * group.size(), pieces, group, _GATHER_TAG))


def start_sum(total: Tensor, pieces: Sequence[Tensor], group: dist.ProcessGroup, divisor: int = 1) -> Transfer:
    """Sends `pieces[r]` to rank r, and leaves in the contiguous `total` the sum of the pieces meant for this rank."""
    rank = group.rank()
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
        sends = [group.send([outgoing[peer].contiguous()], peer, tag) for peer in peers if outgoing[peer].numel()]
    return receives + sends

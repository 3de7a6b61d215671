"""The `native` transport on CPU ranks: gloo's own collectives, less the one that can crash a rank.

gloo's two worker threads store the name of the collective that they have finished in one string, without a lock
(`ProcessGroupGloo::runLoop`). Short names need no allocation, but ALLGATHER_COALESCED does, and two of those that
finish together free it twice. A functional all-gather is that collective, so it is sent as a plain one.
"""

from typing import Any, cast

import torch.distributed as dist
from torch import Tensor

from .. import torch_internals
from ..transport import Transport


class NativeOnGloo(Transport):
    def __init__(self) -> None:
        self._groups: list[dist.ProcessGroup] = []

    def group_name(self, group: dist.ProcessGroup) -> str:
        if "gloo" not in dist.get_backend_config(group):
            return group.group_name
        name = f"uncoalesced-{group.group_name}"
        self._groups.append(torch_internals.registered_group(name, lambda: _UncoalescedGroup(group)))
        return name


class _UncoalescedGroup(dist.ProcessGroup):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self._group = cast(Any, group)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> dist.Work:
        pieces = outputs[0].view(self.size(), *inputs[0].shape).unbind()
        return self._group.allgather([list(pieces)], inputs)

    def reduce_scatter_single_coalesced(self, *arguments: Any) -> dist.Work:
        return self._group.reduce_scatter_tensor_coalesced(*arguments)

    def all_to_all_single(self, *arguments: Any) -> dist.Work:  # type: ignore[override]
        return self._group.alltoall_base(*arguments)

    def allreduce(self, *arguments: Any) -> dist.Work:  # type: ignore[override]
        return self._group.allreduce(*arguments)

    # Their names before torch 2.14.
    alltoall_base = all_to_all_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]

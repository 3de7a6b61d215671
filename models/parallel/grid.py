"""The grid, as users see it."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from .mesh import Mesh
from .options import ShardOptions
from .sharding import shard
from .world import DEFAULT_TIMEOUT

M = TypeVar("M", bound=nn.Module)


class Grid(Mesh):
    """Rows split the batch, columns split the hidden width, and each weight matrix is cut both ways.

    Processes beyond rows x cols form data-parallel replicas. `Grid()` without a launcher is one plain process.
    `device` is "auto", "cpu" or "cuda"; "meta" gives a one-process grid whose models have shapes and no values.
    A rank that waits longer than `timeout` seconds for a peer raises an error.
    `transport` is "native", which is all that a GPU job does, on any device; "direct", for CPUs; or "auto".
    With `token_split`, that many neighbouring rows get the same samples, and split their tokens.
    """

    def __init__(
        self,
        rows: int = 1,
        cols: int = 1,
        *,
        device: str = "auto",
        timeout: float = DEFAULT_TIMEOUT,
        transport: str = "auto",
        token_split: int = 1,
    ) -> None:
        super().__init__(rows, cols, device, timeout, transport, token_split)

    def split(self, batch: Tensor) -> Tensor:
        """This row's samples of a global batch, on this rank's device."""
        return self.batch_axis.part(batch, dim=0).to(self.device, non_blocking=self.device.type == "cuda")

    def gather(self, share: Tensor) -> Tensor:
        """The opposite of `split`: all rows' samples in order, on every rank. Shares may be unequal.

        It is differentiable. If every rank computes the same loss from the result, the gradient is that loss's.
        """
        self.require_whole_batch()
        if self.batch_axis.size == 1:
            return share
        if share.dtype == torch.int16:  # as masks are; neither gloo nor NCCL has this type
            return self.gather(share.int()).short()
        lengths = self.world.collect(len(share))[:: self.ranks_per_batch_shard]
        longest = max(lengths)
        whole = torch.cat([share, share.new_zeros(longest - len(share), *share.shape[1:])])
        for axis in (self.row_axis, self.replica_axis):
            whole = axis.all_gather(whole, axis.size * len(whole), dim=0)
        if self.token_split > 1:
            whole = whole.unflatten(0, (len(lengths), self.token_split, longest))[:, self.token_axis.index].flatten(
                0, 1
            )
        if min(lengths) == longest:
            return whole
        return torch.cat([padded[:length] for padded, length in zip(whole.split(longest), lengths, strict=True)])

    def shard(
        self,
        module: M,
        *,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        precision: str = "fp32",
        memory: str = "fast",
        offload: bool = False,
        bf16_weights: Sequence[str] = (),
        overlap: int | str = "auto",
    ) -> M:
        """Spreads `module` over the grid, in place, and gives its partitioned layers their initial weights.

        Parts that are already spread are left as they are. Ordinary torch modules keep rank 0's weights and buffers;
        their weights are split by rows and repeated in every column. The options are those of `create_model`.
        """
        shard(self, module, ShardOptions(seed, dtype, precision, memory, offload, tuple(bf16_weights), overlap))
        return module

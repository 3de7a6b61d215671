"""`Grid`: the public way to shard a model, split a batch, and gather or reduce over it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..errors import InputError
from .fsdp import ShardOptions
from .mesh import Mesh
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
        """Returns this row's samples of a global batch, on this rank's device."""
        if self.mean_loss_check is not None and torch.is_grad_enabled():
            is_unequal = len(batch) % self.batch_axis.size > 0
            self.mean_loss_check.unequal_shares = self.shares_of(len(batch)) if is_unequal else None
        return self.batch_axis.part(batch, dim=0).to(self.device, non_blocking=self.device.type == "cuda")

    def gather(self, share: Tensor, *, total: int | None = None, uneven: bool = False) -> Tensor:
        """Returns all rows' samples in order, on every rank. It undoes `split`, and shares may be unequal.

        Forward: all-gather. Backward: reduce-scatter. A loss that every rank computes from the result counts once.

        The host waits for the other hosts' lengths unless it knows them: from `total`, the length of the batch that
        `split` cut, or in a Task from the micro-batch. Pass `uneven=True` if `share` does not have one entry per
        sample, as after a masked selection.
        """
        self.require_whole_batch()
        _require_batch_dimension(share, "gather")
        if total is not None:
            lengths = self._lengths_of_split(len(share), total)
        elif uneven or self.shares is None:
            lengths = self._start_length_exchange(len(share))()
        else:
            lengths = self._lengths_in_micro_batch(len(share), list(self.shares))
        return self._all_gather_batch(share, lengths)

    def sum(self, share: Tensor) -> Tensor:
        """Returns the sum over dimension 0 of the global batch, on every rank, in float32 at least or in int64.

        Forward: all-reduce. Backward: all-reduce. A loss that every rank computes from the result counts once.
        """
        self.require_whole_batch()
        _require_batch_dimension(share, "sum")
        dtype = torch.promote_types(share.dtype, torch.float32) if share.is_floating_point() else None
        return self._all_reduce_batch(share.sum(0, dtype=dtype))

    def mean(self, share: Tensor) -> Tensor:
        """Returns the mean over dimension 0 of the global batch, on every rank, in float32 at least.

        Its gradient is as for `sum`. The shares may have any lengths, and the host never waits for them.
        """
        self.require_whole_batch()
        _require_batch_dimension(share, "mean")
        own_sum = share.sum(0, dtype=torch.promote_types(share.dtype, torch.float32))
        own_count = own_sum.new_full((1,), len(share))
        totals = self._all_reduce_batch(torch.cat([own_sum.flatten(), own_count]))
        return totals[:-1].view(own_sum.shape) / totals[-1].detach()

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
        """Shards `module` over the grid, in place, and gives its partitioned layers their initial weights.

        Submodules that are already sharded stay as they are. Ordinary torch modules keep rank 0's weights and buffers;
        their weights are sharded over rows and repeated in every column. The options are those of `create_model`.
        """
        shard(self, module, ShardOptions(seed, dtype, precision, memory, offload, tuple(bf16_weights), overlap))
        return module

    def _lengths_of_split(self, length: int, total: int) -> list[int]:
        """Returns the length of each share of a batch of `total` samples. This rank's must be `length`."""
        lengths = self.shares_of(total)
        if length != lengths[self.batch_axis.index]:
            raise InputError(
                f"grid.gather got total={total}, of which grid.split gives this row {lengths[self.batch_axis.index]}, "
                f"but a share of length {length}. Leave out total for a tensor that grid.split did not cut."
            )
        return lengths

    def _start_length_exchange(self, length: int) -> Callable[[], list[int]]:
        """Posts this share's length between the hosts. Returns a function that waits for the length of each share."""
        if self.batch_axis.size == 1:
            return lambda: [length]
        wait_for_lengths = self.world.start_collect(length)
        return lambda: wait_for_lengths()[:: self.ranks_per_batch_shard]

    def _lengths_in_micro_batch(self, length: int, samples: list[int]) -> list[int]:
        """Returns the length of each share, without waiting if this one has an entry for each of its `samples`.

        Every rank posts its length, since it cannot know whether another needs it. A rank without samples always
        waits: its empty tensor does not show whether the others have one entry per sample or several.
        """
        wait_for_lengths = self._start_length_exchange(length)
        if length == samples[self.batch_axis.index] and (length > 0 or self.world.is_simulated):
            return samples
        lengths = wait_for_lengths()
        some_did_not_wait = any(found == expected > 0 for found, expected in zip(lengths, samples, strict=True))
        if lengths != samples and some_did_not_wait and self.world.has_peers:
            raise InputError(
                f"grid.gather got shares of lengths {lengths} from rows that have {samples} samples. "
                "Pass uneven=True to gather a tensor that does not have one entry per sample."
            )
        return lengths

    def _all_gather_batch(self, share: Tensor, lengths: list[int]) -> Tensor:
        if self.batch_axis.size == 1:
            return share
        if share.dtype == torch.int16:  # as masks are; neither gloo nor NCCL has this type
            return self._all_gather_batch(share.int(), lengths).short()
        longest = max(lengths)
        padding = share.new_zeros(longest - len(share), *share.shape[1:])
        gathered = torch.cat([share, padding])
        for axis in (self.row_axis, self.replica_axis):
            gathered = axis.all_gather(gathered, axis.size * len(gathered), dim=0)
        # [shares, rows that split a share's tokens, longest, ...]
        gathered = gathered.unflatten(0, (len(lengths), self.token_split, longest))
        shares = gathered[:, self.token_axis.index]
        if min(lengths) == longest:
            return shares.flatten(0, 1)
        return torch.cat([padded[:length] for padded, length in zip(shares.unbind(), lengths, strict=True)])

    def _all_reduce_batch(self, partial: Tensor) -> Tensor:
        if self.batch_axis.size == 1:
            return partial
        # Rows that split their tokens have the same samples, so each adds to an entry of its own.
        entries = [torch.zeros_like(partial)] * self.token_split
        entries[self.token_axis.index] = partial
        totals = torch.stack(entries)
        for axis in (self.row_axis, self.replica_axis):
            totals = axis.all_reduce(totals)
        return totals[self.token_axis.index]


def _require_batch_dimension(share: Tensor, method: str) -> None:
    if share.ndim == 0:
        raise InputError(
            f"grid.{method} works along dimension 0, and got a scalar. "
            "Give it one value per sample, such as a loss with reduction='none'."
        )

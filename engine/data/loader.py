"""The data loader of one grid row. Each column decodes a part of the row's samples, and they all-gather the rest.

Under sequence parallelism several rows have the same samples. Each decodes them, which is cheaper than sending them.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ...models.errors import InputError
from ...models.parallel import Grid, host_generators_restored, reseed_host
from ..config import DataConfig
from .batch import Batch
from .cores import cores_of_this_rank
from .decode.files import DamagedSample
from .device_policy import Operation
from .device_transform import DeviceTransform, Targets
from .order import Order
from .packing import Segment, pack, unpack
from .storage_check import KnownGoodSamples
from .workers import Workers, default_workers, samples_per_item

_VALID = "is a valid sample"
# Workers get this much of the collectives' timeout for a batch. After all of it, the waiting ranks could not save.
_SHARE_OF_THE_TIMEOUT = 0.7


@dataclass
class _Chunk:
    """What a worker delivers: a column's samples of one step, or some of them if they are many bytes."""

    inputs: Tensor
    packed: Tensor  # the targets and the validity, so that they take one copy and one collective
    segments: list[Segment]
    drawn: dict[str, Tensor]
    operations: list[list[Operation]]  # of the auto-augment policy, for each sample
    damaged: list[str]

    def pin_memory(self) -> "_Chunk":
        drawn = {name: tensor.pin_memory() for name, tensor in self.drawn.items()}
        return replace(self, inputs=self.inputs.pin_memory(), packed=self.packed.pin_memory(), drawn=drawn)


@dataclass
class _Fetched:
    """A step's chunks, or the error that came in their place, and the ranks' vote on whether any had one."""

    chunks: list[_Chunk]
    error: Exception | None
    any_rank_failed: Callable[[], bool]


@dataclass
class Loader(Dataset[_Chunk | InputError]):
    """Gives this row's batch for any step. It is also the Dataset of chunks that its workers read.

    `read` gives the input and targets of a sample by its index. `blank` stands in for a damaged sample, and shows what
    all samples must look like.
    """

    read: Callable[[int], tuple[Tensor, Targets]]
    blank: tuple[Tensor, Targets]
    order: Order
    grid: Grid
    data: DataConfig
    device_transform: DeviceTransform
    training: bool = False
    seed: int = 0
    _persistent_workers: Workers | None = None
    _known_good: KnownGoodSamples | None = None

    def __post_init__(self) -> None:
        blank_input, blank_targets = self.blank
        sample_bytes = blank_input.nbytes + sum(target.nbytes for target in blank_targets.values())
        if self.data.workers is not None:
            self.workers = self.data.workers
        elif self.grid.transport.runs_ahead:
            self.workers = default_workers(cores_of_this_rank(self.grid.world), sample_bytes)
        else:
            self.workers = 0
        most_samples = self.grid.column_axis.longest(self.grid.batch_axis.longest(self.order.batch_size))
        self._chunks_per_step = math.ceil(most_samples / samples_per_item(self.workers, sample_bytes))

    @contextmanager
    def workers_kept(self, steps: int, is_stopping: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Keeps one set of workers for all calls of `between` within, each of up to `steps`.

        They start when first needed, and get little time to answer once the job `is_stopping`.
        """
        with closing(self._new_workers(steps, is_stopping)) as self._persistent_workers:
            try:
                yield
            finally:
                self._persistent_workers = None

    def enable_storage_check(self) -> None:
        """From now on, `data.skip_damaged` covers a corrupt file, and not storage that has gone away."""
        if self.data.skip_damaged:
            self._known_good = KnownGoodSamples.among(self.read, self.order.size, required=self.training)

    def between(self, first_step: int, last_step: int) -> Iterator[Batch]:
        """Yields the batches of these steps, both included.

        If any rank cannot load a step, all raise before that step, and so are free to save. They vote on each step one
        step ahead, so that none waits for the vote.
        """
        steps = range(first_step, last_step + 1)
        if not steps:
            return
        kept = self._persistent_workers
        owned = nullcontext(kept) if kept else closing(self._new_workers(len(steps)))
        items = range(first_step * self._chunks_per_step, (last_step + 1) * self._chunks_per_step)
        with owned as workers, closing(workers.fetch(items)) as arriving:
            asked_at = time.perf_counter()
            following = self._fetch(arriving)
            for step in steps:
                fetched = following
                if fetched.any_rank_failed():
                    self.grid.world.raise_together(fetched.error)
                if step < last_step:
                    following = self._fetch(arriving)
                yield self._on_device(step, fetched.chunks, time.perf_counter() - asked_at)
                asked_at = time.perf_counter()

    def one_epoch(self) -> Iterator[Batch]:
        return self.between(1, self.order.steps_per_epoch)

    def __getitem__(self, item: int) -> _Chunk | InputError:
        """Returns a chunk, or the user's mistake. Raised in a worker, that would reach the user within a traceback."""
        step, number = divmod(item, self._chunks_per_step)
        try:
            with host_generators_restored():
                return self._read_chunk(step, number)
        except InputError as error:
            return InputError(str(error))

    def _new_workers(self, steps: int, is_stopping: Callable[[], bool] = lambda: False) -> Workers:
        patience = _SHARE_OF_THE_TIMEOUT * self.grid.world.timeout.total_seconds()
        count = min(self.workers, steps * self._chunks_per_step)
        return Workers(self, count, self.grid.device.type == "cuda", patience, is_stopping)

    def _fetch(self, arriving: Iterator[_Chunk | InputError]) -> _Fetched:
        chunks = []
        failure = None
        try:
            for chunk in islice(arriving, self._chunks_per_step):
                if isinstance(chunk, InputError):
                    raise chunk
                chunks.append(chunk)
        except Exception as error:
            failure = error
        return _Fetched(chunks, failure, self.grid.world.start_vote(failure is not None))

    def _positions(self, step: int) -> tuple[range, range]:
        """Returns the row's positions in the global batch, and those that it decodes: also the partners in a mix."""
        size = self.order.batch_length(step)
        share = self.grid.batch_axis.span(size)
        if not self.device_transform.mixes or not share:
            return share, share
        return share, range(share.start // 2 * 2, min(size, share.stop + share.stop % 2))

    def _on_device(self, step: int, chunks: list[_Chunk], waited: float) -> Batch:
        share, decoded = self._positions(step)
        inputs = self._copied([chunk.inputs for chunk in chunks])
        if self.device_transform.policy is not None:
            self.device_transform.policy.apply_(inputs, [drawn for chunk in chunks for drawn in chunk.operations])
        packed = self._copied([chunk.packed for chunk in chunks])
        columns = self.grid.column_axis
        inputs = columns.all_gather(inputs, len(decoded), dim=0)
        targets = unpack(columns.all_gather(packed, len(decoded), dim=0), chunks[0].segments)
        valid = targets.pop(_VALID)
        drawn = {name: tensor.to(self.grid.device, non_blocking=True) for name, tensor in chunks[0].drawn.items()}
        inputs, targets = self.device_transform(inputs, targets, valid, drawn, decoded.start)

        own = slice(share.start - decoded.start, share.stop - decoded.start)
        size = self.order.batch_length(step)
        rows = self.grid.batch_axis
        return Batch(
            inputs=inputs[own],
            targets={name: target[own] for name, target in targets.items()},
            valid=valid[own],
            training=self.training,
            step=step,
            first_sample=share.start,
            global_size=size,
            damaged=[damage for chunk in chunks for damage in chunk.damaged],
            waited=waited,
            shares=_shares(size, rows.size),
            samples_before=0 if self.training else (step - 1) * self.order.batch_size,
        )

    def _copied(self, chunks: list[Tensor]) -> Tensor:
        """Returns this column's chunks on the device, joined."""
        copies = [chunk.to(self.grid.device, non_blocking=True) for chunk in chunks]
        return copies[0] if len(copies) == 1 else torch.cat(copies)

    def _read_chunk(self, step: int, number: int) -> _Chunk:
        batch = self.order.batch(step)
        share, decoded = self._positions(step)
        column_part = self.grid.column_axis.span(len(decoded))
        length = math.ceil(len(column_part) / self._chunks_per_step)
        positions = decoded[column_part.start : column_part.stop][number * length : (number + 1) * length]

        blank_input, blank_targets = self.blank
        no_erasing = {name: torch.zeros_like(drawn) for name, drawn in self.device_transform.draw_for_sample().items()}
        blank_targets = blank_targets | no_erasing
        inputs = blank_input.new_zeros(len(positions), *blank_input.shape)
        each_targets = [blank_targets] * len(positions)
        valid = torch.zeros(len(positions), dtype=torch.bool)
        policy = self.device_transform.policy
        operations: list[list[Operation]] = [[] for _ in positions]
        damaged = []
        for row, position in enumerate(positions):
            try:
                inputs[row], targets = self._sample_tried_twice(step, *batch[position])
            except DamagedSample as error:
                if not self.data.skip_damaged:
                    raise error.refusal() from None
                if position in share and self.grid.token_axis.index == 0:
                    damaged.append(str(error))
            else:
                if policy is not None:
                    operations[row] = policy.draw()
                each_targets[row] = targets | self.device_transform.draw_for_sample()
                valid[row] = True

        stacked = {name: _stack([one[name] for one in each_targets], blank) for name, blank in blank_targets.items()}
        packed, segments = pack(stacked | {_VALID: valid})
        drawn = self.device_transform.draw_for_step(step, decoded) if number == 0 else {}
        return _Chunk(inputs, packed, segments, drawn, operations, damaged)

    def _sample_tried_twice(self, step: int, index: int, repeat: int) -> tuple[Tensor, Targets]:
        """Reads a sample, and once more if that fails, since a read error may pass."""
        try:
            return self._sample(step, index, repeat)
        except DamagedSample:
            if self._known_good is not None:
                self._known_good.require_present()
        return self._sample(step, index, repeat)

    def _sample(self, step: int, index: int, repeat: int) -> tuple[Tensor, Targets]:
        reseed_host(self.seed, "sample", self.order.epoch(step), index, repeat)
        inputs, targets = self.read(index)
        blank_input, blank_targets = self.blank
        if inputs.dtype != blank_input.dtype:
            raise InputError(f"sample {index} of the Dataset is a float tensor and others are not. Make them alike.")
        if inputs.shape != blank_input.shape:
            raise InputError(
                f"all samples' images must be alike, and sample {index} has the shape {list(inputs.shape)} "
                f"where {list(blank_input.shape)} was expected"
            )
        if _forms(targets) != _forms(blank_targets):
            raise InputError(
                f"all samples' targets must be alike, and sample {index} has {_forms(targets)} "
                f"where {_forms(blank_targets)} was expected"
            )
        return inputs, targets


def _shares(samples: int, rows: int) -> tuple[int, ...]:
    """Returns each row's number of samples, as `Axis.span` cuts them, without a Python loop over many rows."""
    longest = math.ceil(samples / rows)
    full, rest = divmod(samples, longest)
    return ((longest,) * full + (rest,) + (0,) * rows)[:rows]


def _stack(rows: list[Tensor], blank: Tensor) -> Tensor:
    return torch.stack(rows) if rows else blank.new_zeros(0, *blank.shape)


def _forms(targets: Targets) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    return {name: (target.dtype, tuple(target.shape)) for name, target in targets.items()}

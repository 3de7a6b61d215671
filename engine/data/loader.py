"""Batches for one grid row. Each column decodes a part of the row's samples, and the row puts them together.

Rows that split the same samples' tokens each decode them, which is cheaper than sending images of that size.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ...models.errors import InputError
from ...models.parallel import Grid, host_generators_restored, reseed_host
from ..config import DataConfig
from .cores import cores_of_this_rank
from .decode.files import DamagedSample
from .device_transform import DeviceTransform, Targets
from .order import Order
from .packing import Field, pack, unpack
from .storage_check import KnownGoodSamples
from .workers import Workers, default_workers, samples_per_item

_VALID = "is a valid sample"
_SHARE_OF_THE_TIMEOUT = 0.7  # that workers get for a batch. After the whole, the waiting ranks could no longer save.


@dataclass(frozen=True)
class Batch:
    """This row's samples of a step, on the device. There may be none."""

    inputs: Tensor  # [samples, channels, height, width]
    targets: Targets  # each [samples, ...]
    valid: Tensor  # [samples]; False for a damaged file, which has blank inputs and targets
    training: bool
    step: int
    first_sample: int  # its position in the global batch
    global_size: int
    damaged: list[str] = field(default_factory=list)  # what this rank found
    waited: float = 0  # seconds for which the loader held up this step

    def parts(self, count: int) -> Iterator["Batch"]:
        start = 0
        for inputs in self.inputs.tensor_split(count):
            rows = slice(start, start + len(inputs))
            targets = {name: target[rows] for name, target in self.targets.items()}
            yield replace(
                self, inputs=inputs, targets=targets, valid=self.valid[rows], first_sample=self.first_sample + start
            )
            start = rows.stop


@dataclass
class _Piece:
    """What a worker delivers: a column's samples of one step, or some of them if they are many bytes."""

    inputs: Tensor
    packed: Tensor  # the targets and the validity, so that they take one copy and one collective
    fields: list[Field]
    drawn: dict[str, Tensor]
    damaged: list[str]

    def pin_memory(self) -> "_Piece":
        drawn = {name: tensor.pin_memory() for name, tensor in self.drawn.items()}
        return replace(self, inputs=self.inputs.pin_memory(), packed=self.packed.pin_memory(), drawn=drawn)


@dataclass
class Loader(Dataset[_Piece | InputError]):
    """`read` gives the input and targets of a sample by its index. `blank` stands in for a damaged one."""

    read: Callable[[int], tuple[Tensor, Targets]]
    blank: tuple[Tensor, Targets]
    order: Order
    grid: Grid
    data: DataConfig
    finishing: DeviceTransform
    training: bool = False
    seed: int = 0
    _kept: Workers | None = None
    _witnesses: KnownGoodSamples | None = None

    def __post_init__(self) -> None:
        sample_bytes = self.blank[0].nbytes + sum(target.nbytes for target in self.blank[1].values())
        if self.data.workers is not None:
            self.workers = self.data.workers
        elif self.grid.transport.runs_ahead:
            self.workers = default_workers(cores_of_this_rank(self.grid.world), sample_bytes)
        else:
            self.workers = 0
        most_samples = self.grid.column_axis.longest(self.grid.batch_axis.longest(self.order.batch_size))
        self._pieces_per_step = math.ceil(most_samples / samples_per_item(self.workers, sample_bytes))

    @contextmanager
    def workers_kept(self, steps: int, hurried: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """For fetches of up to `steps`. They start when first needed, and get little time once the job is `hurried`."""
        with closing(self._new_workers(steps, hurried)) as self._kept:
            try:
                yield
            finally:
                self._kept = None

    def enable_storage_check(self) -> None:
        """From now on, `data.skip_damaged` does not cover data that has gone away."""
        if self.data.skip_damaged:
            self._witnesses = KnownGoodSamples.among(self.read, self.order.size, required=self.training)

    def between(self, first_step: int, last_step: int) -> Iterator[Batch]:
        """If any rank cannot load a step, all raise before that step, and so are free to save.

        They vote on each step a step ahead, so that none waits for the vote.
        """
        steps, world = range(first_step, last_step + 1), self.grid.world
        if not steps:
            return
        owned = nullcontext(self._kept) if self._kept else closing(self._new_workers(len(steps)))
        items = range(first_step * self._pieces_per_step, (last_step + 1) * self._pieces_per_step)
        with owned as workers, closing(workers.fetch(items)) as arriving:

            def fetched() -> tuple[list[_Piece], Exception | None, Callable[[], bool]]:
                pieces = []
                failure = None
                try:
                    for piece in islice(arriving, self._pieces_per_step):
                        if isinstance(piece, InputError):
                            raise piece
                        pieces.append(piece)
                except Exception as error:
                    failure = error
                return pieces, failure, world.start_vote(failure is not None)

            asked = time.perf_counter()
            following = fetched()
            for step in steps:
                pieces, failure, any_failed = following
                if any_failed():
                    world.raise_together(failure)
                if step < last_step:
                    following = fetched()
                yield self._on_device(step, pieces, time.perf_counter() - asked)
                asked = time.perf_counter()

    def one_epoch(self) -> Iterator[Batch]:
        return self.between(1, self.order.steps_per_epoch)

    def __getitem__(self, item: int) -> _Piece | InputError:
        """A complaint is returned. Raised in a loader's worker, it would reach the user wrapped in a traceback."""
        try:
            with host_generators_restored():
                return self._piece(*divmod(item, self._pieces_per_step))
        except InputError as error:
            return InputError(str(error))

    def _new_workers(self, steps: int, hurried: Callable[[], bool] = lambda: False) -> Workers:
        patience = _SHARE_OF_THE_TIMEOUT * self.grid.world.timeout.total_seconds()
        count = min(self.workers, steps * self._pieces_per_step)
        return Workers(self, count, self.grid.device.type == "cuda", patience, hurried)

    def _spans(self, step: int) -> tuple[range, range]:
        """The row's positions in the global batch; and those that it decodes, with the partners at its edges."""
        size = self.order.batch_length(step)
        share = self.grid.batch_axis.span(size)
        if not self.finishing.mixes or not share:
            return share, share
        return share, range(share.start // 2 * 2, min(size, share.stop + share.stop % 2))

    def _on_device(self, step: int, pieces: list[_Piece], waited: float) -> Batch:
        share, decoded = self._spans(step)
        inputs = self._gathered([piece.inputs for piece in pieces], len(decoded))
        targets = unpack(self._gathered([piece.packed for piece in pieces], len(decoded)), pieces[0].fields)
        valid = targets.pop(_VALID)
        drawn = {name: tensor.to(self.grid.device, non_blocking=True) for name, tensor in pieces[0].drawn.items()}
        inputs, targets = self.finishing.finish(inputs, targets, valid, drawn, decoded.start)
        own = slice(share.start - decoded.start, share.stop - decoded.start)
        targets = {name: target[own] for name, target in targets.items()}
        size = self.order.batch_length(step)
        damaged = [damage for piece in pieces for damage in piece.damaged]
        return Batch(inputs[own], targets, valid[own], self.training, step, share.start, size, damaged, waited)

    def _gathered(self, pieces: list[Tensor], samples: int) -> Tensor:
        """Copies this column's pieces to the device, and all-gathers the row's samples."""
        copies = [piece.to(self.grid.device, non_blocking=True) for piece in pieces]
        return self.grid.column_axis.all_gather(copies[0] if len(copies) == 1 else torch.cat(copies), samples, dim=0)

    def _piece(self, step: int, number: int) -> _Piece:
        batch, (share, decoded) = self.order.batch(step), self._spans(step)
        part = self.grid.column_axis.span(len(decoded))
        length = math.ceil(len(part) / self._pieces_per_step)
        positions = decoded[part.start : part.stop][number * length : (number + 1) * length]
        blank_input = self.blank[0]
        blank_targets = self.blank[1] | {
            name: torch.zeros_like(t) for name, t in self.finishing.draw_for_sample().items()
        }
        inputs, each = blank_input.new_zeros(len(positions), *blank_input.shape), [blank_targets] * len(positions)
        is_read, damaged = [False] * len(positions), []
        for row, position in enumerate(positions):
            try:
                inputs[row], targets = self._sample_tried_twice(step, *batch[position])
            except DamagedSample as error:
                if not self.data.skip_damaged:
                    raise error.refusal() from None
                if position in share and self.grid.token_axis.index == 0:
                    damaged.append(str(error))
            else:
                each[row], is_read[row] = targets | self.finishing.draw_for_sample(), True
        targets = {name: _stacked([one[name] for one in each], blank) for name, blank in blank_targets.items()}
        packed, fields = pack(targets | {_VALID: torch.tensor(is_read, dtype=torch.bool)})
        drawn = self.finishing.draw_for_step(step, decoded) if number == 0 else {}
        return _Piece(inputs, packed, fields, drawn, damaged)

    def _sample_tried_twice(self, step: int, index: int, repeat: int) -> tuple[Tensor, Targets]:
        """A read error may pass."""
        try:
            return self._sample(step, index, repeat)
        except DamagedSample:
            if self._witnesses is not None:
                self._witnesses.require_present()
        return self._sample(step, index, repeat)

    def _sample(self, step: int, index: int, repeat: int) -> tuple[Tensor, Targets]:
        reseed_host(self.seed, "sample", self.order.epoch(step), index, repeat)
        inputs, targets = self.read(index)
        if inputs.dtype != self.blank[0].dtype:
            raise InputError(f"sample {index} of the Dataset is a float tensor and others are not. Make them alike.")
        if _forms(targets) != _forms(self.blank[1]):
            raise InputError(
                f"all samples' targets must be alike, and sample {index} has {_forms(targets)} "
                f"where {_forms(self.blank[1])} was expected"
            )
        return inputs, targets


def _stacked(rows: list[Tensor], blank: Tensor) -> Tensor:
    return torch.stack(rows) if rows else blank.new_zeros(0, *blank.shape)


def _forms(targets: Targets) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    return {name: (target.dtype, tuple(target.shape)) for name, target in targets.items()}

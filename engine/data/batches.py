"""Batches for one grid row. Each column decodes a part of the row's samples, and the row puts them together.

Rows that split the same samples' tokens each decode them, which is cheaper than sending images of that size.
"""

import os
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ...models.errors import InputError
from ...models.parallel import Grid, host_generators_restored, reseed_host
from ..config import DataConfig
from .images import DamagedSample
from .order import Order
from .packing import Field, pack, unpack

Targets = dict[str, Tensor]
# Blends samples 2k and 2k+1 of (step, inputs, targets, valid) in place, and gives their new targets.
Mix = Callable[[int, Tensor, Targets, Tensor], Targets]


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
class _Part:
    inputs: Tensor
    packed: Tensor  # the targets and the validity, so that they take one copy and one collective
    fields: list[Field]
    damaged: list[str]

    def pin_memory(self) -> "_Part":
        return replace(self, inputs=self.inputs.pin_memory(), packed=self.packed.pin_memory())


@dataclass
class Batches(Dataset[_Part | str]):
    """`read` gives the input and targets of a sample by its index. `blank` stands in for a damaged one."""

    read: Callable[[int], tuple[Tensor, Targets]]
    blank: tuple[Tensor, Targets]
    order: Order
    grid: Grid
    data: DataConfig
    training: bool = False
    seed: int = 0
    mix: Mix | None = None

    def between(self, first_step: int, last_step: int) -> Iterator[Batch]:
        steps, device = range(first_step, last_step + 1), self.grid.device
        workers = self._workers()
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=_leave_signals_to_the_trainer,
            multiprocessing_context="fork" if workers else None,  # a user's Dataset need not be picklable
        )
        for step, part in zip(steps, loader, strict=True):
            if isinstance(part, str):
                raise InputError(part)
            size = self.order.batch_length(step)
            share = self.grid.batch_axis.span(size)
            inputs, packed = (
                self.grid.column_axis.gather(tensor.to(device, non_blocking=True), len(share), dim=0)
                for tensor in (part.inputs, part.packed)
            )
            targets = unpack(packed, part.fields)
            valid = targets.pop(_VALID)
            yield Batch(inputs, targets, valid, self.training, step, share.start, size, part.damaged)

    def one_epoch(self) -> Iterator[Batch]:
        return self.between(1, self.order.steps_per_epoch)

    def __getitem__(self, step: int) -> _Part | str:
        """A complaint is returned. Raised in a loader's worker, it would reach the user wrapped in a traceback."""
        try:
            with host_generators_restored():
                return self._part(step)
        except InputError as error:
            return str(error)

    def _part(self, step: int) -> _Part:
        batch = self.order.batch(step)
        share = self.grid.batch_axis.span(len(batch))
        part = self.grid.column_axis.span(len(share))
        own = needed = share[part.start : part.stop]
        if self.mix is not None and own:
            # Positions 2k and 2k+1 of the global batch are partners, so at most two come from another rank's part.
            needed = range(own.start // 2 * 2, own.stop + own.stop % 2)
        blank_input, blank_targets = self.blank
        inputs, each = blank_input.new_zeros(len(needed), *blank_input.shape), [blank_targets] * len(needed)
        is_read, damaged = [False] * len(needed), []
        for row, position in enumerate(range(needed.start, min(needed.stop, len(batch)))):
            try:
                inputs[row], each[row] = self._sample(step, *batch[position])
            except DamagedSample as error:
                if not self.data.skip_damaged:
                    raise error.refusal() from None
                if position in own and self.grid.token_axis.index == 0:
                    damaged.append(str(error))
            else:
                is_read[row] = True
        valid = torch.tensor(is_read, dtype=torch.bool)
        targets = {name: _stacked([one[name] for one in each], blank) for name, blank in blank_targets.items()}
        if self.mix is not None:
            targets = self.mix(step, inputs, targets, valid)
        kept = slice(own.start - needed.start, own.stop - needed.start)
        packed, fields = pack(targets | {_VALID: valid})
        return _Part(inputs[kept], packed[kept], fields, damaged)

    def _sample(self, step: int, index: int, repeat: int) -> tuple[Tensor, Targets]:
        reseed_host(self.seed, "sample", self.order.epoch(step), index, repeat)
        inputs, targets = self.read(index)
        if _forms(targets) != _forms(self.blank[1]):
            raise InputError(
                f"all samples' targets must be alike, and sample {index} has {_forms(targets)} "
                f"where {_forms(self.blank[1])} was expected"
            )
        return inputs, targets

    def _workers(self) -> int:
        if self.data.workers is not None:
            return self.data.workers
        if not self.grid.transport.runs_ahead:
            return 0
        return min(8, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


_VALID = "is a valid sample"


def _stacked(rows: list[Tensor], blank: Tensor) -> Tensor:
    return torch.stack(rows) if rows else blank.new_zeros(0, *blank.shape)


def _forms(targets: Targets) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    return {name: (target.dtype, tuple(target.shape)) for name, target in targets.items()}


def _leave_signals_to_the_trainer(worker: int) -> None:
    """The whole process group is signalled, and the trainer still needs its batch to finish the step and save."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

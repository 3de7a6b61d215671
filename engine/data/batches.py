"""Batches for one grid row. Each column decodes a part of the row's samples, and the row puts them together."""

import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from timm.data import Mixup
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ...models.architecture import Architecture
from ...models.errors import InputError
from ...models.parallel import Grid, host_generators_restored, reseed_host
from ..config.schema import AugmentConfig, DataConfig
from .images import DamagedSample
from .order import Order
from .splits import Samples
from .transforms import Transform

SKIPPED = -1


@dataclass(frozen=True)
class Batch:
    step: int
    images: Tensor
    labels: Tensor  # SKIPPED for a damaged sample
    partner_labels: Tensor
    own_weight: Tensor  # of `labels` against `partner_labels`; 1 without mixing
    first_sample: int
    global_size: int
    damaged: list[str]  # what this rank found


@dataclass
class _Part:
    images: Tensor
    targets: Tensor  # [samples, (label, partner's label, own weight)]
    damaged: list[str]
    complaint: str | None = None

    def pin_memory(self) -> "_Part":
        return _Part(self.images.pin_memory(), self.targets.pin_memory(), self.damaged, self.complaint)


@dataclass
class Batches(Dataset[_Part]):
    samples: Samples
    order: Order
    transform: Transform
    grid: Grid
    model: Architecture
    data: DataConfig
    classes: int
    seed: int = 0
    augment: AugmentConfig | None = None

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
            if part.complaint is not None:
                raise InputError(part.complaint)
            size = self.order.batch_length(step)
            share = self.grid.batch_axis.span(size)
            images, targets = (
                self.grid.column_axis.gather(tensor.to(device, non_blocking=True), len(share), dim=0)
                for tensor in (part.images, part.targets)
            )
            labels, partner_labels = targets[:, :2].long().unbind(1)
            yield Batch(step, images, labels, partner_labels, targets[:, 2].float(), share.start, size, part.damaged)

    def __getitem__(self, step: int) -> _Part:
        batch = self.order.batch(step)
        share = self.grid.batch_axis.span(len(batch))
        part = self.grid.column_axis.span(len(share))
        own = share[part.start : part.stop]
        mixes = self.augment is not None and bool(self.augment.mixup or self.augment.cutmix) and len(own) > 0
        # Positions 2k and 2k+1 of the global batch are partners, so at most two come from another rank's part.
        needed = range(own.start // 2 * 2, own.stop + own.stop % 2) if mixes else own
        images = torch.zeros(len(needed), *self.model.sample_shape)
        targets = torch.tensor([SKIPPED, SKIPPED, 1], dtype=torch.float64).repeat(len(needed), 1)
        damaged = []
        with host_generators_restored():
            for row, position in enumerate(range(needed.start, min(needed.stop, len(batch)))):
                try:
                    images[row], targets[row, :2] = self._sample(step, *batch[position])
                except InputError as error:
                    # Raised in a loader's worker, it would reach the user wrapped in a traceback.
                    if not isinstance(error, DamagedSample):
                        return _Part(images, targets, [], str(error))
                    if not self.data.skip_damaged:
                        return _Part(
                            images, targets, [], f"{error}. To pass over such files, set data.skip_damaged=true."
                        )
                    damaged += [str(error)] if position in own else []
            if mixes:
                self._mix(step, images, targets)
        kept = slice(own.start - needed.start, own.stop - needed.start)
        return _Part(images[kept], targets[kept], damaged)

    def _sample(self, step: int, index: int, repeat: int) -> tuple[Tensor, int]:
        reseed_host(self.seed, "sample", self.order.epoch(step), index, repeat)
        sample: Any = self.samples[index]
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise InputError(f"a Dataset should give (image, label), and sample {index} is not such a pair")
        item, label = sample
        if not hasattr(label, "__index__") or not 0 <= label < self.classes:
            raise InputError(f"sample {index} has the label {label!r}, which is not from 0 to {self.classes - 1}")
        return self.transform(item), int(label)

    def _mix(self, step: int, images: Tensor, targets: Tensor) -> None:
        """Mixes each whole pair in place. Every rank draws the same weight and box for a step."""
        assert self.augment is not None
        firsts = 2 * (targets[:, 0].view(-1, 2) != SKIPPED).all(1).nonzero()[:, 0]
        if not len(firsts):
            return
        rows = torch.cat([firsts, firsts.flip(0) + 1])  # timm pairs the two ends of its batch
        reseed_host(self.seed, "mix", step)
        mixup = Mixup(
            self.augment.mixup, self.augment.cutmix, prob=self.augment.mix_prob, label_smoothing=0, num_classes=2
        )
        mixed, weights = mixup(images[rows].flatten(1, -3), (rows % 2).long())
        images[rows] = mixed.view(len(rows), *images.shape[1:])
        targets[rows, 1], targets[rows, 2] = targets[rows.flip(0), 0], weights[0, 0].item()

    def _workers(self) -> int:
        if self.data.workers is not None:
            return self.data.workers
        if not self.grid.transport.runs_ahead:
            return 0
        return min(8, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _leave_signals_to_the_trainer(worker: int) -> None:
    """The whole process group is signalled, and the trainer still needs its batch to finish the step and save."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

"""Samples as a task's batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models import InputError
from ..models.parallel import host_generators_restored
from .build import TaskModel
from .config import AugmentConfig
from .data import (
    Batch,
    Loader,
    Order,
    Read,
    Reading,
    Samples,
    Targets,
    Windows,
    blank_label,
    gives_finished_inputs,
    item_and_label,
)


@dataclass(frozen=True)
class Feed:
    """Batches for evaluation. For masks their samples are `windows`, of which a picture may have several."""

    batches: Loader
    samples: int
    windows: Windows | None = None

    def first_index(self, batch: Batch) -> int:
        """Of this row's share, among all that the batches give."""
        return (batch.step - 1) * self.batches.order.batch_size + batch.first_sample

    def count(self, indices: np.ndarray) -> int:
        """How many of the data's samples these are."""
        return len(indices if self.windows is None else np.unique(self.windows.pictures_of(indices)))


class Feeder:
    def __init__(self, task_model: TaskModel) -> None:
        self._task_model, self._task, self._config = task_model, task_model.task, task_model.builder.config

    def for_training(self, samples: Samples, order: Order) -> Loader:
        augment = self._config.augment
        if (augment.mixup or augment.cutmix) and not self._task.mixes:
            raise InputError(
                "augment.mixup and augment.cutmix are for classification, multilabel and Tasks that set `mixes`. "
                "Set both to 0."
            )
        reading = self._reading(samples, augment)
        return self._batches(reading, reading.for_training(samples, self._task.labels), samples, order, True)

    def for_evaluation(self, samples: Samples, labelled: bool = True) -> Feed:
        """In the data's order, and no more at once than a pass of training has."""
        task_model, train, data = self._task_model, self._config.train, self._config.data
        reading, windows = self._reading(samples, None), None
        if self._task.labels == "mask":
            classes = len(task_model.names) if labelled else None
            windows = Windows(samples, classes, reading.mask_transform(), data.window_overlap, task_model.grid.world)
            read: Read = windows.read
        else:
            read = reading.whole(samples, self._task.labels if labelled else "none")
        order = Order(len(samples if windows is None else windows), -(-train.batch_size // train.accumulation))
        return Feed(self._batches(reading, read, samples, order, labelled), len(samples), windows)

    def _reading(self, samples: Samples, augment: AugmentConfig | None) -> Reading:
        task_model, data = self._task_model, self._config.data
        is_finished = data.source == "custom" and gives_finished_inputs(samples)
        return Reading(
            task_model.architecture,
            task_model.preprocessing,
            data,
            task_model.names,
            task_model.resizes_masks,
            augment,
            is_finished,
        )

    def _batches(self, reading: Reading, read: Read, samples: Samples, order: Order, labelled: bool) -> Loader:
        def with_targets(index: int) -> tuple[Tensor, Targets]:
            inputs, label = read(index)
            return inputs, self._targets(label, labelled)

        grid, config, trains = self._task_model.grid, self._config, reading.augment is not None
        seed = config.seed if trains else 0
        blank = torch.zeros(reading.spec.sample_shape, dtype=torch.uint8 if reading.as_bytes else torch.float32)
        blanks, finishing = (blank, self._blank_targets(samples, labelled)), reading.finishing(grid.device, seed)
        return Loader(with_targets, blanks, order, grid, config.data, finishing, trains, seed)

    def _targets(self, label: Any, labelled: bool) -> Targets:
        if not labelled and self._task.labels != "none":
            return {}
        targets = self._task.targets(label)
        if not isinstance(targets, dict) or not all(isinstance(target, Tensor) for target in targets.values()):
            raise InputError(f"{type(self._task).__name__}.targets should return a dict of tensors")
        return targets

    def _blank_targets(self, samples: Samples, labelled: bool) -> Targets:
        """They also show a rank that has no sample what the others' targets look like."""
        task_model, kind = self._task_model, self._task.labels
        if not len(samples):
            return {}
        label = blank_label(kind, task_model.names, task_model.architecture.image_shape)
        with host_generators_restored():
            if kind == "any" and labelled:
                label = item_and_label(samples, 0, kind)[1]
            return self._targets(label, labelled)

"""Samples as a task's batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models import InputError
from ...models.parallel import host_generators_restored
from ..config import AugmentConfig
from ..data import (
    Batch,
    Batches,
    MaskTransform,
    Order,
    Samples,
    Targets,
    Transform,
    Windows,
    blank_label,
    checked_label,
    item_and_label,
)
from ..tasks import mixing_for
from .network import Network

Read = Callable[[int], tuple[Tensor, Targets]]


@dataclass(frozen=True)
class Feed:
    """Batches for evaluation. For masks their samples are `windows`, of which a picture may have several."""

    batches: Batches
    samples: int
    windows: Windows | None = None

    def first_index(self, batch: Batch) -> int:
        """Of this row's share, among all that the batches give."""
        return (batch.step - 1) * self.batches.order.batch_size + batch.first_sample

    def count(self, indices: np.ndarray) -> int:
        """How many of the data's samples these are."""
        return len(indices if self.windows is None else np.unique(self.windows.pictures_of(indices)))


class Feeder:
    def __init__(self, network: Network) -> None:
        self._network, self._task, self._config = network, network.task, network.blueprint.config

    def for_training(self, samples: Samples, order: Order) -> Batches:
        config, kind = self._config, self._task.labels
        read = self._masked(samples, config.augment) if kind == "mask" else self._whole(samples, config.augment, True)
        mix = mixing_for(self._task, config)
        return Batches(read, self._blank(samples, True), order, self._network.grid, config.data, True, config.seed, mix)

    def for_evaluation(self, samples: Samples, labelled: bool = True) -> Feed:
        """In the data's order, and no more at once than a pass of training has."""
        network, train, data = self._network, self._config.train, self._config.data
        windows = None
        if self._task.labels == "mask":
            classes = len(network.names) if labelled else None
            windows = Windows(samples, classes, self._mask_transform(None), data.window_overlap, network.grid.world)
            read = self._windowed(windows, labelled)
        else:
            read = self._whole(samples, None, labelled)
        order = Order(len(samples if windows is None else windows), -(-train.batch_size // train.accumulation))
        return Feed(Batches(read, self._blank(samples, labelled), order, network.grid, data), len(samples), windows)

    def _whole(self, samples: Samples, augment: AugmentConfig | None, labelled: bool) -> Read:
        network, kind = self._network, self._task.labels if labelled else "none"
        transform = Transform(network.input, network.preprocessing, self._config.data, augment)

        def read(index: int) -> tuple[Tensor, Targets]:
            item, label = item_and_label(samples, index, kind)
            label = checked_label(kind, label, network.names, index)
            return transform(item), self._targets(label, labelled)

        return read

    def _masked(self, samples: Samples, augment: AugmentConfig) -> Read:
        transform = self._mask_transform(augment)

        def read(index: int) -> tuple[Tensor, Targets]:
            item, label = item_and_label(samples, index, "mask")
            mask = checked_label("mask", label, self._network.names, index)
            inputs, mask = transform.augmented(*transform.decode(item, mask, index))
            return inputs, self._targets(mask, True)

        return read

    def _windowed(self, windows: Windows, labelled: bool) -> Read:
        def read(index: int) -> tuple[Tensor, Targets]:
            inputs, mask = windows.read(index)
            return inputs, self._targets(mask, labelled)

        return read

    def _mask_transform(self, augment: AugmentConfig | None) -> MaskTransform:
        network = self._network
        return MaskTransform(network.input, network.preprocessing, self._config.data, network.resizes_masks, augment)

    def _targets(self, label: Any, labelled: bool) -> Targets:
        if not labelled and self._task.labels != "none":
            return {}
        targets = self._task.targets(label)
        if not isinstance(targets, dict) or not all(isinstance(target, Tensor) for target in targets.values()):
            raise InputError(f"{type(self._task).__name__}.targets should return a dict of tensors")
        return targets

    def _blank(self, samples: Samples, labelled: bool) -> tuple[Tensor, Targets]:
        """It also shows a rank that has no sample what the others' targets look like."""
        network, kind = self._network, self._task.labels
        inputs, label = (
            torch.zeros(network.input.sample_shape),
            blank_label(kind, network.names, network.input.image_shape),
        )
        if not len(samples):
            return inputs, {}
        with host_generators_restored():
            if kind == "any" and labelled:
                label = item_and_label(samples, 0, kind)[1]
            return inputs, self._targets(label, labelled)

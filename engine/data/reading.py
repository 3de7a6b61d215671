"""One sample as the model's input, with its checked label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...models.architecture import Architecture
from ...models.preprocessing import Preprocessing
from ..config import AugmentConfig, DataConfig
from .device_transform import DeviceTransform
from .fields import LabelKind, checked_label, item_and_label
from .splits import Samples
from .transforms import Transform, can_travel_as_bytes
from .windows import MaskTransform

Read = Callable[[int], tuple[Tensor, Any]]


@dataclass(frozen=True)
class Reading:
    """Without `augment` it is for evaluation."""

    spec: Architecture
    preprocessing: Preprocessing
    data: DataConfig
    names: list[str]
    resizes_masks: bool
    augment: AugmentConfig | None
    is_finished: bool  # the samples are a Dataset's float tensors

    @property
    def as_bytes(self) -> bool:
        return not self.is_finished and can_travel_as_bytes(self.spec, self.preprocessing, self.augment is not None)

    def whole(self, samples: Samples, kind: LabelKind) -> Read:
        transform = Transform(self.spec, self.preprocessing, self.data, self.augment, self.as_bytes)

        def read(index: int) -> tuple[Tensor, Any]:
            item, label = item_and_label(samples, index, kind)
            label = checked_label(kind, label, self.names, index)
            return transform(item), label

        return read

    def masked(self, samples: Samples) -> Read:
        transform = self.mask_transform()

        def read(index: int) -> tuple[Tensor, Tensor]:
            item, label = item_and_label(samples, index, "mask")
            return transform.augmented(transform.decode(item, checked_label("mask", label, self.names, index), index))

        return read

    def for_training(self, samples: Samples, kind: LabelKind) -> Read:
        return self.masked(samples) if kind == "mask" else self.whole(samples, kind)

    def finishing(self, device: torch.device, seed: int) -> DeviceTransform:
        augment = self.augment or AugmentConfig()
        if self.is_finished:
            augment = augment.model_copy(update={"random_erasing": 0})
        return DeviceTransform(self.preprocessing, self.spec.image_shape, device, augment, seed)

    def mask_transform(self) -> MaskTransform:
        return MaskTransform(self.spec, self.preprocessing, self.data, self.resizes_masks, self.augment, self.as_bytes)

"""From what a source gives to the model's input, with timm's and torchvision's augmentations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from timm.data import auto_augment_transform, rand_augment_transform
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import str_to_pil_interp
from torch import Tensor
from torchvision import transforms

from ...models.architecture import Architecture
from ...models.errors import InputError
from ...models.preprocessing import Preprocessing, with_channels
from ..config import AugmentConfig, DataConfig
from .clips import ClipReader
from .images import decode_image

Step = Callable[[Any], Any]


class Transform:
    """With `augment`, draws from the global generators, which the caller seeds. All frames of a clip change alike."""

    def __init__(
        self, model: Architecture, preprocessing: Preprocessing, data: DataConfig, augment: AugmentConfig | None = None
    ) -> None:
        self._model, self._max_pixels = model, data.max_pixels
        self._clips = None
        if model.num_frames:
            self._clips = ClipReader(
                model.num_frames, data.frame_stride, model.in_chans, data.max_pixels, bool(augment)
            )
        elif data.source == "video":
            raise InputError("data.source video needs a video model: set model.num_frames")
        fit: Step = partial(preprocessing.fit, shape=model.image_shape)
        self._steps = _augmentations(model, preprocessing, augment) if augment else [fit, preprocessing.normalise]

    def __call__(self, item: Any) -> Tensor:
        if isinstance(item, Tensor) and item.is_floating_point():
            if tuple(item.shape) != self._model.sample_shape:
                raise InputError(
                    f"the Dataset gives tensors {list(item.shape)}; the model takes {list(self._model.sample_shape)}"
                )
            return item.float()
        sample: Any = self._decode(Path(item) if isinstance(item, str) else item)
        for step in self._steps:
            sample = step(sample)
        return sample.transpose(0, 1) if self._clips else sample

    def _decode(self, item: Any) -> Image.Image | Tensor:
        if self._clips is not None:
            if isinstance(item, Image.Image):  # a still clip
                item = np.asarray(with_channels(item, self._model.in_chans))[None]
            return self._clips.read(item.permute(1, 2, 3, 0).numpy() if isinstance(item, Tensor) else item)
        return decode_image(item, self._model.in_chans, self._max_pixels)


def _augmentations(model: Architecture, preprocessing: Preprocessing, augment: AugmentConfig) -> list[Step]:
    shape, interpolation = model.image_shape, transforms.InterpolationMode(preprocessing.interpolation)
    steps: list[Step] = [partial(replace(preprocessing, style="timm").fit, shape=shape)]  # keeps a PIL image
    if augment.crop == "resized":
        steps = [transforms.RandomResizedCrop(shape, augment.scale, interpolation=interpolation)]
    elif augment.crop == "padded":
        steps.append(transforms.RandomCrop(shape, augment.padding))
    if augment.hflip:
        steps.append(transforms.RandomHorizontalFlip(augment.hflip))
    return steps + colour_steps(model, preprocessing, augment)


def colour_steps(model: Architecture, preprocessing: Preprocessing, augment: AugmentConfig) -> list[Step]:
    """What follows cropping and flipping, up to the model's input."""
    steps: list[Step] = []
    if model.num_frames and (augment.auto_augment or augment.random_erasing or augment.color_jitter):
        raise InputError("augment.auto_augment, color_jitter and random_erasing work on images, not on clips")
    if augment.auto_augment:
        steps.append(_policy(augment.auto_augment, model, preprocessing))
    if augment.color_jitter:
        steps.append(transforms.ColorJitter(*[augment.color_jitter] * 3))
    steps.append(preprocessing.normalise)
    if augment.random_erasing:
        steps.append(RandomErasing(augment.random_erasing, mode="pixel", device="cpu"))
    return steps


def _policy(name: str, model: Architecture, preprocessing: Preprocessing) -> Step:
    settings = {
        "translate_const": int(min(model.image_shape) * 0.45),
        "img_mean": tuple(min(255, round(255 * mean)) for mean in preprocessing.mean),
        "interpolation": str_to_pil_interp(
            "bicubic" if preprocessing.interpolation == "lanczos" else preprocessing.interpolation
        ),
    }
    try:
        if name.startswith("torchvision-"):
            return transforms.AutoAugment(transforms.AutoAugmentPolicy(name.removeprefix("torchvision-")))
        return (rand_augment_transform if name.startswith("rand") else auto_augment_transform)(name, settings)
    except (AssertionError, ValueError):
        raise InputError(f"augment.auto_augment '{name}' is unknown. Examples: rand-m9-mstd0.5-inc1, 3a, v0.") from None

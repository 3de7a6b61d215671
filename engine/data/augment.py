"""Colour jitter and auto-augment policies, from torchvision and timm. They draw from the global generators."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torchvision.transforms.v2.functional as vision
from PIL import Image
from timm.data.auto_augment import AugmentOp, AutoAugment, RandAugment, auto_augment_transform, rand_augment_transform
from timm.data.transforms import str_to_pil_interp
from torch import Tensor
from torchvision import transforms

from ...models.architecture import Architecture
from ...models.errors import InputError
from ...models.preprocessing import Preprocessing
from ..config import AugmentConfig
from .decode.decoder import Picture

Step = Callable[[Picture], Picture]


def colour_steps(model: Architecture, preprocessing: Preprocessing, augment: AugmentConfig) -> list[Step]:
    """Returns the steps that follow the crop and the flips. Refuses augmentations that the model's input rules out."""
    if model.num_frames and (augment.auto_augment or augment.random_erasing or augment.color_jitter):
        raise InputError("augment.auto_augment, color_jitter and random_erasing work on images, not on clips")
    if model.in_chans not in (1, 3) and (augment.auto_augment or augment.color_jitter):
        raise InputError(
            f"augment.auto_augment and color_jitter work on grey or RGB, and the model takes {model.in_chans} "
            "channels. Set them to null and 0."
        )
    if augment.quarter_turns and model.image_shape[0] != model.image_shape[1]:
        raise InputError("augment.quarter_turns needs a square model.img_size")
    steps: list[Step] = []
    if augment.auto_augment:
        steps += [_as_pil_image, create_policy(augment.auto_augment, model, preprocessing)]
    if augment.color_jitter:
        steps.append(transforms.ColorJitter(*[augment.color_jitter] * 3))
    return steps


def _as_pil_image(image: Picture) -> Image.Image:
    if not isinstance(image, Tensor):
        return image
    return vision.to_pil_image((255 * image).round().clamp(0, 255).byte())


def create_policy(name: str, model: Architecture, preprocessing: Preprocessing) -> Any:
    """Returns timm's or torchvision's policy of this name, which takes and returns a PIL image."""
    settings = {
        "translate_const": int(min(model.image_shape) * 0.45),
        "img_mean": tuple(min(255, round(255 * mean)) for mean in preprocessing.mean),
        "interpolation": str_to_pil_interp(warp_interpolation(preprocessing)),
    }
    try:
        if name.startswith("torchvision-"):
            return transforms.AutoAugment(transforms.AutoAugmentPolicy(name.removeprefix("torchvision-")))
        policy = (rand_augment_transform if name.startswith("rand") else auto_augment_transform)(name, settings)
    except (AssertionError, ValueError):
        raise InputError(f"augment.auto_augment '{name}' is unknown. Examples: rand-m9-mstd0.5-inc1, 3a, v0.") from None
    for operation in operations_of(policy):
        if operation.name.startswith("Translate"):  # by whole pixels: interpolating costs more than decoding the file
            operation.kwargs["resample"] = Image.Resampling.NEAREST
    return policy


def operations_of(policy: RandAugment | AutoAugment) -> list[AugmentOp]:
    return policy.ops if isinstance(policy, RandAugment) else list(chain.from_iterable(policy.policy))


def warp_interpolation(preprocessing: Preprocessing) -> str:
    """Returns the filter for rotations and shears. Pillow has only three for those."""
    return preprocessing.interpolation if preprocessing.interpolation in ("nearest", "bilinear") else "bicubic"

"""DINO's views of an image: two global crops and some local ones, each with its own colours, and iBOT's mask."""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch
import torchvision.transforms.v2.functional as vision
from PIL import Image, ImageFilter, ImageOps
from torch import Tensor
from torchvision import transforms

from ...models import InputError
from ...models.decoders import Crops
from ..config import AugmentConfig
from ..data import ImageTransform, Picture, Sample, is_finished

_ASPECT_RATIOS = [3 / 4, 4 / 3]
_JITTER_CHANCE = 0.8
# For the first global crop, the second, and a local one. The released weights were trained with these chances. Their
# configs state the opposites.
_BLUR_CHANCES = (0.0, 0.9, 0.5)
_BLUR_SIGMAS = (0.1, 2.0)
_BLUR_REFERENCE_SIDE = 224
_MASK_ASPECT = 0.3
_SMALLEST_MASK_BLOCK = 4


@dataclass(frozen=True)
class Distortion:
    """How the views differ, beside their crops."""

    jitter: float  # of brightness and contrast. Saturation gets half of it, and hue a quarter
    grayscale: float
    solarize: float
    blur: bool


@dataclass(frozen=True)
class MultiCrop:
    """Turns a sample into its views. It draws from the global generators."""

    reader: ImageTransform  # decodes and normalises
    crops: Crops
    augment: AugmentConfig  # the global crops' scale, and the flips of all
    local_scale: tuple[float, float]
    distortion: Distortion
    mask_share: tuple[float, float]

    def __call__(self, sample: Sample) -> Sample:
        """Returns the global crops as `image`, their patches' `masked` flags, and any `local_crops`."""
        if is_finished(sample["image"]):
            raise InputError("dino crops and colours each image itself, so the Dataset should not give float tensors")
        longest = 2 * max(self.reader.shape)  # leaves the smallest crops about their own number of pixels
        picture = self.reader.decode(sample["image"], (lambda size: (0, 0, *size), (longest, longest)))
        inputs = [self.reader.preprocessing.normalise(view) for view in self.views(picture)]
        result = {"image": torch.stack(inputs[:2]), "masked": self._masks()}
        if self.crops.local_count:
            result["local_crops"] = torch.stack(inputs[2:])
        return result

    def views(self, picture: Picture) -> list[Picture]:
        """Returns the two global views, and then the local ones."""
        views = []
        for number in range(2 + self.crops.local_count):
            if number < 2:
                view = self._cropped(picture, self.augment.scale, self.reader.shape)
            else:
                view = self._cropped(picture, self.local_scale, self.crops.local_shape)
            view = self._coloured(view) if isinstance(view, Image.Image) else self._rescaled(view)
            if self.distortion.blur and random.random() < _BLUR_CHANCES[min(number, 2)]:
                view = self._blurred(view)
            if number == 1 and isinstance(view, Image.Image) and random.random() < self.distortion.solarize:
                view = ImageOps.solarize(view)
            views.append(view)
        return views

    def _cropped(self, picture: Picture, scale: tuple[float, float], shape: tuple[int, int]) -> Picture:
        ratios = [shape[1] / shape[0] * ratio for ratio in _ASPECT_RATIOS]
        box = transforms.RandomResizedCrop.get_params(picture, list(scale), ratios)
        view = vision.resized_crop(picture, *box, list(shape), transforms.InterpolationMode.BICUBIC, antialias=True)
        if random.random() < self.augment.hflip:
            view = vision.horizontal_flip(view)
        if random.random() < self.augment.vflip:
            view = vision.vertical_flip(view)
        if self.augment.quarter_turns:
            view = vision.rotate(view, 90 * random.randrange(4))
        return view

    def _coloured(self, view: Image.Image) -> Image.Image:
        jitter = self.distortion.jitter
        if jitter and random.random() < _JITTER_CHANCE:
            view = transforms.ColorJitter(jitter, jitter, jitter / 2, jitter / 4)(view)
        if random.random() < self.distortion.grayscale:
            view = view.convert("L").convert(view.mode)
        return view

    def _rescaled(self, view: Tensor) -> Tensor:
        """Jitters deep or multi-band pixels, whose bands are no colours. Nothing is rounded, clipped or mixed."""
        jitter = self.distortion.jitter
        if random.random() >= _JITTER_CHANCE:
            return view
        brightness, contrast = torch.empty(2).uniform_(1 - jitter, 1 + jitter)
        gains = torch.empty(len(view), 1, 1).uniform_(1 - jitter / 4, 1 + jitter / 4)
        return torch.lerp(view.mean((1, 2), keepdim=True), view, contrast) * (brightness * gains)

    def _blurred(self, view: Picture) -> Picture:
        sigma = random.uniform(*_BLUR_SIGMAS) * min(self.reader.shape) / _BLUR_REFERENCE_SIDE
        if isinstance(view, Image.Image):
            return view.filter(ImageFilter.GaussianBlur(sigma))
        reach = min(math.ceil(2 * sigma), min(view.shape[1:]) - 1)
        return vision.gaussian_blur(view, [2 * reach + 1] * 2, [sigma] * 2)

    def _masks(self) -> Tensor:
        """Returns flags [2, patches]. One of the two crops is masked, so half of any batch's crops are."""
        _, rows, columns = self.reader.architecture.tokens.patch_grid
        count = min(self.crops.most_masked, max(1, int(rows * columns * random.uniform(*self.mask_share))))
        masks = np.zeros((2, rows, columns), dtype=bool)
        _cover(masks[random.randrange(2)], count)
        return torch.from_numpy(masks).flatten(1)


def _cover(mask: np.ndarray, count: int) -> None:
    """Sets exactly `count` of the flags, in random rectangles. The last one may be cut short."""
    rows, columns = mask.shape
    while count:
        area = random.uniform(min(_SMALLEST_MASK_BLOCK, count), count)
        aspect = _MASK_ASPECT ** random.uniform(-1, 1)
        height = min(rows, max(1, round(math.sqrt(area * aspect))))
        width = min(columns, max(1, round(math.sqrt(area / aspect))))
        top = random.randint(0, rows - height)
        left = random.randint(0, columns - width)
        block = mask[top : top + height, left : left + width]
        free = np.flatnonzero(~block)[:count]
        block.flat[free] = True
        count -= len(free)

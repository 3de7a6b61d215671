"""An image and its mask, brought to the model's size together: by augmentation, by resizing, or window by window."""

import random
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision.transforms.v2.functional as vision
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandomResizedCrop

from ...models.architecture import Architecture
from ...models.errors import InputError
from ...models.parallel import World, host_generators_restored, reseed_host
from ...models.preprocessing import Preprocessing
from ..config import AugmentConfig, DataConfig
from .images import DamagedSample, decode_image, image_size
from .labels import item_and_label
from .masks import IGNORED, as_mask
from .splits import Samples
from .transforms import colour_steps

Size = tuple[int, int]  # height and width
Picture = Image.Image | Tensor  # a float tensor is already normalised


class MaskTransform:
    """With `augment`, draws from the global generators, which the caller seeds.

    Unless `resizes`, pictures keep their scale: a larger one gives a window, and a smaller one is padded.
    """

    def __init__(
        self,
        model: Architecture,
        preprocessing: Preprocessing,
        data: DataConfig,
        resizes: bool,
        augment: AugmentConfig | None = None,
    ) -> None:
        if augment is not None and augment.auto_augment:
            raise InputError("augment.auto_augment moves an image's pixels and not its mask's: leave it out")
        self.shape, self.resizes, self.max_pixels = model.image_shape, resizes, data.max_pixels
        self._channels, self._augment = model.in_chans, augment
        self._interpolation = InterpolationMode(preprocessing.interpolation)
        self._colour_steps = colour_steps(model, preprocessing, augment or AugmentConfig())

    def decode(self, item: Any, mask: Tensor | None, index: int) -> tuple[Picture, Tensor]:
        """Without a mask, gives one that ignores nothing."""
        is_finished = isinstance(item, Tensor) and item.is_floating_point()
        picture = item.float() if is_finished else decode_image(item, self._channels, self.max_pixels)
        if is_finished and (item.ndim != 3 or len(item) != self._channels):
            raise InputError(f"the Dataset gives tensors {list(item.shape)}; the model takes {self._channels} channels")
        height, width = vision.get_size(picture)
        if mask is not None and tuple(mask.shape) != (height, width):
            name = item if isinstance(item, Path) else f"sample {index}"
            raise InputError(f"{name} is {width}x{height}, and its mask is {mask.shape[1]}x{mask.shape[0]}")
        return picture, torch.zeros(height, width, dtype=torch.int16) if mask is None else mask

    def augmented(self, picture: Picture, mask: Tensor) -> tuple[Tensor, Tensor]:
        augment = self._augment
        assert augment is not None
        if not self.resizes:
            slack = [side - length for side, length in zip(mask.shape, self.shape, strict=True)]
            corner = [random.randint(min(0, free), max(0, free)) for free in slack]
            picture, mask = _cropped(picture, mask, *corner, *self.shape)
        if augment.crop == "resized":
            box = RandomResizedCrop.get_params(mask[None], list(augment.scale), [3 / 4, 4 / 3])
            picture, mask = _cropped(picture, mask, *box)
        picture, mask = self.resized(picture, mask)
        if augment.crop == "padded":
            shift = [random.randint(-augment.padding, augment.padding) for _ in range(2)]
            picture, mask = _cropped(picture, mask, *shift, *self.shape)
        if random.random() < augment.hflip:
            picture, mask = vision.horizontal_flip(picture), mask.flip(1)
        return self.finished(picture), mask

    def resized(self, picture: Picture, mask: Tensor) -> tuple[Picture, Tensor]:
        if tuple(mask.shape) == self.shape:
            return picture, mask
        mask = vision.resize(mask[None], list(self.shape), InterpolationMode.NEAREST_EXACT)[0]
        return vision.resize(picture, list(self.shape), self._interpolation, antialias=True), mask

    def finished(self, picture: Picture) -> Tensor:
        sample: Any = picture
        if isinstance(picture, Image.Image):
            for step in self._colour_steps:
                sample = step(sample)
        return sample


@dataclass(frozen=True)
class Window:
    """A piece of a picture, of the model's size. It answers for the pixels that are nearest to its centre."""

    picture: int
    picture_size: Size
    corner: tuple[int, int]
    own: tuple[slice, slice]  # in the picture
    is_last: bool

    @property
    def own_within(self) -> tuple[slice, ...]:
        return tuple(slice(own.start - at, own.stop - at) for own, at in zip(self.own, self.corner, strict=True))


class Windows:
    """The windows of all pictures, in order. They spread over the grid like any samples, and each pixel counts once."""

    def __init__(
        self, samples: Samples, classes: int | None, transform: MaskTransform, overlap: float, world: World
    ) -> None:
        """Without `classes`, the samples have no masks. All ranks call this, and share the reading of the sizes."""
        self._samples, self._classes, self._transform, self._overlap = samples, classes, transform, overlap
        with host_generators_restored():
            self.sizes = world.share_out(self._size, range(len(samples)))
        counts = [len(rows) * len(columns) for rows, columns in map(self._spans, self.sizes)]
        self._ends = np.cumsum(counts, dtype=np.int64)
        self._decoded: tuple[int, Picture, Tensor] | None = None

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def pictures_of(self, indices: Any) -> Any:
        return np.searchsorted(self._ends, indices, side="right")

    def window(self, index: int) -> Window:
        picture = int(self.pictures_of(index))
        rows, columns = self._spans(self.sizes[picture])
        remaining = int(self._ends[picture]) - index
        (top, own_rows), (left, own_columns) = list(product(rows, columns))[-remaining]
        return Window(picture, self.sizes[picture], (top, left), (own_rows, own_columns), is_last=remaining == 1)

    def read(self, index: int) -> tuple[Tensor, Tensor]:
        window = self.window(index)
        if self._decoded is None or self._decoded[0] != window.picture:
            self._decoded = (window.picture, *self._decode(window.picture))
        _, picture, mask = self._decoded
        if self._transform.resizes:
            picture, own = self._transform.resized(picture, mask)
        else:
            picture, _ = _cropped(picture, mask, *window.corner, *self._transform.shape)
            own = torch.full(self._transform.shape, IGNORED, dtype=mask.dtype)
            own[window.own_within] = mask[window.own]
        return self._transform.finished(picture), own

    def _sample(self, index: int) -> tuple[Any, Any]:
        reseed_host("picture", index)  # all windows of a picture see the same one
        return item_and_label(self._samples, index, "mask")

    def _decode(self, index: int) -> tuple[Picture, Tensor]:
        item, label = self._sample(index)
        mask = None if self._classes is None else torch.from_numpy(as_mask(label, self._classes, index))
        return self._transform.decode(item, mask, index)

    def _size(self, index: int) -> Size:
        item, _ = self._sample(index)
        try:
            if isinstance(item, str | Path):
                return image_size(Path(item), self._transform.max_pixels)
            height, width = self._transform.decode(item, None, index)[1].shape
        except DamagedSample:
            return self._transform.shape  # reading its one window will name it, or skip it
        return height, width

    def _spans(self, size: Size) -> tuple[list[tuple[int, slice]], ...]:
        lengths = size if self._transform.resizes else self._transform.shape
        return tuple(_spans(side, length, self._overlap) for side, length in zip(size, lengths, strict=True))


def _spans(side: int, length: int, overlap: float) -> list[tuple[int, slice]]:
    """Along one side: where each window starts, and the pixels that it answers for."""
    slack, stride = max(0, side - length), max(1, int(length * (1 - overlap)))
    gaps = -(-slack // stride)
    starts = [slack * number // max(1, gaps) for number in range(gaps + 1)]
    borders = [0, *((one + other + length) // 2 for one, other in pairwise(starts)), side]
    return [(start, slice(*own)) for start, own in zip(starts, pairwise(borders), strict=True)]


def _cropped(picture: Picture, mask: Tensor, *box: int) -> tuple[Picture, Tensor]:
    """`box` is top, left, height and width. What lies outside the picture is black, and ignored."""
    top, left, height, width = box
    inside = mask[max(0, top) : max(0, top + height), max(0, left) : max(0, left + width)]
    window = torch.full((height, width), IGNORED, dtype=mask.dtype)
    window[max(0, -top) :, max(0, -left) :][: inside.shape[0], : inside.shape[1]] = inside
    return vision.crop(picture, *box), window

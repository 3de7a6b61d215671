"""An image and its mask, brought to the model's size together: by augmentation, by resizing, or window by window."""

import random
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
import torchvision.transforms.v2.functional as vision
from torch import Tensor
from torchvision.transforms import InterpolationMode

from ...models.architecture import Architecture
from ...models.errors import InputError
from ...models.parallel import World, host_generators_restored, reseed_host
from ...models.preprocessing import Preprocessing
from ..config import AugmentConfig, DataConfig
from .augment import Turn, colour_steps
from .decode.decoder import Decoder, Picture, is_finished
from .decode.files import DamagedSample, File
from .decode.images import Size
from .decode.masks import IGNORED, as_mask
from .fields import item_and_label
from .splits import Samples
from .transforms import as_input, random_box


@dataclass(frozen=True)
class Masked:
    picture: Picture
    mask: Tensor
    is_finished: bool = False  # a Dataset's float tensor, which is already normalised

    def cropped(self, top: int, left: int, height: int, width: int) -> "Masked":
        """What lies outside the picture is black, and ignored."""
        inside = self.mask[max(0, top) : max(0, top + height), max(0, left) : max(0, left + width)]
        window = torch.full((height, width), IGNORED, dtype=self.mask.dtype)
        window[max(0, -top) :, max(0, -left) :][: inside.shape[0], : inside.shape[1]] = inside
        return Masked(vision.crop(self.picture, top, left, height, width), window, self.is_finished)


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
        as_bytes: bool = False,
    ) -> None:
        if augment is not None and augment.auto_augment:
            raise InputError("augment.auto_augment moves an image's pixels and not its mask's: leave it out")
        self.shape, self.resizes = model.image_shape, resizes
        self.decoder = Decoder(model.in_chans, preprocessing, data.max_pixels, as_bytes)
        self._augment, self._preprocessing = augment, preprocessing
        self._colour_steps = colour_steps(model, preprocessing, augment or AugmentConfig())

    def decode(self, item: Any, mask: Tensor | None, index: int) -> Masked:
        """Without a mask, gives one that ignores nothing."""
        channels = self.decoder.channels
        if is_finished(item) and (item.ndim != 3 or len(item) != channels):
            raise InputError(f"the Dataset gives tensors {list(item.shape)}; the model takes {channels} channels")
        picture = item.float() if is_finished(item) else self.decoder.decode(item)
        height, width = vision.get_size(picture)
        if mask is not None and tuple(mask.shape) != (height, width):
            name = item if isinstance(item, File) else f"sample {index}"
            raise InputError(f"{name} is {width}x{height}, and its mask is {mask.shape[1]}x{mask.shape[0]}")
        mask = torch.zeros(height, width, dtype=torch.int16) if mask is None else mask
        return Masked(picture, mask, is_finished(item))

    def augmented(self, sample: Masked) -> tuple[Tensor, Tensor]:
        augment = self._augment
        assert augment is not None
        if not self.resizes:
            slack = [side - length for side, length in zip(sample.mask.shape, self.shape, strict=True)]
            top, left = (random.randint(min(0, free), max(0, free)) for free in slack)
            sample = sample.cropped(top, left, *self.shape)
        if augment.crop == "resized":
            sample = sample.cropped(*random_box((sample.mask.shape[0], sample.mask.shape[1]), augment))
        sample = self.resized(sample)
        if augment.crop == "padded":
            top, left = (random.randint(-augment.padding, augment.padding) for _ in range(2))
            sample = sample.cropped(top, left, *self.shape)
        turn = Turn.draw(augment, is_mirrored=random.random() < augment.hflip)
        return self.finished(replace(sample, picture=turn(sample.picture))), turn(sample.mask)

    def resized(self, sample: Masked) -> Masked:
        if tuple(sample.mask.shape) == self.shape:
            return sample
        shape, resampling = list(self.shape), self._preprocessing.resampling(sample.picture)
        mask = vision.resize(sample.mask[None], shape, InterpolationMode.NEAREST_EXACT)[0]
        return Masked(vision.resize(sample.picture, shape, resampling, antialias=True), mask, sample.is_finished)

    def finished(self, sample: Masked) -> Tensor:
        picture = sample.picture
        if sample.is_finished and isinstance(picture, Tensor):
            return picture
        for step in self._colour_steps:
            picture = step(picture)
        return as_input(picture, self._preprocessing, self.decoder.as_bytes)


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
        self._decoded: tuple[int, Masked] | None = None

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
            self._decoded = (window.picture, self._decode(window.picture))
        whole = self._decoded[1]
        if self._transform.resizes:
            piece = self._transform.resized(whole)
            return self._transform.finished(piece), piece.mask
        own = torch.full(self._transform.shape, IGNORED, dtype=whole.mask.dtype)
        own[window.own_within] = whole.mask[window.own]
        return self._transform.finished(whole.cropped(*window.corner, *self._transform.shape)), own

    def _sample(self, index: int) -> tuple[Any, Any]:
        reseed_host("picture", index)  # all windows of a picture see the same one
        return item_and_label(self._samples, index, "mask")

    def _decode(self, index: int) -> Masked:
        item, label = self._sample(index)
        mask = None if self._classes is None else torch.from_numpy(as_mask(label, self._classes, index))
        return self._transform.decode(item, mask, index)

    def _size(self, index: int) -> Size:
        try:
            return self._transform.decoder.size(self._sample(index)[0])
        except DamagedSample:
            return self._transform.shape  # reading its one window will name it, or skip it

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

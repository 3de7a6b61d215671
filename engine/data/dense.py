"""Dense targets: those with a value for each pixel, which must stay aligned with their image.

As in torchvision, a target says that it is dense by being a `tv_tensors.Mask`, of any dtype, as [..., height, width].
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torchvision.transforms.v2.functional as vision
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode

from ...models.preprocessing import Preprocessing
from .decode.decoder import Picture
from .decode.images import Size
from .decode.mask_files import IGNORED
from .splits import Sample

_SMALLEST_SCALED_MAP = 5  # a 3x3 or 4x4 array is more likely a matrix


@dataclass(frozen=True)
class Aligned:
    """A decoded image and its dense targets, as plain tensors. Each method moves all of them alike."""

    image: Picture
    targets: list[Tensor] = field(default_factory=list)
    is_normalised: bool = False  # as a Dataset's float tensor is

    @property
    def size(self) -> Size:
        height, width = vision.get_size(self.image)
        return height, width

    def mapped(self, operation: Callable[[Any], Any]) -> "Aligned":
        return replace(self, image=operation(self.image), targets=[operation(target) for target in self.targets])

    def rotated(self, quarter_turns: int) -> "Aligned":
        def rotate(pixels: Picture) -> Picture:
            if isinstance(pixels, Image.Image):
                return pixels.rotate(90 * quarter_turns)
            return pixels.rot90(quarter_turns, (-2, -1))

        return self.mapped(rotate) if quarter_turns else self

    def cropped(self, top: int, left: int, height: int, width: int) -> "Aligned":
        """Returns a crop that may reach past the edges. There the image is black, and the targets have no data."""
        targets = []
        for target in self.targets:
            inside = target[..., max(0, top) : max(0, top + height), max(0, left) : max(0, left + width)]
            crop = without_data(target, (height, width))
            crop[..., max(0, -top) :, max(0, -left) :][..., : inside.shape[-2], : inside.shape[-1]] = inside
            targets.append(crop)
        return replace(self, image=vision.crop(self.image, top, left, height, width), targets=targets)

    def padded(self, before: tuple[int, ...], shape: tuple[int, ...]) -> "Aligned":
        """Returns an image or a volume of this shape, which holds this one after so many pixels along each side."""
        plane = self if self.size == shape[-2:] else self.cropped(-before[-2], -before[-1], *shape[-2:])
        if len(shape) == 2:
            return plane
        assert isinstance(plane.image, Tensor)
        frames = slice(before[0], before[0] + len(plane.image))
        image = plane.image.new_zeros(shape[0], *plane.image.shape[1:])
        image[frames] = plane.image
        targets = [without_data(target, shape) for target in plane.targets]
        for target, inside in zip(targets, plane.targets, strict=True):
            target[..., frames, :, :] = inside
        return replace(self, image=image, targets=targets)

    def resized(self, size: Size, resampling: InterpolationMode) -> "Aligned":
        """Resizes the targets by the nearest pixel, which neither mixes classes nor smears a no-data value."""
        if self.size == size:
            return self
        rows = _nearest(self.size[0], size[0])
        columns = _nearest(self.size[1], size[1])
        targets = [target[..., rows[:, None], columns] for target in self.targets]
        return replace(self, image=vision.resize(self.image, list(size), resampling, antialias=True), targets=targets)

    def fitted(self, preprocessing: Preprocessing, size: Size) -> "Aligned":
        """Resizes and crops as `preprocessing` does. A map of the pixels' numbers shows the targets where each went."""
        style = "timm" if preprocessing.style == "timm" else "transformers"
        for_numbers = replace(preprocessing, interpolation="nearest-exact", mean=(0.0,), style=style)  # type: ignore[arg-type]
        height, width = self.size
        numbers = torch.arange(1, height * width + 1, dtype=torch.float64).view(1, height, width)
        sources = torch.as_tensor(for_numbers.fit(numbers, size))[0].long() - 1  # -1 in the padding
        targets = [
            torch.where(sources >= 0, target.flatten(-2)[..., sources], without_data(target, size))
            for target in self.targets
        ]
        return replace(self, image=preprocessing.fit(self.image, size), targets=targets)


def without_data(target: Tensor, size: tuple[int, ...]) -> Tensor:
    """Returns a target of this size that holds only "no data": -1 for signed integers, 255 for bytes, and else 0."""
    value = 0
    if target.dtype == torch.uint8:
        value = 255
    elif target.dtype.is_signed and not target.is_floating_point():
        value = IGNORED
    return target.new_full((*target.shape[: -len(size)], *size), value)


def dense_targets(sample: Sample) -> list[Tensor]:
    """Returns the sample's dense targets as plain tensors, also those within a field that is a dict, tuple or list."""
    return [value.as_subclass(Tensor) for _, value in _leaves(sample) if isinstance(value, tv_tensors.Mask)]


def with_dense_targets(sample: Sample, targets: list[Tensor]) -> Sample:
    """Returns a copy of the sample in which `targets` take the place of those that `dense_targets` gave."""
    if not targets:
        return sample
    remaining = iter(targets)

    def swapped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: swapped(inner) for key, inner in value.items()}
        if type(value) in (tuple, list):
            return type(value)(swapped(inner) for inner in value)
        return next(remaining) if isinstance(value, tv_tensors.Mask) else value

    return {key: value if key == "image" else swapped(value) for key, value in sample.items()}


def stray_maps(sample: Sample, size_of: Callable[[Any], Size]) -> Iterator[tuple[str, Size]]:
    """Yields a description, and the image's size, for each target that has the image's shape and is not marked dense.

    That is its height and width, or one multiple of both. torchvision's boxes and key points count too.
    """
    for key, value in _leaves(sample):
        if isinstance(value, tv_tensors.Mask):
            continue
        if isinstance(value, Image.Image):
            shape: tuple[int, ...] = (value.height, value.width)
        elif isinstance(value, Tensor | np.ndarray) and value.ndim >= 2:
            shape = tuple(value.shape)
        else:
            continue
        size = size_of(sample["image"])
        if isinstance(value, tv_tensors.TVTensor) or _is_scaled(shape[-2:], size) or _is_scaled(shape[:2], size):
            yield f"a sample's '{key}', of shape {list(shape)},", size


def _is_scaled(shape: tuple[int, ...], size: Size) -> bool:
    if shape == size:
        return True
    return min(shape) >= _SMALLEST_SCALED_MAP and shape[0] * size[1] == shape[1] * size[0]


def _leaves(sample: Sample) -> Iterator[tuple[str, Any]]:
    """Yields each value beside the image, with its key. Dicts, tuples and lists are opened."""

    def below(key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            for inner_key, inner in value.items():
                yield from below(inner_key, inner)
        elif type(value) in (tuple, list):
            for inner in value:
                yield from below(key, inner)
        else:
            yield key, value

    for key, value in sample.items():
        if key != "image":
            yield from below(key, value)


def _nearest(old: int, new: int) -> Tensor:
    """Returns, for each of `new` pixels along a side, the nearest of the `old` ones."""
    positions = torch.arange(old, dtype=torch.float32)[None, None]
    return torch.nn.functional.interpolate(positions, new, mode="nearest-exact")[0, 0].long()

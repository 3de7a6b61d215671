"""Sliding windows, by which images of any size are scored and predicted at their own scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from torchvision import tv_tensors

from ...models.parallel import World, host_generators_restored, reseed_host
from .decode.files import DamagedSample
from .decode.images import Size
from .dense import Aligned, with_dense_targets, without_data
from .splits import Sample, Samples
from .transforms import ImageTransform

Span = tuple[int, slice]  # along one side: where a window starts, and the pixels that it answers for


@dataclass(frozen=True)
class Window:
    """A crop of the model's size. Where windows overlap, each answers for the pixels nearest to its centre."""

    image: int  # its index in the data
    image_size: Size
    corner: tuple[int, int]
    own: tuple[slice, slice]  # the pixels that it answers for, in the image's coordinates
    is_last: bool  # of its image

    @property
    def own_within(self) -> tuple[slice, ...]:
        """`own` in the window's coordinates."""
        return tuple(slice(own.start - at, own.stop - at) for own, at in zip(self.own, self.corner, strict=True))


class Windows:
    """The windows of all images, in order, as samples. They spread over the grid, and each pixel counts once.

    If the transform resizes, each image is one window. `check` gives a sample of the data as the Task is to get it.
    All ranks construct this, and share the reading of the images' sizes.
    """

    def __init__(
        self,
        samples: Samples,
        check: Callable[[Sample, int], Sample],
        transform: ImageTransform,
        overlap: float,
        world: World,
    ) -> None:
        self._samples = samples
        self._check = check
        self._transform = transform
        self._overlap = overlap
        self._last_decoded: tuple[int, Sample, Aligned] | None = None
        with host_generators_restored():
            self.sizes = world.share_out(self._size, range(len(samples)))
        counts = [len(rows) * len(columns) for rows, columns in map(self._spans, self.sizes)]
        self._ends = np.cumsum(counts, dtype=np.int64)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def __getitem__(self, index: int) -> Sample:
        """Returns a window as a sample. Its dense targets have no data where another window answers for the pixel."""
        window = self.window(index)
        sample, aligned = self._decoded(window.image)
        if self._transform.fit == "windows":
            aligned = self._own_part(aligned.cropped(*window.corner, *self._transform.shape), window)
        marked = with_dense_targets(sample, [tv_tensors.Mask(target) for target in aligned.targets])
        return marked | {"image": aligned}

    def images_of(self, indices: Any) -> Any:
        """Returns the index of each window's image."""
        return np.searchsorted(self._ends, indices, side="right")

    def window(self, index: int) -> Window:
        image = int(self.images_of(index))
        rows, columns = self._spans(self.sizes[image])
        remaining = int(self._ends[image]) - index
        row, column = divmod(len(rows) * len(columns) - remaining, len(columns))
        top, own_rows = rows[row]
        left, own_columns = columns[column]
        return Window(image, self.sizes[image], (top, left), (own_rows, own_columns), is_last=remaining == 1)

    @staticmethod
    def _own_part(aligned: Aligned, window: Window) -> Aligned:
        rows, columns = window.own_within
        targets = []
        for target in aligned.targets:
            kept = without_data(target, aligned.size)
            kept[..., rows, columns] = target[..., rows, columns]
            targets.append(kept)
        return replace(aligned, targets=targets)

    def _sample(self, image: int) -> Sample:
        reseed_host("picture", image)  # so that all windows see the same image, whatever a Dataset draws
        return self._samples[image]

    def _decoded(self, image: int) -> tuple[Sample, Aligned]:
        if self._last_decoded is None or self._last_decoded[0] != image:
            sample = self._check(self._sample(image), image)
            self._last_decoded = (image, sample, self._transform.aligned(sample))
        return self._last_decoded[1:]

    def _size(self, image: int) -> Size:
        try:
            return self._transform.decoder.size(self._sample(image)["image"])
        except DamagedSample:
            return self._transform.shape  # reading its one window will name it, or skip it

    def _spans(self, size: Size) -> tuple[list[Span], list[Span]]:
        height, width = self._transform.shape if self._transform.fit == "windows" else size
        return _spans(size[0], height, self._overlap), _spans(size[1], width, self._overlap)


def _spans(side: int, length: int, overlap: float) -> list[Span]:
    """Returns evenly spaced windows of this `length` along a `side`, which overlap by at least that fraction."""
    slack = max(0, side - length)
    stride = max(1, int(length * (1 - overlap)))
    gaps = math.ceil(slack / stride)
    starts = [slack * number // max(1, gaps) for number in range(gaps + 1)]
    borders = [0, *((one + other + length) // 2 for one, other in pairwise(starts)), side]
    return [(start, slice(*own)) for start, own in zip(starts, pairwise(borders), strict=True)]

"""Sliding windows as samples, by which images and volumes of any size are scored and predicted at their own scale."""

import heapq
import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from ...models.parallel import World
from .decode.extents import Extent, box
from .decode.files import DamagedSample
from .dense import Aligned, dense_targets, with_dense_targets, without_data
from .fields import Fields
from .scenes import Scenes, Shape, Sizes
from .splits import Sample
from .survey import gives_finished_inputs
from .tiling import Block, Side, blocks_of

# An image is cut into blocks for several grid rows once it has more than this part of one row's windows.
_LARGEST_SHARE = 0.25


@dataclass(frozen=True)
class Window:
    """A crop of the model's size."""

    image: int  # its index in the data
    sides: tuple[Side, ...]
    numbers: Shape  # which of each side's windows it is

    @property
    def corner(self) -> Shape:
        return tuple(side.starts[number] for side, number in zip(self.sides, self.numbers, strict=True))

    @property
    def own(self) -> Extent:
        """The pixels that are nearest to its centre, in the image's coordinates."""
        return tuple(side.nearest(number) for side, number in zip(self.sides, self.numbers, strict=True))

    @property
    def own_within(self) -> Extent:
        """`own` in the window's coordinates."""
        return tuple(slice(own.start - at, own.stop - at) for own, at in zip(self.own, self.corner, strict=True))


class Windows:
    """The windows of all images, in order. Each has targets for its `own` pixels only, so each pixel counts once.

    If the transform resizes, each image is one window. All ranks construct this, and share the reading of the sizes.
    """

    def __init__(self, scenes: Scenes, overlap: float, world: World) -> None:
        self.scenes = scenes
        self.sizes = world.share_out(self._sizes, range(len(scenes)))
        sides_for = cache(partial(self._sides, overlap))
        self.sides = [sides_for(sizes) for sizes in self.sizes]
        self.counts = [math.prod(len(side.starts) for side in sides) for sides in self.sides]
        self._ends = np.cumsum(self.counts, dtype=np.int64)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def __getitem__(self, index: int) -> Sample:
        window = self.window(index)
        if self.scenes.transform.fit == "resize":
            return self.scenes.whole(window.image)
        sample = self.scenes[window.image].window(window.corner)
        targets = []
        for target in dense_targets(sample):
            kept = without_data(target, self.scenes.transform.window_shape)
            kept[box(window.own_within)] = target[box(window.own_within)]
            targets.append(tv_tensors.Mask(kept))
        return with_dense_targets(sample, targets)

    @property
    def need_blending(self) -> bool:
        """Whether any image has several windows, or is resampled."""
        return len(self) > len(self.sizes) or any(own != scaled for own, scaled in self.sizes)

    def images_of(self, indices: Any) -> Any:
        """Returns the index of each window's image."""
        return np.searchsorted(self._ends, indices, side="right")

    def window(self, index: int) -> Window:
        image = int(self.images_of(index))
        sides = self.sides[image]
        number = index - int(self._ends[image]) + self.counts[image]
        return Window(image, sides, _unravelled(number, [range(len(side.starts)) for side in sides]))

    def _sizes(self, image: int) -> Sizes:
        try:
            return self.scenes[image].sizes
        except DamagedSample:
            shape = self.scenes.transform.window_shape
            return Sizes(shape, shape)  # reading its one window will name it, or skip it

    def _sides(self, overlap: float, sizes: Sizes) -> tuple[Side, ...]:
        transform = self.scenes.transform
        shape = transform.window_shape if transform.fit == "windows" else sizes.scaled
        return tuple(Side(*side, overlap) for side in zip(*sizes, shape, strict=True))


class WindowsInBlocks:
    """Windows without targets, in an order that gives each of the grid's `rows` whole blocks, one after another.

    A row can then blend its windows without sending any to another row. One that has finished gets blank windows.
    """

    def __init__(self, windows: Windows, rows: int, most_per_batch: int, most_across: int) -> None:
        self.windows = windows
        self._scenes = replace(windows.scenes, fields=Fields())
        self._are_finished = gives_finished_inputs(windows.scenes.samples)
        self._blocks: list[list[tuple[int, Block]]] = [[] for _ in range(rows)]
        self._ends: list[list[int]] = [[] for _ in range(rows)]
        loads = [(0, row) for row in range(rows)]
        blocks_for = cache(blocks_of)
        for image, (sides, count) in enumerate(zip(windows.sides, windows.counts, strict=True)):
            sharers = min(rows, math.ceil(count * rows / len(windows) / _LARGEST_SHARE))
            for block in blocks_for(sides, most_across, sharers):
                load, row = loads[0]
                load += math.prod(len(span.windows) for span in block)
                heapq.heapreplace(loads, (load, row))
                self._blocks[row].append((image, block))
                self._ends[row].append(load)
        longest, _ = max(loads)
        self._steps = math.ceil(longest / math.ceil(most_per_batch / rows))
        self._per_row = math.ceil(longest / self._steps)
        self.batch_size = rows * self._per_row

    def __len__(self) -> int:
        return self._steps * self.batch_size

    def __getitem__(self, index: int) -> Sample:
        found = self.window(index)
        if found is not None:
            return self._scenes[found[0].image].window(found[0].corner)
        transform = self._scenes.transform
        *frames, height, width = transform.window_shape
        dtype = torch.uint8 if transform.as_bytes and not self._are_finished else torch.float32
        blank = torch.zeros(*frames, transform.decoder.channels, height, width, dtype=dtype)
        return {"image": Aligned(blank, is_normalised=self._are_finished)}

    def window(self, index: int) -> tuple[Window, Block] | None:
        """Returns a sample's window and its block, or None for a blank."""
        step, position = divmod(index, self.batch_size)
        row, place = divmod(position, self._per_row)
        number = step * self._per_row + place
        ends = self._ends[row]
        which = bisect_right(ends, number)
        if which == len(ends):
            return None
        image, block = self._blocks[row][which]
        numbers = _unravelled(number - (ends[which - 1] if which else 0), [span.windows for span in block])
        return Window(image, self.windows.sides[image], numbers), block


@dataclass(frozen=True)
class EveryWindow:
    """Samples that each stand for all windows of one image: reading one decodes all of the image and its mask."""

    scenes: Scenes

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Sample:
        scene = self.scenes[index]
        sides = zip(*scene.sizes, self.scenes.transform.window_shape, strict=True)
        for corner in product(*(Side(*side, overlap=0).starts for side in sides)):
            sample = self.scenes.transform(scene.window(corner))
        return sample


def _unravelled(number: int, ranges: list[range]) -> Shape:
    """Returns the element of the ranges' product that has this number."""
    places = np.unravel_index(number, [len(one) for one in ranges])
    return tuple(one[place] for one, place in zip(ranges, places, strict=True))

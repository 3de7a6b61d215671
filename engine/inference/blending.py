"""Blends the values of overlapping windows with Gaussian weights, and gives each line as soon as it is final."""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ...models.decoders import PixelBands
from ..build import TaskModel
from ..data import Batch, Block, Extent, Resize, Targets, Window, WindowsInBlocks
from ..micro_batches import running
from ..tasks import DenseTask

_SIGMA = 0.125  # of a window's side, as in MONAI


class Piece(NamedTuple):
    """The blended values in one box of an image."""

    image: int
    extent: Extent  # in the file's own pixels
    values: Tensor  # [outputs, *sides]


class Blender:
    """Runs the model on a row's batches, and blends their windows. All ranks run it, and the row's leader blends."""

    def __init__(self, task_model: TaskModel, windows: WindowsInBlocks) -> None:
        assert isinstance(task_model.task, DenseTask)
        self.task = task_model.task
        self._task_model = task_model
        self._windows = windows
        self._weights = gaussian_weights(task_model.architecture.sample_shape[1:]).to(task_model.grid.device)
        self._canvas: _Canvas | None = None

    def run(self, batch: Batch) -> list[tuple[int, Window, Tensor, Piece | None]]:
        """Returns each window's position in the batch, the window, its values, and any piece that it has finished."""
        with running(self._task_model, batch):
            values = self.task.model.bands.all_gather(self._task_model.model(batch.inputs), 2)
        results = []
        for position in range(len(values) if self._task_model.grid.is_shard_leader else 0):
            found = self._windows.window(batch.first_index + position)
            if found is not None:
                results.append((position, found[0], values[position], self._add(*found, values[position])))
        return results

    def outputs(self, values: Tensor, targets: Targets) -> tuple[object, Batch]:
        """Returns the task's outputs for one sample's values [outputs, *sides], and the batch that goes with them."""
        batch = Batch(
            inputs=values.new_empty(1, 0),
            targets={name: target[None] for name, target in targets.items()},
            valid=values.new_ones(1, dtype=torch.bool),
            training=False,
            step=0,
            first_sample=0,
            global_size=1,
        )
        return self.task.outputs_of(values[None], batch, PixelBands.whole(values.shape[1])), batch

    def _add(self, window: Window, block: Block, values: Tensor) -> Piece | None:
        if self._canvas is None:
            self._canvas = _Canvas(window, block, values)
        canvas = self._canvas
        canvas.add(window, values, self._weights.to(values.dtype))
        ends = [number == span.windows[-1] for number, span in zip(window.numbers, block, strict=True)]
        if not all(ends[1:]):
            return None
        if not ends[0]:
            return canvas.finish_before(window.sides[0].covered(window.numbers[0] + 1).start)
        self._canvas = None
        return canvas.finish_before(block[0].pixels.stop)


def gaussian_weights(shape: tuple[int, ...]) -> Tensor:
    """Returns how much each pixel of a window counts, in float32.

    MONAI raises them to at least 0.001. Near the corners, a window's edge then counts fully, and shows.
    """
    offsets = [torch.arange(side) - (side - 1) / 2 for side in shape]
    profiles = [torch.exp(offset**2 / (-2 * (_SIGMA * len(offset)) ** 2)) for offset in offsets]
    return reduce(lambda earlier, profile: earlier[..., None] * profile, profiles)


class _Canvas:
    """The weighted sums of a block's unfinished lines, which are as many as one window has."""

    def __init__(self, first: Window, block: Block, values: Tensor) -> None:
        self._image = first.image
        self._extent = [span.pixels for span in block]  # of what is unfinished
        side = first.sides[0]
        sides = [pixels.stop - pixels.start for pixels in self._extent]
        sides[0] = min(sides[0], math.ceil(side.length * side.size / side.scaled))
        self._sums = values.new_zeros(len(values) + 1, *sides)  # the last is that of the weights

    def add(self, window: Window, values: Tensor, weights: Tensor) -> None:
        """Adds a window, which is first resampled to the file's own pixels."""
        sums = self._sums
        weights = weights[None]
        for dim, (side, number, pixels) in enumerate(zip(window.sides, window.numbers, self._extent, strict=True), 1):
            covered = side.covered(number)
            span = slice(max(covered.start, pixels.start), min(covered.stop, pixels.stop))
            if span.start >= span.stop:
                return
            resize = Resize(side.scaled, side.size, span)
            values = resize.linear(values, dim, side.starts[number])
            weights = resize.linear(weights, dim, side.starts[number])
            sums = sums.narrow(dim, span.start - pixels.start, span.stop - span.start)
        sums[:-1].addcmul_(values, weights)
        sums[-1:].add_(weights)

    def finish_before(self, line: int) -> Piece | None:
        """Returns the lines before this one, if any are left, and moves the others to the top."""
        lines, *others = self._extent
        count = line - lines.start
        if count <= 0:
            return None
        sums = self._sums
        piece = Piece(self._image, (slice(lines.start, line), *others), sums[:-1, :count] / sums[-1:, :count])
        self._extent[0] = slice(line, lines.stop)
        if line < lines.stop:
            rest = sums[:, count:].clone()
            sums.zero_()[:, : rest.shape[1]] = rest
        return piece

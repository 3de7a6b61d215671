"""Reads masks that hold numbers, such as depths or heights, with NaN where they have no data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ....models.errors import InputError
from ....models.preprocessing import upright
from .extents import Extent, whole
from .files import File, as_file
from .images import header_of, open_stream
from .masks import StoredMask
from .raster_file import RasterFile
from .rasters import Raster, raster_in
from .volumes import USUAL_ORIENTATION, Volume, is_volume

_LARGEST = 1e30  # beyond it lie only markers, such as float32's lowest value


class NumberReader:
    """A mask of numbers from which boxes are read. `image_size` tells which side of a bare array has the bands."""

    def __init__(
        self,
        path: File,
        max_pixels: int,
        image_size: tuple[int, ...] | None = None,
        orientation: str = USUAL_ORIENTATION,
    ) -> None:
        self._source: Volume | RasterFile
        if isinstance(path, Path) and is_volume(path):
            self._source = Volume(path, orientation, max_pixels)
        else:
            with open_stream(path) as stream:
                raster = raster_in(stream) or _image_as_raster(stream, max_pixels)
                if raster.palette is not None:
                    raise ValueError("its values stand for a palette's colours, and are no numbers")
                if raster.band_axis is None and len(raster.shape) == 3:
                    are_last = raster.shape[:2] == image_size if image_size else raster.shape[2] < raster.shape[0]
                    raster = replace(raster, band_axis=2 if are_last else 0)
                self._source = RasterFile(path, raster, raster.bands, max_pixels)
        self.size: tuple[int, ...] = self._source.size

    def read(self, extent: Extent) -> np.ndarray:
        """Returns floats as [numbers, *sides], with NaN where the file itself says that it has no data."""
        source = self._source
        if isinstance(source, Volume):
            return _without_markers(source.read(extent))
        values = source.stored(extent)
        if source.raster.has_alpha and source.raster.bands == 2:
            values = values[..., :1]
        is_missing = values == source.raster.no_data
        hidden = source.hidden(extent)
        if hidden is not None:
            is_missing |= hidden[..., None]
        return _without_markers(np.where(is_missing, np.float32("nan"), values))


class StoredNumbers(StoredMask):
    """A sample's file of numbers, or one box of it."""

    def opened(self, size: tuple[int, ...] | None = None, orientation: str = USUAL_ORIENTATION) -> Self:
        return replace(self, reader=NumberReader(self.path, self.max_pixels, size, orientation))

    def decode(self, stored: np.ndarray) -> np.ndarray:
        return without_values(stored, self.coding.ignored)


def without_values(numbers: np.ndarray, ignored: Sequence[float]) -> np.ndarray:
    """Returns the numbers with NaN in place of the ignored ones."""
    return np.where(np.isin(numbers, np.array(ignored, np.float32)), np.float32("nan"), numbers)


def moments_of(numbers: np.ndarray) -> np.ndarray:
    """Returns each number's count of pixels with data, their sum and their sum of squares, as [numbers, 3]."""
    values = numbers.reshape(len(numbers), -1).astype(np.float64)
    return np.stack([np.isfinite(values).sum(1), np.nansum(values, 1), np.nansum(values**2, 1)], axis=1)


def mean_and_std(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each number's mean and standard deviation, from `moments_of` several masks. Without data both are 0."""
    counts, sums, squares = moments.sum(0).T
    mean = sums / np.maximum(counts, 1)
    return mean, np.sqrt(np.maximum(0, squares / np.maximum(counts, 1) - mean**2))


def as_numbers(label: Any, index: int) -> np.ndarray:
    """Returns the mask of sample `index` as float32 [numbers, *sides], with NaN where it has no data."""
    if isinstance(label, StoredNumbers):
        return label.read()
    file = as_file(label)
    if isinstance(file, File):
        reader = NumberReader(file, max_pixels=2**31)
        return reader.read(whole(reader.size))
    numbers = np.asarray(label)
    if numbers.ndim not in (2, 3) or numbers.dtype.kind not in "biuf":
        raise InputError(
            f"the mask of sample {index} should be numbers as [height, width] or [numbers, height, width], not "
            f"{numbers.dtype} {list(numbers.shape)}"
        )
    return _without_markers(numbers[..., None] if numbers.ndim == 2 else np.moveaxis(numbers, 0, -1))


def _without_markers(values: np.ndarray) -> np.ndarray:
    """Returns [*sides, numbers] as float32 [numbers, *sides], with NaN for what is not finite."""
    values = np.moveaxis(values, -1, 0).astype(np.result_type(values.dtype, np.float32))
    return np.where(np.abs(values) < _LARGEST, values, np.nan).astype(np.float32, order="C")


def _image_as_raster(stream: Any, max_pixels: int) -> Raster:
    with header_of(stream, max_pixels) as image:
        values = np.atleast_3d(np.asarray(upright(image)))
        colours = values[..., :3] if values.shape[2] > 2 else values[..., :1]
        if image.mode == "P" or (colours != colours[..., :1]).any():
            raise ValueError("it is in colour, which shows numbers and does not hold them. Save them as a TIFF")
        if image.mode.endswith("A"):
            return replace(Raster.of(values[..., [0, -1]], 2), has_alpha=True)
    return Raster.of(values[..., 0])

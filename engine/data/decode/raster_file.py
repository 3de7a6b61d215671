"""A raster file from which one box after another is read."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .extents import Extent
from .files import File
from .images import open_stream
from .rasters import Raster, guarded, in_all_bands, tiff_in

_MOST_PIXELS = 10**12


class RasterFile:
    """Gives the values in any box, and where the file has no data. Construct it while the file is open.

    If it may be read `in_parts`, a TIFF on a disk is decoded only there, and data.max_pixels limits its tiles or
    strips. All else is decoded at once.
    """

    def __init__(self, file: File, raster: Raster, channels: int, max_pixels: int, in_parts: bool = True) -> None:
        self.file = file
        self.raster = raster
        self.size = raster.size(channels)
        self._channels = channels
        self._max_pixels = max_pixels
        self._segments = None
        if raster.segments is None or not isinstance(file, Path) or not in_parts:
            self._whole = raster.stored(channels, max_pixels)
        elif math.prod(self.size) > _MOST_PIXELS:
            raise ValueError(f"{self.size[1]}x{self.size[0]} pixels is past the limit of {_MOST_PIXELS:,}")
        else:
            self._segments = guarded(raster.segments)
        self._mask = self._open_mask(in_parts)

    def stored(self, extent: Extent) -> np.ndarray:
        """Returns the values as the file has them, [height, width, bands]."""
        if self._segments is None:
            return self._whole[extent]
        with open_stream(self.file) as stream:
            return guarded(self._segments.read, stream, extent, self._max_pixels)

    def read(self, extent: Extent, background: Sequence[int] | None = None) -> np.ndarray:
        """Returns [height, width, channels]: see `Raster.interpreted`."""
        return self.raster.interpreted(self.stored(extent), self._channels, background, self.masked(extent))

    def masked(self, extent: Extent) -> np.ndarray | None:
        """Returns the pixels that GDAL's mask of the file hides, [height, width, 1], or None if it has none."""
        return None if self._mask is None else self._mask.stored(extent) == 0

    def hidden(self, extent: Extent) -> np.ndarray | None:
        """Returns the pixels of a label that are masked or transparent, [height, width], or None if none can be."""
        masked = self.masked(extent)
        if self.raster.has_alpha and self.raster.bands == 2:
            is_clear = self.stored(extent)[..., 1:] == 0
            masked = is_clear if masked is None else masked | is_clear
        return None if masked is None else masked[..., 0]

    def missing(self, extent: Extent) -> np.ndarray:
        """Returns where no band has data, [height, width]."""
        values = self.stored(extent)
        is_missing = self.raster.missing(values, self._channels, self.masked(extent))
        if values.dtype.kind == "f":
            is_missing = is_missing | ~np.isfinite(values)
        return in_all_bands(is_missing) if is_missing.ndim else np.zeros(values.shape[:2], dtype=bool)

    def _open_mask(self, in_parts: bool) -> "RasterFile | None":
        if self.raster.mask is not None:
            return RasterFile(self.file, self.raster.mask, 1, self._max_pixels, in_parts)
        path = _mask_beside(self.file)
        if path is None:
            return None
        with open_stream(path) as stream:
            raster = tiff_in(stream)
            if raster is None or raster.size(1) != self.size:
                raise ValueError("it is not the mask of the image beside it")
            return RasterFile(path, raster, 1, self._max_pixels, in_parts)


def may_have_gaps(file: File, raster: Raster) -> bool:
    """Returns whether a raster has any way to say that a pixel has no data."""
    is_marked = raster.has_alpha or raster.no_data is not None or raster.mask is not None
    return is_marked or raster.dtype.kind == "f" or _mask_beside(file) is not None


def _mask_beside(file: File) -> Path | None:
    path = Path(f"{file}.msk")
    return path if isinstance(file, Path) and os.path.isfile(path) else None

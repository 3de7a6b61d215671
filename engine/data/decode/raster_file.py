"""A raster file from which one box after another is read."""

import math
from pathlib import Path

import numpy as np

from .extents import Extent
from .files import File
from .images import open_stream
from .rasters import Raster, guarded

_MOST_PIXELS = 10**12


class RasterFile:
    """Gives the stored values in any box. Construct it while the file is open.

    A TIFF on a disk is decoded in parts, and data.max_pixels limits its tiles or strips. Others are decoded at once.
    """

    def __init__(self, file: File, raster: Raster, channels: int, max_pixels: int) -> None:
        self.file = file
        self.raster = raster
        self.size = raster.size(channels)
        self._max_pixels = max_pixels
        self._segments = None
        if raster.segments is None or not isinstance(file, Path):
            self._whole = raster.stored(channels, max_pixels)
        elif math.prod(self.size) > _MOST_PIXELS:
            raise ValueError(f"{self.size[1]}x{self.size[0]} pixels is past the limit of {_MOST_PIXELS:,}")
        else:
            self._segments = guarded(raster.segments)

    def stored(self, extent: Extent) -> np.ndarray:
        """Returns [height, width, bands]."""
        if self._segments is None:
            return self._whole[extent]
        with open_stream(self.file) as stream:
            return guarded(self._segments.read, stream, extent, self._max_pixels)

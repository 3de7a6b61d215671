"""A sample's image from which one box after another is decoded."""

from functools import cached_property
from typing import Any

import numpy as np
import torchvision.transforms.v2.functional as vision

from .decoder import Decoder, Picture, is_finished
from .extents import Extent
from .files import File, as_file
from .images import open_stream
from .raster_file import RasterFile, may_have_gaps
from .rasters import raster_in


class ImageBoxes:
    """Gives the pixels in a box, and where they have no data. Nothing is decoded before it is needed."""

    def __init__(self, item: Any, decoder: Decoder) -> None:
        self._item = as_file(item)
        self._decoder = decoder

    def read(self, extent: Extent) -> Picture:
        if self._raster_file is None:
            rows, columns = extent
            return vision.crop(
                self._whole, rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start
            )
        pixels = self._raster_file.read(extent, self._decoder.background)
        if pixels.dtype.kind == "f" and np.isnan(pixels).all():  # as in a scene's corner, which needs no warning
            return self._decoder.preprocessing.scaled(pixels)
        return self._decoder.picture(pixels)

    def missing(self, extent: Extent) -> np.ndarray | None:
        """Returns where the file has no data, [height, width], or None if it has data in all of the box."""
        if not self._may_have_gaps:
            return None
        assert self._raster_file is not None
        missing = self._raster_file.missing(extent)
        return missing if missing.any() else None

    @cached_property
    def _may_have_gaps(self) -> bool:
        if not isinstance(self._item, File):
            return False
        with open_stream(self._item) as stream:
            raster = raster_in(stream)
            return raster is not None and may_have_gaps(self._item, raster)

    @cached_property
    def _raster_file(self) -> RasterFile | None:
        if not isinstance(self._item, File):
            return None
        with open_stream(self._item) as stream:
            raster = raster_in(stream)
            return (
                None
                if raster is None
                else RasterFile(self._item, raster, self._decoder.channels, self._decoder.max_pixels)
            )

    @cached_property
    def _whole(self) -> Picture:
        return self._item.float() if is_finished(self._item) else self._decoder.decode(self._item)

"""Reads a part of a TIFF, by decoding only the tiles or strips that it touches."""

import math
import os
from itertools import product
from typing import IO, Any

import numpy as np

from .extents import Extent
from .files import check_size


class TiffSegments:
    """The tiles or strips of one of tifffile's pages. It outlives the open file, and gets a stream for each read.

    It keeps the segments of the last read, since the next window shares some of the tiles, and all of the strips.
    """

    def __init__(self, page: Any) -> None:
        self._planes, _, self._height, self._width, self._samples = page.shaped
        self._segment_shape = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, self._width)
        self._offsets = page.dataoffsets
        self._byte_counts = page.databytecounts
        self._dtype = page.dtype
        self._stored_dtype = page.dtype.newbyteorder(page.parent.byteorder)
        self._is_plain = page.is_final and not page.is_tiled and all(self._byte_counts)  # one uncompressed array
        self._fill = page.nodata
        self._decode = page.decode
        self._tables = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
        self._kept: dict[int, np.ndarray | None] = {}

    def read(self, stream: IO[bytes], extent: Extent, max_pixels: int) -> np.ndarray:
        """Returns the stored values as [height, width, bands]."""
        if self._is_plain:
            shape = (self._planes, self._height, self._width, self._samples)
            if self._offsets[0] + math.prod(shape) * self._dtype.itemsize > stream.seek(0, os.SEEK_END):
                raise ValueError("it is cut short")
            whole = np.memmap(stream.name, self._stored_dtype, "r", self._offsets[0], shape)
            values = np.array(whole[:, extent[0], extent[1]], self._dtype)
        else:
            check_size(*self._segment_shape, max_pixels)
            values = self._decoded(stream, *extent)
        return np.moveaxis(values, 0, 2).reshape(*values.shape[1:3], -1)

    def _decoded(self, stream: IO[bytes], rows: slice, columns: slice) -> np.ndarray:
        """Returns [planes, height, width, samples]."""
        height, width = self._segment_shape
        down = math.ceil(self._height / height)
        across = math.ceil(self._width / width)
        shape = (self._planes, rows.stop - rows.start, columns.stop - columns.start, self._samples)
        values = np.full(shape, self._fill, self._dtype)
        earlier = self._kept
        self._kept = {}
        for plane, row, column in product(range(self._planes), _touched(rows, height), _touched(columns, width)):
            index = (plane * down + row) * across + column
            segment = earlier[index] if index in earlier else self._segment(stream, index)
            self._kept[index] = segment
            if segment is not None:
                row_source, row_target = _shared(rows, row * height, height)
                column_source, column_target = _shared(columns, column * width, width)
                values[plane, row_target, column_target] = segment[0, row_source, column_source]
        return values

    def _segment(self, stream: IO[bytes], index: int) -> np.ndarray | None:
        """Returns a decoded segment, or None for one that a sparse file leaves out."""
        if not self._offsets[index] or not self._byte_counts[index]:
            return None
        stream.seek(self._offsets[index])
        content = stream.read(self._byte_counts[index])
        if len(content) < self._byte_counts[index]:  # some codecs would decode the part that is there
            raise ValueError("it is cut short")
        return self._decode(content, index, **self._tables)[0]


def _touched(span: slice, length: int) -> range:
    return range(span.start // length, math.ceil(span.stop / length))


def _shared(span: slice, start: int, length: int) -> tuple[slice, slice]:
    """Returns the pixels that a segment shares with `span`, counted from the segment's start and from the span's."""
    first = max(span.start, start)
    stop = min(span.stop, start + length)
    return slice(first - start, stop - start), slice(first - span.start, stop - span.start)

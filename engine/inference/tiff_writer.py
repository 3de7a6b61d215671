"""Writes a map part by part as a tiled, compressed TIFF, on its input's place and with its input's gaps."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...models import InputError
from ...models.atomic import replacing
from ..data import IGNORED, Extent, ImageBoxes, MaskCoding, Shape, gdal, slabs
from .predicting import Record

_TILE = 256


class TiffWriter:
    """A `MapSink`. The file gets its name only once it has been read back whole."""

    def __init__(
        self,
        path: Path,
        size: Shape,
        coding: MaskCoding,
        names: list[str],
        place: dict[str, Any],
        tags: dict[str, str],
        source: ImageBoxes,
    ) -> None:
        self._path = path
        self._size = size
        self._source = source
        self._values = _stored_values(coding) if coding.values else None
        self._checksum = 0
        profile = {"count": len(names), "dtype": "float32", "nodata": np.nan, "predictor": 3}
        if self._values is not None:
            profile = {"count": 1, "dtype": self._values.dtype, "nodata": self._values[IGNORED]}
        layout = {"tiled": True, "blockxsize": _TILE, "blockysize": _TILE, "compress": "deflate", "bigtiff": "if_safer"}
        with gdal() as rasterio, ExitStack() as stack:
            self._partial = stack.enter_context(replacing(path))
            self._file = rasterio.open(self._partial, "w", "GTiff", size[1], size[0], **profile, **layout, **place)
            stack.callback(self._file.close)
            self._file.update_tags(**tags)
            self._describe(coding, names)
            self._stack = stack.pop_all()

    def write(self, extent: Extent, values: np.ndarray) -> None:
        missing = self._source.missing(extent)
        if missing is not None:
            values = np.where(missing, np.nan if self._values is None else IGNORED, values)
        stored = values.astype(np.float32) if self._values is None else self._values[values][None]
        with gdal():
            try:
                self._file.write(stored, window=_window(extent))
            except OSError as error:
                raise InputError(f"{self._path} cannot be written: {error.__cause__ or error}") from None
        self._checksum += _checksum(stored)

    def finish(self) -> Record:
        with gdal(), self._stack:
            self._file.close()
            if not self._reads_back():  # GDAL raises no error for what it writes as it closes
                raise InputError(f"{self._path} could not be written whole. Is the disk full?")
            with suppress(FileNotFoundError):  # GDAL puts a coordinate system there that a TIFF cannot hold
                Path(f"{self._partial}.aux.xml").replace(f"{self._path}.aux.xml")
        return {}

    def discard(self) -> None:
        with suppress(_Discarded), gdal(), self._stack:
            raise _Discarded

    def _describe(self, coding: MaskCoding, names: list[str]) -> None:
        if self._values is None:
            self._file.descriptions = names
        elif self._values.dtype == np.uint8 and coding.reading != "shades":
            colours = zip(self._values.tolist(), coding.shown_colours().tolist(), strict=False)
            self._file.write_colormap(1, {value: tuple(colour) for value, colour in colours})

    def _reads_back(self) -> bool:
        with suppress(OSError), gdal() as rasterio, rasterio.open(self._partial, driver="GTiff") as file:
            return self._checksum == sum(_checksum(file.read(window=_window(slab))) for slab in slabs(self._size))
        return False


class _Discarded(Exception):
    """Makes `replacing` remove its partial file."""


def narrowest(values: list[int]) -> np.ndarray:
    """Returns whole numbers in the smallest of the usual types that holds them."""
    types = (np.uint8, np.int16, np.uint16, np.int32)
    fitting = (one for one in types if np.iinfo(one).min <= min(values) and max(values) <= np.iinfo(one).max)
    return np.array(values, next(fitting))


def _stored_values(coding: MaskCoding) -> np.ndarray:
    """Returns each class's value, and last the value for no data. Classes in colour are stored as indices."""
    is_in_colour = coding.reading == "colours"
    values = list(range(len(coding.values))) if is_in_colour else coding.values
    candidates = [*([] if is_in_colour else coding.ignored), *range(255, -1, -1), min(values) - 1]
    return narrowest([*values, next(value for value in candidates if value not in values)])


def _window(extent: Extent) -> tuple[tuple[int, int], ...]:
    return tuple((side.start, side.stop) for side in extent)


def _checksum(values: np.ndarray) -> int:
    """Returns a sum of the values' bits, which does not depend on how they are cut into parts."""
    return int(values.view(f"u{values.itemsize}").sum(dtype=np.uint64))

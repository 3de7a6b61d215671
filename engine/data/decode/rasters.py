"""Images as arrays of their own values: TIFF with any depth and bands, 16-bit PNG, and .npy."""

import io
import logging
import math
import struct
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from .files import check_size
from .images import Size

_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
NPY_MARK, _PNG_MARK = b"\x93NUMPY", b"\x89PNG"
_PNG_BANDS = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type
_VALUES_A_PIXEL = 4  # for data.max_pixels, so that many bands count too
_NO_DATA_TAG = 42113  # GDAL's


@dataclass(frozen=True)
class Raster:
    """What the header tells. It can be decoded while its file is open."""

    shape: tuple[int, ...]
    dtype: np.dtype
    decode: Callable[[], np.ndarray]
    band_axis: int | None = None  # if the file records it
    has_alpha: bool = False
    orientation: int = 1  # as EXIF numbers them
    no_data: float | None = None
    is_for_viewers: bool = False  # Pillow reads it, though to 8 bits a colour
    negative_bits: int = 0  # if zero is white: how many bits a value has

    @classmethod
    def of(cls, array: np.ndarray, band_axis: int | None = None) -> "Raster":
        return cls(array.shape, array.dtype, lambda: array, band_axis)

    @property
    def is_deep(self) -> bool:
        return self.dtype.itemsize > 1 or self.dtype.kind == "i"

    def possible_sizes(self) -> list[Size]:
        """Without knowing how many bands there should be."""
        self._check_form()
        axes = (0, 2) if self.band_axis is None else (self.band_axis,)
        return [self._size(axis) for axis in axes]

    def size(self, channels: int) -> Size:
        return self._size(self._axis_for(channels))

    def read(self, channels: int, max_pixels: int) -> np.ndarray:
        """[height, width, channels], with NaN where the file says that it has no data."""
        axis = self._axis_for(channels)
        check_size(*self._size(axis), max_pixels)
        if (count := math.prod(self.shape)) > _VALUES_A_PIXEL * max_pixels:
            raise ValueError(f"its {count:,} values are past {_VALUES_A_PIXEL} times data.max_pixels={max_pixels:,}")
        values = self.decode().reshape(self.shape)
        values = values[..., None] if values.ndim == 2 else np.moveaxis(values, axis, -1)
        is_missing = values == self.no_data if self.no_data is not None and self.is_deep else np.False_
        if self.has_alpha and values.shape[2] != channels:
            if self.is_deep and len(np.unique(values[::8, ::8, -1])) > 2:
                warnings.warn(
                    "some images mark their last band as transparency, so it only tells where they have no data. "
                    f"If it is a measurement, set model.in_chans={values.shape[2]}.",
                    stacklevel=1,
                )
            values, is_missing = values[..., :-1], values[..., -1:] == 0
        if self.negative_bits:
            values = _positive(values, self.negative_bits)
        if is_missing.any():
            values = np.where(is_missing, np.float32("nan"), values)
        if values.shape[2] > channels:
            values = values.mean(2, keepdims=True).astype(values.dtype)
        values = values.swapaxes(0, 1) if self.orientation >= 5 else values
        rows, columns = (-1 if self.orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
        return np.broadcast_to(values[::rows, ::columns], (*values.shape[:2], channels))

    def _check_form(self) -> None:
        if len(self.shape) not in (2, 3) or self.dtype.kind not in "biuf" or not math.prod(self.shape):
            raise ValueError(
                f"it holds {self.dtype} {list(self.shape)}, and an image has numbers in rows, columns and bands or "
                "pages"
            )

    def _size(self, band_axis: int) -> Size:
        height, width = self.shape[-2:] if band_axis == 0 else self.shape[:2]
        return (width, height) if self.orientation >= 5 else (height, width)

    def _axis_for(self, channels: int) -> int:
        self._check_form()
        axis, first, last = self.band_axis, self.shape[0], self.shape[-1]
        if len(self.shape) == 3 and axis is None:
            if first == last == channels > 1:
                raise ValueError(f"its shape {list(self.shape)} could have its bands first or last. Save it as a TIFF")
            axis = 2 if last == channels or (first != channels and last <= first) else 0
        bands = self.shape[axis or 0] if len(self.shape) == 3 else 1
        is_ordinary = channels in (1, 3) and bands - self.has_alpha in (1, 3)
        if bands != channels and not is_ordinary:
            counted = f"{bands} bands or pages" if bands > 1 else "1 band"
            raise ValueError(f"it has {counted}, and the model takes {channels} channels: see model.in_chans")
        return axis or 0


def _positive(values: np.ndarray, bits: int) -> np.ndarray:
    if values.dtype.kind == "u":
        return 2**bits - 1 - values
    return 1 - values if values.dtype.kind == "f" else ~values


def raster_in(stream: IO[bytes]) -> Raster | None:
    """By the content. None for what only Pillow reads."""
    start = stream.read(26)
    stream.seek(0)
    if start.startswith(NPY_MARK):
        return _npy(stream)
    if start.startswith(_TIFF_MARKS):
        return _guarded(_tiff, stream)
    if start.startswith(_PNG_MARK) and len(start) == 26 and start[24] == 16 and start[25] in _PNG_BANDS:
        return _png(stream, start)
    return None


def load_npy(stream: IO[bytes]) -> np.ndarray:
    """A file on disk is mapped, so that only what is used is read."""
    if stream.read(len(NPY_MARK)) != NPY_MARK:
        raise ValueError("it is not a .npy file")
    stream.seek(0)
    if not isinstance(stream, io.BytesIO):
        return np.load(stream.name, mmap_mode="r", allow_pickle=False)
    try:
        return np.load(stream, allow_pickle=False)
    except MemoryError:
        raise ValueError("its header claims more than it holds") from None


def _npy(stream: IO[bytes]) -> Raster:
    array = load_npy(stream)
    return Raster.of(array[0] if array.ndim == 4 and len(array) == 1 else array)


def _png(stream: IO[bytes], start: bytes) -> Raster:
    def decode() -> np.ndarray:
        import imagecodecs

        return np.atleast_3d(imagecodecs.png_decode(stream.read()))[..., :bands]

    (width, height), bands = struct.unpack(">II", start[16:24]), _PNG_BANDS[start[25]]
    shape = (height, width, bands)
    return Raster(shape, np.dtype(np.uint16), lambda: _guarded(decode), 2, bands in (2, 4), is_for_viewers=True)


def _tiff(stream: IO[bytes]) -> Raster:
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it has a line for each odd tag of each file
    file = tifffile.TiffFile(stream, name="the file", is_ome=False)  # OME's metadata can name further files
    first, page = file.series[0], file.series[0].keyframe
    # Pages that were appended one by one are each a series. Smaller ones are previews.
    alike = [series for series in file.series if series.shape == first.shape and not series.keyframe.is_mask]
    lengths = zip((len(alike), *first.shape), f"I{first.axes}", strict=True)
    shape, axes = zip(*((length, axis) for length, axis in lengths if length > 1 or axis in "YX"), strict=True)
    # tifffile stores any array as pages of its last two axes, and calls the others Q.
    band_axis = 2 if axes[-1] == "S" else None if axes[0] == "Q" else 0
    is_grey = page.photometric in (0, 1)
    has_alpha = len(page.extrasamples) == 1 and (page.extrasamples[0] != 0 or not is_grey)
    is_one_picture = math.prod(shape) == math.prod(page.shape) and page.samplesperpixel - has_alpha <= 4
    is_one_picture = is_one_picture and (not is_grey or page.samplesperpixel - has_alpha == 1)
    no_data, orientation = page.tags.valueof(_NO_DATA_TAG), page.tags.valueof("Orientation")
    return Raster(
        shape,
        first.dtype,
        lambda: _guarded(lambda: np.stack([series.asarray(maxworkers=1) for series in alike])),
        band_axis,
        has_alpha,
        int(orientation) if orientation in range(1, 9) else 1,
        None if no_data is None else float(no_data),
        is_one_picture and first.dtype in (np.bool_, np.uint8, np.uint16),
        page.bitspersample if page.tags.valueof("PhotometricInterpretation") == 0 else 0,
    )


def _guarded(read: Callable[..., Any], *arguments: Any) -> Any:
    """A damaged file makes tifffile and its codecs raise errors of many kinds."""
    try:
        return read(*arguments)
    except (RuntimeError, LookupError, TypeError, ArithmeticError, AttributeError) as error:
        raise ValueError(f"it is damaged ({error})") from None

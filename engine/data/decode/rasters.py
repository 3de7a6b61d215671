"""Reads images as arrays of their stored values: TIFF with any depth and bands, 16-bit PNG, and .npy."""

import io
import logging
import math
import struct
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import IO, Any

import numpy as np
from PIL import Image

from .files import check_size
from .images import Size
from .tiff_segments import TiffSegments

_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
NPY_MARK = b"\x93NUMPY"
_PNG_MARK = b"\x89PNG"
_PNG_BANDS = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type
_VALUES_PER_PIXEL = 4  # for data.max_pixels, so that many bands count too
_PILLOW_MODES = {"SEPARATED": "CMYK", "YCBCR": "YCbCr", "CIELAB": "LAB"}  # by a TIFF's colour space
_NO_DATA_TAG = 42113  # GDAL's


@dataclass(frozen=True)
class Raster:
    """An image as its header describes it. It can be decoded while its file is open."""

    shape: tuple[int, ...]
    dtype: np.dtype
    decode: Callable[[], np.ndarray]
    band_axis: int | None = None  # if the file records it
    has_alpha: bool = False
    orientation: int = 1  # as EXIF numbers them
    no_data: float | None = None
    is_in_colour: bool = False  # whether the file calls its first bands red, green and blue
    palette: np.ndarray | None = None  # bytes [values, 3], if the values stand for colours
    bits: int = 0  # of a value, if the file says
    is_negative: bool = False  # whether zero is white
    segments: Callable[[], TiffSegments] | None = None  # if it can be decoded in parts
    mask: "Raster | None" = None  # GDAL's, which is 0 where the file has no data

    @classmethod
    def of(cls, array: np.ndarray, band_axis: int | None = None) -> "Raster":
        return cls(array.shape, array.dtype, lambda: array, band_axis)

    @property
    def is_deep(self) -> bool:
        return self.dtype.itemsize > 1 or self.dtype.kind == "i"

    @property
    def bands(self) -> int:
        return self.shape[self.band_axis or 0] if len(self.shape) > 2 else 1

    def possible_sizes(self) -> list[Size]:
        """Returns the size for each axis that could hold the bands."""
        self._check_form()
        axes = (0, 2) if self.band_axis is None else (self.band_axis,)
        return [self._size(axis) for axis in axes]

    def size(self, channels: int) -> Size:
        return self._size(self._axis_for(channels))

    def stored(self, channels: int, max_pixels: int) -> np.ndarray:
        """Returns the upright image's values as [height, width, bands], as the file has them."""
        axis = self._axis_for(channels)
        check_size(*self._size(axis), max_pixels)
        count = math.prod(self.shape)
        if count > _VALUES_PER_PIXEL * max_pixels:
            raise ValueError(f"its {count:,} values are past {_VALUES_PER_PIXEL} times data.max_pixels={max_pixels:,}")
        values = self.decode().reshape(self.shape)
        return _upright(values[..., None] if values.ndim == 2 else np.moveaxis(values, axis, -1), self.orientation)

    def read(self, channels: int, max_pixels: int, background: Sequence[int] | None = None) -> np.ndarray:
        """Returns the upright image as [height, width, channels]: see `interpreted`."""
        return self.interpreted(self.stored(channels, max_pixels), channels, background)

    def missing(self, values: np.ndarray, channels: int, masked: np.ndarray | None = None) -> Any:
        """Returns which stored values the file marks as "no data": [height, width, 1 or bands], or just False."""
        is_missing: Any = np.False_
        if self.has_alpha and values.shape[2] != channels:
            is_missing = values[..., -1:] == 0
        elif self.no_data is not None:
            is_missing = values == self.no_data
            if not self.is_deep:  # among 256 levels, one band of a real colour often has that value
                is_missing = in_all_bands(is_missing)[..., None]
        return is_missing if masked is None else is_missing | masked

    def interpreted(
        self,
        values: np.ndarray,
        channels: int,
        background: Sequence[int] | None = None,
        masked: np.ndarray | None = None,
    ) -> np.ndarray:
        """Returns stored values as a viewer shows them, with so many channels.

        Where they are `missing`, deep pixels are NaN, and bytes have the `background`, which has one per channel.
        """
        is_missing = self.missing(values, channels, masked)
        if self.has_alpha and values.shape[2] != channels:
            if len(np.unique(values[::8, ::8, -1])) > 2:
                warnings.warn(
                    "some images mark their last band as transparency, so it only tells where they have no data. "
                    f"If it is a measurement, set model.in_chans={values.shape[2]}.",
                    stacklevel=1,
                )
            values = values[..., :-1]
        values = self._as_shown(values)
        if values.shape[2] > channels and values.dtype == np.uint8:
            values = np.asarray(Image.fromarray(np.ascontiguousarray(values)).convert("L"))[..., None]
        if is_missing.any() and values.dtype != np.uint8:
            values = np.where(is_missing, np.float32("nan"), values)
        elif is_missing.any() and background is not None:
            values = np.where(is_missing, np.array(background, np.uint8), values)
        if values.shape[2] > channels:
            values = values.mean(2, keepdims=True).astype(values.dtype)
        return np.broadcast_to(values, (*values.shape[:2], channels))

    def _as_shown(self, values: np.ndarray) -> np.ndarray:
        """Returns the values through any palette, with zero as black, and with fewer than 8 bits spread over 8."""
        if self.palette is not None:
            return self.palette[values[..., 0].astype(np.intp)]
        if self.is_negative:
            values = _positive(values, self.bits)
        if 0 < self.bits < 8:
            values = values * np.uint8(255 // (2**self.bits - 1))
        return values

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
        """Returns the axis of the bands, or raises ValueError if they do not fit a model with these channels."""
        self._check_form()
        axis = self.band_axis
        first = self.shape[0]
        last = self.shape[-1]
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


def in_all_bands(flags: np.ndarray) -> np.ndarray:
    """Returns `flags.all(2)`, which NumPy itself is slow at for so short an axis."""
    return reduce(np.logical_and, np.moveaxis(flags, 2, 0))


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Returns a view of [height, width, bands] with an EXIF orientation applied."""
    if orientation >= 5:
        values = values.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values


def _positive(values: np.ndarray, bits: int) -> np.ndarray:
    """Inverts an image in which zero is white."""
    if values.dtype.kind == "u":
        return 2**bits - 1 - values
    return 1 - values if values.dtype.kind == "f" else ~values


def raster_in(stream: IO[bytes]) -> Raster | None:
    """Returns the raster in a TIFF, a 16-bit PNG or a .npy file, known by its first bytes. Other files give None."""
    start = stream.read(26)
    stream.seek(0)
    if start.startswith(NPY_MARK):
        return _npy(stream)
    if start.startswith(_TIFF_MARKS):
        return guarded(_tiff, stream)
    if start.startswith(_PNG_MARK) and len(start) == 26 and start[24] == 16 and start[25] in _PNG_BANDS:
        return _png(stream, start)
    return None


def tiff_in(stream: IO[bytes]) -> Raster | None:
    """Returns the raster in a TIFF. Other files give None."""
    return guarded(_tiff, stream) if is_tiff(stream) else None


def is_tiff(stream: IO[bytes]) -> bool:
    start = stream.read(4)
    stream.seek(0)
    return start.startswith(_TIFF_MARKS)


def load_npy(stream: IO[bytes]) -> np.ndarray:
    """Returns the array in a .npy file. One on a disk is memory-mapped, so that only what is used is read."""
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

    width, height = struct.unpack(">II", start[16:24])
    bands = _PNG_BANDS[start[25]]
    return Raster(
        shape=(height, width, bands),
        dtype=np.dtype(np.uint16),
        decode=lambda: guarded(decode),
        band_axis=2,
        has_alpha=bands in (2, 4),
    )


def _tiff(stream: IO[bytes]) -> Raster:
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it has a line for each odd tag of each file
    file = tifffile.TiffFile(stream, name="the file", is_ome=False)  # OME's metadata can name further files
    first = file.series[0]
    page = first.keyframe
    # Pages that were appended one by one are each a series. Smaller ones are previews.
    alike = [series for series in file.series if series.shape == first.shape and not series.keyframe.is_mask]
    lengths = zip((len(alike), *first.shape), f"I{first.axes}", strict=True)
    shape, axes = zip(*((length, axis) for length, axis in lengths if length > 1 or axis in "YX"), strict=True)
    band_axis: int | None = 0
    if axes[-1] == "S":
        band_axis = 2
    elif axes[0] == "Q":  # tifffile stores any array as pages of its last two axes, and calls the others Q
        band_axis = None
    colours = page.photometric.name if hasattr(page.photometric, "name") else "MINISBLACK"
    is_grey = colours.startswith("MINIS")
    has_alpha = len(page.extrasamples) == 1 and (page.extrasamples[0] != 0 or not is_grey)
    has_alpha |= colours == "RGB" and page.samplesperpixel == 4
    # The JPEG decoder itself turns YCbCr into RGB.
    is_decoded = colours == "YCBCR" and page.compression in (6, 7) and page.planarconfig == 1
    mode = None if is_decoded or len(shape) != 3 or first.dtype != np.uint8 else _PILLOW_MODES.get(colours)
    no_data = page.tags.valueof(_NO_DATA_TAG)
    orientation = page.tags.valueof("Orientation")
    palette = None
    if colours == "PALETTE" and page.colormap is not None:
        entries = page.colormap.T
        palette = (entries >> 8 if entries.max() > 255 else entries).astype(np.uint8)

    def decode() -> np.ndarray:
        values = np.stack([series.asarray(maxworkers=1) for series in alike])
        return values if mode is None else _as_rgb(np.moveaxis(values.reshape(shape), band_axis or 0, -1), mode)

    size = (page.imagelength, page.imagewidth)
    masks = [series.keyframe for series in file.series if series.keyframe.is_mask and series.keyframe.shape == size]
    is_upright = orientation not in range(2, 9)
    is_one_plain_page = len(alike) == len(first) == page.imagedepth == 1 and mode is None and band_axis is not None
    return Raster(
        shape=shape if mode is None else (page.imagelength, page.imagewidth, 3),
        dtype=first.dtype,
        decode=lambda: guarded(decode),
        band_axis=band_axis if mode is None else 2,
        has_alpha=has_alpha and mode is None,
        orientation=int(orientation) if orientation in range(1, 9) else 1,
        no_data=None if no_data is None else float(no_data),
        is_in_colour=not is_grey and palette is None and len(shape) == 3,
        palette=palette,
        bits=page.bitspersample if isinstance(page.bitspersample, int) else 0,
        is_negative=page.tags.valueof("PhotometricInterpretation") == 0,
        segments=partial(TiffSegments, page) if is_one_plain_page and is_upright else None,
        mask=_mask(masks[0]) if masks and is_upright and not page.is_mask else None,
    )


def _mask(page: Any) -> Raster:
    return Raster(page.shape, page.dtype, partial(guarded, page.asarray), segments=partial(TiffSegments, page))


def _as_rgb(values: np.ndarray, mode: str) -> np.ndarray:
    """Converts bytes [height, width, bands] from one of Pillow's colour spaces."""
    values = values[..., : Image.getmodebands(mode)]
    return np.asarray(Image.frombytes(mode, values.shape[1::-1], values.tobytes()).convert("RGB"))


def guarded(read: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `read`, and turns the many kinds of error that a damaged file causes in tifffile into ValueError."""
    try:
        return read(*arguments)
    except (RuntimeError, LookupError, TypeError, ArithmeticError, AttributeError) as error:
        raise ValueError(f"it is damaged ({error})") from None

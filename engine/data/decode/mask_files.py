"""Reads the values in mask files, as people save them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from ....models.errors import InputError
from ....models.preprocessing import upright
from .extents import Extent, whole
from .files import DamagedSample, File
from .images import open_stream, opened
from .raster_file import RasterFile
from .rasters import Raster, load_npy, tiff_in
from .volumes import USUAL_ORIENTATION, Volume, is_volume

IGNORED = -1
WHITE = 255
GREY = 0x010101  # a grey level times this is its colour as 0xRRGGBB
# What counts as a pixel's value: the stored number, its grey level in the palette, or its colour.
ValueKind = Literal["numbers", "shades", "colours"]
_MOST_RINGING = 64  # how far a JPEG of black and white strays from them, except at the very edges
_MOST_ROUNDING = 0.01
NUMBERS_ADVICE = "For a number at each pixel, such as a height, set task.name to pixel_regression."


@dataclass(frozen=True)
class MaskFile:
    """The pixels of a mask file, before they are given classes."""

    numbers: np.ndarray | None  # [height, width] or a volume: indices or grey levels, or None for an image in colour
    colours: np.ndarray | None  # 0xRRGGBB; None if `numbers` say it all
    palette: np.ndarray | None = None  # each index's colour
    no_data: float | None = None  # the value that the file marks so
    hidden: np.ndarray | None = None  # where a TIFF's mask or transparency says that there is no label

    @classmethod
    def of_image(cls, path: File, max_pixels: int) -> "MaskFile":
        """Reads a mask in one of Pillow's formats."""
        with opened(path, max_pixels) as stored:
            image = upright(stored).copy()
        if image.mode == "P":
            entries = np.zeros((256, 3), np.uint8)
            listed = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
            entries[: len(listed)] = listed
            return cls(np.asarray(image), None, _packed(entries))
        if path.suffix.lower() in (".jpg", ".jpeg", ".jfif"):
            return cls(_black_or_white(image, path), None)
        if image.mode == "1":
            return cls(np.asarray(image.convert("L")), None)
        if len(image.getbands()) == 1:
            return cls(_whole_numbers(np.asarray(image), path), None)
        pixels = np.asarray(image.convert("RGBA"))
        return cls.of_colours(pixels[..., :3] * (pixels[..., 3:] > 0), path)  # unpainted pixels are the background

    @classmethod
    def of_one_band(cls, tiff: Raster, values: np.ndarray, path: File) -> "MaskFile":
        """Takes a TIFF's stored values, though a viewer may show them inverted or through a palette."""
        numbers = values * np.uint8(WHITE) if values.dtype == np.bool_ else values
        if numbers.dtype.kind == "f":
            numbers = np.where(np.isnan(numbers) | (numbers == tiff.no_data), IGNORED, numbers)
        palette = None if tiff.palette is None else _packed(tiff.palette)
        return cls(_whole_numbers(numbers, path), None, palette, tiff.no_data)

    @classmethod
    def of_colours(cls, pixels: np.ndarray, path: File) -> "MaskFile":
        if (pixels == pixels[..., :1]).all():
            return cls(_whole_numbers(pixels[..., 0], path), None)
        if pixels.dtype != np.uint8:
            raise InputError(f"{path} is in colour with {pixels.dtype} values, and a mask's colours have 8 bits")
        return cls(None, _packed(pixels))

    def within(self, extent: Extent) -> "MaskFile":
        numbers, colours, hidden = (
            one if one is None else one[extent] for one in (self.numbers, self.colours, self.hidden)
        )
        return replace(self, numbers=numbers, colours=colours, hidden=hidden)

    def values(self, reading: ValueKind) -> np.ndarray | None:
        """Returns each pixel's value of this kind, or None if numbers are asked of a mask in colour."""
        if self.numbers is None:
            return self.colours if reading == "colours" else None
        if self.palette is not None and reading != "numbers":
            return self.palette[self.numbers] // (GREY if reading == "shades" else 1)
        return self.numbers.astype(np.int32) * GREY if reading == "colours" else self.numbers


class MaskReader:
    """A mask file from which boxes are read. A TIFF with one band is decoded only there."""

    def __init__(self, path: File, max_pixels: int, orientation: str = USUAL_ORIENTATION) -> None:
        self.path = path
        self.size: tuple[int, ...]
        self._source = self._open(max_pixels, orientation)
        if isinstance(self._source, MaskFile):
            self.size = np.shape(self._source.colours if self._source.numbers is None else self._source.numbers)  # type: ignore[arg-type]
        else:
            self.size = self._source.size

    def read(self, extent: Extent) -> MaskFile:
        source = self._source
        if isinstance(source, MaskFile):
            return source.within(extent)
        if isinstance(source, RasterFile):
            file = MaskFile.of_one_band(source.raster, source.stored(extent)[..., 0], self.path)
            return replace(file, hidden=source.hidden(extent))
        values = source.read(extent)[..., 0]
        if values.dtype.kind == "f":  # a slope in the header leaves classes a little off
            values = np.where(np.abs(values - values.round()) < _MOST_ROUNDING, values.round(), values)
        return MaskFile(_whole_numbers(values, self.path), None)

    def _open(self, max_pixels: int, orientation: str) -> MaskFile | RasterFile | Volume:
        path = self.path
        if isinstance(path, Path) and is_volume(path):
            volume = Volume(path, orientation, max_pixels)
            if volume.channels > 1:
                raise DamagedSample(f"{path} has {volume.channels} channels, and a mask has one value for each voxel")
            return volume
        if path.suffix.lower() == ".npy":
            array = _load_array(path)
            if array.ndim != 2:
                raise InputError(f"{path} should hold one number for each pixel, not {list(array.shape)}")
            return MaskFile(_whole_numbers(array, path), None)
        with open_stream(path) as stream:
            tiff = tiff_in(stream)
            if tiff is not None and not tiff.is_in_colour:
                if len(tiff.shape) > 2 and not (tiff.has_alpha and tiff.bands == 2):
                    raise ValueError(f"it has {tiff.bands} pages or bands, and a mask has one value for each pixel")
                return RasterFile(path, tiff, 1, max_pixels)
            colours = None if tiff is None else RasterFile(path, tiff, 3, max_pixels, in_parts=False)
        if colours is None:
            return MaskFile.of_image(path, max_pixels)
        extent = whole(colours.size)
        pixels = colours.raster.interpreted(colours.stored(extent), 3, background=(0, 0, 0))
        masked = colours.masked(extent)
        return replace(MaskFile.of_colours(pixels, path), hidden=None if masked is None else masked[..., 0])


def _packed(pixels: np.ndarray) -> np.ndarray:
    """Returns RGB bytes [..., 3] as integers 0xRRGGBB."""
    return pixels.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], dtype=np.int32)


def _load_array(path: File) -> np.ndarray:
    with open_stream(path) as stream:
        array = np.array(load_npy(stream))
    return array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array


def _whole_numbers(values: np.ndarray, path: File) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise InputError(f"{path} should hold one number for each pixel, not {values.dtype} {list(values.shape)}")
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        raise InputError(f"{path} holds numbers that are not whole, and so are no classes. {NUMBERS_ADVICE}")
    return values if values.dtype == np.uint8 else values.astype(np.int32)


def _black_or_white(image: Image.Image, path: File) -> np.ndarray:
    """Returns a JPEG mask as 0 and 255, or raises InputError if it had other values."""
    pixels = np.asarray(image.convert("RGB")).astype(np.int16)
    mask = np.where(pixels.mean(2) > WHITE / 2, WHITE, 0)
    is_far_off = np.abs(pixels - mask[..., None]).max(2) > _MOST_RINGING
    if is_far_off.mean() > 0.02 or 0 < pixels.max() <= _MOST_RINGING:
        raise InputError(f"{path} is a JPEG, which blurs a mask's values unless they are black and white. Use PNG.")
    return mask.astype(np.uint8)

"""Reads and writes mask files, and translates between their values and classes."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from matplotlib import colormaps
from PIL import Image

from ....models.errors import InputError
from ....models.preprocessing import upright
from .extents import Extent, whole
from .files import DamagedSample, File, as_file
from .images import open_stream, opened
from .raster_file import RasterFile
from .rasters import Raster, load_npy, tiff_in
from .volumes import USUAL_ORIENTATION, Volume, is_volume

IGNORED = -1
MOST_CLASSES = 32_767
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
        if self.numbers is not None:
            return replace(self, numbers=self.numbers[extent])
        assert self.colours is not None
        return replace(self, colours=self.colours[extent])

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
            return MaskFile.of_one_band(source.raster, source.stored(extent)[..., 0], self.path)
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
            pixels = None if tiff is None else tiff.read(3, max_pixels, background=(0, 0, 0))
        return MaskFile.of_image(path, max_pixels) if pixels is None else MaskFile.of_colours(pixels, path)


@dataclass(frozen=True)
class MaskCoding:
    """Maps a mask's values to classes. It is saved with the weights, so that predictions look like the masks.

    Masks of numbers have no `values`, and only say which are `ignored`.
    """

    reading: ValueKind
    values: list[int]  # one for each class
    ignored: list[Any]  # whole numbers, except in masks of numbers
    palette: list[int] | None = None  # each class's colour, if the masks' indices had one
    ignores_rest: bool = False  # whether every value that is no class's is ignored

    @classmethod
    def of_indices(cls, classes: int) -> "MaskCoding":
        """Returns the coding in which each value is its class's index."""
        return cls("numbers", list(range(classes)), [WHITE] if classes <= WHITE else [])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def ignores(self, value: int) -> bool:
        return value in self.ignored or (self.ignores_rest and value not in self.values)

    def spell(self, value: int) -> str:
        """Returns a value as a config would give it."""
        return f"#{value:06x}" if self.reading == "colours" else str(value)

    def decode(self, file: MaskFile, path: File) -> np.ndarray:
        """Returns each pixel's class, or IGNORED."""
        values = file.values(self.reading)
        if values is None:
            raise InputError(f"{path} is in colour, and the other masks hold numbers")
        known = np.array([*self.values, *self.ignored])
        classes = np.array([*range(len(self.values)), *[IGNORED] * len(self.ignored)], dtype=np.int16)
        order = np.argsort(known, kind="stable")
        places = order[np.searchsorted(known[order], values).clip(max=len(known) - 1)]
        is_unknown = known[places] != values
        if is_unknown.any() and not self.ignores_rest:
            raise self.unknown_value_error(path, int(values[is_unknown][0]))
        return np.where(is_unknown, np.int16(IGNORED), classes[places])

    def unknown_value_error(self, path: File, value: int) -> InputError:
        known = ", ".join(map(self.spell, self.values[:8])) + (", ..." if len(self.values) > 8 else "")
        return InputError(
            f"{path} holds the value {self.spell(value)}, which is none of the {len(self.values)} classes' ({known}). "
            "See data.mask_values and data.ignore_value."
        )

    def encode(self, classes: np.ndarray) -> Image.Image:
        """Returns classes as a mask image. Small indices get a palette, so that a viewer shows more than black."""
        storable = [value for value in self.ignored if 0 <= value <= max(WHITE, *self.values)]
        values = np.array([*self.values, (*storable, *self.values)[0]])  # IGNORED is -1
        if self.reading == "colours":
            return Image.fromarray(_unpacked(values)[classes])
        if min(self.values) < 0 or max(self.values) > WHITE:
            return Image.fromarray(values.astype(np.uint16)[classes])
        image = Image.fromarray(values.astype(np.uint8)[classes])
        if self.reading == "numbers" and WHITE not in self.values:
            palette = np.zeros((256, 3), np.uint8)
            palette[self.values] = self.shown_colours()
            image.putpalette(palette.tobytes())
        return image

    def shown_colours(self) -> np.ndarray:
        """Returns the colour in which each class is drawn, as bytes [classes, 3]."""
        if self.reading == "colours":
            return _unpacked(np.array(self.values))
        if self.palette is not None and any(colour % GREY for colour in self.palette):
            return _unpacked(np.array(self.palette))
        shades = np.array(colormaps["tab20"].colors)  # type: ignore[attr-defined]
        strong_first = np.concatenate([shades[::2], shades[1::2]])
        colours = (255 * np.resize(strong_first, (len(self.values) - 1, 3))).astype(np.uint8)
        return np.concatenate([np.zeros((1, 3), np.uint8), colours])


@dataclass(frozen=True)
class StoredMask:
    """A sample's mask file, or one box of it, which is decoded only when it is needed."""

    path: File
    coding: MaskCoding
    max_pixels: int
    reader: Any = None  # once it is `opened`
    extent: Extent | None = None

    def opened(self, size: tuple[int, ...] | None = None, orientation: str = USUAL_ORIENTATION) -> Self:
        """Returns the mask with a reader, which all of its boxes share. `size` is that of its image."""
        return replace(self, reader=MaskReader(self.path, self.max_pixels, orientation))

    def read(self) -> np.ndarray:
        reader = self.reader or self.opened().reader
        if self.extent is None and math.prod(reader.size) > self.max_pixels:
            raise DamagedSample(f"{self.path} is past the limit data.max_pixels={self.max_pixels:,}")
        return self.decode(reader.read(self.extent or whole(reader.size)))

    def decode(self, stored: Any) -> np.ndarray:
        return self.coding.decode(stored, self.path)


def as_mask(label: Any, classes: int, index: int) -> np.ndarray:
    """Returns the mask of sample `index` as int16 [height, width], with IGNORED for pixels that do not count.

    A Dataset's mask holds the classes' indices, and -1 or 255 for such pixels.
    """
    if isinstance(label, StoredMask):
        return label.read()
    file = as_file(label)
    if isinstance(file, File):
        reader = MaskReader(file, max_pixels=2**31)
        label = reader.read(whole(reader.size)).values("numbers")
    mask = np.asarray(label)
    if mask.ndim == 3 and len(mask) == 1:
        mask = mask[0]
    if mask.ndim != 2 or mask.dtype.kind not in "biu":
        raise InputError(
            f"the mask of sample {index} should be integers as [height, width], not {mask.dtype} {list(mask.shape)}"
        )
    mask = mask.astype(np.int32)
    if classes <= WHITE:
        mask[mask == WHITE] = IGNORED
    unknown = mask[(mask < IGNORED) | (mask >= classes)]
    if unknown.size:
        raise InputError(f"the mask of sample {index} holds {unknown[0]}, and the classes are 0 to {classes - 1}")
    return mask.astype(np.int16)


def _packed(pixels: np.ndarray) -> np.ndarray:
    """Returns RGB bytes [..., 3] as integers 0xRRGGBB."""
    return pixels.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], dtype=np.int32)


def _unpacked(colours: np.ndarray) -> np.ndarray:
    return np.stack([colours >> 16, colours >> 8 & 255, colours & 255], axis=-1).astype(np.uint8)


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

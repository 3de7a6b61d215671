"""Translates between the values in mask files and classes."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from matplotlib import colormaps
from PIL import Image

from ....models.errors import InputError
from .extents import Extent, whole
from .files import DamagedSample, File, as_file
from .mask_files import GREY, IGNORED, WHITE, MaskFile, MaskReader, ValueKind
from .volumes import USUAL_ORIENTATION

MOST_CLASSES = 32_767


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
        is_hidden = np.False_ if file.hidden is None else file.hidden
        is_wrong = is_unknown & ~is_hidden
        if is_wrong.any() and not self.ignores_rest:
            raise self.unknown_value_error(path, int(values[is_wrong][0]))
        return np.where(is_unknown | is_hidden, np.int16(IGNORED), classes[places])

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


def _unpacked(colours: np.ndarray) -> np.ndarray:
    return np.stack([colours >> 16, colours >> 8 & 255, colours & 255], axis=-1).astype(np.uint8)

"""Decodes a sample's image, whether it is a file, a PIL image or an array, to pixels with the model's channels."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torchvision.transforms.v2.functional as vision
from PIL import Image
from torch import Tensor

from ....models.errors import InputError
from ....models.preprocessing import Preprocessing, is_deep, upright, with_channels
from .extents import Extent, whole
from .files import DamagedSample, File, as_file
from .images import Box, Size, header_of, open_stream, upright_size
from .jpeg import jpeg_region
from .raster_file import RasterFile
from .rasters import Raster, raster_in

Picture = Image.Image | Tensor  # 8-bit grey or RGB; or floats [channels, height, width] on the scale of 0 to 1
Region = tuple[Callable[[Size], Box], Size]  # how to choose a box, and how many pixels of it are needed
_MOST_SURVEYED = 2**24  # pixels. Of a larger TIFF, a survey reads a lattice of boxes
_SURVEYED_BOXES = 8  # along each side
_SURVEYED_SIDE = 128


def is_finished(item: Any) -> bool:
    """Returns whether a Dataset's image is a float tensor, which is taken as the model's finished input."""
    return isinstance(item, Tensor) and item.is_floating_point()


def possible_sizes(file: File, max_pixels: int) -> list[Size]:
    """Returns an image's size from its header, or two sizes for an array whose bands may be first or last."""
    with open_stream(file) as stream:
        raster = raster_in(stream)
        if raster is not None:
            return raster.possible_sizes()
        with header_of(stream, max_pixels) as image:
            return [upright_size(image)]


@dataclass(frozen=True)
class Decoder:
    """Decodes still images. With `as_bytes` it gives only PIL images, and its preprocessing must refuse deep pixels."""

    channels: int
    preprocessing: Preprocessing
    max_pixels: int
    as_bytes: bool = False

    def decode(self, item: Any, region: Region | None = None) -> Picture:
        """Returns the whole image, or one `region` of it. A large JPEG's region may come at a reduced scale."""
        item = as_file(item)
        if not isinstance(item, File):
            return _cropped(self.picture(self._in_memory(item)), region)
        with open_stream(item) as stream:
            raster = raster_in(stream)
            if raster is not None:
                file = RasterFile(item, raster, self.channels, self.max_pixels, in_parts=False)
                pixels: Image.Image | np.ndarray = file.read(whole(file.size), self.background)
            else:
                with header_of(stream, self.max_pixels) as image:
                    if region is not None and image.format in ("JPEG", "MPO"):
                        return self.picture(self._image_or_array(jpeg_region(image, stream, *region)))
                    pixels = self._image_or_array(upright(image))
            if isinstance(pixels, Image.Image):
                return _cropped(self.picture(pixels), region)
        # Outside `open_stream`, which would take a refusal of deep pixels for damage, and let it be skipped.
        return _cropped(self.picture(pixels), region)

    def size(self, item: Any) -> Size:
        """Returns an image's height and width. Of a file, only the header is read."""
        item = as_file(item)
        if not isinstance(item, File):
            height, width = vision.get_size(item if is_finished(item) else self.decode(item))
            return height, width
        with open_stream(item) as stream:
            raster = raster_in(stream)
            if raster is not None:
                return raster.size(self.channels)
            with header_of(stream, self.max_pixels) as image:
                return upright_size(image)

    def stored_values(self, item: Any) -> np.ndarray | None:
        """Returns stored values as [height, width, channels], or None for an ordinary 8-bit image."""
        item = as_file(item)
        if not isinstance(item, File):
            pixels = self._in_memory(item)
        else:
            with open_stream(item) as stream:
                raster = raster_in(stream)
                if raster is not None:
                    file = RasterFile(item, raster, self.channels, self.max_pixels)
                    boxes = [file.read(extent) for extent in _surveyed(file.size, self.max_pixels)]
                    return boxes[0] if len(boxes) == 1 else np.concatenate(boxes)
                with header_of(stream, self.max_pixels) as image:
                    if self.channels in (1, 3) and not is_deep(image):
                        return None
                    pixels = self._image_or_array(upright(image))
        return pixels if isinstance(pixels, np.ndarray) else None

    @property
    def background(self) -> list[int]:
        """The mean colour in bytes, which the model sees as 0."""
        return [round(255 * min(1, max(0, mean))) for mean in self.preprocessing.for_channels(self.channels).mean]

    def _in_memory(self, item: Any) -> Image.Image | np.ndarray:
        try:
            if isinstance(item, Image.Image):
                return self._image_or_array(item)
            if not isinstance(item, np.ndarray | Tensor):
                raise InputError(
                    f"a Dataset should give an image, array, tensor, path or bytes, not a {type(item).__name__}"
                )
            array = item.numpy() if isinstance(item, Tensor) else item
            usual_axis = 0 if isinstance(item, Tensor) else 2  # of the bands
            bands = array.shape[usual_axis] if array.ndim == 3 else 1
            if bands in (2, 3, 4) and array.dtype == np.uint8 and self.channels in (1, 3):
                return Image.fromarray(np.moveaxis(array, usual_axis, 2))
            band_axis = usual_axis if bands == self.channels else None
            return Raster.of(array, band_axis).read(self.channels, self.max_pixels)
        except InputError:
            raise
        except ValueError as error:
            raise DamagedSample(f"a sample of the Dataset cannot be used: {error}") from None

    def _image_or_array(self, image: Image.Image) -> Image.Image | np.ndarray:
        """Returns an 8-bit image for a grey or RGB model as it is, and any other as an array."""
        if self.channels in (1, 3) and not is_deep(image):
            return image
        return Raster.of(np.asarray(image), 2).read(self.channels, self.max_pixels)

    def picture(self, pixels: Image.Image | np.ndarray) -> Picture:
        """Returns 8-bit grey or RGB as a PIL image with the model's channels, and all else as floats from 0 to 1."""
        if isinstance(pixels, np.ndarray):
            is_8_bit = pixels.dtype == np.uint8 or (pixels.dtype == np.bool_ and self.as_bytes)
            if self.channels not in (1, 3) or not is_8_bit:
                _warn_if_off_the_scale(pixels, self.preprocessing.value_range)
                return self.preprocessing.scaled(pixels)
            if pixels.dtype == np.bool_:
                pixels = pixels * np.uint8(255)
            pixels = Image.fromarray(pixels[..., 0] if self.channels == 1 else np.ascontiguousarray(pixels))
        return with_channels(pixels, self.channels)


def _cropped(picture: Picture, region: Region | None) -> Picture:
    if region is None:
        return picture
    choose_box, _ = region
    height, width = vision.get_size(picture)
    return vision.crop(picture, *choose_box((height, width)))


def _surveyed(size: Size, max_pixels: int) -> list[Extent]:
    """Returns the whole image, or equal boxes that are spread evenly over a large one."""
    if math.prod(size) <= min(_MOST_SURVEYED, max_pixels):
        return [whole(size)]
    spans = []
    for side in size:
        length = min(side, _SURVEYED_SIDE)
        starts = np.linspace(0, side - length, _SURVEYED_BOXES).astype(int).tolist()
        spans.append([slice(start, start + length) for start in starts])
    return list(product(*spans))


def _warn_if_off_the_scale(pixels: np.ndarray, value_range: Sequence[float] | None) -> None:
    if value_range is None or pixels.dtype in (np.uint8, np.bool_):
        return
    some = pixels[:: max(1, pixels.shape[0] // 32), :: max(1, pixels.shape[1] // 32)]
    lowest = np.fmin.reduce(some, None)
    highest = np.fmax.reduce(some, None)
    low, high = value_range
    are_fractions = pixels.dtype.kind == "f" and 0 <= lowest < highest <= 1 and high - low >= 200
    if np.isnan(lowest) or lowest > high or highest < low or are_fractions:
        warnings.warn(
            f"some images have no data, or lie on another scale than {low:g} to {high:g}, so the model sees them "
            "as blank. See data.value_range.",
            stacklevel=1,
        )

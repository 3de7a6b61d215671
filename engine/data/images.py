"""Decoding an image the way a viewer shows it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from ...models.errors import InputError
from ...models.preprocessing import with_channels

# Pillow can read many more, some by starting other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")


class DamagedSample(InputError):
    """A file that `data.skip_damaged` may pass over."""

    def refusal(self) -> InputError:
        return InputError(f"{self}. To pass over such files, set data.skip_damaged=true.")


def open_image(path: Path, max_pixels: int) -> Image.Image:
    with opened(path, max_pixels) as image:
        image.load()
        return ImageOps.exif_transpose(image)


def image_size(path: Path, max_pixels: int) -> tuple[int, int]:
    """Height and width as `open_image` gives them, from the header alone."""
    with opened(path, max_pixels) as image:
        # Pillow turns a TIFF itself, and would decode a whole PNG to look for EXIF data at its end.
        has_exif = image.format != "TIFF" and "exif" in image.info
        is_sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if is_sideways else (image.height, image.width)


def decode_image(item: Any, channels: int, max_pixels: int) -> Image.Image:
    if isinstance(item, str | Path):
        item = open_image(Path(item), max_pixels)
    elif isinstance(item, np.ndarray | Tensor):
        item = to_pil_image(item)
    elif not isinstance(item, Image.Image):
        raise InputError(f"a Dataset should give an image, array, tensor or path, not a {type(item).__name__}")
    return with_channels(item, channels)


@contextmanager
def opened(path: Path, max_pixels: int) -> Iterator[Image.Image]:
    try:
        Image.init()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's own notes on size and on odd EXIF blocks
            with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
                if image.width * image.height > max_pixels:
                    raise ValueError(
                        f"{image.width}x{image.height} pixels is past the limit data.max_pixels={max_pixels:,}"
                    )
                yield image
    except Image.UnidentifiedImageError:
        raise DamagedSample(f"{path} is {'not an image' if path.stat().st_size else 'empty'}") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise DamagedSample(f"{path} cannot be read: {error}") from None

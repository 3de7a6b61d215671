"""Opens ordinary images with Pillow, and reports what goes wrong as a `DamagedSample`."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from .files import DamagedSample, File, check_size
from .volumes import VOLUME_SUFFIXES

Size = tuple[int, int]  # height and width
Box = tuple[int, int, int, int]  # top, left, height and width
# Pillow can read many more, some by starting other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "AVIF")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)


@contextmanager
def opened(file: File, max_pixels: int) -> Iterator[Image.Image]:
    """Opens an image file. Its pixels can be decoded within this context."""
    with open_stream(file) as stream, header_of(stream, max_pixels) as image:
        yield image


@contextmanager
def open_stream(file: File) -> Iterator[IO[bytes]]:
    """Opens a file, and turns a read or decoding error within into a `DamagedSample` that names it."""
    is_empty = False
    try:
        with file.open("rb") as stream:
            is_empty = not stream.read(1)
            stream.seek(0)
            yield stream
    except DamagedSample:
        raise
    except Image.UnidentifiedImageError:
        cause = "empty" if is_empty else "not an image in a format that vit2d reads"
        if not is_empty and str(file).lower().endswith(VOLUME_SUFFIXES):
            cause = "a volume, and this model takes images"
        raise DamagedSample(f"{file} is {cause}") from None
    except _DAMAGE as error:
        raise DamagedSample(f"{file} cannot be read: {error}") from None


@contextmanager
def header_of(stream: IO[bytes], max_pixels: int) -> Iterator[ImageFile.ImageFile]:
    """Reads an image's header, and refuses one with too many pixels before any is decoded."""
    Image.init()
    # Editors leave megabytes of XMP in a PNG. Pillow's limit for all of its text together still holds.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    with (
        warnings.catch_warnings(action="ignore"),  # Pillow's own notes on size and on odd EXIF blocks
        Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN]) as image,
    ):
        check_size(image.height, image.width, max_pixels)
        yield image


def upright_size(image: Image.Image) -> Size:
    """Returns the height and width after any EXIF rotation, from the header alone."""
    # Pillow would decode a whole PNG to look for EXIF data at its end.
    has_exif = image.format != "PNG" or "exif" in image.info
    is_sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if is_sideways else (image.height, image.width)

"""Decodes no more of a JPEG than a training crop needs."""

import io
import struct
from collections.abc import Callable
from typing import IO

from PIL import ExifTags, Image, ImageFile

from ....models.preprocessing import upright
from .images import Box, Size, upright_size

_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_END_MARKER = b"\xff\xd9"
_BYTES_AT_ONCE = 2**22  # the decoder takes a slow path near the end of each piece that it is given
_ROWS_OF_MARGIN = 32  # colour is interpolated between neighbouring blocks


def jpeg_region(
    image: ImageFile.ImageFile, stream: IO[bytes], choose: Callable[[Size], Box], least: Size
) -> Image.Image:
    """Returns the chosen box, at a half, a quarter or an eighth of its size if that is still the `least` size."""
    top, left, height, width = choose(upright_size(image))
    reductions = [factor for factor in (2, 4, 8) if factor * least[0] <= height and factor * least[1] <= width]
    reduction = max(reductions, default=1)
    rows = top + height + _ROWS_OF_MARGIN
    if reduction > 1 and rows < image.height and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
        stream.seek(0)
        image = Image.open(io.BytesIO(_ending_after(rows, stream.read())), formats=["JPEG"])
    image.decodermaxblock = _BYTES_AT_ONCE
    full_width = image.width
    drafted = image.draft(None, (image.width // reduction, image.height // reduction))
    scale = drafted[1][2] / full_width if drafted else 1
    left, top, right, bottom = (round(edge * scale) for edge in (left, top, left + width, top + height))
    return upright(image).crop((left, top, right, bottom))


def _ending_after(rows: int, content: bytes) -> bytes:
    """Returns a JPEG whose header claims only these rows, so that the decoder stops there.

    A file without its end marker stays as it is, since it would otherwise pass although it is cut short.
    """
    if not content.endswith(_END_MARKER):
        return content
    position = 2  # after the start marker
    while content[position : position + 1] == b"\xff":
        marker, length = struct.unpack_from(">BH", content, position + 1)
        if marker in _FRAME_MARKERS:
            height_at = position + 5  # after the marker, the segment's length and the precision
            return content[:height_at] + struct.pack(">H", rows) + content[height_at + 2 :]
        if marker == 0xFF:  # padding, which is rare enough to decode the whole
            break
        position += 2 + length
    return content

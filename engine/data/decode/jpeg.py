"""Decoding no more of a JPEG than a training crop needs."""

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
    """The chosen box, decoded at a half, a quarter or an eighth of its size if that leaves `least` pixels."""
    top, left, height, width = choose(upright_size(image))
    wanted = next((factor for factor in (8, 4, 2) if factor * least[0] <= height and factor * least[1] <= width), 1)
    rows = top + height + _ROWS_OF_MARGIN
    if wanted > 1 and rows < image.height and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
        stream.seek(0)
        image = Image.open(io.BytesIO(_ending_after(rows, stream.read())), formats=["JPEG"])
    image.decodermaxblock = _BYTES_AT_ONCE
    whole = image.width
    drafted = image.draft(None, (image.width // wanted, image.height // wanted))
    scale = drafted[1][2] / whole if drafted else 1
    left, top, right, bottom = (round(edge * scale) for edge in (left, top, left + width, top + height))
    return upright(image).crop((left, top, right, bottom))


def _ending_after(rows: int, content: bytes) -> bytes:
    """With fewer rows in its header, unless the file may be cut short, which would then go unnoticed."""
    if not content.endswith(_END_MARKER):
        return content
    position = 2
    while content[position : position + 1] == b"\xff":
        marker, length = struct.unpack_from(">BH", content, position + 1)
        if marker in _FRAME_MARKERS:
            return content[: position + 5] + struct.pack(">H", rows) + content[position + 7 :]
        if marker == 0xFF:  # padding, which is rare enough to decode the whole
            break
        position += 2 + length
    return content

"""Reading text as editors and spreadsheets save it."""

import codecs
from pathlib import Path

from ..models.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, limit_mb: int) -> str:
    """UTF-8, 16 or 32 by its mark, or else Windows-1252, with every kind of line ending as a newline."""
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if path.stat().st_size > limit_mb * 2**20:
        raise InputError(f"{path} is larger than the limit of {limit_mb} MiB")
    content = path.read_bytes()
    marked = [encoding for mark, encoding in _MARKS.items() if content.startswith(mark)]
    for encoding in marked or ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    raise InputError(f"{path} is not text in an encoding that vit2d knows: save it as UTF-8")

"""Reads text files in the encodings that editors and spreadsheets save."""

from pathlib import Path

from bs4.dammit import UnicodeDammit

from ..models.errors import InputError


def decode(content: bytes) -> str:
    """Decodes UTF-8, 16 or 32 if a byte order mark says so. Otherwise tries UTF-8, and then Windows-1252."""
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def read_text(path: Path, limit_mb: int) -> str:
    """Returns a file's text, with every kind of line ending as a newline. Refuses binary and oversized files."""
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if path.stat().st_size > limit_mb * 2**20:
        raise InputError(f"{path} is larger than the limit of {limit_mb} MiB")
    text = decode(path.read_bytes())
    if "\0" in text:
        raise InputError(f"{path} is not text in an encoding that vit2d knows: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")

"""Cuts the logs back to the step at which a run resumes, so that no curve doubles back.

Steps rise within a file, so each is read from its end, and only as far as the step. A long log costs no more.
"""

import json
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

_BLOCK_BYTES = 2**16
_MAX_MATCH_BYTES = 16
_NEWLINE = re.compile(rb"\n")
# A TFRecord is a length, the length's checksum, the event, and the event's checksum.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
# The upper half of a length, any checksum, and the tag of `wall_time`, which is an event's first field.
_MIDDLE_OF_HEADER = re.compile(rb"\x00(?=\x00{3}.{4}\x09)", re.DOTALL)


def rewind_metrics(path: Path, step: int) -> None:
    """Drops the lines of metrics.jsonl that follow `step`, and a half-written last line."""
    if path.exists():
        _truncate(path, end_of_metrics(path, step))


def rewind_events(folder: Path, step: int) -> None:
    """Drops the events that follow `step`. TensorBoard hides them by itself, but other readers of its files do not."""
    for path in folder.glob("events.out.tfevents.*"):
        if step >= 0:
            _truncate(path, _end_of_events(path, step))
        else:
            path.unlink()


def end_of_metrics(path: Path, step: int) -> int:
    """Returns the offset just after the last whole line of metrics.jsonl that is not later than `step`."""
    with path.open("rb") as file:
        for start in _line_starts_from_end(file):
            file.seek(start)
            line = file.readline()
            try:
                if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                    return file.tell()
            except (ValueError, KeyError, TypeError):
                continue
    return 0


def _end_of_events(path: Path, step: int) -> int:
    """Returns the offset just after the last whole event that is not later than `step`."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for middle in _matches_from_end(file, _MIDDLE_OF_HEADER):
            file.seek(max(0, middle - 4))
            header = file.read(_HEADER.size)
            length, checksum = _HEADER.unpack(header)
            end = file.tell() + length + _FOOTER_BYTES
            if end > size or checksum != masked_crc32c(header[:8]):
                continue
            try:
                if Event.FromString(file.read(length)).step <= step:
                    return end
            except DecodeError:
                continue
    return 0


def _line_starts_from_end(file: BinaryIO) -> Iterator[int]:
    for newline in _matches_from_end(file, _NEWLINE):
        yield newline + 1
    yield 0


def _matches_from_end(file: BinaryIO, pattern: re.Pattern[bytes]) -> Iterator[int]:
    """Yields the offset of each match, last first. The caller may seek in between."""
    for start in reversed(range(0, file.seek(0, os.SEEK_END), _BLOCK_BYTES)):
        file.seek(start)
        block = file.read(_BLOCK_BYTES + _MAX_MATCH_BYTES)
        offsets = [start + match.start() for match in pattern.finditer(block) if match.start() < _BLOCK_BYTES]
        yield from reversed(offsets)


def _truncate(path: Path, size: int) -> None:
    if size < path.stat().st_size:
        os.truncate(path, size)

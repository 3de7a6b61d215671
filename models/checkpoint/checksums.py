"""CRC-32 of files in blocks, so that a rank checks only the parts that it reads."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

BLOCK_BYTES = 4 * 2**20


def file_checksums(path: Path) -> list[int]:
    """Returns a checksum per block."""
    with path.open("rb") as file:
        return [zlib.crc32(block) for block in iter(partial(file.read, BLOCK_BYTES), b"")]


def manifest_checksum(manifest: Mapping[str, Any]) -> int:
    """Returns the checksum of a manifest, without its own `checksum` key."""
    rest = {name: value for name, value in manifest.items() if name != "checksum"}
    return zlib.crc32(json.dumps(rest).encode())


def blocks_of(offset: int, length: int) -> range:
    """Returns the indices of the blocks that a range of bytes touches."""
    return range(offset // BLOCK_BYTES, math.ceil((offset + length) / BLOCK_BYTES))


def blocks_match(path: Path, blocks: Iterable[int], expected: list[int]) -> bool:
    """Returns whether these blocks of the file have the expected checksums."""
    with path.open("rb") as file:
        for block in sorted(blocks):
            file.seek(block * BLOCK_BYTES)
            if zlib.crc32(file.read(BLOCK_BYTES)) != expected[block]:
                return False
    return True

"""The files that decoders read: on a disk, within a tar file or in memory. Each has `open`, `suffix` and a name."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ....models.errors import InputError


class DamagedSample(InputError):
    """Raised for a file that cannot be used, and that `data.skip_damaged` may skip."""

    def refusal(self) -> InputError:
        """Returns the error that stops a run which does not skip such files."""
        missing = self.__context__
        if isinstance(missing, FileNotFoundError) and missing.filename and not Path(missing.filename).parent.exists():
            return InputError(f"{self}. Its folder has gone away too.")
        return InputError(f"{self}. To pass over such files, set data.skip_damaged=true.")


@dataclass(frozen=True)
class Member:
    """A file within a tar file."""

    shard: Path
    name: str
    offset: int
    size: int

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]

    def open(self, mode: str) -> IO[bytes]:
        with self.shard.open("rb", buffering=0) as shard:
            shard.seek(self.offset)
            return io.BytesIO(shard.read(self.size))

    def __str__(self) -> str:
        return f"{self.name} in {self.shard}"


@dataclass(frozen=True)
class InMemory:
    """A file's bytes, as a Dataset gives them."""

    content: bytes
    name: str = "a sample of the Dataset"

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]

    def open(self, mode: str) -> IO[bytes]:
        return io.BytesIO(self.content)

    def __str__(self) -> str:
        return self.name


File = Path | Member | InMemory


def as_file(item: Any) -> Any:
    """Returns a path, encoded bytes, or Hugging Face's dict of the two as a `File`, and anything else as it is."""
    if isinstance(item, Mapping) and item.keys() == {"bytes", "path"}:
        if item["bytes"] and item["path"]:
            return InMemory(item["bytes"], item["path"])
        item = item["bytes"] or item["path"]
    if isinstance(item, bytes | bytearray | memoryview):
        return InMemory(bytes(item))
    return Path(item) if isinstance(item, str | os.PathLike) else item


def check_size(height: int, width: int, max_pixels: int) -> None:
    """Raises ValueError if an image has too many pixels. The caller adds the file's name."""
    if height * width > max_pixels:
        raise ValueError(f"{width}x{height} pixels is past the limit data.max_pixels={max_pixels:,}")

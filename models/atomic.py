"""Writing a file so that it is either whole or as it was."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once the block ends without an error."""
    if path.exists() and not path.is_file() and not path.is_dir():
        yield path  # a pipe or a terminal
        return
    target = path.resolve()
    # The next attempt overwrites what a killed one left. No reader takes this name for a file of its kind.
    partial = target.with_name(f".{zlib.crc32(os.fsencode(target.name)):08x}.partial")
    try:
        partial.touch()
        usual_mode = partial.stat().st_mode  # safetensors makes its files private, whatever the umask
        yield partial
        partial.chmod(usual_mode)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename is None or Path(error.filename) == partial:
            error.filename = str(path)
        raise
    finally:
        if partial.exists():
            partial.unlink()


def is_partial(path: Path) -> bool:
    """Returns whether `replacing` gave a file its name."""
    return bool(re.fullmatch(r"\.[0-9a-f]{8}\.partial", path.name))

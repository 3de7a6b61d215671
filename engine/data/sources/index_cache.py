"""The cache that spares indexing large data again."""

import hashlib
import json
import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ....models.atomic import replacing


def cache_folder() -> Path:
    """Returns the folder for indices and downloads."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vit2d")
    return Path(os.environ.get("VIT2D_CACHE") or default)


def cache_path(kind: str, suffix: str, *key: Any) -> Path:
    """Returns the file in the cache for a key."""
    return cache_folder() / f"{kind}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}{suffix}"


class CachedArrays:
    """The arrays that are cached under a key. The cache only saves time, so its errors are ignored."""

    def __init__(self, *key: Any) -> None:
        self._path = cache_path("index-2", ".npz", *key)

    def load(self) -> dict[str, np.ndarray] | None:
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(self._path) as stored:
            return dict(stored)
        return None

    def save(self, arrays: Mapping[str, Any]) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as partial, partial.open("wb") as file:
                np.savez(file, **arrays)


def as_array(content: bytes | bytearray) -> np.ndarray:
    return np.frombuffer(bytes(content), np.uint8)


def json_as_array(value: Any) -> np.ndarray:
    return as_array(json.dumps(value).encode())

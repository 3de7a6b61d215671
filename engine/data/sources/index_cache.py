"""What a source of files finds, and the cache that spares finding it again."""

import hashlib
import json
import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ....models.atomic import replacing
from ..splits import Files


@dataclass(frozen=True)
class Index:
    train: Files | None
    val: Files | None
    classes: list[str]
    origins: tuple[str, str] = ("", "")  # where the two are from
    notes: list[str] = field(default_factory=list)
    folders: list[str] | None = None  # as in `SplitRecord`


def cache_folder() -> Path:
    """Returns the folder for indices and downloads."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vit2d")
    return Path(os.environ.get("VIT2D_CACHE") or default)


class CachedArrays:
    """The cache only saves time, so whatever goes wrong with it is passed over."""

    def __init__(self, *key: Any) -> None:
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
        self._path: Path = cache_folder() / f"index-2-{digest}.npz"

    def load(self) -> dict[str, np.ndarray] | None:
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(self._path) as stored:
            return dict(stored)
        return None

    def save(self, arrays: Mapping[str, Any]) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as partial, partial.open("wb") as file:
                np.savez(file, **arrays)


def as_array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)

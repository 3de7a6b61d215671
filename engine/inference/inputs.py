"""What is to be predicted: files, the files in folders, and images in memory."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...models import InputError
from ...models.parallel import World
from ...models.preprocessing import Preprocessing, upright
from ..data import IMAGE_SUFFIXES, VIDEO_SUFFIXES, VOLUME_SUFFIXES, Files, Sample, Walk, files_under, suffixes_for
from ..monitoring import log


@dataclass(frozen=True)
class Inputs:
    """Samples without labels, in the order in which they were given."""

    files: Files  # an empty name stands for an image in memory. A label counts the parts of the path in `name`
    in_memory: dict[int, Any]

    @classmethod
    def of(cls, given: Any, world: World, frames: int | None, preprocessing: Preprocessing | None) -> "Inputs":
        """Takes a list, or one item, for a model with these frames and this preprocessing.

        All ranks call this with the same, and rank 0 lists the folders.
        """
        items = [item if _is_path(item) else _checked(item) for item in _as_list(given, bool(frames))]
        suffixes: tuple[str, ...] = VIDEO_SUFFIXES if frames else IMAGE_SUFFIXES
        if preprocessing is not None and preprocessing.spacing is not None:
            suffixes = VOLUME_SUFFIXES
        files = world.on_first_rank(lambda: Files.of(Path(), _entries(items, suffixes)))
        places = np.flatnonzero(files.labels == 0).tolist()
        return cls(files, dict(zip(places, (item for item in items if not _is_path(item)), strict=True)))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Sample:
        return {"image": self.in_memory[index] if index in self.in_memory else self.path(index)}

    def path(self, index: int) -> Path:
        return Path(self.files.path(index))

    def name(self, index: int) -> Path:
        """Returns a file's path below the folder in which it was found."""
        depth = self.files.labels[index]
        return Path(*self.path(index).parts[-depth:])


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _as_list(given: Any, is_video: bool) -> list[Any]:
    if isinstance(given, np.ndarray | torch.Tensor):
        is_batch = given.ndim == (5 if is_video else 4)
        return list(given) if is_batch else [given]
    return [given] if _is_path(given) or isinstance(given, bytes) or not hasattr(given, "__iter__") else list(given)


def _checked(image: Any) -> Any:
    if isinstance(image, Image.Image):
        return upright(image)
    if isinstance(image, torch.Tensor) and image.is_floating_point():
        raise InputError(
            "a tensor of floats may or may not be normalised. Give the image's own values as a NumPy array or as "
            "bytes, or call the model that load_model gives."
        )
    if not isinstance(image, np.ndarray | torch.Tensor | bytes):
        raise InputError(f"an input should be a path, a PIL image, an array or a file's bytes, not {type(image)}")
    if not isinstance(image, bytes) and (image.ndim < 2 or 0 in image.shape):
        raise InputError(f"an image needs rows and columns, and this array has the shape {list(image.shape)}")
    return image.cpu() if isinstance(image, torch.Tensor) else image


def _entries(items: Sequence[Any], suffixes: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    for item in items:
        if _is_path(item):
            yield from _files(Path(item).expanduser(), suffixes)
        else:
            yield "", 0


def _files(path: Path, suffixes: tuple[str, ...]) -> list[tuple[str, int]]:
    """Returns each file, and how many parts of its path lie below the folder that was named."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.suffix.lower() in (".csv", ".tsv", ".tar") and path.is_file():
        kind = "shard" if path.suffix.lower() == ".tar" else "list"
        raise InputError(f"{path} is a {kind}, and this command takes files and folders")
    if not path.is_dir():
        return [(str(path), 1)]
    walk = Walk()
    found = [(str(path / name), name.count("/") + 1) for name in files_under(path, suffixes_for(path, suffixes), walk)]
    if not found:
        raise InputError(f"{path} holds no files that end in {', '.join(suffixes)}")
    for note in walk.notes(path):
        log.info(note)
    return found

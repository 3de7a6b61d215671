"""A checkpoint on disk: a folder of torch.distributed.checkpoint files, and a manifest that is written last."""

import json
import pickle
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from ...errors import InputError
from ...parallel import Layout
from ..contents import LazyTensor, Source
from .files import read_json

VERSION = 1
MANIFEST = "checkpoint.json"
_NAME = re.compile(r"step-(\d+)")


class DamagedCheckpoint(InputError):
    pass


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def checkpoint_folders(parent: Path) -> dict[int, Path]:
    """Committed checkpoints by step, newest first."""
    found = {int(name[1]): path for path in parent.glob("step-*") if (name := _NAME.fullmatch(path.name))}
    return dict(sorted(found.items(), reverse=True))


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Checks that the checkpoint is whole."""
        try:
            manifest = read_json(folder / MANIFEST)
        except InputError:
            manifest = {}
        if "files" not in manifest:
            raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: its {MANIFEST} is missing or damaged")
        if manifest["version"] > VERSION:
            raise InputError(f"{folder} has checkpoint format {manifest['version']}: upgrade vit2d to read it")
        for name, size in manifest["files"].items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {name} is missing or cut short")
        return cls(folder, manifest)

    @property
    def step(self) -> int:
        return self.manifest["progress"]["step"]

    @property
    def score_name(self) -> str:
        """The manifest's `score` is this score, negated if lower is better."""
        return self.manifest.get("score_name", "val_top1")

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """How each parameter was stored."""
        layouts = {}
        for name, fields in self.manifest["layouts"].items():
            shape, view, order = (tuple(fields[key]) for key in ("shape", "view", "order"))
            layouts[name] = Layout(shape, view, order, fields["by_columns"], fields["packed"])
        return layouts

    @cached_property
    def metadata(self) -> Metadata:
        try:
            with (self.folder / ".metadata").open("rb") as file:
                metadata = _MetadataUnpickler(file).load()
            if all(isinstance(entry, TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()):
                return metadata
            cause = "it lists pickled objects"
        except (pickle.UnpicklingError, EOFError, AttributeError, ValueError, OSError) as error:
            cause = str(error)
        raise DamagedCheckpoint(f"{self.folder} has a .metadata file that vit2d will not read: {cause}")

    def load_into(self, tensors: dict[str, Tensor]) -> None:
        """Fills plain tensors, or this rank's shards of DTensors. It involves no other rank."""
        reader = _Reader(self.folder, self.metadata)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(tensors, storage_reader=reader, no_dist=True)
        except CheckpointException as error:
            cause = str(next(iter(error.failures.values()))[0]).splitlines()[0]
            raise DamagedCheckpoint(f"{self.folder} cannot be read: {cause}") from None

    def as_source(self, ema: bool) -> Source:
        entries: dict[str, Any] = self.metadata.state_dict_metadata
        if ema and not any(key.startswith("ema.") for key in entries):
            raise InputError(f"{self.folder} holds no EMA weights: the run did not set train.ema_decay")

        def load(key: str, layout: Layout) -> Tensor:
            stored = {key: torch.empty(entries[key].size, dtype=entries[key].properties.dtype)}
            self.load_into(stored)
            return layout.from_stored(stored[key])

        tensors = {}
        for name, layout in self.layouts.items():
            # Frozen weights have no average.
            key = f"ema.{name}" if ema and f"ema.{name}" in entries else f"model.{name}"
            tensors[name] = LazyTensor(layout.shape, entries[key].properties.dtype, partial(load, key, layout))
        for name in self.manifest.get("buffers", []):
            entry = entries[f"model.{name}"]
            whole = Layout.repeated_in_columns(*entry.size)
            tensors[name] = LazyTensor(whole.shape, entry.properties.dtype, partial(load, f"model.{name}", whole))
        header = {"vit2d": json.dumps(self.manifest["description"])}
        return Source(str(self.folder), tensors, header, as_saved=dict(tensors))


def whole_checkpoints(parent: Path) -> Iterator[Checkpoint]:
    """Newest first, with a warning for each damaged one that is passed over."""
    for folder in checkpoint_folders(parent).values():
        try:
            yield Checkpoint.open(folder)
        except DamagedCheckpoint as damage:
            warnings.warn(f"{damage}. Skipping it.", stacklevel=2)


def best_of(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Of checkpoints listed newest first, the earliest with the best score of the kind that the newest goes by."""
    scored = [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.manifest["score"] is not None and checkpoint.score_name == checkpoints[0].score_name
    ]
    return max(scored, key=lambda checkpoint: (checkpoint.manifest["score"], -checkpoint.step), default=None)


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, metadata: Metadata) -> None:
        super().__init__(folder)
        self._metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata


class _MetadataUnpickler(pickle.Unpickler):
    """torch reads .metadata with plain pickle, which would run whatever a downloaded checkpoint asks for."""

    _ALLOWED = re.compile(
        r"torch\.distributed\.checkpoint\.metadata:"
        r"(Metadata|MetadataIndex|(Tensor|Chunk)StorageMetadata|TensorProperties|StorageMeta|_MEM_FORMAT_ENCODING)"
        r"|torch\.distributed\.checkpoint\.filesystem:_StorageInfo|torch\.serialization:_get_layout"
        r"|torch:(Size|b?float\d+|u?int\d+)"
    )

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path  # the class's module differs between Python releases
        if self._ALLOWED.fullmatch(f"{module}:{name}"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")

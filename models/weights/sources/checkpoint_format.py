"""A checkpoint on disk: a folder of torch.distributed.checkpoint files, and a manifest that is written last."""

import fcntl
import io
import json
import os
import pickle
import re
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from ...errors import InputError
from ...parallel import Layout
from ..contents import LazyTensor, Source
from . import checksums

T = TypeVar("T")
VERSION = 1
MANIFEST = "checkpoint.json"
METADATA = ".metadata"
_NAME = re.compile(r"step-(\d+)")
_PAUSES = (0.1, 1.0, 4.0)  # seconds, before a read is tried again


class DamagedCheckpoint(InputError):
    """Its content is wrong. That the storage fails to give the content is another matter."""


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
    _checked: dict[str, set[int]] = field(default_factory=dict, compare=False)  # blocks, by file

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Checks the manifest and the files' sizes. Their content is checked as it is read."""
        content = _patiently(folder, (folder / MANIFEST).read_bytes)
        try:
            manifest = json.loads(content)
        except ValueError:
            manifest = None
        damaged = DamagedCheckpoint(f"{folder} is not a whole checkpoint: its {MANIFEST} is damaged")
        if not isinstance(manifest, dict) or "files" not in manifest or not isinstance(manifest.get("version"), int):
            raise damaged
        if manifest["version"] > VERSION:
            raise InputError(f"{folder} has checkpoint format {manifest['version']}: upgrade vit2d to read it")
        has_checksums = "checksum" in manifest or "file_checksums" in manifest
        if has_checksums and manifest.get("checksum") != checksums.of_manifest(manifest):
            raise damaged
        for name, size in manifest["files"].items():
            if _patiently(folder, (folder / name).stat).st_size != size:
                raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {name} is cut short")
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
        content = _patiently(self.folder, (self.folder / METADATA).read_bytes)
        _patiently(self.folder, partial(self.check_blocks, METADATA, set(checksums.blocks_of(0, len(content)))))
        try:
            metadata = _MetadataUnpickler(io.BytesIO(content)).load()
            if all(isinstance(entry, TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()):
                return metadata
            cause = "it lists pickled objects"
        except Exception as error:  # a damaged pickle can raise anything
            cause = str(error)
        raise DamagedCheckpoint(f"{self.folder} has a {METADATA} file that vit2d will not read: {cause}")

    def load_into(self, tensors: dict[str, Tensor]) -> None:
        """Fills plain tensors, or this rank's shards of DTensors. It involves no other rank."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(tensors, storage_reader=_Reader(self), no_dist=True)
        except CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            if isinstance(cause, InputError | MemoryError | torch.OutOfMemoryError):
                raise cause from None
            first_line = str(cause).partition("\n")[0]
            raise DamagedCheckpoint(f"{self.folder} cannot be read: {first_line}") from None

    def as_source(self, ema: bool) -> Source:
        entries: dict[str, Any] = self.metadata.state_dict_metadata
        if ema and not any(key.startswith("ema.") for key in entries):
            raise InputError(f"{self.folder} holds no EMA weights: the run did not set train.ema_decay")

        def load(key: str, layout: Layout) -> Tensor:
            stored = {key: torch.empty(entries[key].size, dtype=entries[key].properties.dtype)}
            self.load_into(stored)
            return layout.from_stored(stored[key])

        self._hold()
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

    def check_blocks(self, name: str, blocks: set[int]) -> None:
        """Of the file `name`. Checkpoints of vit2d 0.1 have no checksums."""
        checked = self._checked.setdefault(name, set())
        if "file_checksums" not in self.manifest or blocks <= checked:
            return
        if not checksums.blocks_match(self.folder / name, blocks - checked, self.manifest["file_checksums"][name]):
            raise DamagedCheckpoint(f"{self.folder} is damaged: {name} does not match its checksum")
        checked |= blocks

    def _hold(self) -> None:
        """As long as this object lives, the run does not prune the checkpoint."""
        with suppress(OSError):  # storage without locks
            descriptor = os.open(self.folder / MANIFEST, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)


def _patiently(folder: Path, read: Callable[[], T]) -> T:
    """Network storage fails now and then, and that must never count against a checkpoint."""
    pauses = list(_PAUSES)
    while True:
        try:
            return read()
        except (FileNotFoundError, NotADirectoryError) as error:
            missing = Path(error.filename or "a file").name
            raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {missing} is missing") from None
        except OSError as error:
            if not pauses or isinstance(error, PermissionError):
                raise InputError(
                    f"{folder} cannot be read: {error.strerror or error}. It is left as it is. "
                    "Try again, or move it away to use the checkpoint before it."
                ) from None
            time.sleep(pauses.pop(0))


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
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.folder)
        self._checkpoint, self._metadata = checkpoint, checkpoint.metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Any:
        by_file: dict[str, list[dcp.ReadItem]] = {}
        for item in plan.items:
            by_file.setdefault(self.storage_data[item.storage_index].relative_path, []).append(item)
        for name, items in by_file.items():
            _patiently(self._checkpoint.folder, partial(self._read_file, name, replace(plan, items=items), planner))
        return super().read_data(replace(plan, items=[]), planner)  # which gives the finished future

    def _read_file(self, name: str, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> None:
        places = [self.storage_data[item.storage_index] for item in plan.items]
        blocks = {block for place in places for block in checksums.blocks_of(place.offset, place.length)}
        self._checkpoint.check_blocks(name, blocks)
        try:
            super().read_data(plan, planner)
        except RuntimeError as error:
            if "file_checksums" not in self._checkpoint.manifest or isinstance(error, torch.OutOfMemoryError):
                raise
            raise OSError(str(error).partition("\n")[0]) from None  # the bytes are sound, and torch wraps a failed read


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

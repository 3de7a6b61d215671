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
from collections.abc import Callable, Iterator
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

from ..errors import InputError
from . import checksums
from .folders import MANIFEST, METADATA, checkpoint_folders, folder_name
from .manifest import Manifest

T = TypeVar("T")
_PAUSES = (0.1, 1.0, 4.0)  # seconds, before a read is tried again


class DamagedCheckpoint(InputError):
    """A checkpoint whose content is wrong. Storage that fails to give the content raises a plain `InputError`."""


@dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint. Its tensors are read, and their checksums checked, only as they are asked for."""

    folder: Path
    manifest: Manifest
    _checked: dict[str, set[int]] = field(default_factory=dict, compare=False)  # blocks, by file

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Checks the manifest and the files' sizes. Their content is checked as it is read."""
        content = _with_retries(folder, (folder / MANIFEST).read_bytes)
        try:
            manifest = json.loads(content)
        except ValueError:
            manifest = None
        damaged = DamagedCheckpoint(f"{folder} is not a whole checkpoint: its {MANIFEST} is damaged")
        if not isinstance(manifest, dict) or "files" not in manifest or not isinstance(manifest.get("version"), int):
            raise damaged
        has_checksums = "checksum" in manifest or "file_checksums" in manifest
        if has_checksums and manifest.get("checksum") != checksums.manifest_checksum(manifest):
            raise damaged
        for name, size in manifest["files"].items():
            if _with_retries(folder, (folder / name).stat).st_size != size:
                raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {name} is cut short")
        return cls(folder, _with_retries(folder, partial(Manifest.from_json, manifest, folder)))

    @property
    def step(self) -> int:
        return self.manifest.progress.step

    @cached_property
    def metadata(self) -> Metadata:
        """Returns torch's index of the stored tensors."""
        content = _with_retries(self.folder, (self.folder / METADATA).read_bytes)
        _with_retries(self.folder, partial(self.check_blocks, METADATA, set(checksums.blocks_of(0, len(content)))))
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

    def check_blocks(self, name: str, blocks: set[int]) -> None:
        """Checks those blocks of the file `name`, if the manifest has checksums for it."""
        checked = self._checked.setdefault(name, set())
        if name not in self.manifest.file_checksums or blocks <= checked:
            return
        if not checksums.blocks_match(self.folder / name, blocks - checked, self.manifest.file_checksums[name]):
            raise DamagedCheckpoint(f"{self.folder} is damaged: {name} does not match its checksum")
        checked |= blocks

    def hold(self) -> None:
        """Keeps the run from pruning the checkpoint, as long as this object lives."""
        with suppress(OSError):  # storage without locks
            descriptor = os.open(self.folder / MANIFEST, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)


def _with_retries(folder: Path, read: Callable[[], T]) -> T:
    """Runs `read`, and tries again after an I/O error. A fault of network storage must never count as damage."""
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
    """Yields the intact checkpoints, newest first, and warns of each damaged one that it skips."""
    for folder in checkpoint_folders(parent).values():
        try:
            yield Checkpoint.open(folder)
        except DamagedCheckpoint as damage:
            warnings.warn(f"{damage}. Skipping it.", stacklevel=2)


def best_checkpoint(run: str | os.PathLike[str]) -> Path:
    """Returns the checkpoint of the step at which a run scored best."""
    last = next(whole_checkpoints(Path(run).expanduser() / "checkpoints"), None)
    if last is None or last.manifest.progress.best_step is None:
        raise InputError(f"{run} is not a run folder with a validated checkpoint")
    return _best_folder(last)


def result_checkpoint(parent: Path) -> Path | None:
    """Returns the checkpoint that stands for a run: its last, or its best if it stopped early."""
    last = next(whole_checkpoints(parent), None)
    if last is None:
        return None
    return _best_folder(last) if last.manifest.progress.stopped_early else last.folder


def _best_folder(last: Checkpoint) -> Path:
    """Returns the folder of the best step that the `last` checkpoint records."""
    step = last.manifest.progress.best_step
    assert step is not None
    folder = last.folder.with_name(folder_name(step))
    if not folder.is_dir():
        raise InputError(
            f"the run's best step is {step}, and that checkpoint is not in {folder.parent}: it could not be saved, or "
            f"was removed. Name one that is there, such as {last.folder}."
        )
    return folder


class _Reader(dcp.FileSystemReader):
    """torch's reader, with checksums and retries."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.folder)
        self._checkpoint = checkpoint
        self._metadata = checkpoint.metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Any:
        by_file: dict[str, list[dcp.ReadItem]] = {}
        for item in plan.items:
            by_file.setdefault(self.storage_data[item.storage_index].relative_path, []).append(item)
        for name, items in by_file.items():
            _with_retries(self._checkpoint.folder, partial(self._read_file, name, replace(plan, items=items), planner))
        return super().read_data(replace(plan, items=[]), planner)  # which gives the finished future

    def _read_file(self, name: str, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> None:
        locations = [self.storage_data[item.storage_index] for item in plan.items]
        blocks = {block for location in locations for block in checksums.blocks_of(location.offset, location.length)}
        self._checkpoint.check_blocks(name, blocks)
        try:
            super().read_data(plan, planner)
        except RuntimeError as error:
            if name not in self._checkpoint.manifest.file_checksums or isinstance(error, torch.OutOfMemoryError):
                raise
            raise OSError(str(error).partition("\n")[0]) from None  # the bytes are sound, and torch wraps a failed read


class _MetadataUnpickler(pickle.Unpickler):
    """Allows only the classes of torch's metadata. Plain pickle would run whatever a downloaded checkpoint asks for."""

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

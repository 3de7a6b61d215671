"""Saves checkpoints asynchronously, and restores them on any grid."""

import fcntl
import json
import os
import shutil
import warnings
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor

from ...models import InputError
from ...models.atomic import replacing
from ...models.checkpoint import (
    MANIFEST,
    METADATA,
    Checkpoint,
    Manifest,
    file_checksums,
    folder_name,
    manifest_checksum,
    whole_checkpoints,
)
from ...models.parallel import grid_of, saved_buffers, slots
from ...models.weights import is_adapter
from .optimization import Optimization


class Checkpoints:
    """A run's checkpoints. Each is written under another name and renamed when complete; then older ones are pruned."""

    def __init__(
        self, folder: Path, model: nn.Module, optimization: Optimization, keep: int, left_out: Collection[str] = ()
    ) -> None:
        """Keeps the newest `keep` checkpoints and the best. Parameters in `left_out` are neither saved nor restored."""
        self._folder = folder
        self._model = model
        self._optimization = optimization
        self._keep = keep
        self._grid = grid_of(model)
        self._world = self._grid.world
        self._slots = [slot for slot in slots(model) if slot.name not in left_out]
        self._group = self._world.host_group("checkpoints")  # the writing threads must not share one with training
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._pending_save: Future[str | None] | None = None
        warnings.filterwarnings("ignore", "torch.distributed is disabled")

    def save(self, manifest: Manifest) -> None:
        """Copies the tensors to host memory, and starts writing them. `manifest` has the progress and settings."""
        self.wait()
        with torch.no_grad():
            snapshot = {key: tensor.detach().to("cpu", copy=True) for key, tensor in self._tensors_to_write().items()}
        stored = replace(
            manifest,
            loss_scale=self._optimization.loss_scale_state(),
            layouts={slot.name: slot.layout for slot in self._slots},
            buffers=list(saved_buffers(self._model)),
        ).to_json()
        if not self._world.is_simulated:  # one rank's shards are no checkpoint
            self._pending_save = self._writer.submit(self._write, snapshot, stored)

    def wait(self) -> bool:
        """Waits for the save in progress, if any. Returns False if it failed."""
        pending = self._pending_save
        self._pending_save = None
        return pending is None or pending.result() is None

    def restore(self, checkpoint: Checkpoint) -> list[str]:
        """Loads the tensors, and returns notices. If any rank fails, all raise its error."""
        self._check_layouts(checkpoint)
        tensors = self._live_tensors()
        for name in self._in_base(checkpoint):
            del tensors[f"model.{name}"]
        own_error = None
        try:
            stored = checkpoint.metadata.state_dict_metadata
            absent = {key for key in tensors if key not in stored and not key.startswith("model.")}
            with torch.no_grad():
                checkpoint.load_into({key: tensor for key, tensor in tensors.items() if key not in absent})
        except InputError as error:
            own_error = error
        for rank_error in self._world.collect(own_error):
            if rank_error is not None:
                raise rank_error
        return self._optimization.finish_restore(absent, checkpoint.manifest)

    def _check_layouts(self, checkpoint: Checkpoint) -> None:
        """Raises if the checkpoint lacks a tensor of the model, or stores one in another layout.

        Tensors of the same stored shape and another order would load without complaint, and scrambled.
        """
        in_base = self._in_base(checkpoint)
        layouts = {slot.name: slot.layout for slot in self._slots if slot.name not in in_base}
        absent = saved_buffers(self._model).keys() - checkpoint.manifest.buffers
        if absent:
            raise InputError(f"{checkpoint.folder} has no {min(absent)}, which this model needs")
        for name, layout in layouts.items():
            stored = checkpoint.manifest.layouts.get(name)
            if stored is None:
                raise InputError(f"{checkpoint.folder} has no {name}, which this model needs")
            for aspect in ("shape", "view", "order", "packed"):
                if getattr(stored, aspect) != getattr(layout, aspect):
                    raise InputError(
                        f"{checkpoint.folder} stores {name} in another layout than this model: its {aspect} is "
                        f"{getattr(stored, aspect)} there and {getattr(layout, aspect)} here. "
                        "To start a new run from its weights, name it in model.weights."
                    )

    def _in_base(self, checkpoint: Checkpoint) -> set[str]:
        """Returns the parameters that the checkpoint left to its base, and that train from now on."""
        if checkpoint.manifest.description.base is None:
            return set()
        return {
            slot.name
            for slot in self._slots
            if slot.name not in checkpoint.manifest.layouts and not is_adapter(slot.name)
        }

    def _live_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors of the model, its EMA and the optimizer, by their keys in a checkpoint."""
        model_state = {slot.name: slot.parameter for slot in self._slots} | saved_buffers(self._model)
        return {f"model.{name}": tensor.detach() for name, tensor in model_state.items()} | self._optimization.tensors()

    def _tensors_to_write(self) -> dict[str, Tensor]:
        """Returns this rank's part. Replicas hold the same shards, so they take turns. Rank 0 writes plain tensors."""
        replicas = self._grid.replica_axis
        own = {}
        for number, (key, tensor) in enumerate(self._live_tensors().items()):
            is_own_turn = number % replicas.size == replicas.index
            is_own = is_own_turn if isinstance(tensor, DTensor) else self._world.rank == 0
            if is_own:
                own[key] = tensor
        return own

    def _write(self, snapshot: dict[str, Tensor], manifest: dict[str, Any]) -> str | None:
        """Writes a checkpoint, in the background thread. Returns the reason if that failed."""
        final = self._folder / folder_name(manifest["progress"]["step"])
        partial = final.with_suffix(".partial")
        try:
            writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)
            dcp.save(snapshot, storage_writer=writer, process_group=self._group, no_dist=self._group is None)
            snapshot.clear()
            manifest["file_checksums"] = self._checksums(partial)
            if self._world.rank == 0:
                self._commit(partial, final, manifest)
        except (CheckpointException, OSError) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
            failure = str(cause.__context__ or cause).splitlines()[0]
            if self._world.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
                warnings.warn(f"{final} could not be saved: {failure}. Earlier checkpoints are kept.", stacklevel=1)
            return failure
        finally:
            snapshot.clear()
        if self._world.rank == 0:
            self._prune()
        return None

    def _checksums(self, partial: Path) -> dict[str, list[int]]:
        """Returns all files' checksums on rank 0. Each rank reads its own files, which are still in its page cache."""
        is_first = self._world.rank == 0
        own: dict[str, list[int]] | OSError
        try:
            files = list(partial.glob(f"__{self._world.rank}_*"))
            if is_first:
                files.append(partial / METADATA)
            own = {path.name: file_checksums(path) for path in files}
        except OSError as error:
            own = error
        gathered = [own] * (self._world.size if is_first else 1)
        if self._group is not None:
            dist.gather_object(own, gathered if is_first else None, dst=0, group=self._group)
        merged: dict[str, list[int]] = {}
        for result in gathered:
            if isinstance(result, OSError):
                raise result
            merged |= result
        return merged

    def _commit(self, partial: Path, final: Path, manifest: dict[str, Any]) -> None:
        """Adds the manifest, and gives the folder its final name."""
        manifest["files"] = {name: (partial / name).stat().st_size for name in sorted(manifest["file_checksums"])}
        manifest["checksum"] = manifest_checksum(manifest)
        with replacing(partial / MANIFEST) as path:
            path.write_text(json.dumps(manifest))
        _fsync_folder(partial)
        if final.exists():  # the same step, saved before its validation
            _remove(final)
        partial.rename(final)
        _fsync_folder(self._folder)

    def _prune(self) -> None:
        try:
            complete = list(whole_checkpoints(self._folder))
            best = _best_saved(complete)
            for checkpoint in complete[self._keep :]:
                if checkpoint is not best and not _is_being_read(checkpoint.folder):
                    _remove(checkpoint.folder)
        except (InputError, OSError) as error:
            warnings.warn(f"old checkpoints were not removed this time: {error}", stacklevel=1)


def _best_saved(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """Returns the newest that was the best when it was saved. The save of a still better step may have failed."""
    return next((one for one in checkpoints if one.manifest.progress.best_step == one.step), None)


def _is_being_read(folder: Path) -> bool:
    """Returns whether a reader, such as `vit2d eval`, holds a lock on the manifest."""
    try:
        with (folder / MANIFEST).open("r+") as manifest:
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # other errors mean storage without locks
    return False


def _remove(folder: Path) -> None:
    """Deletes a checkpoint. Renames it first, so that a kill cannot leave half of one under a real name."""
    shutil.rmtree(folder.rename(folder.with_suffix(".pruned")), ignore_errors=True)


def _fsync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # some network file systems cannot
    finally:
        os.close(descriptor)

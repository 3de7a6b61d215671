"""Deciding whether a run may use its output folder, and where it resumes. Only rank 0 runs this."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ...models import InputError
from ...models.atomic import replacing
from ...models.checkpoint import (
    MANIFEST,
    Checkpoint,
    DamagedCheckpoint,
    Manifest,
    checkpoint_folders,
    folder_name,
    whole_checkpoints,
)
from ..config import RUN_HEADER, Config, run_config_text
from .changes import changed_facts, changed_settings, changed_since, refuse
from .run_lock import RunLock

FINAL_WEIGHTS, AVERAGED_WEIGHTS = "model.safetensors", "model_ema.safetensors"
_CONTENTS = ("metrics.jsonl", "checkpoints", "tensorboard", FINAL_WEIGHTS)


def checkpoint_to_resume(config: Config) -> Checkpoint | None:
    """Returns the newest checkpoint that the config would go on from. `RunFolder.claim` says what is wrong, if any."""
    if config.resume == "never":
        return None
    folders = list(checkpoint_folders(_output(config) / "checkpoints").values())
    if config.resume != "auto":
        named = Path(config.resume).expanduser()
        folders += [*checkpoint_folders(named / "checkpoints").values(), *checkpoint_folders(named).values(), named]
    for folder in folders:
        with suppress(DamagedCheckpoint):
            return Checkpoint.open(folder)
    return None


class RunFolder:
    def __init__(self, config: Config, manifest: Manifest) -> None:
        """`manifest` is what a new run would record, which a resumed one must find again."""
        self.path = _output(config)
        self._config = config
        self._manifest = manifest
        self._lock: RunLock | None = None

    def claim(self, last_step: int) -> list[Checkpoint]:
        """The checkpoints to resume from, best choice first. Nothing in the folder changes before all checks pass."""
        named = self._named_checkpoints()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = RunLock(self.path)
        except OSError as error:
            raise InputError(f"the output folder {self.path} cannot be written: {error.strerror}") from None

        own, earlier = list(whole_checkpoints(self.path / "checkpoints")), self._earlier_settings()
        has_results = any(_holds_something(self.path / name) for name in _CONTENTS)
        elsewhere = "Set another output, or remove the folder."
        if has_results and self._config.resume == "never":
            raise InputError(f"{self.path} already holds a run, and resume is off. {elsewhere}")
        if earlier is None and not own and (has_results or (self.path / "config.yaml").exists()):
            raise InputError(f"{self.path} holds files that vit2d did not write and would overwrite. {elsewhere}")
        if not own and (checkpoint_folders(self.path / "checkpoints") or (self.path / FINAL_WEIGHTS).exists()):
            raise InputError(f"{self.path} holds a run with no whole checkpoint to resume from. {elsewhere}")
        if named and has_results:
            restarted = earlier is not None and earlier["resume"] == self._config.resume
            if not restarted and not (own and own[0].folder.resolve() == named[0].folder.resolve()):
                raise InputError(f"{self.path} holds a run that does not end at {named[0].folder}. {elsewhere}")
        candidates = own or named
        if candidates:
            newest = candidates[0]
            changes = changed_since(newest.manifest, self._config)
            refuse(changes or changed_facts(newest.manifest, self._manifest, self._config), newest.folder)
            if newest.step > last_step:
                raise InputError(
                    f"the run is already at step {newest.step}, and these settings end at step {last_step}. Raise "
                    "train.max_steps, or set another output."
                )
        elif has_results and earlier is not None and not self._has_failed():
            refuse(changed_settings(earlier, self._config), self.path)
        self._lock.sign()
        return candidates

    def start(self, resumed: Checkpoint | None, last_step: int) -> str:
        """Clears what a crash left, and writes the resolved config, whose text it returns."""
        checkpoints = self.path / "checkpoints"
        checkpoints.mkdir(exist_ok=True)
        step = resumed.step if resumed else 0
        for leftover in [*checkpoints.glob("step-*.partial"), *checkpoints.glob("step-*.pruned")]:
            shutil.rmtree(leftover)
        for later, folder in checkpoint_folders(checkpoints).items():
            if later > step:  # damaged, or the run would have resumed from it
                shutil.rmtree(folder.with_suffix(".damaged"), ignore_errors=True)
                folder.rename(folder.with_suffix(".damaged"))
        if resumed is not None and (best := resumed.manifest.progress.best_step) is not None:
            # A branch takes along the best step of the run that it grows from.
            source = resumed.folder.with_name(folder_name(best))
            if source.is_dir() and not checkpoint_folders(checkpoints):
                for needed in dict.fromkeys([resumed.folder, source]):  # the newest is the one to resume from
                    link_or_copy(list(needed.iterdir()), checkpoints / needed.name)
        text = run_config_text(self._config.for_records() | {"notice": None}, self._config.provenance.variables)
        with replacing(self.path / "config.yaml") as partial:
            partial.write_text(text, encoding="utf-8")
        for weights in (self.path / FINAL_WEIGHTS, self.path / AVERAGED_WEIGHTS):
            if step < last_step and weights.exists():  # they would pass for those of the longer run
                weights.replace(as_previous(weights))
        return text.partition("\n")[2]

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def _named_checkpoints(self) -> list[Checkpoint]:
        if self._config.resume in ("auto", "never"):
            return []
        path = Path(self._config.resume).expanduser()
        if not path.is_dir():
            raise InputError(f"resume names {path}, which {'is not a folder' if path.exists() else 'does not exist'}")
        if (path / MANIFEST).exists():
            return [Checkpoint.open(path)]
        found = list(whole_checkpoints(path / "checkpoints")) or list(whole_checkpoints(path))
        if not found:
            raise InputError(f"resume names {path}, which holds no whole checkpoint")
        return found

    def _earlier_settings(self) -> dict[str, Any] | None:
        try:
            text = (self.path / "config.yaml").read_text(encoding="utf-8")
            return yaml.safe_load(text) if text.startswith(RUN_HEADER) else None
        except (OSError, ValueError, yaml.YAMLError):
            return None

    def _has_failed(self) -> bool:
        """Returns whether the last attempt failed. Without a checkpoint, it may start again with other settings."""
        try:
            return bool(json.loads((self.path / "status.json").read_bytes())["status"] == "failed")
        except (OSError, ValueError, KeyError, TypeError):
            return False


def link_or_copy(files: list[Path], folder: Path) -> None:
    """Makes `folder` with these files, whole or not at all. Hard links cost no space while the originals last."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    for file in files:
        try:
            if file.name == MANIFEST:  # a reader's lock on it must not stop the other run from pruning
                shutil.copyfile(file, partial / file.name)
            else:
                os.link(file, partial / file.name)
        except OSError:  # another file system, or one without links
            shutil.copyfile(file, partial / file.name)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def _output(config: Config) -> Path:
    return Path(config.output or "runs/run").expanduser()


def as_previous(weights: Path) -> Path:
    return weights.with_suffix(".previous.safetensors")


def _holds_something(path: Path) -> bool:
    if path.name == "tensorboard" and path.with_name("metrics.jsonl").exists():
        return False  # it holds only what metrics.jsonl does, and the config
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0

"""Decides whether a run may use its output folder, and where it resumes. Only rank 0 runs this."""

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

FINAL_WEIGHTS = "model.safetensors"
AVERAGED_WEIGHTS = "model_ema.safetensors"
_RESULTS = ("metrics.jsonl", "checkpoints", "tensorboard", FINAL_WEIGHTS)


def checkpoint_to_resume(config: Config) -> Checkpoint | None:
    """Returns the newest checkpoint that the config would resume from. Problems are left to `RunFolder.claim`."""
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
    """A run's output folder. `claim` checks and locks it, `start` prepares it, and `close` unlocks it."""

    def __init__(self, config: Config, manifest: Manifest) -> None:
        """Takes the manifest that a new run would record. A checkpoint to resume from must agree with it."""
        self.path = _output(config)
        self._config = config
        self._manifest = manifest
        self._lock: RunLock | None = None

    def claim(self, last_step: int) -> list[Checkpoint]:
        """Locks the folder, and returns the checkpoints to resume from, newest first.

        Raises if the folder holds another run, or other files. None of them changes before all checks pass.
        """
        named = self._named_checkpoints()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = RunLock(self.path)
        except OSError as error:
            raise InputError(f"the output folder {self.path} cannot be written: {error.strerror}") from None

        own = list(whole_checkpoints(self.path / "checkpoints"))
        earlier = self._earlier_settings()
        has_results = any(_holds_results(self.path / name) for name in _RESULTS)
        self._check_nothing_is_overwritten(own, named, earlier, has_results)
        candidates = own or named
        if candidates:
            self._check_same_run(candidates[0], last_step)
        elif has_results and earlier is not None and not self._has_failed():
            refuse(changed_settings(earlier, self._config), self.path)
        self._lock.sign()
        return candidates

    def start(self, resumed: Checkpoint | None, last_step: int) -> str:
        """Clears what a crash left, and writes config.yaml. Returns its text, without the header line."""
        checkpoints = self.path / "checkpoints"
        checkpoints.mkdir(exist_ok=True)
        step = resumed.step if resumed else 0
        for leftover in [*checkpoints.glob("step-*.partial"), *checkpoints.glob("step-*.pruned")]:
            shutil.rmtree(leftover)
        for later, folder in checkpoint_folders(checkpoints).items():
            if later > step:  # damaged, or the run would have resumed from it
                shutil.rmtree(folder.with_suffix(".damaged"), ignore_errors=True)
                folder.rename(folder.with_suffix(".damaged"))
        if resumed is not None and not checkpoint_folders(checkpoints):
            _bring_best_checkpoint(resumed, checkpoints)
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

    def _check_nothing_is_overwritten(
        self, own: list[Checkpoint], named: list[Checkpoint], earlier: dict[str, Any] | None, has_results: bool
    ) -> None:
        """Raises if the folder holds results that this run would replace, and not continue."""
        advice = "Set another output, or remove the folder."
        if has_results and self._config.resume == "never":
            raise InputError(f"{self.path} already holds a run, and resume is off. {advice}")
        if earlier is None and not own and (has_results or (self.path / "config.yaml").exists()):
            raise InputError(f"{self.path} holds files that vit2d did not write and would overwrite. {advice}")
        if not own and (checkpoint_folders(self.path / "checkpoints") or (self.path / FINAL_WEIGHTS).exists()):
            raise InputError(f"{self.path} holds a run with no whole checkpoint to resume from. {advice}")
        if named and has_results:
            restarted = earlier is not None and earlier["resume"] == self._config.resume
            if not restarted and not (own and own[0].folder.resolve() == named[0].folder.resolve()):
                raise InputError(f"{self.path} holds a run that does not end at {named[0].folder}. {advice}")

    def _check_same_run(self, newest: Checkpoint, last_step: int) -> None:
        """Raises unless the config and the data are those of the checkpoint, which is not past `last_step`."""
        changes = changed_since(newest.manifest, self._config)
        refuse(changes or changed_facts(newest.manifest, self._manifest, self._config), newest.folder)
        if newest.step > last_step:
            raise InputError(
                f"the run is already at step {newest.step}, and these settings end at step {last_step}. Raise "
                "train.max_steps, or set another output."
            )

    def _named_checkpoints(self) -> list[Checkpoint]:
        """Returns the checkpoints at the path that the key `resume` names, if it names one."""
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
        """Returns the folder's config.yaml, if vit2d wrote it."""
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


def _bring_best_checkpoint(resumed: Checkpoint, checkpoints: Path) -> None:
    """Gives a run that branches from another that run's best checkpoint so far, if it still exists."""
    best_step = resumed.manifest.progress.best_step
    if best_step is None:
        return
    best = resumed.folder.with_name(folder_name(best_step))
    if best.is_dir():
        # The resumed one comes too, since a restart would otherwise resume from the older, best one.
        for folder in dict.fromkeys([resumed.folder, best]):
            link_or_copy(list(folder.iterdir()), checkpoints / folder.name)


def _output(config: Config) -> Path:
    return Path(config.output or "runs/run").expanduser()


def as_previous(weights: Path) -> Path:
    """Returns the name that a finished run's weights have while the run is extended."""
    return weights.with_suffix(".previous.safetensors")


def _holds_results(path: Path) -> bool:
    if path.name == "tensorboard" and path.with_name("metrics.jsonl").exists():
        return False  # it holds only what metrics.jsonl does, and the config
    if path.is_dir():
        return any(path.iterdir())
    return path.exists() and path.stat().st_size > 0

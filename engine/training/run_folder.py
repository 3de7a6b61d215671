"""Deciding whether a run may use its output folder, and where it resumes. Only rank 0 runs this."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from ...models import InputError
from ...models.atomic import replacing
from ...models.weights.sources.checkpoint_format import MANIFEST, Checkpoint, checkpoint_folders, whole_checkpoints
from ..config import RUN_HEADER, Config
from .run_lock import RunLock

VERSION = 1
# These change how fast or where a run goes, and what it writes, but not what it computes.
_FREE_TO_CHANGE = (
    "parallel.",
    "checkpoint.",
    "output",
    "resume",
    "notice",
    "model.base",
    "data.root",
    "data.train",
    "data.val",
    "data.download",
    "data.workers",
    "data.skip_damaged",
    "data.max_pixels",
    "train.max_steps",
    "train.accumulation",
    "train.recompute",
    "train.compile",
    "train.log_every",
    "train.eval_every_epochs",
    "train.eval_every_steps",
    "train.patience",
    "train.profile",
    "train.trackers",
    "task.threshold",
)
FINAL_WEIGHTS, AVERAGED_WEIGHTS = "model.safetensors", "model_ema.safetensors"
_CONTENTS = ("metrics.jsonl", "checkpoints", "tensorboard", FINAL_WEIGHTS)


class RunFolder:
    def __init__(self, config: Config, facts: dict[str, Any]) -> None:
        """`facts` are what the run found out, such as the class names, which a resumed run must find again."""
        self.path = Path(config.output or "runs/run").expanduser()
        self._config, self._facts = config, facts
        self._lock: RunLock | None = None

    def claim(self) -> list[Checkpoint]:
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
            manifest = candidates[0].manifest
            earlier = manifest["config"] | {"facts": manifest["facts"]}
            if manifest["description"].get("base") and self._config.model.weights:  # its fingerprint decides
                earlier["model"] = earlier["model"] | {"weights": self._config.model.weights}
            self._refuse_changes(earlier, candidates[0].folder)
        elif has_results and earlier is not None:
            self._refuse_changes(earlier | {"facts": self._facts}, self.path)
        self._lock.sign()
        return candidates

    def start(self, step: int, last_step: int) -> str:
        """Clears what a crash left, and writes the resolved config, whose text it returns."""
        checkpoints = self.path / "checkpoints"
        checkpoints.mkdir(exist_ok=True)
        for leftover in [*checkpoints.glob("step-*.partial"), *checkpoints.glob("step-*.pruned")]:
            shutil.rmtree(leftover)
        for later, folder in checkpoint_folders(checkpoints).items():
            if later > step:  # damaged, or the run would have resumed from it
                shutil.rmtree(folder.with_suffix(".damaged"), ignore_errors=True)
                folder.rename(folder.with_suffix(".damaged"))
        text = yaml.safe_dump(self._config.plain() | {"notice": None}, sort_keys=False, allow_unicode=True)
        with replacing(self.path / "config.yaml") as partial:
            partial.write_text(f"{RUN_HEADER}, format {VERSION}\n{text}", encoding="utf-8")
        for weights in (self.path / FINAL_WEIGHTS, self.path / AVERAGED_WEIGHTS):
            if step < last_step and weights.exists():  # they would pass for those of the longer run
                weights.replace(as_previous(weights))
        return text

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

    def _refuse_changes(self, earlier: dict[str, Any], where: Path) -> None:
        before, now = _flat(earlier), _flat(self._config.plain() | {"facts": self._facts})
        # A key that an older release did not have was at its default. Model keys are written only when set.
        defaults = _flat(Config.model_construct().plain()) | {"model.drop_path_uniform": False}
        before, now = defaults | before, defaults | now
        before["data.columns"] = defaults["data.columns"] | before["data.columns"]
        free = [*_FREE_TO_CHANGE, *self._config.checkpoint.allow_changes]
        changed = [
            key
            for key in {**before, **now}
            if before.get(key) != now.get(key)
            and not any(key == name or (name.endswith(".") and key.startswith(name)) for name in free)
        ]
        if {"train.epochs", "train.max_steps"} & set(self._config.checkpoint.allow_changes):
            changed = [key for key in changed if key != "facts.schedule_steps"]
        changed = [key for key in changed if not key.startswith("facts.")] or changed
        if changed:
            listing = "; ".join(f"{key} was {_short(before.get(key))} and is {_short(now.get(key))}" for key in changed)
            raise InputError(
                f"{where} belongs to a different run: {listing}. Set another output for a new run, or continue this "
                f"one with --set 'checkpoint.allow_changes=[{', '.join(changed)}]'."
            )


def as_previous(weights: Path) -> Path:
    return weights.with_suffix(".previous.safetensors")


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def _short(value: Any) -> str:
    return text if len(text := str(value)) < 60 else f"{text[:57]}..."


def _holds_something(path: Path) -> bool:
    if path.name == "tensorboard" and path.with_name("metrics.jsonl").exists():
        return False  # it holds only what metrics.jsonl does, and the config
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0

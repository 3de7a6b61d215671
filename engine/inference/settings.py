"""Builds the config with which trained weights are evaluated or used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...models import InputError
from ...models.checkpoint import best_checkpoint
from ...models.weights import Weights
from ..config import Config, config_for_opening, load_config
from ..model_builder import recorded_in_config_weights
from ..tasks import TASKS

_DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Request:
    """The weights and settings that a command line or a `Predictor` names."""

    weights: str
    best: bool = False
    ema: bool = False
    config_file: str | None = None
    assignments: Sequence[str] = ()  # as `--set` takes them
    templates: Sequence[str] = ()

    @cached_property
    def source(self) -> str:
        """The weights to open: with `best`, the run's best checkpoint."""
        return str(best_checkpoint(self.weights)) if self.best else self.weights

    @cached_property
    def recorded(self) -> Weights:
        """The opened weights, which tell their task and kind of input. All ranks must ask for this together."""
        return recorded_in_config_weights(config_for_opening(self.config_file, self._assignments, self.source))

    @property
    def _assignments(self) -> list[str]:
        """The `--set` assignments. For a run they clear `model.prefix`, which applied to its initial weights only."""
        path = Path(self.weights).expanduser().absolute()
        is_in_a_run = any((folder / "checkpoints").is_dir() for folder in (path, *path.parents[:2]))
        defaults = ["model.prefix=null"] if is_in_a_run else []
        return [*defaults, *self.assignments]

    @property
    def task_name(self) -> str | None:
        return self.recorded.task["name"] if self.recorded.task else None

    def config(self, task_name: str | None, data: Mapping[str, Any]) -> Config:
        """Returns the config for this task, with these keys of the data section."""
        # A training config's templates are overridden: a head built from them would replace the trained one.
        model = {"weights": self.source, "ema": self.ema, "templates": list(self.templates)}
        train = {} if self.config_file else {"batch_size": _DEFAULT_BATCH_SIZE}
        given: dict[str, Any] = {"model": model, "data": dict(data), "train": train}
        if task_name in TASKS:
            given["task"] = {"name": task_name}
        config = load_config(self.config_file, self._assignments, given)
        if task_name is not None and task_name not in TASKS and config.task.own is None:
            raise CannotPredict(
                f"{self.weights} was trained with the Task {task_name}: name its Python config with --config, "
                "or config= in Python"
            )
        overlap = (self.recorded.task or {}).get("window_overlap")
        if overlap is None or "window_overlap" in config.data.model_fields_set:
            return config
        return config.model_copy(update={"data": config.data.model_copy(update={"window_overlap": overlap})})


class CannotPredict(InputError):
    """The weights have no head that can be used. Their ViT still gives features."""

"""The score that picks a run's best step, and that stops it early."""

from dataclasses import dataclass

from ...models import InputError
from ...models.checkpoint import Progress
from ...models.errors import did_you_mean
from ..config import Config
from ..tasks import Task


@dataclass(frozen=True)
class Goal:
    """The score that keeps the best checkpoint."""

    name: str
    lower_is_better: bool

    @classmethod
    def of(cls, task: Task, config: Config) -> "Goal":
        name = config.task.best or _as_logged(task.best)
        kinds = ["val_"] if config.train.ema_decay is None else ["val_", "val_ema_"]
        known = {kind + score for kind in kinds for score in [*task.score_names, "loss"]}
        if task.score_names and name not in known:
            raise InputError(f"task.best is {name}, which this run does not score. {did_you_mean(name, known)}")
        return cls(name, name.replace("val_ema_", "val_", 1) in {"val_loss", *map(_as_logged, task.lower_is_better)})

    def compete(self, progress: Progress, score: float, is_regular: bool) -> None:
        """Notes the score of the step that `progress` is at. Only regular validations count towards patience."""
        if self._beats(score, progress.best_score):
            progress.best_score = score
            progress.best_step = progress.step
        if is_regular and self._beats(score, progress.score_to_beat):
            progress.score_to_beat = score
            progress.validations_since_best = 0
        elif is_regular:
            progress.validations_since_best += 1

    def _beats(self, score: float, other: float | None) -> bool:
        return other is None or (score < other if self.lower_is_better else score > other)


def _as_logged(score: str) -> str:
    return "val_" + score.removeprefix("val_")

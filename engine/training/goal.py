"""The validation metric that chooses the best checkpoint and drives early stopping."""

from dataclasses import dataclass

from ...models import InputError
from ...models.checkpoint import Progress
from ...models.errors import did_you_mean
from ..config import Config
from ..tasks import Task


@dataclass(frozen=True)
class Goal:
    """A score's key in the records, such as `val_top1`, and its direction."""

    name: str
    lower_is_better: bool

    @classmethod
    def of(cls, task: Task, config: Config) -> "Goal":
        """Returns `task.best` of the config, or else the task's own choice. Raises if the run has no such score."""
        name = config.task.best or _record_key(task.best)
        prefixes = ["val_"] if config.train.ema_decay is None else ["val_", "val_ema_"]
        known = {prefix + score for prefix in prefixes for score in [*task.score_names, "loss"]}
        # A loss's named terms are known only once it has been computed.
        is_loss_term = name not in known and name.startswith(tuple(f"{prefix}loss_" for prefix in prefixes))
        if is_loss_term:
            return cls(name, lower_is_better=True)
        if task.score_names and name not in known:
            raise InputError(f"task.best is {name}, which this run does not score. {did_you_mean(name, known)}")
        minimised = {"val_loss", *map(_record_key, task.lower_is_better)}
        return cls(name, lower_is_better=name.replace("val_ema_", "val_", 1) in minimised)

    def compete(self, progress: Progress, score: float, is_regular: bool) -> None:
        """Updates the best step and the early-stopping count with the score of the step that `progress` is at.

        Only regular validations count towards patience, so a run that max_steps interrupts stops where others do.
        """
        if self._beats(score, progress.best_score):
            progress.best_score = score
            progress.best_step = progress.step
        if is_regular and self._beats(score, progress.score_to_beat):
            progress.score_to_beat = score
            progress.validations_since_best = 0
        elif is_regular:
            progress.validations_since_best += 1

    def _beats(self, score: float, other: float | None) -> bool:
        if other is None:
            return True
        return score < other if self.lower_is_better else score > other


def _record_key(score: str) -> str:
    return "val_" + score.removeprefix("val_")

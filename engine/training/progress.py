"""How far a run has come, and where it was best."""

from dataclasses import dataclass, field
from typing import Any

from ...models import InputError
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

    def merit(self, score: float) -> float:
        return -score if self.lower_is_better else score


def _as_logged(score: str) -> str:
    return "val_" + score.removeprefix("val_")


@dataclass
class Progress:
    """With the seed, the step fixes the position in the data and in the schedule."""

    step: int = 0
    skipped_samples: int = 0
    awaiting_validation: dict[str, Any] | None = None  # the step's record, if a stop came before its scores
    scores: dict[str, float] = field(default_factory=dict)  # of the last validation
    best_score: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0

    @classmethod
    def from_json(cls, stored: dict[str, Any], best_step: int | None) -> "Progress":
        """vit2d 0.1 knew one score, and did not note its step."""
        if "best_top1" not in stored:
            return cls(**stored)
        rest = {name: value for name, value in stored.items() if name != "best_top1"}
        return cls(**rest, best_score=stored["best_top1"], best_step=best_step)

    def compete(self, goal: Goal, score: float) -> None:
        if self.best_score is None or goal.merit(score) > goal.merit(self.best_score):
            self.best_score, self.best_step, self.validations_since_best = score, self.step, 0
        else:
            self.validations_since_best += 1

    def forget_best(self) -> None:
        self.best_score, self.best_step, self.validations_since_best = None, None, 0

    def is_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.validations_since_best >= patience

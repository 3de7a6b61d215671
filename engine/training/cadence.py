"""What is due at a step. It depends on the config and the step alone."""

from dataclasses import dataclass

from ..config import Config

_DEFAULT_EPOCHS = 100


@dataclass(frozen=True)
class Due:
    logs: bool
    validates: bool
    is_regular: bool  # whether the run would validate here without max_steps
    saves: bool


@dataclass(frozen=True)
class Cadence:
    schedule_steps: int
    last_step: int
    log_period: int
    validation_period: int | None
    save_periods: tuple[int, ...]

    @classmethod
    def of(cls, config: Config, steps_per_epoch: int, validates: bool) -> "Cadence":
        train, checkpoint = config.train, config.checkpoint
        if train.epochs is None and train.max_steps is not None:
            schedule_steps = train.max_steps
        else:
            schedule_steps = (train.epochs or _DEFAULT_EPOCHS) * steps_per_epoch
        validation_period = train.eval_every_steps or train.eval_every_epochs * steps_per_epoch
        save_periods = [checkpoint.every_steps, checkpoint.every_epochs and checkpoint.every_epochs * steps_per_epoch]
        return cls(
            schedule_steps,
            last_step=min(schedule_steps, train.max_steps or schedule_steps),
            log_period=train.log_every,
            validation_period=validation_period if validates else None,
            save_periods=tuple(period for period in save_periods if period is not None),
        )

    def at(self, step: int) -> Due:
        is_last, period = step == self.last_step, self.validation_period
        is_regular = period is not None and (step % period == 0 or step == self.schedule_steps)
        validates = is_regular or (period is not None and is_last)
        return Due(
            logs=validates or is_last or step == 1 or step % self.log_period == 0,
            validates=validates,
            is_regular=is_regular,
            saves=is_last or any(step % period == 0 for period in self.save_periods),
        )

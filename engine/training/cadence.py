"""When a run logs, validates, saves and ends. That depends on the config and the step alone."""

from dataclasses import dataclass

from ..config import Config

_DEFAULT_EPOCHS = 100


@dataclass(frozen=True)
class Due:
    """What the trainer does after a step."""

    logs: bool
    validates: bool
    is_regular: bool  # whether the run would validate here without max_steps
    saves: bool


@dataclass(frozen=True)
class Cadence:
    """A run's length, and its intervals, all in steps."""

    schedule_steps: int  # the length of the learning rate's schedule
    last_step: int  # earlier than that, if train.max_steps cuts the run short
    log_every: int
    validate_every: int | None  # None without validation data
    save_every: tuple[int, ...]

    @classmethod
    def of(cls, config: Config, steps_per_epoch: int, validates: bool) -> "Cadence":
        train = config.train
        if train.epochs is None and train.max_steps is not None:
            schedule_steps = train.max_steps
        else:
            schedule_steps = (train.epochs or _DEFAULT_EPOCHS) * steps_per_epoch
        validate_every = train.eval_every_steps or train.eval_every_epochs * steps_per_epoch
        save_every = []
        if config.checkpoint.every_steps is not None:
            save_every.append(config.checkpoint.every_steps)
        if config.checkpoint.every_epochs is not None:
            save_every.append(config.checkpoint.every_epochs * steps_per_epoch)
        return cls(
            schedule_steps,
            last_step=min(schedule_steps, train.max_steps or schedule_steps),
            log_every=train.log_every,
            validate_every=validate_every if validates else None,
            save_every=tuple(save_every),
        )

    def at(self, step: int) -> Due:
        """Returns what is due after `step`."""
        is_last = step == self.last_step
        is_regular = False
        validates = False
        if self.validate_every is not None:
            is_regular = step % self.validate_every == 0 or step == self.schedule_steps
            validates = is_regular or is_last
        return Due(
            logs=validates or is_last or step == 1 or step % self.log_every == 0,
            validates=validates,
            is_regular=is_regular,
            saves=is_last or any(step % interval == 0 for interval in self.save_every),
        )

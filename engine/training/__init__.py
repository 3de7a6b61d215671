"""Training: set-up makes a run's parts, and the trainer steps, validates, logs and saves."""

from .entry import Result, run_config, train
from .planned_run import PlannedRun
from .preview import Preview

__all__ = ["PlannedRun", "Preview", "Result", "run_config", "train"]

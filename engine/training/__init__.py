"""Training: set-up makes a run's parts, and the trainer steps, validates, logs and saves."""

from .entry import Result, run_config, train
from .preview import Preview
from .recipes import choose_recipe

__all__ = ["Preview", "Result", "choose_recipe", "run_config", "train"]

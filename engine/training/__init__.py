"""Training: set-up gives finished parts, and the loop steps, validates, logs and saves."""

from .entry import Result, run_config, train

__all__ = ["Result", "run_config", "train"]

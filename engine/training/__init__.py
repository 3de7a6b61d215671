"""Training: set-up gives finished parts, and the loop steps, validates, logs and saves."""

from .data_summary import as_text, data_lines
from .entry import Result, run_config, train
from .training_data import TrainingData, open_training_data

__all__ = ["Result", "TrainingData", "as_text", "data_lines", "open_training_data", "run_config", "train"]

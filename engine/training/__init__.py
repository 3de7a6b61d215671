"""Training: set-up gives finished parts, and the loop steps, validates, logs and saves."""

from .changes import changed_since
from .checking import unreadable_samples
from .data_summary import as_text, data_lines
from .entry import Result, run_config, train
from .preview import Preview
from .recipes import choose_recipe
from .setup import run_to_continue
from .sheet import write_sheet
from .training_data import TrainingData, open_training_data

__all__ = [
    "Preview",
    "Result",
    "TrainingData",
    "as_text",
    "changed_since",
    "choose_recipe",
    "data_lines",
    "open_training_data",
    "run_config",
    "run_to_continue",
    "train",
    "unreadable_samples",
    "write_sheet",
]

"""Looking at a config's data without building its model."""

from .checking import unreadable_samples
from .preview import Preview
from .sheet import write_sheet

__all__ = ["Preview", "unreadable_samples", "write_sheet"]

"""What a run shows of itself: the terminal, metrics.jsonl, TensorBoard and trackers."""

from .monitor import Monitor, OnLog
from .scalars import Record
from .trackers import require_trackers

__all__ = ["Monitor", "OnLog", "Record", "require_trackers"]

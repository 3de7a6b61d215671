"""A run's logs: the terminal, metrics.jsonl, TensorBoard, trackers and profiler traces."""

from .messages import RunLog, launched_rank, log, lost_contact_message, on_terminal
from .monitor import Monitor, OnLog
from .profiler import tracing
from .progress import with_progress
from .records import Record, score_text, score_title, value_text
from .trackers import require_trackers

__all__ = [
    "Monitor",
    "OnLog",
    "Record",
    "RunLog",
    "launched_rank",
    "log",
    "lost_contact_message",
    "on_terminal",
    "require_trackers",
    "score_text",
    "score_title",
    "tracing",
    "value_text",
    "with_progress",
]

"""What a run shows of itself: the terminal, metrics.jsonl and TensorBoard."""

from .monitor import Monitor, OnLog, Record

__all__ = ["Monitor", "OnLog", "Record"]

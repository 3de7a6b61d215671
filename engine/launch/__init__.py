"""Starts and stops a job's processes: torchrun, SLURM and signals. Importing this does not import torch."""

from .signals import STOP_SIGNALS, signal_on_parent_death, stop_with_the_launcher
from .slurm import ask_for_requeue, join_tasks
from .torch_import import importing_torch, quiet_interrupts

__all__ = [
    "STOP_SIGNALS",
    "ask_for_requeue",
    "importing_torch",
    "join_tasks",
    "quiet_interrupts",
    "signal_on_parent_death",
    "stop_with_the_launcher",
]

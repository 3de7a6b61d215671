"""Starting and stopping a job's processes: torchrun, SLURM and signals. Importing this does not import torch."""

from .signals import STOP_SIGNALS, stop_with_the_launcher, when_parent_dies
from .slurm import ask_for_requeue, join_tasks

__all__ = ["STOP_SIGNALS", "ask_for_requeue", "join_tasks", "stop_with_the_launcher", "when_parent_dies"]

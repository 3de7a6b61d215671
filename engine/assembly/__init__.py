"""From a config to a task's model on its grid, and to the batches that feed it."""

from .blueprint import Blueprint, join_world
from .feeding import Feed, Feeder
from .network import Network, assemble, saved_masks

__all__ = ["Blueprint", "Feed", "Feeder", "Network", "assemble", "join_world", "saved_masks"]

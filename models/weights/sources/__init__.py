"""Finds and opens the files of a source: single files, folders, checkpoints and the hub."""

from .backbone import find_backbone
from .locating import WeightsSource, find, open_source

__all__ = ["WeightsSource", "find", "find_backbone", "open_source"]

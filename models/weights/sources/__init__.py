"""Where the bytes come from: files, folders, checkpoints and the hub."""

from ...checkpoint import best_checkpoint
from .backbone import find_vit
from .locating import WeightsSource, find, locate

__all__ = ["WeightsSource", "best_checkpoint", "find", "find_vit", "locate"]

"""Where the bytes come from: files, folders, checkpoints and the hub."""

from .finding import find_vit
from .locating import WeightsSource, best_checkpoint, locate

__all__ = ["WeightsSource", "best_checkpoint", "find_vit", "locate"]

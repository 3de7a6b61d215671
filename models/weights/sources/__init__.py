"""Where the bytes come from: files, folders, checkpoints and the hub."""

from .locating import WeightsSource, best_checkpoint, locate

__all__ = ["WeightsSource", "best_checkpoint", "locate"]

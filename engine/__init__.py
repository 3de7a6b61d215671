"""How a run is driven. The names here and the command line are the public interface; submodules are internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .data import Batch
    from .inference import Predictor
    from .tasks import Setup, Task
    from .training import train

__all__ = ["Batch", "Predictor", "Setup", "Task", "train"]
_HOMES = {"Batch": ".data", "Predictor": ".inference", "Setup": ".tasks", "Task": ".tasks", "train": ".training"}


def __getattr__(name: str) -> Any:
    """They import torch, which `vit2d --help` should not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)

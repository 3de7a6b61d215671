"""timm's `VisionTransformer` and `Eva`, and the files of the programs that share their names."""

from .names import from_timm_names, is_eva, timm_layer_names, timm_names
from .reader import from_timm
from .writer import timm_model, to_timm

__all__ = ["from_timm", "from_timm_names", "is_eva", "timm_layer_names", "timm_model", "timm_names", "to_timm"]

"""One file or folder per format.

A reader returns `Weights`, or None for a source that is not in its format. The first reader that accepts a source wins.
A writer returns an `Export`, or refuses a model that its format cannot express.
"""

from collections.abc import Callable

from ...checkpoint import Description
from ..contents import Export, Source, Weights
from .colossalai import from_colossalai
from .huggingface import from_clip, from_dinov2, from_dinov3, from_mae, from_siglip, from_vit, to_transformers
from .open_clip import from_open_clip
from .own import from_vit2d, own_description, split_off_extra_tensors, to_vit2d
from .peft import base_of_adapters, to_peft
from .quantized import fold_scales
from .timm_family import from_timm, timm_model, timm_names, to_timm
from .torchvision_layout import from_torchvision

__all__ = [
    "READERS",
    "WRITERS",
    "base_of_adapters",
    "fold_scales",
    "own_description",
    "split_off_extra_tensors",
    "timm_model",
    "timm_names",
]
WRITERS: dict[str, Callable[[Description], Export]] = {
    "timm": to_timm,
    "transformers": to_transformers,
    "peft": to_peft,
    "vit2d": to_vit2d,
}
READERS: tuple[Callable[[Source], Weights | None], ...] = (
    from_vit2d,
    from_colossalai,
    from_timm,
    from_torchvision,
    from_open_clip,
    from_dinov3,
    from_dinov2,
    from_mae,
    from_vit,
    from_clip,
    from_siglip,
)

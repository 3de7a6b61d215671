"""One file or folder a format. A reader returns `Weights`, or None for a source that is not its own."""

from collections.abc import Callable

from ..contents import Description, Export, Source, Weights
from .colossalai import from_colossalai
from .huggingface import from_clip, from_dinov2, from_dinov3, from_mae, from_siglip, from_vit, to_transformers
from .open_clip import from_open_clip
from .own import from_vit2d, to_vit2d
from .peft import base_of_adapters, to_peft
from .timm_family import from_timm, timm_model, timm_names, to_timm
from .torchvision_layout import from_torchvision

__all__ = ["READERS", "WRITERS", "base_of_adapters", "timm_model", "timm_names"]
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

"""One converter a format. To add a format, write a function that returns `Weights` or None, and list it here."""

from collections.abc import Callable

from ..contents import Source, Weights
from .colossalai import from_colossalai
from .huggingface import from_clip, from_dinov2, from_vit
from .timm_layout import from_timm, from_vit2d
from .torchvision_layout import from_torchvision

CONVERTERS: tuple[Callable[[Source], Weights | None], ...] = (
    from_vit2d,
    from_colossalai,
    from_timm,
    from_torchvision,
    from_dinov2,
    from_vit,
    from_clip,
)

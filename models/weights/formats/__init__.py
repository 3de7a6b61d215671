"""One file a format. A reader returns `Weights`, or None for a source that is not its own. List both kinds here."""

from collections.abc import Callable

from ..contents import Description, Export, Source, Weights
from .colossalai import from_colossalai
from .huggingface import from_clip, from_dinov2, from_vit, to_transformers
from .mae import from_mae
from .own import from_vit2d, to_vit2d
from .timm_layout import from_timm, to_timm
from .torchvision_layout import from_torchvision

WRITERS: dict[str, Callable[[Description], Export]] = {
    "timm": to_timm,
    "transformers": to_transformers,
    "vit2d": to_vit2d,
}
READERS: tuple[Callable[[Source], Weights | None], ...] = (
    from_vit2d,
    from_colossalai,
    from_timm,
    from_torchvision,
    from_dinov2,
    from_mae,
    from_vit,
    from_clip,
)

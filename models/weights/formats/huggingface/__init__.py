"""transformers' models, as saved on disk and as named in memory. One file per family."""

from .clip import from_clip
from .dinov2 import from_dinov2
from .dinov3 import from_dinov3
from .mae import from_mae
from .siglip import from_siglip
from .vit import from_vit
from .writer import to_transformers

__all__ = ["from_clip", "from_dinov2", "from_dinov3", "from_mae", "from_siglip", "from_vit", "to_transformers"]

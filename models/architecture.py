"""The numbers that define a Vision Transformer."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from .errors import InputError


@dataclass(frozen=True)
class Architecture:
    """Names are timm's where timm has the option. docs/config.md explains each."""

    img_size: int | tuple[int, int] = 224
    patch_size: int = 16
    in_chans: int = 3
    num_classes: int = 1000
    embed_dim: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_ratio: float = 4.0
    drop_rate: float = 0.0
    attn_drop_rate: float = 0.0
    drop_path_rate: float = 0.0
    act_layer: str = "gelu"
    global_pool: Literal["token", "avg"] = "token"
    init_values: float | None = None
    pre_norm: bool = False
    qkv_bias: bool = True
    norm_eps: float = 1e-6
    num_frames: int | None = None
    tubelet_size: int = 1
    projection_dim: int | None = None
    quantization: str | None = None
    pos_drop_rate: float | None = None
    mlp_drop_rate: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.img_size, list):
            object.__setattr__(self, "img_size", tuple(self.img_size))
        sizes = ("patch_size", "in_chans", "embed_dim", "depth", "num_heads", "mlp_ratio", "norm_eps", "tubelet_size")
        for name in (*sizes, "num_frames", "projection_dim"):
            value = getattr(self, name)
            _require(value is None or 0 < value < math.inf, f"{name} must be above 0, not {value}")
        for name in ("drop_rate", "attn_drop_rate", "drop_path_rate", "pos_drop_rate", "mlp_drop_rate"):
            rate = getattr(self, name) or 0
            _require(0 <= rate < 1, f"{name} must be from 0 to below 1, not {rate}")
        _require(self.num_classes >= 0, f"num_classes cannot be {self.num_classes}")
        _require(self.hidden_dim > 0, f"mlp_ratio {self.mlp_ratio} leaves the MLP no width")
        _require(self.global_pool in ("token", "avg"), f"global_pool must be token or avg, not '{self.global_pool}'")
        _require(
            self.embed_dim % self.num_heads == 0,
            f"embed_dim {self.embed_dim} is not a multiple of num_heads {self.num_heads}",
        )
        _require(
            min(self.image_shape) >= self.patch_size,
            f"img_size {self.img_size} is smaller than patch_size {self.patch_size}",
        )
        _require(
            (self.num_frames or self.tubelet_size) % self.tubelet_size == 0,
            f"num_frames {self.num_frames} is not a multiple of tubelet_size {self.tubelet_size}",
        )

    @property
    def image_shape(self) -> tuple[int, int]:
        return (self.img_size, self.img_size) if isinstance(self.img_size, int) else self.img_size

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (self.in_chans, *([self.num_frames] if self.num_frames else []), *self.image_shape)

    @property
    def patch_grid(self) -> tuple[int, int, int]:
        """Patches along time, height and width."""
        height, width = self.image_shape
        steps = self.num_frames // self.tubelet_size if self.num_frames else 1
        return steps, height // self.patch_size, width // self.patch_size

    @property
    def patch_volume(self) -> int:
        return self.in_chans * self.patch_size**2 * (self.tubelet_size if self.num_frames else 1)

    @property
    def tokens(self) -> int:
        return 1 + math.prod(self.patch_grid)

    @property
    def hidden_dim(self) -> int:
        return int(self.embed_dim * self.mlp_ratio)

    @property
    def training_flops(self) -> int:
        """Matrix-product operations for one sample, forward and backward, in a model that skips nothing."""
        width, tokens = self.embed_dim, self.tokens
        block = tokens * width * (4 * width + 2 * self.hidden_dim + 2 * tokens)
        return 6 * (self.depth * block + width * self.num_classes) + 4 * (tokens - 1) * self.patch_volume * width

    def timm_arguments(self) -> dict[str, Any]:
        """The arguments of timm's `VisionTransformer` for the same function, `norm_eps` and dropout aside."""
        if self.num_frames or self.projection_dim:
            raise InputError(f"timm's ViT has no {'tubelet embedding' if self.num_frames else 'cosine head'}")
        names = "img_size patch_size in_chans num_classes embed_dim depth num_heads mlp_ratio act_layer global_pool"
        return {name: getattr(self, name) for name in [*names.split(), "init_values", "pre_norm", "qkv_bias"]}


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)

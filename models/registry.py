"""Models by name."""

from collections.abc import Callable
from typing import Any

from .errors import InputError, did_you_mean
from .parallel import Grid
from .vit import VisionTransformer2D

Factory = Callable[..., VisionTransformer2D]
_FACTORIES: dict[str, Factory] = {}


def register_model(factory: Factory) -> Factory:
    """Adds a function under its own name. It must pass the arguments that it does not use on to the model."""
    _FACTORIES[factory.__name__] = factory
    return factory


def list_models() -> list[str]:
    """Returns the names that `create_model` takes."""
    return list(_FACTORIES)


def create_model(name: str, *, grid: Grid | None = None, **overrides: Any) -> VisionTransformer2D:
    """Builds a registered model on `grid`. Any argument of `VisionTransformer2D` can be overridden."""
    if name not in _FACTORIES:
        raise InputError(f"there is no model named '{name}'. {did_you_mean(name, _FACTORIES)}")
    return _FACTORIES[name](grid=grid, **overrides)


def outline(name: str, **overrides: Any) -> VisionTransformer2D:
    """Returns the model on the meta device, with shapes and no values. It needs no device and no other process."""
    return create_model(name, grid=Grid(device="meta"), **overrides)


def _register(name: str, size: tuple[int, int, int], patch_size: int, img_size: int, **more: Any) -> Factory:
    """Registers and returns a factory. `size` is the width, the depth and the number of heads."""
    defaults = dict(zip(("embed_dim", "depth", "num_heads"), size, strict=True))
    defaults |= {"patch_size": patch_size, "img_size": img_size, **more}

    def factory(**overrides: Any) -> VisionTransformer2D:
        return VisionTransformer2D(**{**defaults, **overrides})

    factory.__name__ = name
    factory.__qualname__ = name
    factory.__doc__ = f"A `VisionTransformer2D` with {defaults}."
    return register_model(factory)


_TINY = (192, 12, 3)
_SMALL = (384, 12, 6)
_BASE = (768, 12, 12)
_LARGE = (1024, 24, 16)

vit_tiny_2d_patch4_32 = _register("vit_tiny_2d_patch4_32", (512, 6, 8), 4, 32)
vit_tiny_2d_patch16_224 = _register("vit_tiny_2d_patch16_224", _TINY, 16, 224)
vit_tiny_2d_patch16_384 = _register("vit_tiny_2d_patch16_384", _TINY, 16, 384)
vit_small_2d_patch16_224 = _register("vit_small_2d_patch16_224", _SMALL, 16, 224)
vit_small_2d_patch16_384 = _register("vit_small_2d_patch16_384", _SMALL, 16, 384)
vit_small_2d_patch32_224 = _register("vit_small_2d_patch32_224", _SMALL, 32, 224)
vit_small_2d_patch32_384 = _register("vit_small_2d_patch32_384", _SMALL, 32, 384)
vit_base_2d_patch16_224 = _register("vit_base_2d_patch16_224", _BASE, 16, 224)
vit_base_2d_patch16_384 = _register("vit_base_2d_patch16_384", _BASE, 16, 384)
vit_base_2d_patch32_224 = _register("vit_base_2d_patch32_224", _BASE, 32, 224)
vit_base_2d_patch32_384 = _register("vit_base_2d_patch32_384", _BASE, 32, 384)
vit_large_2d_patch16_224 = _register("vit_large_2d_patch16_224", _LARGE, 16, 224)
vit_large_2d_patch16_384 = _register("vit_large_2d_patch16_384", _LARGE, 16, 384)
vit_large_2d_patch32_224 = _register("vit_large_2d_patch32_224", _LARGE, 32, 224)
vit_large_2d_patch32_384 = _register("vit_large_2d_patch32_384", _LARGE, 32, 384)
vit_huge_2d_patch14_224 = _register("vit_huge_2d_patch14_224", (1280, 32, 16), 14, 224)
vit_giant_2d_patch14_224 = _register("vit_giant_2d_patch14_224", (1408, 40, 16), 14, 224, mlp_ratio=48 / 11)
# DINOv3's largest model, as timm's vit_7b_patch16_dinov3 has it, but pooled by its class token as in the original.
vit_7b_2d_patch16_224 = _register(
    "vit_7b_2d_patch16_224",
    (4096, 40, 32),
    16,
    224,
    mlp_ratio=2.0,
    mlp_layer="swiglu",
    act_layer="silu",
    qkv_bias=False,
    init_values=1e-5,
    norm_eps=1e-5,
    reg_tokens=4,
    pos_embed="none",
    rope_type="dinov3",
    rope_temperature=100.0,
    rope_rotate_half=True,
)

# Small enough to train on a CPU.
vit_micro_2d_patch4_8 = _register("vit_micro_2d_patch4_8", (64, 3, 4), 4, 8)
vit_mini_2d_patch4_28 = _register("vit_mini_2d_patch4_28", (96, 4, 4), 4, 28)

vit_small_2d_video_patch16_224 = _register(
    "vit_small_2d_video_patch16_224", _SMALL, 16, 224, num_frames=16, tubelet_size=2
)
vit_base_2d_video_patch16_224 = _register(
    "vit_base_2d_video_patch16_224", _BASE, 16, 224, num_frames=16, tubelet_size=2
)
vit_large_2d_video_patch16_224 = _register(
    "vit_large_2d_video_patch16_224", _LARGE, 16, 224, num_frames=16, tubelet_size=2
)

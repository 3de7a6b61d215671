"""Vision Transformers on a 2D grid of devices. The names here are the public interface; submodules are internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .architecture import BlockStyle
    from .errors import InputError
    from .layers import (
        DropPath,
        LayerNorm2D,
        ViTBlock2D,
        ViTHead2D,
        ViTMLP2D,
        ViTPatchEmbedding2D,
        ViTSelfAttention2D,
        ViTTokenFuser2D,
    )
    from .parallel import Grid
    from .registry import (
        create_model,
        list_models,
        register_model,
        vit_7b_2d_patch16_224,
        vit_base_2d_patch16_224,
        vit_base_2d_patch16_384,
        vit_base_2d_patch32_224,
        vit_base_2d_patch32_384,
        vit_base_2d_video_patch16_224,
        vit_giant_2d_patch14_224,
        vit_huge_2d_patch14_224,
        vit_large_2d_patch16_224,
        vit_large_2d_patch16_384,
        vit_large_2d_patch32_224,
        vit_large_2d_patch32_384,
        vit_large_2d_video_patch16_224,
        vit_micro_2d_patch4_8,
        vit_mini_2d_patch4_28,
        vit_small_2d_patch16_224,
        vit_small_2d_patch16_384,
        vit_small_2d_patch32_224,
        vit_small_2d_patch32_384,
        vit_small_2d_video_patch16_224,
        vit_tiny_2d_patch4_32,
        vit_tiny_2d_patch16_224,
        vit_tiny_2d_patch16_384,
    )
    from .vit import VisionTransformer2D
    from .weights import LoadReport, dequantize, full_state_dict, load_model, load_text_head, load_weights, quantize

__all__ = [
    "BlockStyle",
    "DropPath",
    "Grid",
    "InputError",
    "LayerNorm2D",
    "LoadReport",
    "ViTBlock2D",
    "ViTHead2D",
    "ViTMLP2D",
    "ViTPatchEmbedding2D",
    "ViTSelfAttention2D",
    "ViTTokenFuser2D",
    "VisionTransformer2D",
    "create_model",
    "dequantize",
    "full_state_dict",
    "list_models",
    "load_model",
    "load_text_head",
    "load_weights",
    "quantize",
    "register_model",
    "vit_7b_2d_patch16_224",
    "vit_base_2d_patch16_224",
    "vit_base_2d_patch16_384",
    "vit_base_2d_patch32_224",
    "vit_base_2d_patch32_384",
    "vit_base_2d_video_patch16_224",
    "vit_giant_2d_patch14_224",
    "vit_huge_2d_patch14_224",
    "vit_large_2d_patch16_224",
    "vit_large_2d_patch16_384",
    "vit_large_2d_patch32_224",
    "vit_large_2d_patch32_384",
    "vit_large_2d_video_patch16_224",
    "vit_micro_2d_patch4_8",
    "vit_mini_2d_patch4_28",
    "vit_small_2d_patch16_224",
    "vit_small_2d_patch16_384",
    "vit_small_2d_patch32_224",
    "vit_small_2d_patch32_384",
    "vit_small_2d_video_patch16_224",
    "vit_tiny_2d_patch4_32",
    "vit_tiny_2d_patch16_224",
    "vit_tiny_2d_patch16_384",
]


def __getattr__(name: str) -> Any:
    """Imports the models at their first use, since checking a config should not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for submodule in (".errors", ".architecture", ".parallel", ".layers", ".vit", ".registry", ".weights"):
        module = import_module(submodule, __name__)
        if hasattr(module, name):
            return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

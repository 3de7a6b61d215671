"""Vision Transformers on a 2D grid of devices. The names here are the public interface; submodules are internal."""

from .errors import InputError
from .layers.attention import ViTSelfAttention2D
from .layers.block import ViTBlock2D
from .layers.dropout import DropPath
from .layers.embedding import ViTPatchEmbedding2D, ViTTokenFuser2D
from .layers.head import ViTHead2D
from .layers.mlp import ViTMLP2D
from .layers.norm import LayerNorm2D
from .parallel.grid import Grid
from .registry import (
    create_model,
    list_models,
    register_model,
    vit_base_2d_patch16_224,
    vit_base_2d_patch16_384,
    vit_base_2d_patch32_224,
    vit_base_2d_patch32_384,
    vit_base_2d_video_patch16_224,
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
from .weights.loading import LoadReport, full_state_dict, load_model, load_weights
from .weights.quantizing import dequantize, quantize
from .weights.text_head import load_text_head

__all__ = [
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
    "vit_base_2d_patch16_224",
    "vit_base_2d_patch16_384",
    "vit_base_2d_patch32_224",
    "vit_base_2d_patch32_384",
    "vit_base_2d_video_patch16_224",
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

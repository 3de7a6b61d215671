"""Partitioned layers. Each declares how its parameters are split."""

from .attention import ViTSelfAttention2D
from .block import ViTBlock2D
from .dropout import DropPath
from .embedding import ViTPatchEmbedding2D, ViTTokenFuser2D
from .head import ViTHead2D
from .linear import InputSplitLinear, SplitLinear, quantize_outline
from .mlp import ViTMLP2D
from .norm import LayerNorm2D
from .quantized import Scheme
from .width import own_width, whole_width

__all__ = [
    "DropPath",
    "InputSplitLinear",
    "LayerNorm2D",
    "Scheme",
    "SplitLinear",
    "ViTBlock2D",
    "ViTHead2D",
    "ViTMLP2D",
    "ViTPatchEmbedding2D",
    "ViTSelfAttention2D",
    "ViTTokenFuser2D",
    "own_width",
    "quantize_outline",
    "whole_width",
]

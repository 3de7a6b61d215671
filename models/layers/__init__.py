"""Partitioned layers. Each declares how its parameters are split."""

from ..layer_settings import BlockStyle, Lora
from .attention import AttentionContext, ViTSelfAttention2D
from .block import ATTENTION_BATCH_SIZES, ViTBlock2D
from .dropout import DropPath
from .embedding import ViTPatchEmbedding2D, ViTTokenFuser2D
from .head import ViTHead2D
from .linear import RowParallelLinear, SplitLinear, quantize_outline
from .lora import Adapter, add_adapters
from .mlp import ViTMLP2D
from .norm import LayerNorm2D, LayerScale2D, Norm, norm_named
from .pooling import AttentionPool, pool
from .quantized import Scheme
from .rotary import Rotary
from .sequence_parallel import team_size
from .width import own_width, whole_width

__all__ = [
    "ATTENTION_BATCH_SIZES",
    "Adapter",
    "AttentionContext",
    "AttentionPool",
    "BlockStyle",
    "DropPath",
    "LayerNorm2D",
    "LayerScale2D",
    "Lora",
    "Norm",
    "Rotary",
    "RowParallelLinear",
    "Scheme",
    "SplitLinear",
    "ViTBlock2D",
    "ViTHead2D",
    "ViTMLP2D",
    "ViTPatchEmbedding2D",
    "ViTSelfAttention2D",
    "ViTTokenFuser2D",
    "add_adapters",
    "norm_named",
    "own_width",
    "pool",
    "quantize_outline",
    "team_size",
    "whole_width",
]

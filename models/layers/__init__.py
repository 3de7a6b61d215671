"""Partitioned layers. Each declares how its parameters are split."""

from ..layer_settings import Lora
from .attention import AttentionContext, ViTSelfAttention2D
from .bands import Band, BandConv, BandUpConv
from .block import ATTENTION_BATCH_SIZES, ViTBlock2D
from .branch import scatter_width
from .drop_path import DropPath, draw_masks_together
from .dropout import Dropout2D
from .embedding import ViTPatchEmbedding2D, ViTTokenFuser2D
from .head import ViTHead2D
from .linear import ColumnParallelLinear, RowParallelLinear, SplitLinear, quantize_outline
from .lora import Adapter, add_adapters
from .mlp import ViTMLP2D
from .norm import LayerNorm2D, LayerScale2D, Norm, at_least_fp32, create_norm
from .patch_dropout import PatchDropout
from .pooling import AttentionPool, pool, skip_tokens
from .quantized import Scheme
from .rotary import Rotary
from .sequence_parallel import team_size

__all__ = [
    "ATTENTION_BATCH_SIZES",
    "Adapter",
    "AttentionContext",
    "AttentionPool",
    "Band",
    "BandConv",
    "BandUpConv",
    "ColumnParallelLinear",
    "DropPath",
    "Dropout2D",
    "LayerNorm2D",
    "LayerScale2D",
    "Lora",
    "Norm",
    "PatchDropout",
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
    "at_least_fp32",
    "create_norm",
    "draw_masks_together",
    "pool",
    "quantize_outline",
    "scatter_width",
    "skip_tokens",
    "team_size",
]

"""Self-attention with whole heads in each column."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..parallel.grid import Grid
from ..parallel.partitioned import PartitionedLayer
from ..parallel.randomness import Place
from .dropout import Dropout2D
from .linear import InputSplitLinear, OutputSplitLinear, Projection
from .norm import LayerNorm2D, with_whole_width


class ViTSelfAttention2D(PartitionedLayer):
    """Heads need not divide among the columns, and a column may get none."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        grid: Grid,
        qkv_bias: bool = True,
        attn_drop_rate: float = 0.0,
        drop_rate: float = 0.0,
        quantization: str | None = None,
    ) -> None:
        super().__init__(grid)
        if dim % num_heads:
            raise InputError(f"a width of {dim} cannot be cut into {num_heads} heads")
        self.dim, self.head_dim = dim, dim // num_heads
        self.local_heads = len(self.columns.span(num_heads))
        self.qkv = OutputSplitLinear(
            (dim,), 3 * dim, grid=grid, heads=num_heads, bias=qkv_bias, quantization=quantization
        )
        self.attn_drop = Dropout2D(attn_drop_rate, grid=grid)
        self.proj = InputSplitLinear(dim, dim, grid=grid, heads=num_heads, quantization=quantization)
        self.proj_drop = Dropout2D(drop_rate, grid=grid)

    def forward(
        self, x: Tensor, place: Place | None = None, norm: LayerNorm2D | None = None, class_token_only: bool = False
    ) -> Tensor:
        """`norm` is for a block, which gathers its norm's weights together with this layer's."""
        if class_token_only:
            mixed = with_whole_width(self, x, self.dim, norm, partial(self._attend_from_first, self.qkv.bound(), place))
        else:
            mixed = self._attend(with_whole_width(self, x, self.dim, norm, self.qkv.bound()), place)
        return self.proj_drop(self.proj(mixed), place)

    def _attend(self, qkv: Tensor, place: Place | None) -> Tensor:
        parts = qkv.unflatten(-1, (self.local_heads, 3, self.head_dim)).unbind(3)
        query, key, value = (part.transpose(1, 2) for part in parts)  # each [samples, heads, tokens, head width]
        if not qkv.numel():  # the fused kernels reject empty input
            mixed = value
        elif self.attn_drop.active:
            mixed = self._attend_with_dropout(query, key, value, place)
        else:
            mixed = F.scaled_dot_product_attention(query, key, value)
        return mixed.transpose(1, 2).flatten(2)

    @torch.compiler.disable
    def _attend_with_dropout(self, query: Tensor, key: Tensor, value: Tensor, place: Place | None) -> Tensor:
        with self.attn_drop.seeded(query, place):
            return F.scaled_dot_product_attention(query, key, value, dropout_p=self.attn_drop.rate)

    def _attend_from_first(self, qkv: Projection, place: Place | None, x: Tensor) -> Tensor:
        """Attention for the first token alone, which needs no key or value of any token.

        q·(Kx) = (Kᵀq)·x and Σ p(Vx) = V Σ px, so the matrices meet one vector a head. The key's bias adds the same
        to every score and cancels.
        """
        heads = (self.local_heads, 3, self.head_dim)
        to_query, to_key, to_value = qkv.matrix().unflatten(0, heads).unbind(1)  # each [heads, head width, width]
        biases = None if qkv.bias is None else qkv.bias.view(heads)
        query = torch.einsum("bw,hdw->bhd", x[:, 0], to_query)
        if biases is not None:
            query = query + biases[:, 0]
        probe = torch.einsum("bhd,hdw->bhw", query * self.head_dim**-0.5, to_key)
        attention = self.attn_drop((probe @ x.mT).softmax(-1), place)  # [samples, heads, tokens]
        mixed = torch.einsum("bhw,hdw->bhd", attention @ x, to_value)
        if biases is not None:
            mixed = mixed + attention.sum(-1, keepdim=True) * biases[:, 2]
        return mixed.flatten(1)[:, None]

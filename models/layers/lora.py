"""LoRA (Hu et al., 2021): a trained product of two thin matrices, added to a frozen linear layer."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layer_settings import Lora
from ..parallel import Declaration, Init, Layout, PartitionedLayer, Use
from .linear import ColumnParallelLinear, RowParallelLinear, SplitLinear


def add_adapters(block: nn.Module, lora: Lora) -> None:
    """Gives an adapter to each of the block's target layers. The block must not be sharded yet."""
    for path, layer in list(block.named_modules()):
        if path.rpartition(".")[2] not in lora.targets:
            continue
        if isinstance(layer, ColumnParallelLinear):
            layer.lora = _ColumnParallelAdapter(layer, lora)
        elif isinstance(layer, RowParallelLinear):
            layer.lora = _RowParallelAdapter(layer, lora)


class Adapter(PartitionedLayer):
    """`A` is [rank, inputs] and `B` is [outputs, rank], initialised as in PEFT.

    The factor on the layer's split side is split like its weight. The other one is all-gathered with the FSDP group's
    norms, so that an adapter adds no collective on activations.
    """

    def __init__(self, layer: SplitLinear, lora: Lora, a: Layout, b: Layout, whole: str) -> None:
        super().__init__(layer.grid)
        self.rank = lora.rank
        self.scale = lora.scale
        use = {"A": Use.STORED, "B": Use.STORED} | {whole: Use.WHOLE}
        self.declare("A", Declaration(a, Init("uniform", a.shape[1] ** -0.5), use["A"], decays=True))
        self.declare("B", Declaration(b, Init(), use["B"], decays=True))


class _ColumnParallelAdapter(Adapter):
    """Adapts qkv or fc1. Where timm has separate matrices for them, each has its own `A`, stacked in one tensor."""

    def __init__(self, layer: ColumnParallelLinear, lora: Lora) -> None:
        weight = layer.declarations["weight"].layout
        outputs, inputs = weight.shape
        a = replace(Layout.along_width(layer.matrices * lora.rank, inputs), matrices=layer.matrices)
        b = Layout((outputs, lora.rank), (*weight.view[:-1], lora.rank), weight.order, matrices=layer.matrices)
        super().__init__(layer, lora, a, b, whole="A")
        self.matrices = layer.matrices

    def forward(self, x: Tensor, product: Tensor) -> Tensor:
        low_rank = F.linear(x, self.local("A").view(self.matrices * self.rank, -1))
        b = self.local("B")
        if self.matrices > 1:
            # b is [rank, heads, matrices, head width]. Made block-diagonal, each matrix meets only its own A.
            b = (torch.eye(self.matrices, dtype=b.dtype, device=b.device)[:, None, None, :, None] * b).flatten(0, 1)
        return _add_product(product, low_rank, b.flatten(1), self.scale)


class _RowParallelAdapter(Adapter):
    """Adapts proj or fc2."""

    def __init__(self, layer: RowParallelLinear, lora: Lora) -> None:
        weight = layer.declarations["weight"].layout
        outputs, inputs = weight.shape
        a = Layout((lora.rank, inputs), (lora.rank, *weight.view[1:]), weight.order)
        b = Layout((outputs, lora.rank), (outputs, lora.rank), (1, 0))
        super().__init__(layer, lora, a, b, whole="B")

    def forward(self, x: Tensor, product: Tensor) -> Tensor:
        low_rank = F.linear(x, self.local("A").flatten(1))
        return _add_product(product, low_rank, self.local("B").view(self.rank, -1), self.scale)


def _add_product(product: Tensor, low_rank: Tensor, b: Tensor, scale: float) -> Tensor:
    """Returns `product + scale * low_rank @ b`, in one kernel since the sum is as large as the layer's output."""
    return torch.addmm(product.flatten(0, -2), low_rank.flatten(0, -2), b, alpha=scale).view(product.shape)

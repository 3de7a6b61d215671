"""LoRA (Hu et al., 2021): a trained product of two thin matrices, added to a frozen linear layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layer_settings import Lora
from ..parallel import Declaration, Init, Layout, PartitionedLayer, Use
from .linear import ColumnParallelLinear, RowParallelLinear, SplitLinear


def add_adapters(block: nn.Module, lora: Lora) -> None:
    """The block must not be sharded yet."""
    for path, layer in list(block.named_modules()):
        if path.rpartition(".")[2] not in lora.targets:
            continue
        if isinstance(layer, ColumnParallelLinear):
            layer.lora = _WideningAdapter(layer, lora)
        elif isinstance(layer, RowParallelLinear):
            layer.lora = _NarrowingAdapter(layer, lora)


class Adapter(PartitionedLayer):
    """`A` is [rank, inputs] and `B` is [outputs, rank], started as PEFT starts them.

    The factor on the layer's split side is split like its weight. The other one is gathered with the unit's norms, so
    that an adapter adds no collective on activations.
    """

    def __init__(self, layer: SplitLinear, lora: Lora, a: Layout, b: Layout, whole: str) -> None:
        super().__init__(layer.grid)
        self.scale = lora.scale
        for name, layout, init in (("A", a, Init("uniform", a.shape[1] ** -0.5)), ("B", b, Init())):
            self.declare(name, Declaration(layout, init, Use.WHOLE if name == whole else Use.STORED, decays=True))


class _WideningAdapter(Adapter):
    """Where timm has a matrix for each of q, k and v or for gate and value, each has an `A`, one above the other."""

    def __init__(self, layer: ColumnParallelLinear, lora: Lora) -> None:
        weight, self.rank, self.matrices = layer.declarations["weight"].layout, lora.rank, layer.matrices
        outputs, inputs = weight.shape
        b = Layout((outputs, lora.rank), (*weight.view[:-1], lora.rank), weight.order)
        super().__init__(layer, lora, Layout.along_width(self.matrices * lora.rank, inputs), b, whole="A")

    def forward(self, x: Tensor, product: Tensor) -> Tensor:
        thin = F.linear(x, self.local("A").view(self.matrices * self.rank, -1))
        b = self.local("B")
        if self.matrices > 1:  # [rank, heads, matrices, head width], spread out so that each matrix meets its own A
            b = (torch.eye(self.matrices, dtype=b.dtype, device=b.device)[:, None, None, :, None] * b).flatten(0, 1)
        return _plus_product(product, thin, b.flatten(1), self.scale)


class _NarrowingAdapter(Adapter):
    def __init__(self, layer: RowParallelLinear, lora: Lora) -> None:
        weight, self.rank = layer.declarations["weight"].layout, lora.rank
        outputs, inputs = weight.shape
        a = Layout((lora.rank, inputs), (lora.rank, *weight.view[1:]), weight.order)
        super().__init__(layer, lora, a, Layout((outputs, lora.rank), (outputs, lora.rank), (1, 0)), whole="B")

    def forward(self, x: Tensor, product: Tensor) -> Tensor:
        thin = F.linear(x, self.local("A").flatten(1))
        return _plus_product(product, thin, self.local("B").view(self.rank, -1), self.scale)


def _plus_product(product: Tensor, thin: Tensor, b: Tensor, scale: float) -> Tensor:
    """In one kernel, since the sum is as large as the layer's output."""
    return torch.addmm(product.flatten(0, -2), thin.flatten(0, -2), b, alpha=scale).view(product.shape)

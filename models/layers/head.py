"""From a column's slice of the features to logits that every column holds whole."""

import torch.nn.functional as F
from torch import Tensor

from ..parallel.grid import Grid
from ..parallel.layout import Init, Layout
from ..parallel.partitioned import PartitionedLayer, compute_dtype


class ViTHead2D(PartitionedLayer):
    """Takes pooled features and gives all classes' logits. With `num_classes=0` it gives the whole features."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, embed_dim: int, num_classes: int, *, grid: Grid, bias: bool = True) -> None:
        super().__init__(grid)
        self.embed_dim, self.num_classes = embed_dim, num_classes
        if num_classes:
            self.declare("weight", Layout.along_width(num_classes, embed_dim), Init("normal", 0.02))
        if num_classes and bias:
            self.declare("bias", Layout.along_width(num_classes), Init())
        else:
            self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        if not self.num_classes:
            return self.columns.gather_output(x, self.embed_dim)
        term = F.linear(x.to(compute_dtype(x)), self.weight)
        if self.bias is not None:
            span = self.columns.span(self.num_classes)
            term = term + F.pad(self.bias[0], (span.start, self.num_classes - span.stop))
        return self.columns.sum_output(term)


def whole_width(layer: PartitionedLayer, x: Tensor, dim: int) -> Tensor:
    """`x` with its whole width in every column, for code that knows nothing of the grid."""
    return layer.columns.gather_output(x, dim)


def own_width(layer: PartitionedLayer, whole: Tensor) -> Tensor:
    """The opposite of `whole_width`."""
    return layer.columns.part(layer.columns.share_input(whole))

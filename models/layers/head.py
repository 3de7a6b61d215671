"""From a column's slice of the features to logits that every column holds whole."""

import torch.nn.functional as F
from torch import Tensor

from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, compute_dtype
from .linear import padded_bias


class ViTHead2D(PartitionedLayer):
    """Takes pooled features and returns all classes' logits. With `num_classes=0` it returns the whole features.

    With several `vectors` it takes [samples, vectors, this column's width], and reads them as if concatenated.
    """

    def __init__(self, embed_dim: int, num_classes: int, *, grid: Grid, bias: bool = True, vectors: int = 1) -> None:
        super().__init__(grid)
        self.embed_dim = embed_dim
        self.num_classes = num_classes
        self.vectors = vectors
        if num_classes:
            layout = Layout.along_width(num_classes, embed_dim)
            if vectors > 1:
                layout = Layout((num_classes, vectors * embed_dim), (num_classes, vectors, embed_dim), (0, 2, 1))
            self.declare("weight", Declaration(layout, Init("normal", 0.02), decays=True))
        if num_classes and bias:
            self.declare("bias", Declaration(Layout.along_width(num_classes)))
        else:
            self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        if not self.num_classes:
            whole = self.columns.all_gather_output(x, self.embed_dim)
            return whole.flatten(1) if self.vectors > 1 else whole
        weight = self.local("weight")
        bias = padded_bias(self.columns, self.optional("bias"), self.num_classes)
        if self.vectors > 1:
            x = x.mT.flatten(1)
            weight = weight.flatten(1)
        return self.columns.all_reduce_output(F.linear(x.to(compute_dtype(x)), weight, bias))

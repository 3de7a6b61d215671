"""From a column's slice of the features to logits that every column holds whole."""

import torch.nn.functional as F
from torch import Tensor

from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, compute_dtype
from .width import own_term


class ViTHead2D(PartitionedLayer):
    """Takes pooled features and gives all classes' logits. With `num_classes=0` it gives the whole features."""

    def __init__(self, embed_dim: int, num_classes: int, *, grid: Grid, bias: bool = True) -> None:
        super().__init__(grid)
        self.embed_dim, self.num_classes = embed_dim, num_classes
        if num_classes:
            layout = Layout.along_width(num_classes, embed_dim)
            self.declare("weight", Declaration(layout, Init("normal", 0.02), decays=True))
        if num_classes and bias:
            self.declare("bias", Declaration(Layout.along_width(num_classes)))
        else:
            self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        if not self.num_classes:
            return self.columns.gather_output(x, self.embed_dim)
        bias = own_term(self, self.optional("bias"), self.num_classes)
        return self.columns.sum_output(F.linear(x.to(compute_dtype(x)), self.local("weight"), bias))

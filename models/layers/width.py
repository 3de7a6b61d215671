"""Between a column's slice of a width and the whole of it."""

import torch.nn.functional as F
from torch import Tensor

from ..parallel import PartitionedLayer


def own_term(layer: PartitionedLayer, bias: Tensor | None, outputs: int) -> Tensor | None:
    """A column's slice [1, its outputs] of a bias, among zeros, so that the columns' terms add up to the bias."""
    if bias is None:
        return None
    span = layer.columns.span(outputs)
    return bias.squeeze(0) if len(span) == outputs else F.pad(bias.squeeze(0), (span.start, outputs - span.stop))


def whole_width(layer: PartitionedLayer, x: Tensor, dim: int) -> Tensor:
    """`x` with its whole width in every column, for code that knows nothing of the grid."""
    return layer.columns.all_gather_output(x, dim)


def own_width(layer: PartitionedLayer, whole: Tensor) -> Tensor:
    """The opposite of `whole_width`."""
    return layer.columns.part(layer.columns.all_reduce_gradient(whole))

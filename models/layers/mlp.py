"""The MLP, whose wide middle never leaves its column."""

from timm.layers import get_act_layer
from torch import Tensor

from ..errors import InputError
from ..parallel.grid import Grid
from ..parallel.partitioned import PartitionedLayer
from ..parallel.randomness import Place
from .dropout import Dropout2D
from .linear import InputSplitLinear, OutputSplitLinear
from .norm import LayerNorm2D, with_whole_width

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "relu", "silu")


class ViTMLP2D(PartitionedLayer):
    def __init__(
        self,
        dim: int,
        mlp_ratio: float = 4.0,
        *,
        grid: Grid,
        act_layer: str = "gelu",
        drop_rate: float = 0.0,
        quantization: str | None = None,
    ) -> None:
        super().__init__(grid)
        if act_layer not in ACTIVATIONS:
            raise InputError(f"act_layer must be one of {', '.join(ACTIVATIONS)}, not '{act_layer}'")
        self.dim, hidden = dim, int(dim * mlp_ratio)
        self.fc1 = OutputSplitLinear((dim,), hidden, grid=grid, quantization=quantization)
        self.act = get_act_layer(act_layer)()
        self.drop1 = Dropout2D(drop_rate, grid=grid)
        self.fc2 = InputSplitLinear(hidden, dim, grid=grid, quantization=quantization)
        self.drop2 = Dropout2D(drop_rate, grid=grid)

    def forward(self, x: Tensor, place: Place | None = None, norm: LayerNorm2D | None = None) -> Tensor:
        """`norm` is for a block, which gathers its norm's weights together with this layer's."""
        hidden = self.act(with_whole_width(self, x, self.dim, norm, self.fc1.bound()))
        return self.drop2(self.fc2(self.drop1(hidden, place)), place)

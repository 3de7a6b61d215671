"""The MLP, whose wide middle never leaves its column."""

from timm.layers import get_act_layer
from torch import Tensor, nn

from ..errors import InputError
from ..parallel import Grid, PartitionedLayer, Place
from .branch import Branch, parts_for
from .dropout import Dropout2D
from .linear import InputSplitLinear, OutputSplitLinear, quantize_outline

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "relu", "silu")


class ViTMLP2D(PartitionedLayer):
    """Takes and gives [samples, tokens, this column's width]."""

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
        self.fc1 = OutputSplitLinear((dim,), hidden, grid=grid)
        self.act = get_act_layer(act_layer)()
        self.drop1 = Dropout2D(drop_rate, grid=grid)
        self.fc2 = InputSplitLinear(hidden, dim, grid=grid)
        self.drop2 = Dropout2D(drop_rate, grid=grid)
        quantize_outline(self, quantization)

    def forward(self, x: Tensor, place: Place | None = None, norm: nn.Module | None = None) -> Tensor:
        """`norm` is called first. A block passes its own, which then needs no collective: see `Branch`."""

        def activate(hidden: Tensor, part: int) -> Tensor:
            return self.drop1(self.act(hidden), place, part)

        branch = Branch(self, self.dim, norm, self.fc1, activate, self.fc2, mixes_tokens=False)
        return self.drop2(branch.run(x, parts_for(self, x, self.dim)), place)

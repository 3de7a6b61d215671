"""The MLP, whose wide middle never leaves its column."""

import math

from timm.layers import get_act_layer
from torch import Tensor, nn

from ..errors import InputError
from ..layer_settings import PLAIN, BlockStyle, hidden_width
from ..parallel import Grid, PartitionedLayer, RngKey
from .branch import Branch, parts_for
from .dropout import Dropout2D
from .linear import ColumnParallelLinear, RowParallelLinear
from .norm import InnerNorm

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "relu", "silu")
# A column's gates and values alternate in runs of this many, which are long enough to be read at full speed.
_LONGEST_RUN = 16


class ViTMLP2D(PartitionedLayer):
    """Takes and gives [samples, tokens, this column's width].

    A gated one computes its gates and values in one product, also where timm has a matrix for each.
    """

    def __init__(
        self,
        dim: int,
        mlp_ratio: float = 4.0,
        *,
        grid: Grid,
        act_layer: str = "gelu",
        drop_rate: float = 0.0,
        norm_eps: float = 1e-6,
        style: BlockStyle = PLAIN,
    ) -> None:
        super().__init__(grid)
        if act_layer not in ACTIVATIONS:
            raise InputError(f"act_layer must be one of {', '.join(ACTIVATIONS)}, not '{act_layer}'")
        self.dim, hidden = dim, hidden_width(dim, mlp_ratio, style.mlp_layer)
        self.gated, self.run = style.mlp_layer != "mlp", math.gcd(hidden, _LONGEST_RUN)
        runs = hidden // self.run if self.gated else None
        packs, fused = 2 if self.gated else 1, style.mlp_layer != "swiglu"
        self.fc1 = ColumnParallelLinear(
            (dim,), packs * hidden, grid=grid, heads=runs, packs=packs, fused=fused, bias=style.proj_bias
        )
        self.act = get_act_layer(act_layer)()
        self.drop1 = Dropout2D(drop_rate, grid=grid)
        self.norm = None
        if style.scale_mlp_norm:
            self.norm = InnerNorm(hidden, norm_eps, grid, style.norm_layer == "layernorm", runs)
        self.fc2 = RowParallelLinear(hidden, dim, grid=grid, heads=runs, bias=style.proj_bias)
        self.drop2 = Dropout2D(drop_rate, grid=grid)

    def forward(self, x: Tensor, place: RngKey | None = None, norm: nn.Module | None = None) -> Tensor:
        """`norm` is called first. A block passes its own, which then needs no collective: see `Branch`."""

        def activate(hidden: Tensor, part: int) -> Tensor:
            hidden = self.drop1(self._gate(hidden) if self.gated else self.act(hidden), place, part)
            return hidden if self.norm is None else self.norm(hidden)

        branch = Branch(self, self.dim, norm, self.fc1, activate, self.fc2, mixes_tokens=False)
        return self.drop2(branch.run(x, parts_for(self, x, self.dim)), place)

    def _gate(self, hidden: Tensor) -> Tensor:
        gates, values = hidden.unflatten(-1, (hidden.shape[-1] // (2 * self.run), 2, self.run)).unbind(-2)
        return (self.act(gates) * values).flatten(-2)

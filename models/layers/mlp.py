"""The MLP, whose hidden units never leave their column."""

import math
from functools import partial

from timm.layers import get_act_layer
from torch import Tensor, nn

from ..architecture import PLAIN, BlockStyle
from ..errors import InputError
from ..parallel import Grid, PartitionedLayer, RngKey
from .branch import Branch, count_parts
from .dropout import Dropout2D
from .linear import ColumnParallelLinear, RowParallelLinear
from .norm import InnerNorm

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "relu", "silu")
# A column's gates and values alternate in runs of this many, which are long enough to be read at full speed.
_MAX_RUN_LENGTH = 16


class ViTMLP2D(PartitionedLayer):
    """Takes and returns [samples, tokens, this column's width].

    A gated MLP computes its gates and values in one product, also where timm has a matrix for each.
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
        hidden = style.hidden_width(dim, mlp_ratio)
        self.dim = dim
        self.gated = style.mlp_layer != "mlp"
        self._run_length = math.gcd(hidden, _MAX_RUN_LENGTH)
        runs = hidden // self._run_length if self.gated else None  # a column gets whole runs, as it gets whole heads
        packs = 2 if self.gated else 1
        fused = style.mlp_layer != "swiglu"

        self.fc1 = ColumnParallelLinear(
            (dim,), packs * hidden, grid=grid, heads=runs, packs=packs, fused=fused, bias=style.proj_bias
        )
        self.act = get_act_layer(act_layer)()
        self.drop1 = Dropout2D(drop_rate, grid=grid)
        self.norm = None
        if style.scale_mlp_norm:
            self.norm = InnerNorm(hidden, norm_eps, grid, centred=style.norm_layer == "layernorm", groups=runs)
        self.fc2 = RowParallelLinear(hidden, dim, grid=grid, heads=runs, bias=style.proj_bias)
        self.drop2 = Dropout2D(drop_rate, grid=grid)

    def forward(self, x: Tensor, place: RngKey | None = None, norm: nn.Module | None = None) -> Tensor:
        """Computes `fc2(act(fc1(norm(x))))`, between an all-gather and a reduce-scatter of the width."""
        activate = partial(self._activate, place)
        branch = Branch(self, self.dim, norm, self.fc1, activate, self.fc2, mixes_tokens=False)
        return self.drop2(branch.run(x, count_parts(self, x, self.dim)), place)

    def _activate(self, place: RngKey | None, hidden: Tensor, part: int) -> Tensor:
        hidden = self._gate(hidden) if self.gated else self.act(hidden)
        hidden = self.drop1(hidden, place, part)
        return hidden if self.norm is None else self.norm(hidden)

    def _gate(self, hidden: Tensor) -> Tensor:
        runs = hidden.shape[-1] // (2 * self._run_length)
        gates, values = hidden.unflatten(-1, (runs, 2, self._run_length)).unbind(-2)
        return (self.act(gates) * values).flatten(-2)

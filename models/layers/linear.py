"""A weight matrix that columns split either by its outputs or by its inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..parallel.grid import Grid
from ..parallel.layout import Init, Layout, unpack_nibbles
from ..parallel.partitioned import PartitionedLayer
from .products import linear
from .quantized import Scheme

_TIMM_DEFAULT = Init("normal", 0.02)


@dataclass(frozen=True, eq=False)  # torch 2.11's compiler would hash its fields before they are set
class Projection:
    """A layer's local weights, held so that they can be used again when the backward pass recomputes."""

    matrix: Callable[[], Tensor]  # [local outputs, local inputs]
    bias: Tensor | None
    quantized: bool

    def __call__(self, x: Tensor) -> Tensor:
        if not self.quantized:
            return linear(x, self.matrix(), self.bias)
        product = _FrozenProduct.apply(x, self.matrix)
        return product if self.bias is None else product + self.bias


class _FrozenProduct(torch.autograd.Function):
    """Decodes the matrix again in the backward pass. Autograd would keep every layer's decoded copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Callable[[], Tensor]) -> Tensor:
        ctx.matrix = matrix
        return linear(x, matrix())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return linear(gradient, ctx.matrix().to(gradient.dtype).T), None


class SplitLinear(PartitionedLayer):
    weight: Tensor
    scale: Tensor
    zero_point: Tensor | None
    bias: Tensor | None

    def __init__(self, grid: Grid, weight: Layout, bias: Layout | None, init: Init, quantization: str | None) -> None:
        super().__init__(grid)
        self.scheme = Scheme.parse(quantization) if quantization else None
        if self.scheme is None:
            self.declare("weight", weight, init)
        else:
            grouped = self.scheme.group_size is not None
            scales = self._scale_layout(weight, self.scheme.groups(math.prod(weight.shape[1:])))
            self.declare("weight", replace(weight, packed=grouped), Init(), self.scheme.code_dtype)
            self.declare("scale", scales, Init(), torch.float32)
            if grouped:
                self.declare("zero_point", scales, Init(), torch.float32)
            else:
                self.register_parameter("zero_point", None)
        if bias is None:
            self.register_parameter("bias", None)
        else:
            self.declare("bias", bias, init if init.kind == "uniform" else Init())

    def projection(self, bias: Tensor | None) -> Projection:
        weight, scheme = self.weight, self.scheme
        if scheme is None:
            return Projection(lambda: self._outputs_first(weight), bias, quantized=False)
        scale, zero_point, layout = self.scale, self.zero_point, self.layouts["weight"]

        def decode() -> Tensor:
            codes = unpack_nibbles(weight, layout.view[layout.order[0]]) if layout.packed else weight
            offsets = None if zero_point is None else self._outputs_first(zero_point)
            return scheme.decode(self._outputs_first(codes), self._outputs_first(scale), offsets, self._first_input())

        return Projection(decode, bias, quantized=True)

    def _scale_layout(self, weight: Layout, groups: int) -> Layout:
        raise NotImplementedError

    def _outputs_first(self, stored: Tensor) -> Tensor:
        raise NotImplementedError

    def _first_input(self) -> int:
        return 0


class OutputSplitLinear(SplitLinear):
    """Takes the whole width and gives this column's outputs. Stored as [inputs, outputs].

    With `heads`, timm's outputs run [q, k, v][head][head width]. They are stored [head][q, k, v][head width], so that
    a column gets whole heads.
    """

    def __init__(
        self,
        inputs: tuple[int, ...],
        outputs: int,
        *,
        grid: Grid,
        heads: int | None = None,
        bias: bool = True,
        init: Init = _TIMM_DEFAULT,
        quantization: str | None = None,
    ) -> None:
        view, order = ((outputs,), (1, 0)) if heads is None else ((3, heads, outputs // 3 // heads), (3, 1, 0, 2))
        weight = Layout((outputs, *inputs), (*view, math.prod(inputs)), order)
        super().__init__(grid, weight, Layout((outputs,), (*view, 1), order) if bias else None, init, quantization)

    def bound(self) -> Projection:
        return self.projection(None if self.bias is None else self.bias.flatten())

    def forward(self, x: Tensor) -> Tensor:
        return self.bound()(x)

    def _scale_layout(self, weight: Layout, groups: int) -> Layout:
        return Layout((weight.shape[0], groups), (*weight.view[:-1], groups), weight.order)

    def _outputs_first(self, stored: Tensor) -> Tensor:
        return stored.flatten(1).T


class InputSplitLinear(SplitLinear):
    """Takes this column's inputs and gives its slice of the summed outputs. Stored as [outputs, inputs]."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        grid: Grid,
        heads: int | None = None,
        bias: bool = True,
        quantization: str | None = None,
    ) -> None:
        view = (outputs, inputs) if heads is None else (outputs, heads, inputs // heads)
        weight = Layout((outputs, inputs), view, tuple(range(len(view))))
        super().__init__(grid, weight, Layout.along_width(outputs) if bias else None, _TIMM_DEFAULT, quantization)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias[0]
        if self.columns.size == 1:
            return self.projection(bias)(x)
        part = self.columns.sum_part(self.projection(None)(x))
        return part if bias is None else part + bias

    def _scale_layout(self, weight: Layout, groups: int) -> Layout:
        # Every column holds all scales, so that a group may straddle two columns.
        return Layout.repeated_in_columns(weight.shape[0], groups)

    def _outputs_first(self, stored: Tensor) -> Tensor:
        return stored.flatten(1)

    def _first_input(self) -> int:
        view = self.layouts["weight"].view
        return self.columns.span(view[1]).start * math.prod(view[2:])

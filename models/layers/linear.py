"""A weight matrix that columns split either by its outputs or by its inputs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, Transport, unpack_nibbles
from .quantized import Scheme
from .width import own_term

_TIMM_DEFAULT = Init("normal", 0.02)


class SplitLinear(PartitionedLayer):
    def __init__(self, grid: Grid, weight: Layout, bias: Layout | None, init: Init) -> None:
        super().__init__(grid)
        self.scheme: Scheme | None = None
        self.lora: nn.Module | None = None  # takes the input and the product, and gives the adapted product
        self.declare("weight", Declaration(weight, init, decays=True))
        if bias is None:
            self.register_parameter("bias", None)
        else:
            self.declare("bias", Declaration(bias, init if init.kind == "uniform" else Init()))

    def quantize(self, scheme: Scheme) -> None:
        """Declares frozen codes and their scales in the weight's place. The layer must not be sharded yet."""
        self.scheme, weight = scheme, self.declarations["weight"].layout
        grouped = scheme.group_size is not None
        scales = Declaration(
            self._scale_layout(weight, scheme.groups(math.prod(weight.shape[1:]))), dtype=torch.float32
        )
        self.declare("weight", Declaration(replace(weight, packed=grouped), decays=True, dtype=scheme.code_dtype))
        self.declare("scale", scales)
        if grouped:
            self.declare("zero_point", scales)

    def matrix(self) -> Tensor:
        """[local outputs, local inputs]"""
        return self._outputs_first(self.local("weight")) if self.scheme is None else self._decode(*self._coded())

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        remake = self._remaker()
        if remake is None:
            product = self.grid.transport.linear(x, self.matrix(), bias)
        else:
            product = _FrozenProduct.apply(x, remake, self.grid.transport)
            product = product if bias is None else product + bias
        return product if self.lora is None else self.lora(x, product)

    def _remaker(self) -> Callable[[], Tensor] | None:
        """For a frozen matrix that is stored in fewer bytes than it is used in."""
        if self.scheme is not None:
            return partial(self._decode, *self._coded())
        stored, dtype = self.weights.get("weight"), self.own_fsdp_group().dtype
        if stored is None or stored.requires_grad or stored.dtype.itemsize >= dtype.itemsize:
            return None
        return partial(self._widened, stored, dtype)

    def _widened(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        return self._outputs_first(stored.to(dtype))

    def _coded(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.local("weight"), self.local("scale"), self.optional("zero_point")

    def _decode(self, codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        assert self.scheme is not None
        layout = self.declarations["weight"].layout
        if layout.packed:
            codes = unpack_nibbles(codes, layout.view[layout.order[0]])
        offsets = None if zero_point is None else self._outputs_first(zero_point)
        return self.scheme.decode(self._outputs_first(codes), self._outputs_first(scale), offsets, self._first_input())

    def _scale_layout(self, weight: Layout, groups: int) -> Layout:
        raise NotImplementedError

    def _outputs_first(self, stored: Tensor) -> Tensor:
        raise NotImplementedError

    def _first_input(self) -> int:
        return 0


def quantize_outline(model: nn.Module, quantization: str | None) -> None:
    """Quantizes every linear layer of a model that has no weights yet."""
    if quantization:
        scheme = Scheme.parse(quantization)
        for layer in model.modules():
            if isinstance(layer, SplitLinear):
                layer.quantize(scheme)


class _FrozenProduct(torch.autograd.Function):
    """Decodes the matrix again in the backward pass. Autograd would keep every layer's decoded copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Callable[[], Tensor], transport: Transport) -> Tensor:
        ctx.matrix, ctx.transport = matrix, transport
        return transport.linear(x, matrix())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transport.linear(gradient, ctx.matrix().to(gradient.dtype).T), None, None


class ColumnParallelLinear(SplitLinear):
    """Takes the whole width and gives this column's outputs. Stored as [inputs, outputs].

    With `heads`, timm's outputs run [pack][head][head width], where the packs are such as q, k and v. They are stored
    [head][pack][head width], so that a column gets whole heads. Unless `fused`, timm has a matrix for each pack.
    """

    def __init__(
        self,
        inputs: tuple[int, ...],
        outputs: int,
        *,
        grid: Grid,
        heads: int | None = None,
        packs: int = 3,
        fused: bool = True,
        bias: bool = True,
        init: Init = _TIMM_DEFAULT,
    ) -> None:
        view: tuple[int, ...] = (outputs,) if heads is None else (packs, heads, outputs // packs // heads)
        order = (1, 0) if heads is None else (3, 1, 0, 2)
        weight = Layout((outputs, *inputs), (*view, math.prod(inputs)), order)
        super().__init__(grid, weight, Layout((outputs,), (*view, 1), order) if bias else None, init)
        self.matrices = 1 if fused else packs

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`bias` is for a layer that has none of its own."""
        bias = self.optional("bias") if bias is None else bias
        return self.multiply(x, None if bias is None else bias.flatten())

    def _scale_layout(self, weight: Layout, groups: int) -> Layout:
        return Layout((weight.shape[0], groups), (*weight.view[:-1], groups), weight.order)

    def _outputs_first(self, stored: Tensor) -> Tensor:
        return stored.flatten(1).T


class RowParallelLinear(SplitLinear):
    """Takes this column's inputs and gives its term of all outputs, to be summed. Stored as [outputs, inputs]."""

    def __init__(self, inputs: int, outputs: int, *, grid: Grid, heads: int | None = None, bias: bool = True) -> None:
        view = (outputs, inputs) if heads is None else (outputs, heads, inputs // heads)
        weight = Layout((outputs, inputs), view, tuple(range(len(view))))
        super().__init__(grid, weight, Layout.along_width(outputs) if bias else None, _TIMM_DEFAULT)
        self.outputs = outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, own_term(self, self.optional("bias"), self.outputs))

    def _scale_layout(self, weight: Layout, groups: int) -> Layout:
        # Every column holds all scales, so that a group may straddle two columns.
        return Layout.repeated_in_columns(weight.shape[0], groups)

    def _outputs_first(self, stored: Tensor) -> Tensor:
        return stored.flatten(1)

    def _first_input(self) -> int:
        view = self.declarations["weight"].layout.view
        return self.columns.span(view[1]).start * math.prod(view[2:])

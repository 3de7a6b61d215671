"""Linear layers whose matrix the grid's columns split, either by its outputs or by its inputs.

"Column-parallel" and "row-parallel" are Megatron's terms for those two. They do not refer to the grid's axes.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel import Axis, Declaration, Grid, Init, Layout, PartitionedLayer, Transport, unpack_nibbles
from .quantized import Scheme

_TIMM_DEFAULT = Init("normal", 0.02)


class SplitLinear(PartitionedLayer):
    """What both kinds of linear layer share: the matrix product, with quantization and LoRA."""

    def __init__(self, grid: Grid, weight: Layout, bias: Layout | None, init: Init) -> None:
        super().__init__(grid)
        self.scheme: Scheme | None = None
        self.lora: nn.Module | None = None  # takes the input and the product, and returns the adapted product
        self.declare("weight", Declaration(weight, init, decays=True))
        if bias is None:
            self.register_parameter("bias", None)
        else:
            self.declare("bias", Declaration(bias, init if init.kind == "uniform" else Init()))

    def quantize(self, scheme: Scheme) -> None:
        """Declares frozen codes and their scales in the weight's place. The layer must not be sharded yet."""
        self.scheme = scheme
        weight = self.declarations["weight"].layout
        grouped = scheme.group_size is not None
        groups = scheme.groups(math.prod(weight.shape[1:]))
        scales = Declaration(self._scale_layout(weight, groups), dtype=torch.float32)
        self.declare("weight", Declaration(replace(weight, packed=grouped), decays=True, dtype=scheme.code_dtype))
        self.declare("scale", scales)
        if grouped:
            self.declare("zero_point", scales)

    def matrix(self) -> Tensor:
        """Returns this column's matrix as [outputs, inputs], in the dtype to compute in."""
        if self.scheme is None:
            return self._outputs_first(self.local("weight"))
        return self._decode(*self._quantized_tensors())

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Returns `F.linear(x, self.matrix(), bias)`, plus the adapter's term if there is one."""
        decode = self._decoder()
        if decode is None:
            product = self.grid.transport.linear(x, self.matrix(), bias)
        else:
            product = _FrozenProduct.apply(x, decode, self.grid.transport)
            product = product if bias is None else product + bias
        return product if self.lora is None else self.lora(x, product)

    def _decoder(self) -> Callable[[], Tensor] | None:
        """Returns a function that makes the matrix, if that is frozen and stored in fewer bytes than it is used in."""
        if self.scheme is not None:
            return partial(self._decode, *self._quantized_tensors())
        stored = self.weights.get("weight")
        dtype = self.own_fsdp_group().dtype
        if stored is None or stored.requires_grad or stored.dtype.itemsize >= dtype.itemsize:
            return None
        return partial(self._upcast, stored, dtype)

    def _upcast(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        return self._outputs_first(stored.to(dtype))

    def _quantized_tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.local("weight"), self.local("scale"), self.optional("zero_point")

    def _decode(self, codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        assert self.scheme is not None
        layout = self.declarations["weight"].layout
        if layout.packed:
            codes = unpack_nibbles(codes, layout.view[layout.order[0]])
        offsets = None if zero_point is None else self._outputs_first(zero_point)
        return self.scheme.decode(self._outputs_first(codes), self._outputs_first(scale), offsets, self._first_input())

    def _scale_layout(self, weight: Layout, groups: int) -> Layout:
        """Returns the layout of the scales, of which each output has `groups`."""
        raise NotImplementedError

    def _outputs_first(self, stored: Tensor) -> Tensor:
        """Returns a stored tensor as [outputs, inputs]."""
        raise NotImplementedError

    def _first_input(self) -> int:
        """Returns the position of this column's first input among all inputs."""
        return 0


def padded_bias(columns: Axis, bias: Tensor | None, outputs: int) -> Tensor | None:
    """Pads a column's slice [1, its outputs] of a bias with zeros, so that the sum over columns has the bias once."""
    if bias is None:
        return None
    span = columns.span(outputs)
    return bias.squeeze(0) if len(span) == outputs else F.pad(bias.squeeze(0), (span.start, outputs - span.stop))


def quantize_outline(model: nn.Module, quantization: str | None) -> None:
    """Quantizes every linear layer of a model that has no weights yet."""
    if quantization:
        scheme = Scheme.parse(quantization)
        for layer in model.modules():
            if isinstance(layer, SplitLinear):
                layer.quantize(scheme)


class _FrozenProduct(torch.autograd.Function):
    """Multiplies by a frozen matrix, which it decodes again in the backward pass.

    Autograd would keep every layer's decoded copy.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Callable[[], Tensor], transport: Transport) -> Tensor:
        ctx.matrix = matrix
        ctx.transport = transport
        return transport.linear(x, matrix())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transport.linear(gradient, ctx.matrix().to(gradient.dtype).T), None, None


class ColumnParallelLinear(SplitLinear):
    """Takes the whole width and returns this column's outputs. Stored as [inputs, outputs].

    With `heads`, timm's outputs run [pack][head][head width], where the packs are q, k and v, or gates and values.
    They are stored [head][pack][head width], so that a column gets whole heads.
    Unless `fused`, timm has a matrix for each pack.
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
        weight = Layout((outputs, *inputs), (*view, math.prod(inputs)), order, matrices=1 if fused else packs)
        super().__init__(grid, weight, Layout((outputs,), (*view, 1), order) if bias else None, init)
        self.matrices = weight.matrices

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiplies, and adds the layer's own bias, or `bias` if it has none."""
        bias = self.optional("bias") if bias is None else bias
        return self.multiply(x, None if bias is None else bias.flatten())

    def _scale_layout(self, weight: Layout, groups: int) -> Layout:
        return Layout((weight.shape[0], groups), (*weight.view[:-1], groups), weight.order)

    def _outputs_first(self, stored: Tensor) -> Tensor:
        return stored.flatten(1).T


class RowParallelLinear(SplitLinear):
    """Takes this column's inputs and returns its partial sum of all outputs. Stored as [outputs, inputs]."""

    def __init__(self, inputs: int, outputs: int, *, grid: Grid, heads: int | None = None, bias: bool = True) -> None:
        view = (outputs, inputs) if heads is None else (outputs, heads, inputs // heads)
        weight = Layout((outputs, inputs), view, tuple(range(len(view))))
        super().__init__(grid, weight, Layout.along_width(outputs) if bias else None, _TIMM_DEFAULT)
        self.outputs = outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, padded_bias(self.columns, self.optional("bias"), self.outputs))

    def _scale_layout(self, weight: Layout, groups: int) -> Layout:
        # Every column holds all scales, so that a group may straddle two columns.
        return Layout.repeated_in_columns(weight.shape[0], groups)

    def _outputs_first(self, stored: Tensor) -> Tensor:
        return stored.flatten(1)

    def _first_input(self) -> int:
        view = self.declarations["weight"].layout.view
        return self.columns.span(view[1]).start * math.prod(view[2:])

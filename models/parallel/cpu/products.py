"""The matrix product of every linear layer, by the faster of torch's kernels."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..torch_internals import has_onednn_linear, onednn_linear

_WORTH_A_ONEDNN_CALL = 2**23  # multiplications


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        not torch.compiler.is_compiling()
        and onednn_is_faster()
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.numel() * len(weight) >= _WORTH_A_ONEDNN_CALL
    ):
        output = _LinearGradients.apply(x, weight, bias)
        return _Filled.apply(output, x.detach(), weight.detach(), None if bias is None else bias.detach())
    return F.linear(x, weight, bias)


@cache
def onednn_is_faster() -> bool:
    """Returns True on AMD processors with AVX-512. There MKL, torch's choice for fp32, has under half oneDNN's rate."""
    processor = Path("/proc/cpuinfo")
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and has_onednn_linear()
        and processor.exists()
        and "AuthenticAMD" in processor.read_text()
    )


def _times_transposed(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not weight.is_contiguous() and not weight.T.is_contiguous():
        weight = weight.contiguous()
    return onednn_linear(x, weight, bias)


class _LinearGradients(torch.autograd.Function):
    """Saves the inputs and returns a placeholder, which `_Filled` replaces by the product.

    Recomputation stops at the last saved tensor. As one function, this would save only after multiplying again.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return x.new_empty(()).expand(*x.shape[:-1], len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        flat_gradient = gradient.flatten(0, -2)
        x_gradient = weight_gradient = bias_gradient = None
        if ctx.needs_input_grad[1]:
            # In the weight's own memory order, which spares autograd a copy.
            if weight.is_contiguous():
                weight_gradient = _times_transposed(flat_gradient.T, x.flatten(0, -2).T)
            else:
                weight_gradient = _times_transposed(x.flatten(0, -2).T, flat_gradient.T).T
        if ctx.needs_input_grad[0]:
            x_gradient = _times_transposed(gradient, weight.T)
        if ctx.needs_input_grad[2]:
            bias_gradient = flat_gradient.sum(0)
        return x_gradient, weight_gradient, bias_gradient


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _times_transposed(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None, None

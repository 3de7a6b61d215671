"""Stands in for cuDNN's convolutions, whose plans need a real GPU. It allocates their results, and no workspace."""

import warnings
from contextlib import contextmanager

import torch


@contextmanager
def without_cudnn():
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that torch's own kernels are replaced
            library.impl("convolution", _forward, "CUDA")
            library.impl("convolution_backward", _backward, "CUDA")
        yield


def _forward(x, weight, bias, *settings):
    if len({tensor.dtype for tensor in (x, weight, bias) if tensor is not None}) > 1:
        raise RuntimeError("simulated GPU: a convolution's input, weight and bias must have one dtype")
    on_meta = [torch.empty(tensor.shape, device="meta") for tensor in (x, weight)]
    return x.new_empty(torch.ops.aten.convolution(*on_meta, None, *settings).shape)


def _backward(gradient, x, weight, bias_shape, *settings):
    shapes = (x.shape, weight.shape, bias_shape)
    return tuple(
        gradient.new_empty(shape) if wanted else None for shape, wanted in zip(shapes, settings[-1], strict=True)
    )

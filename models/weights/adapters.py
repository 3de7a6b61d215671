"""LoRA's adapters among a model's tensors, and merging them into its weights."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from .contents import LazyTensor


def is_adapter(name: str) -> bool:
    return name.endswith((".lora.A", ".lora.B"))


def adapted_layers(names: Iterable[str]) -> list[str]:
    return [name.removesuffix(".lora.A") for name in names if name.endswith(".lora.A")]


def merge_adapters(tensors: dict[str, LazyTensor], scale: float) -> None:
    for layer in adapted_layers(tensors):
        a, b = (tensors.pop(f"{layer}.lora.{factor}") for factor in "AB")
        tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"].then(partial(_merged_lazily, a, b, scale))


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """In at least fp32, since bf16 would round most of the change away. `a` may be several, one above the other."""
    dtype, rank = torch.promote_types(weight.dtype, torch.float32), b.shape[1]
    matrices = len(a) // rank
    change = b.to(dtype).view(matrices, -1, rank) @ a.to(dtype).view(matrices, rank, -1)
    return change.view(weight.shape).mul_(scale).add_(weight)


def _merged_lazily(a: LazyTensor, b: LazyTensor, scale: float, weight: Tensor) -> Tensor:
    return merged(weight, a.load(), b.load(), scale)

"""Weight-only quantization: matrix = codes x scale (+ zero point), with a scale for each output or group of inputs."""

import math
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError


@dataclass(frozen=True)
class Scheme:
    """`int8` and `fp8` have one scale per output. `int4` has a scale and a zero point for each `group_size` inputs."""

    kind: str
    group_size: int | None = None

    @classmethod
    def parse(cls, name: str) -> "Scheme":
        if name in ("int8", "fp8"):
            return cls(name)
        grouped = re.fullmatch(r"u?int4(?:-g([1-9]\d*))?", name)
        if grouped:
            return cls("int4", int(grouped[1] or 32))
        raise InputError(f"unknown quantization scheme '{name}'. Choose int8, fp8, int4, or int4-gN for groups of N.")

    def __str__(self) -> str:
        return self.kind if self.group_size is None else f"{self.kind}-g{self.group_size}"

    @property
    def code_dtype(self) -> torch.dtype:
        # fp8 is held as bytes, because FSDP2's mixed precision would cast any floating-point parameter.
        return torch.int8 if self.kind == "int8" else torch.uint8

    def groups(self, inputs: int) -> int:
        """Returns how many scales each output has."""
        return 1 if self.group_size is None else math.ceil(inputs / self.group_size)

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        """Returns the quantized tensors of a weight [outputs, ...] by name. Scales are [outputs, groups]."""
        matrix = weight.flatten(1).float()
        if self.group_size is None:
            scale = matrix.abs().amax(1, keepdim=True) / (127 if self.kind == "int8" else 448)
            scaled = matrix / _nonzero(scale)
            if self.kind == "int8":
                codes = scaled.round().to(torch.int8)
            else:
                codes = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
            return {"weight": codes.view(weight.shape), "scale": scale}
        inputs = matrix.shape[1]
        # A short last group is filled with its own last value, which moves neither end of its range.
        grouped = F.pad(matrix, (0, -inputs % self.group_size), mode="replicate").unflatten(1, (-1, self.group_size))
        low, high = grouped.aminmax(dim=2, keepdim=True)
        scale = (high - low) / 15
        codes = ((grouped - low) / _nonzero(scale)).round().to(torch.uint8).flatten(1)[:, :inputs]
        return {"weight": codes.reshape(weight.shape), "scale": scale[..., 0], "zero_point": low[..., 0]}

    def decode(self, codes: Tensor, scale: Tensor, zero_point: Tensor | None = None, first_input: int = 0) -> Tensor:
        """Returns the matrix [outputs, inputs] for codes that start at `first_input`, in the scale's dtype."""
        values = (codes.view(torch.float8_e4m3fn) if self.kind == "fp8" else codes).to(scale.dtype)
        if self.group_size is None or zero_point is None:
            return values.mul_(scale)
        group = torch.arange(first_input, first_input + codes.shape[1], device=codes.device) // self.group_size
        return values.mul_(scale[:, group]).add_(zero_point[:, group])


def _nonzero(scale: Tensor) -> Tensor:
    return scale.masked_fill(scale == 0, 1)

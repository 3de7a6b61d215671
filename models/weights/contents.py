"""What a source of weights holds, before and after conversion. No tensor is read until it is asked for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..architecture import Architecture
from ..errors import InputError
from ..preprocessing import Preprocessing

DESCRIPTION_VERSION = 2


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach)

    def then(self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...] | None = None) -> "LazyTensor":
        return LazyTensor(self.shape if shape is None else shape, self.dtype, lambda: change(self.load()))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass
class Source:
    """Tensors under another program's names, with the settings found beside them."""

    origin: str
    tensors: dict[str, LazyTensor]
    header: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    processor: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    num_heads: int | None = None  # what the caller knows, for formats that do not record it
    as_saved: dict[str, LazyTensor] = field(default_factory=dict)  # `tensors` with their prefixes still on


@dataclass
class Weights:
    """Tensors under timm's names and in timm's shapes."""

    format: str
    tensors: dict[str, LazyTensor]
    facts: dict[str, Any] = field(default_factory=dict)  # the fields of Architecture that the source settles
    preprocessing: Preprocessing | None = None
    class_names: list[str] | None = None
    unused: list[str] = field(default_factory=list)  # keys that the format is known not to need
    notes: list[str] = field(default_factory=list)
    position_grid: tuple[int, int, int] | None = None
    antialias_positions: bool = True
    dtypes: list[str] = field(default_factory=list)
    origin: str = ""
    task: dict[str, Any] | None = None  # as in `Description`
    beside: dict[str, LazyTensor] = field(default_factory=dict)  # of a model around the ViT, under its own names
    backbone_prefix: str | None = "backbone."  # where that model keeps the ViT

    @property
    def parameters(self) -> int:
        return sum(tensor.numel for tensor in self.tensors.values())


@dataclass(frozen=True)
class Description:
    """What vit2d writes beside its own tensors, in checkpoints and in safetensors headers."""

    architecture: Architecture
    preprocessing: Preprocessing | None
    class_names: list[str] | None
    task: dict[str, Any] | None = None  # its `name` and `state`; None for one label an image
    backbone_prefix: str | None = ""  # what the ViT's names start with; None if the model has no ViT

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self) | {"architecture": self.architecture.differences()}
        if self.task is None and self.backbone_prefix == "":  # a classifier, which version 1 can describe
            del stored["task"], stored["backbone_prefix"]
            return {"version": 1, **stored}
        return {"version": DESCRIPTION_VERSION, **stored}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Description":
        if stored["version"] > DESCRIPTION_VERSION:
            raise InputError(f"these weights have format version {stored['version']}: upgrade vit2d to read them")
        return cls(
            Architecture(**stored["architecture"]),
            stored["preprocessing"] and Preprocessing(**stored["preprocessing"]),
            stored["class_names"],
            stored.get("task"),
            stored.get("backbone_prefix", ""),
        )


@dataclass(frozen=True)
class Export:
    """What a format writes for a model: JSON files by name, and one safetensors file."""

    files: dict[str, dict[str, Any]]
    notes: list[str] = field(default_factory=list)
    renamed: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None  # if the names are not timm's


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

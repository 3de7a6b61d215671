"""What a source of weights holds, before and after conversion. No tensor is read until it is asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import Base
from ..checkpoint import Description as Description
from ..errors import InputError
from ..preprocessing import Preprocessing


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

    @classmethod
    def zeros(cls, *shape: int) -> "LazyTensor":
        return cls(shape, torch.float32, lambda: torch.zeros(shape))

    def reshaped(self, *shape: int) -> "LazyTensor":
        return self.then(lambda values: values.reshape(shape), shape)

    def rows(self, start: int, stop: int) -> "LazyTensor":
        return self.then(lambda values: values[start:stop], (stop - start, *self.shape[1:]))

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
    location: str | None = None  # by which it can be opened again from anywhere
    around: dict[str, LazyTensor] = field(default_factory=dict)  # of the module that holds the ViT
    open_clip_config: dict[str, Any] = field(default_factory=dict)
    has_peft_adapter: bool = False  # in the folder that was named; `tensors` are its base alone

    def require_width(self, stated: int, of_tensors: int, settings_file: str) -> None:
        """Refuses a settings file that is for a model of another width."""
        if stated != of_tensors:
            raise InputError(
                f"{self.origin} has a width of {of_tensors}, and the {settings_file} beside it describes a model of "
                f"{stated}. Move the weights to a folder of their own."
            )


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
    usual_resizing: Preprocessing | None = None  # the family's, if only its mean and deviation are unknown
    dtypes: list[str] = field(default_factory=list)
    origin: str = ""
    task: dict[str, Any] | None = None  # as in `Description`
    beside: dict[str, LazyTensor] = field(default_factory=dict)  # of a model around the ViT, under its own names
    backbone_prefix: str | None = "backbone."  # where that model keeps the ViT
    assumed: dict[str, Any] = field(
        default_factory=dict
    )  # fields that it leaves open, as such models usually have them
    unsettled: dict[str, str] = field(default_factory=dict)  # fields that the user must set, each with the choices
    obstacles: list[str] = field(default_factory=list)  # what the keys show and vit2d's models lack
    lost_head: str | None = None  # why a head that the source has is not among the tensors
    has_text_tower: bool = False
    as_saved: dict[str, LazyTensor] = field(default_factory=dict)  # what a fingerprint is taken of
    location: str | None = None
    base: Base | None = None
    opened_base: "Weights | None" = None
    unrounded: list[str] = field(default_factory=list)  # a base's tensors that the model held quantized

    @property
    def parameters(self) -> int:
        return sum(tensor.numel for tensor in self.tensors.values())


@dataclass(frozen=True)
class Export:
    """What a format writes for a model: JSON files by name, and one safetensors file."""

    files: dict[str, dict[str, Any]]
    notes: list[str] = field(default_factory=list)
    renamed: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None  # from the model's own names
    is_described: bool = True  # whether the header holds a description, by which vit2d reads it first
    file_name: str = "model.safetensors"
    takes: str = ""  # a regular expression for the names of the tensors that it holds


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

"""The types that hold a source's tensors on their way in and out. No tensor is read until it is asked for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import Base
from ..errors import InputError
from ..preprocessing import Preprocessing


@dataclass(frozen=True)
class LazyTensor:
    """A tensor's shape and dtype, with a function that reads its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach)

    @classmethod
    def zeros(cls, *shape: int) -> "LazyTensor":
        return cls(shape, torch.float32, lambda: torch.zeros(shape))

    @classmethod
    def cat(cls, parts: Sequence["LazyTensor"], dim: int = 0) -> "LazyTensor":
        """Concatenates like `torch.cat`, but holds only one part at a time in addition to the result."""
        sizes = [part.shape[dim] for part in parts]
        shape = list(parts[0].shape)
        shape[dim] = sum(sizes)

        def load() -> Tensor:
            whole = torch.empty(shape, dtype=parts[0].dtype)
            for part, target in zip(parts, whole.split(sizes, dim), strict=True):
                target.copy_(part.load())
            return whole

        return cls(tuple(shape), parts[0].dtype, load)

    def map(self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...] | None = None) -> "LazyTensor":
        """Returns a tensor that applies `change` as it loads. Pass `shape` if `change` gives another."""
        return LazyTensor(self.shape if shape is None else shape, self.dtype, lambda: change(self.load()))

    def reshape(self, *shape: int) -> "LazyTensor":
        return self.map(lambda values: values.reshape(shape), shape)

    def rows(self, start: int, stop: int) -> "LazyTensor":
        return self.map(lambda values: values[start:stop], (stop - start, *self.shape[1:]))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass
class Source:
    """A state dict under the names of the program that wrote it, with the settings files of its folder."""

    origin: str  # its name in messages
    tensors: dict[str, LazyTensor]
    header: dict[str, str] = field(default_factory=dict)  # a safetensors file's metadata
    config: dict[str, Any] = field(default_factory=dict)  # config.json
    processor: dict[str, Any] = field(default_factory=dict)  # the settings of transformers' image processor
    open_clip_config: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    location: str | None = None  # opens it again from any working directory
    has_peft_adapter: bool = False  # in the folder that was named; `tensors` are then only the adapter's base
    num_heads: int | None = None  # from the caller, for formats that do not record it
    as_saved: dict[str, LazyTensor] = field(default_factory=dict)  # `tensors` with their prefixes still on
    wrapper_tensors: dict[str, LazyTensor] = field(default_factory=dict)  # of the module that holds the backbone

    def require_width(self, in_settings: int, in_tensors: int, settings_file: str) -> None:
        """Refuses a settings file that is for a model of another width."""
        if in_settings != in_tensors:
            raise InputError(
                f"{self.origin} has a width of {in_tensors}, and the {settings_file} beside it describes a model of "
                f"{in_settings}. Move the weights to a folder of their own."
            )


@dataclass
class Weights:
    """A backbone's state dict under timm's names and in timm's shapes, with what is known of its model.

    `open_weights` fills the fields in the order of the groups below. A later step may add to an earlier group.
    """

    # 1. From the format's reader.
    format: str
    tensors: dict[str, LazyTensor]
    known_fields: dict[str, Any] = field(default_factory=dict)  # of Architecture, those that the source determines
    preprocessing: Preprocessing | None = None
    family_preprocessing: Preprocessing | None = None  # the family's preprocessing, if its mean and std are unknown
    class_names: list[str] | None = None
    task: dict[str, Any] | None = None  # as in `Description`
    extra_tensors: dict[str, LazyTensor] = field(default_factory=dict)  # outside the backbone, such as a decoder's
    backbone_prefix: str | None = "backbone."  # as in `Description`
    has_text_tower: bool = False
    base: Base | None = None
    unused: list[str] = field(default_factory=list)  # keys that the format is known not to need
    notes: list[str] = field(default_factory=list)

    # 2. From `head.find_head`.
    lost_head: str | None = None  # why the source's head is not among the tensors

    # 3. From `detection.detect_architecture`.
    position_grid: tuple[int, int, int] | None = None  # [frames, height, width] of the learnt positions
    assumed: dict[str, Any] = field(default_factory=dict)  # fields that are not recorded, at their usual values
    unsettled: dict[str, str] = field(default_factory=dict)  # fields that the user must set, each with advice
    unsupported: list[str] = field(default_factory=list)  # features that the keys show and vit2d's models lack

    # 4. Copied from the `Source`.
    origin: str = ""
    location: str | None = None
    dtypes: list[str] = field(default_factory=list)
    as_saved: dict[str, LazyTensor] = field(default_factory=dict)  # what a fingerprint covers

    # 5. From `bases.fill_from_base`.
    opened_base: "Weights | None" = None
    quantized_in_training: list[str] = field(default_factory=list)  # exact in the base, but rounded in the run

    @property
    def parameters(self) -> int:
        return sum(tensor.numel for tensor in self.tensors.values())

    def as_result(self) -> "Weights":
        """Returns the weights without their task, if its heads served only to train the backbone."""
        if self.task is None or not self.task.get("gives_backbone"):
            return self
        return replace(self, task=None, extra_tensors={})


@dataclass(frozen=True)
class Export:
    """What a format writes for a model: JSON files by name, and one safetensors file."""

    files: dict[str, dict[str, Any]]
    notes: list[str] = field(default_factory=list)
    convert_state: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None  # from vit2d's names to the format's
    has_description: bool = True  # in the safetensors header, where it takes priority when vit2d reads the file
    file_name: str = "model.safetensors"
    key_pattern: str = ""  # a regular expression that selects the tensors to write


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

"""A model's parameters as whole tensors: which piece a rank holds, and moving values in and out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.torch_version import TorchVersion

from ..errors import InputError
from .layout import Layout
from .partitioned import PartitionedLayer

if TYPE_CHECKING:
    from .grid import Grid


@dataclass(frozen=True)
class Slot:
    """One parameter of a model. `name` is timm's name for it."""

    name: str
    owner: nn.Module
    attribute: str
    layout: Layout
    grid: "Grid"

    @property
    def parameter(self) -> nn.Parameter:
        parameter = self.owner._parameters[self.attribute]
        assert parameter is not None
        return parameter

    @property
    def rows(self) -> range:
        return self.grid.row_axis.span(self.layout.stored_shape[0])

    @property
    def columns(self) -> slice:
        if not self.layout.by_columns:
            return slice(None)
        span = self.grid.column_axis.span(self.layout.stored_shape[1])
        return slice(span.start, span.stop)

    @property
    def column_shape(self) -> tuple[int, ...]:
        """The shape of this column's slice, whole along the rows."""
        shape = self.layout.stored_shape
        return (shape[0], self.columns.stop - self.columns.start, *shape[2:]) if self.layout.by_columns else shape

    @property
    def bypasses_fsdp(self) -> bool:
        """FSDP2 cannot gather an empty slice, and in older releases it cannot hold a quantized weight's integers."""
        return 0 in self.column_shape or (
            not self.parameter.is_floating_point() and TorchVersion(torch.__version__) < "2.14"
        )

    @torch.no_grad()
    def write(self, whole: Tensor) -> None:
        """Keeps this rank's piece of a tensor in timm's shape."""
        piece = self.layout.to_stored(whole)[self.rows.start : self.rows.stop]
        shard = local(self.parameter)
        if shard.numel():
            shard.copy_(piece[:, self.columns] if self.layout.by_columns else piece)

    @torch.no_grad()
    def read(self, like_parameter: Tensor | None = None) -> Tensor:
        """The parameter, or a tensor split like it, whole and in timm's shape. Every rank must call this."""
        stored = (self.parameter if like_parameter is None else like_parameter).detach()
        if isinstance(stored, DTensor):
            stored = cast(DTensor, stored.to(self.grid.device)).full_tensor()
        return self.layout.from_stored(stored.to("cpu", copy=True))


def slots(model: nn.Module, grid: "Grid | None" = None) -> Iterator[Slot]:
    grid = grid or grid_of(model)
    for path, owner in model.named_modules():
        prefix = path.split(".") if path else []
        if isinstance(owner, PartitionedLayer) and owner.parameters_belong_to_parent:
            prefix = prefix[:-1]
        declared = owner.layouts if isinstance(owner, PartitionedLayer) else {}
        for attribute, parameter in owner.named_parameters(recurse=False):
            layout = declared.get(attribute) or Layout.repeated_in_columns(*parameter.shape)
            yield Slot(".".join([*prefix, attribute]), owner, attribute, layout, grid)


def matching(candidates: Sequence[Slot], patterns: Sequence[str]) -> list[Slot]:
    """The slots named by patterns such as `patch_embed`, `blocks.[0-5]` or `*.mlp`, with all that lies under them."""

    def matches(slot: Slot, pattern: str) -> bool:
        return fnmatchcase(slot.name, pattern) or fnmatchcase(slot.name, f"{pattern}.*")

    for pattern in patterns:
        if not any(matches(slot, pattern) for slot in candidates):
            raise InputError(
                f"'{pattern}' names no parameter. Names are timm's, such as patch_embed, blocks.0 or head."
            )
    return [slot for slot in candidates if any(matches(slot, pattern) for pattern in patterns)]


def grid_of(model: nn.Module) -> "Grid":
    for layer in model.modules():
        if isinstance(layer, PartitionedLayer):
            return layer.grid
    raise InputError(f"{type(model).__name__} holds no vit2d layer")


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor

"""A parameter as a whole tensor: which piece a rank holds, and moving values in and out."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .layout import Declaration, Layout
from .mesh import Mesh
from .torch_internals import fsdp_holds_integers, local, registered_parameters


class Holder(NamedTuple):
    """A place where a parameter is registered. `name` is timm's name for it."""

    name: str
    owner: nn.Module
    attribute: str


@dataclass(frozen=True, eq=False)
class Slot:
    """One parameter of a model. A tied one has several holders; an ordinary module's has no declaration."""

    holders: tuple[Holder, ...]
    declaration: Declaration | None
    layout: Layout
    grid: Mesh

    @property
    def name(self) -> str:
        return self.holders[0].name

    @property
    def owner(self) -> nn.Module:
        return self.holders[0].owner

    @property
    def attribute(self) -> str:
        return self.holders[0].attribute

    @property
    def parameter(self) -> nn.Parameter:
        _, owner, attribute = self.holders[0]
        return registered_parameters(owner)[attribute]

    def register(self, tensor: Tensor) -> None:
        for _, owner, attribute in self.holders:
            registered_parameters(owner)[attribute] = tensor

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
        return 0 in self.column_shape or not (self.parameter.is_floating_point() or fsdp_holds_integers())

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

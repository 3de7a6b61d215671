"""One sharded parameter: which shard a rank holds, and reading or writing it as a whole tensor."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .layout import Declaration, Layout
from .mesh import Mesh
from .torch_internals import fsdp_holds_integers, local, registered_parameters


class Holder(NamedTuple):
    """A module and attribute under which a parameter is registered. `name` is timm's name for it."""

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
        """Puts `tensor` in the parameter's place in every module that holds it."""
        for _, owner, attribute in self.holders:
            registered_parameters(owner)[attribute] = tensor

    @property
    def rows(self) -> range:
        """This row's positions along dimension 0 of the stored tensor."""
        return self.grid.row_axis.span(self.layout.stored_shape[0])

    @property
    def columns(self) -> slice:
        """This column's positions along dimension 1 of the stored tensor."""
        if not self.layout.by_columns:
            return slice(None)
        span = self.grid.column_axis.span(self.layout.stored_shape[1])
        return slice(span.start, span.stop)

    @property
    def column_shape(self) -> tuple[int, ...]:
        """The shape of this column's slice, whole along the rows."""
        shape = self.layout.stored_shape
        if not self.layout.by_columns:
            return shape
        return (shape[0], self.columns.stop - self.columns.start, *shape[2:])

    @property
    def bypasses_fsdp(self) -> bool:
        """Whether FSDP2 cannot take this parameter: an empty slice, or in older releases quantized integers."""
        return 0 in self.column_shape or not (self.parameter.is_floating_point() or fsdp_holds_integers())

    @torch.no_grad()
    def write(self, whole: Tensor) -> None:
        """Copies this rank's shard of `whole`, which has timm's shape, into the parameter."""
        piece = self.layout.to_stored(whole)[self.rows.start : self.rows.stop]
        shard = local(self.parameter)
        if shard.numel():
            shard.copy_(piece[:, self.columns] if self.layout.by_columns else piece)

    @torch.no_grad()
    def read(self, like_parameter: Tensor | None = None) -> Tensor:
        """All-gathers the parameter, or a tensor sharded like it, to the CPU in timm's shape. All ranks call it."""
        stored = (self.parameter if like_parameter is None else like_parameter).detach()
        if isinstance(stored, DTensor):
            stored = cast(DTensor, stored.to(self.grid.device)).full_tensor()
        return self.layout.from_stored(stored.to("cpu", copy=True))

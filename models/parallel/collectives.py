"""One direction of the grid, and the differentiable collectives along it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from . import torch_internals

Kind = Literal["gather", "sum"]
# Each collective's backward pass is the other one.
_OPPOSITE: dict[Kind, Kind] = {"gather": "sum", "sum": "gather"}


@dataclass(frozen=True)
class Axis:
    """`size` ranks, of which this one is `index`. An axis of one rank communicates nothing.

    A *part* is one rank's slice of a tensor. The gradient rules assume that all columns of a row compute the same
    loss from the same whole output, so that the loss counts once.
    """

    size: int = 1
    index: int = 0
    group_name: str = ""

    def span(self, total: int, index: int | None = None) -> range:
        """The positions that a rank holds, cut as `torch.chunk` and DTensor cut: late ranks may get none."""
        longest = self.longest(total)
        start = (self.index if index is None else index) * longest
        return range(min(start, total), min(start + longest, total))

    def longest(self, total: int) -> int:
        return -(-total // self.size)

    def part(self, whole: Tensor, dim: int = -1) -> Tensor:
        span = self.span(whole.shape[dim])
        return whole.narrow(dim, span.start, len(span))

    def all_gather(self, part: Tensor, total: int, dim: int = -1) -> Tensor:
        """The whole tensor, of which each rank makes its own use: the ranks' gradients are added."""
        return part if self.size == 1 else _Collective.apply(part, self, "gather", total, dim % part.ndim)

    def reduce_scatter(self, term: Tensor, dim: int = -1) -> Tensor:
        """This rank's part of the sum of all ranks' terms."""
        return term if self.size == 1 else _Collective.apply(term, self, "sum", term.shape[dim], dim % term.ndim)

    def start_all_gather(self, part: Tensor, total: int) -> "Arriving":
        """`gather` along the last dimension, which travels until `wait` is called, in both passes."""
        return Arriving(self, "gather", part, total)

    def start_reduce_scatter(self, term: Tensor) -> "Arriving":
        return Arriving(self, "sum", term, term.shape[-1])

    def all_gather_output(self, part: Tensor, total: int) -> Tensor:
        """The whole tensor, of which every rank makes the same use."""
        return part if self.size == 1 else _GatherOutput.apply(part, self, total)

    def all_reduce_output(self, term: Tensor) -> Tensor:
        """The sum of all ranks' terms, of which every rank makes the same use."""
        return term if self.size == 1 else _SumOutput.apply(term, self)

    def all_reduce(self, term: Tensor) -> Tensor:
        """The sum of all ranks' terms, of which each rank makes its own use."""
        return self.all_reduce_gradient(self.all_reduce_output(term))

    def all_reduce_gradient(self, whole: Tensor) -> Tensor:
        """Marks a tensor that all ranks hold and use differently, so that its gradient is added up."""
        return _ShareInput.apply(whole, self) if self.size > 1 and whole.requires_grad else whole


class Arriving:
    """A collective under way. Its backward pass starts where `wait` was called, and waits where it was started."""

    def __init__(self, axis: Axis, kind: Kind, x: Tensor, total: int) -> None:
        self.axis, self.kind, self.total = axis, kind, total
        self.buffer = _start(axis, kind, x.detach(), total, x.ndim - 1)
        self.link: Tensor | None = _Link.apply(x, axis, kind, total)

    def wait(self) -> Tensor:
        # A link that outlived a graph break would get a second gradient, of zeros, and adding that would read the
        # returning buffer before it has arrived.
        link, self.link = self.link, None
        return _Wait.apply(link, self.buffer, self.axis, self.kind, self.total)


def _start(axis: Axis, kind: Kind, x: Tensor, total: int, dim: int) -> Tensor:
    """Gives a buffer that may not be read yet. Parts are padded to one length, which the backends require."""
    ranks, longest = axis.size, axis.longest(total)
    shape = [*x.shape[:dim], longest, *x.shape[dim + 1 :]]  # of a padded part
    if not math.prod(shape):
        return x.new_empty(_stacked(shape, ranks) if kind == "gather" else shape)
    if kind == "gather":
        return torch_internals.start_all_gather(_padded(x, dim, longest).contiguous(), ranks, axis.group_name)
    pieces = _padded(x, dim, ranks * longest).reshape(math.prod(shape[:dim]), ranks, -1).transpose(0, 1)
    pieces = pieces.contiguous().view(_stacked(shape, ranks))
    return torch_internals.start_reduce_scatter(pieces, ranks, axis.group_name)


def _finish(axis: Axis, kind: Kind, buffer: Tensor, total: int, dim: int) -> Tensor:
    arrived = torch_internals.wait_for(buffer) if buffer.numel() else buffer
    if kind == "sum":
        return _shortened(arrived, dim, len(axis.span(total)))
    shape = [len(arrived) // axis.size, *arrived.shape[1:]]  # of a padded part
    pieces = arrived.view(axis.size, math.prod(shape[:dim]), math.prod(shape[dim:])).transpose(0, 1)
    shape[dim] *= axis.size
    return _shortened(pieces.reshape(shape), dim, total)


def _stacked(shape: list[int], ranks: int) -> list[int]:
    """The backends keep the ranks' parts one after another along dimension 0."""
    return [ranks * shape[0], *shape[1:]]


def _run(axis: Axis, kind: Kind, x: Tensor, total: int, dim: int) -> Tensor:
    return _finish(axis, kind, _start(axis, kind, x, total, dim), total, dim)


def _sum(axis: Axis, term: Tensor) -> Tensor:
    if not term.numel():
        return term.clone()
    return torch_internals.wait_for(torch_internals.start_all_reduce(term.contiguous(), axis.group_name))


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    missing = length - x.shape[dim]
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing)) if missing else x


def _shortened(x: Tensor, dim: int, length: int) -> Tensor:
    """A copy, since a view would keep the padding for as long as it lives."""
    return x if x.shape[dim] == length else x.narrow(dim, 0, length).clone(memory_format=torch.contiguous_format)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, kind: Kind, total: int, dim: int) -> Tensor:
        ctx.axis, ctx.kind, ctx.total, ctx.dim = axis, kind, total, dim
        return _run(axis, kind, x, total, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _run(ctx.axis, _OPPOSITE[ctx.kind], gradient, ctx.total, ctx.dim), None, None, None, None


class _Link(torch.autograd.Function):
    """Gives a tensor without memory or values, in the shape of the opposite collective's buffer.

    Autograd carries that buffer from `_Wait.backward` to here as this tensor's gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, kind: Kind, total: int) -> Tensor:
        ctx.axis, ctx.kind, ctx.total = axis, kind, total
        shape = [*x.shape[:-1], axis.longest(total)]
        return x.new_empty_strided(_stacked(shape, axis.size) if kind == "sum" else shape, [0] * x.ndim)

    @staticmethod
    def backward(ctx: Any, buffer: Tensor) -> tuple[Tensor | None, ...]:
        return _finish(ctx.axis, _OPPOSITE[ctx.kind], buffer, ctx.total, buffer.ndim - 1), None, None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, buffer: Tensor, axis: Axis, kind: Kind, total: int) -> Tensor:
        ctx.axis, ctx.kind, ctx.total = axis, kind, total
        return _finish(axis, kind, buffer, total, buffer.ndim - 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _start(ctx.axis, _OPPOSITE[ctx.kind], gradient, ctx.total, gradient.ndim - 1), None, None, None, None


class _GatherOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, axis: Axis, total: int) -> Tensor:
        ctx.axis = axis
        return _run(axis, "gather", part, total, part.ndim - 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.axis.part(gradient), None, None


class _SumOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, axis: Axis) -> Tensor:
        return _sum(axis, term)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _ShareInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum(ctx.axis, gradient), None

"""Applying a function to whole parameters, each on one rank, when every rank holds only shards of them."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .layout import Layout
from .mesh import Mesh
from .slot import Slot

# Tensors of one layout are stacked, to save kernel launches. This bounds a stack, and so the function's own memory.
_ELEMENTS_PER_STACK = 2**24


@dataclass(frozen=True)
class _Piece:
    """One rank's shards of a stack."""

    place: tuple[slice, ...]  # in the stack
    shape: tuple[int, ...]
    span: slice  # in the buffer that the owner receives


@dataclass(frozen=True)
class _Stack:
    layout: Layout
    count: int
    pieces: list[_Piece]


class WholeTensors:
    """Gives each slot an owner, so that all ranks have about the same total `cost`.

    An all-to-all brings an owner the shards of its own replica, and a second one takes the results back. The replicas
    then all-gather each other's results. This rank's shards travel as one flat tensor, in the order of `slots`.
    """

    def __init__(self, grid: Mesh, slots: Sequence[Slot], cost: Callable[[Layout], float]) -> None:
        owned = _assign_owners(slots, grid.world.size, cost)
        self.slots = [slot for of_rank in owned for slot in of_rank]
        self._grid = grid
        self._shapes = [_shard_shape(grid, slot.layout, grid.rank) for slot in self.slots]
        self._lengths = [math.prod(shape) for shape in self._shapes]
        self.length = sum(self._lengths)

        per_replica = grid.rows * grid.cols
        replicas = [range(first, first + per_replica) for first in range(0, grid.world.size, per_replica)]
        peers = replicas[grid.replica_axis.index]
        to_each = [_elements(grid, of_rank, grid.rank) for of_rank in owned]
        self._per_replica = [sum(to_each[rank] for rank in replica) for replica in replicas]
        self._sent = [count if rank in peers else 0 for rank, count in enumerate(to_each)]
        own = owned[grid.rank]
        self._received = [_elements(grid, own, rank) if rank in peers else 0 for rank in range(grid.world.size)]
        self._stacks = self._plan_stacks(own, peers)

    def shards_in(self, flat: Tensor) -> list[Tensor]:
        """Returns views of a tensor of `length`, each with the shape of a slot's shard."""
        return [part.view(shape) for part, shape in zip(flat.split(self._lengths), self._shapes, strict=True)]

    def map(self, flat: Tensor, function: Callable[[Layout, Tensor], Tensor]) -> Tensor:
        """Returns this rank's shards of `function`'s results. It may overwrite `flat`. All ranks call it.

        `function` takes and returns [tensors, *timm's shape].
        """
        replicas = self._grid.replica_axis
        received = self._all_to_all(flat.split(self._per_replica)[replicas.index], self._sent, self._received)
        for stack in self._stacks:
            _apply(stack, received, function)
        results = self._all_to_all(received, self._received, self._sent)
        if replicas.size == 1:
            return results
        longest = max(self._per_replica)
        gathered = replicas.all_gather(F.pad(results, (0, longest - len(results)))[None], replicas.size, dim=0)
        return torch.cat([padded[:length] for padded, length in zip(gathered, self._per_replica, strict=True)])

    def _all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self._grid.rows * self._grid.cols == 1:
            return flat
        output = flat.new_empty(sum(received))
        dist.all_to_all_single(output, flat, received, sent)
        return output

    def _plan_stacks(self, own: list[Slot], peers: range) -> list[_Stack]:
        """Returns this rank's stacks, with where each peer's shards of them arrive."""
        offsets = {rank: sum(self._received[peers.start : rank]) for rank in peers}
        stacks = []
        for layout, members in groupby(own, key=lambda slot: slot.layout):
            total = len(list(members))
            most = max(1, _ELEMENTS_PER_STACK // math.prod(layout.shape))
            for first in range(0, total, most):
                count = min(most, total - first)
                pieces = []
                for rank in peers:
                    shape = (count, *_shard_shape(self._grid, layout, rank))
                    span = slice(offsets[rank], offsets[rank] + math.prod(shape))
                    offsets[rank] = span.stop
                    pieces.append(_Piece((slice(None), *_shard_place(self._grid, layout, rank)), shape, span))
                stacks.append(_Stack(layout, count, pieces))
        return stacks


def _apply(stack: _Stack, received: Tensor, function: Callable[[Layout, Tensor], Tensor]) -> None:
    """Puts a stack together from its pieces in `received`, and overwrites them with those of the result."""
    layout = stack.layout
    arrived = [received[piece.span].view(piece.shape) for piece in stack.pieces]
    whole = received.new_empty(stack.count, *layout.shape)
    stored = layout.each_to_stored(whole)  # a view
    for piece, shards in zip(stack.pieces, arrived, strict=True):
        stored[piece.place] = shards
    result = layout.each_to_stored(function(layout, whole))
    for piece, shards in zip(stack.pieces, arrived, strict=True):
        shards.copy_(result[piece.place])


def _assign_owners(slots: Sequence[Slot], ranks: int, cost: Callable[[Layout], float]) -> list[list[Slot]]:
    """Returns each rank's slots, with equal layouts side by side. The costliest go first, to the least busy rank."""
    by_layout: dict[Layout, list[Slot]] = {}
    for slot in slots:
        by_layout.setdefault(slot.layout, []).append(slot)
    loads = [(0.0, rank) for rank in range(ranks)]
    owned: list[list[Slot]] = [[] for _ in range(ranks)]
    for layout in sorted(by_layout, key=cost, reverse=True):
        for slot in by_layout[layout]:
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + cost(layout), rank))
            owned[rank].append(slot)
    return owned


def _shard_place(grid: Mesh, layout: Layout, rank: int) -> list[slice]:
    """Returns where any rank's shard lies along the first dimensions of the stored tensor."""
    spans = [grid.row_axis.span(layout.stored_shape[0], rank // grid.cols % grid.rows)]
    if layout.by_columns:
        spans.append(grid.column_axis.span(layout.stored_shape[1], rank % grid.cols))
    return [slice(span.start, span.stop) for span in spans]


def _shard_shape(grid: Mesh, layout: Layout, rank: int) -> tuple[int, ...]:
    place = _shard_place(grid, layout, rank)
    return (*(span.stop - span.start for span in place), *layout.stored_shape[len(place) :])


def _elements(grid: Mesh, slots: Sequence[Slot], rank: int) -> int:
    """Returns how many elements of these slots a rank holds."""
    return sum(math.prod(_shard_shape(grid, slot.layout, rank)) for slot in slots)

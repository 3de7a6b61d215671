"""Running a block as one compiled graph, with its collectives."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..parallel import IN_GRAPH, PartitionedLayer, Place, torch_seeded
from ..parallel.torch_internals import children_of, has_hooks, recompile_limit
from .dropout import Dropout2D, DropPath

# Shapes are static, since that gives the best kernels. A run has up to six, each for the last block and for the others,
# and again for blocks that are frozen. Shapes beyond the limit run uncompiled.
_MOST_GRAPHS = 32


def run_compiled(
    block: PartitionedLayer, function: Callable[..., Tensor], x: Tensor, place: Place, *args: Any
) -> Tensor:
    """`function(block, x, place, *args)`. All that depends on the step is drawn or seeded before the graph."""
    layers = _descendants(block)
    if not len(x) or not all(_stays_in_graph(layer, block) for layer in layers):
        return function(block, x, place, *args)
    for layer in layers:
        if isinstance(layer, DropPath):
            layer.draw(x, place)
    drops = any(isinstance(layer, Dropout2D) and layer.active for layer in layers)
    seeded = torch_seeded(x.device, *block.identity, "dropout", *place, block.columns.index) if drops else nullcontext()
    with seeded, recompile_limit(_MOST_GRAPHS):
        return _compiled(function)(block, x, IN_GRAPH, *args)


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)


def _descendants(module: nn.Module) -> list[nn.Module]:
    found = [child for child in children_of(module) if child is not None]
    for layer in found:
        found += [child for child in children_of(layer) if child is not None]
    return found


def _stays_in_graph(layer: nn.Module, block: PartitionedLayer) -> bool:
    return not has_hooks(layer) and vars(layer).get("grid_unit") in (None, block.grid_unit)

"""Running a block as one compiled graph, with its collectives."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..parallel import IN_GRAPH, PartitionedLayer, RngKey, torch_seeded
from ..parallel.torch_internals import children_of, has_hooks, recompile_limit, silence_compiler_notices
from .dropout import Dropout2D, DropPath

# Shapes are static, since that gives the best kernels. A run has up to six, each for the last block and for the others,
# and again for blocks that are frozen. Shapes beyond the limit run uncompiled.
_MOST_GRAPHS = 32
# Less for the host to check at each call: shapes that the guards have settled, and whether code was replaced.
_OPTIONS: dict[str, Any] = {
    "size_asserts": False,
    "alignment_asserts": False,
    "guard_filter_fn": torch.compiler.skip_guard_on_globals_unsafe,
}
# These keep the order that hides traffic. The compiler would move each wait up to its collective, and merge the parts'
# kernels because they read the same small weights.
_OPTIONS_FOR_PARTS: dict[str, Any] = {
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    "score_fusion_memory_threshold": 2**20,
}


def run_compiled(
    block: PartitionedLayer, function: Callable[..., Tensor], x: Tensor, place: RngKey, *args: Any, in_parts: bool
) -> Tensor:
    """`function(block, x, place, *args)`. All that depends on the step is drawn or seeded before the graph.

    A block runs uncompiled if it has no samples, or a layer with hooks or with weights outside the block's unit.
    """
    if not len(x):
        return function(block, x, place, *args)
    drop_paths, drops, unit = [], False, block.own_fsdp_group()
    layers = list(children_of(block))
    for layer in layers:
        if layer is None:
            continue
        if has_hooks(layer) or vars(layer).get("fsdp_group", unit) is not unit:
            return function(block, x, place, *args)
        layers += children_of(layer)
        if isinstance(layer, DropPath):
            drop_paths.append(layer)
        elif isinstance(layer, Dropout2D) and layer.active:
            drops = True
    if unit.arriving:
        unit.receive_whole_vectors()
    for drop_path in drop_paths:
        drop_path.draw(x, place)
    within_share = block.grid.rank % block.grid.ranks_per_batch_shard
    seeded = torch_seeded(x.device, *block.identity, "dropout", *place, within_share) if drops else nullcontext()
    with seeded, recompile_limit(_MOST_GRAPHS):
        return _compiled(function, in_parts)(block, x, IN_GRAPH, *args)


@cache
def _compiled(function: Callable[..., Tensor], in_parts: bool) -> Callable[..., Tensor]:
    silence_compiler_notices()
    return torch.compile(function, dynamic=False, options=_OPTIONS | (_OPTIONS_FOR_PARTS if in_parts else {}))

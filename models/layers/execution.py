"""Running a block's `forward` under activation checkpointing, and as one compiled graph with its collectives."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..parallel import IN_GRAPH, PartitionedLayer, RngKey, torch_seeded
from ..parallel.torch_internals import children_of, has_hooks, recompile_limit, silence_compiler_notices
from .attention import WHOLE_SEQUENCE, AttentionContext
from .branch import count_parts
from .drop_path import DropPath
from .dropout import Dropout2D

# From a block, its input, `place`, `class_token_only` and `context`.
Forward = Callable[[Any, Tensor, RngKey, bool, AttentionContext], Tensor]

# Shapes are static, since that gives the best kernels. A run has up to six, each for the last block and for the others,
# and again for blocks that are frozen. Shapes beyond the limit run uncompiled.
_MAX_GRAPHS = 32
# Less for the host to check at each call: shapes that the guards have settled, and whether code was replaced.
_OPTIONS: dict[str, Any] = {
    "size_asserts": False,
    "alignment_asserts": False,
    "guard_filter_fn": torch.compiler.skip_guard_on_globals_unsafe,
}
# These keep the order that overlaps communication with computation. The compiler would move each wait up to its
# collective, and merge the parts' kernels because they read the same small weights.
_OPTIONS_FOR_OVERLAP: dict[str, Any] = {
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    "score_fusion_memory_threshold": 2**20,
}


def compiled_and_checkpointed(plain_forward: Forward) -> Callable[..., Tensor]:
    """Wraps a block's `forward`, so that it follows the block's `compiled` and `is_recomputed`.

    The wrapper also fills in the arguments that the caller left out. It is not a wrapper module, which would change the
    attribute paths that key the random streams. Nor is it in `__call__`, so a hook on the block stays outside the graph
    and fires once.
    """

    def checkpointed(block: Any, x: Tensor, place: RngKey, class_token_only: bool, context: AttentionContext) -> Tensor:
        if not block.is_recomputed or not torch.is_grad_enabled():
            return plain_forward(block, x, place, class_token_only, context)
        # With several parts, stopping early would leave collectives under way.
        early_stop = count_parts(block, x, block.dim) == 1
        return block.recomputed(
            lambda x: plain_forward(block, x, place, class_token_only, context), x, early_stop=early_stop
        )

    def forward(
        self: Any,
        x: Tensor,
        place: RngKey | None = None,
        class_token_only: bool = False,
        context: AttentionContext = WHOLE_SEQUENCE,
    ) -> Tensor:
        place = place or self.locate(x)
        if self.compiled and not torch.compiler.is_compiling():
            return _run_compiled(checkpointed, self, x, place, class_token_only, context)
        return checkpointed(self, x, place, class_token_only, context)

    forward.__doc__ = plain_forward.__doc__
    return forward


def _run_compiled(
    forward: Forward, block: Any, x: Tensor, place: RngKey, class_token_only: bool, context: AttentionContext
) -> Tensor:
    """Calls `forward` as one graph. All that depends on the step is drawn or seeded before it.

    The block runs uncompiled if it has no samples, or has a layer with hooks or in another FSDP group.
    """
    shards = context.shards
    # The compiler may drop a collective whose result one row does not use, and the other rows would wait for it.
    some_row_has_no_query = shards is not None and (class_token_only or min(shards.counts) == 0)
    if some_row_has_no_query or x.shape[0] == 0:
        return forward(block, x, place, class_token_only, context)

    # This runs at every call, so one walk finds both the random layers and any that rules out a graph.
    group = block.own_fsdp_group()
    drop_paths = []
    has_dropout = False
    layers = list(children_of(block))
    for layer in layers:
        if layer is None:
            continue
        if has_hooks(layer) or vars(layer).get("fsdp_group", group) is not group:
            return forward(block, x, place, class_token_only, context)
        layers += children_of(layer)
        if isinstance(layer, DropPath):
            drop_paths.append(layer)
        elif isinstance(layer, Dropout2D) and layer.active:
            has_dropout = True

    if group.arriving:
        group.receive_whole_vectors()
    for drop_path in drop_paths:
        drop_path.draw(x, place)
    seeded = _dropout_seed(block, x, place) if has_dropout else nullcontext()
    overlaps = shards is not None or (not class_token_only and count_parts(block, x, block.dim, compiled=True) > 1)
    with seeded, recompile_limit(_MAX_GRAPHS):
        return _compile(forward, overlaps)(block, x, IN_GRAPH, class_token_only, context)


def _dropout_seed(block: PartitionedLayer, x: Tensor, place: RngKey) -> AbstractContextManager[None]:
    """Returns a context that seeds all dropout within the block's graph."""
    rank_in_batch_shard = block.grid.rank % block.grid.ranks_per_batch_shard
    return torch_seeded(x.device, *block.identity, "dropout", *place, rank_in_batch_shard)


@cache
def _compile(forward: Forward, overlaps: bool) -> Forward:
    silence_compiler_notices()
    options = _OPTIONS | _OPTIONS_FOR_OVERLAP if overlaps else _OPTIONS
    return torch.compile(forward, dynamic=False, options=dict(options))

"""What each layer costs the busiest rank in operations, memory and traffic.

In all formulas, `needs_grad` tells whether the backward pass goes through the layer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from statistics import NormalDist
from typing import Any, cast

from ...models import VisionTransformer2D
from ...models.layer_settings import Recomputation, RecomputationKind
from ...models.layers import (
    ATTENTION_BATCH_SIZES,
    AttentionPool,
    LayerNorm2D,
    LayerScale2D,
    Norm,
    SplitLinear,
    ViTBlock2D,
    ViTMLP2D,
    ViTSelfAttention2D,
    team_size,
)

# How often both passes read or write a whole-width tensor outside the products: for the norm, and to pack collectives.
COPIES = 10
_COPIES_WITH_COLUMNS = 16


@dataclass(frozen=True)
class Partition:
    """How a model's activations would be split and computed."""

    cols: int
    token_split: int
    itemsize: int  # bytes per element of an activation
    saves_memory: bool
    recomputation: Recomputation
    compiled: bool
    skips_dropped: bool  # whether a branch leaves out the samples that drop-path drops
    micro_batch_size: int = 1  # only the share that drop-path skips, and DINO's chunks, depend on it
    recomputes: RecomputationKind = "none"  # in the block that is being counted

    def of_block(self, index: int) -> "Partition":
        return replace(self, recomputes=self.recomputation.kind(index))

    def local_width(self, width: int, groups: int | None = None) -> int:
        """Returns the busiest column's slice of a width that is split in whole `groups`."""
        groups = groups or width
        return math.ceil(groups / self.cols) * (width // groups)

    def local_tokens(self, tokens: int) -> int:
        """Returns how many of a sequence's tokens the busiest row holds."""
        return math.ceil(tokens / self.token_split)


@dataclass(frozen=True)
class Cost:
    """The cost of a forward and a backward pass. It is per sample, unless a field says per micro-batch."""

    forward: float = 0  # operations of matrix products
    backward: float = 0
    memory_traffic: float = 0  # bytes that all other kernels read and write
    saved: float = 0  # bytes that are saved for the backward pass
    saved_variance: float = 0  # how the mean of `saved` over a micro-batch varies from step to step
    column_bytes: float = 0  # sent for tensor parallelism
    sequence_bytes: float = 0  # sent for sequence parallelism
    temporary: float = 0  # bytes that are needed for a moment, beside all that is saved
    late_temporary: float = 0  # the same, once most of that has been freed
    scratch: float = 0  # the same, per micro-batch
    column_collectives: int = 0  # per micro-batch
    sequence_collectives: int = 0  # per micro-batch
    block_calls: int = 0  # per micro-batch
    selective_calls: int = 0  # checkpoints within blocks, per micro-batch

    def __add__(self, other: "Cost") -> "Cost":
        total: dict[str, Any] = {
            entry.name: getattr(self, entry.name) + getattr(other, entry.name) for entry in fields(self)
        }
        for name in ("temporary", "late_temporary", "scratch"):
            total[name] = max(getattr(self, name), getattr(other, name))
        return Cost(**total)

    def for_share(self, share: float, variance: float = 0) -> "Cost":
        """Returns the cost if only a share of the samples is computed, which has this mean and variance."""
        names = ("forward", "backward", "memory_traffic", "saved", "column_bytes", "sequence_bytes")
        scaled: dict[str, Any] = {name: share * getattr(self, name) for name in names}
        return replace(self, **scaled, saved_variance=variance * self.saved**2)

    def for_views(self, count: int) -> "Cost":
        """Returns the cost if so many views of each sample run as one batch."""
        return replace(
            self.for_share(count),
            temporary=count * self.temporary,
            late_temporary=count * self.late_temporary,
            saved_variance=count * self.saved_variance,
        )

    def without_gradients(self) -> "Cost":
        """Returns about the cost of the forward pass alone, at a time when little else is kept."""
        return Cost(
            forward=self.forward,
            memory_traffic=self.memory_traffic * self.forward / (self.forward + self.backward),
            column_bytes=self.column_bytes / (2 if self.backward else 1),
            sequence_bytes=self.sequence_bytes / (2 if self.backward else 1),
            column_collectives=self.column_collectives // (2 if self.backward else 1),
            block_calls=self.block_calls // 2,  # a block's host time is for both of its passes
        )


def encoder_cost(
    vit: VisionTransformer2D, partition: Partition, tokens: int, depth: int, class_token_only: bool = False
) -> Cost:
    """Returns the cost of embedding a sequence of `tokens`, and of the first `depth` blocks."""
    local_tokens = partition.local_tokens(tokens)
    cost = linear_cost(vit.patch_embed.proj, partition, local_tokens, needs_grad=False)
    if _saves_input(vit.patch_embed.proj):
        cost += Cost(saved=local_tokens * vit.architecture.patch_volume * partition.itemsize)
    needs_grad = vit.patch_embed.trains or vit.token_fuser.trains
    for norm in (vit.patch_embed.norm, vit.norm_pre):
        if isinstance(norm, LayerNorm2D):
            cost += sharded_norm_cost(norm, partition, local_tokens, needs_grad)
    has_rope = vit.rope is not None
    each = []
    for index, block in enumerate(cast(Sequence[ViTBlock2D], vit.blocks)[:depth]):
        is_last = index == depth - 1
        each.append(
            block_cost(block, partition.of_block(index), tokens, needs_grad, class_token_only and is_last, has_rope)
        )
        needs_grad = needs_grad or block.trains
    return cost + stack_cost(each, partition)


def stack_cost(blocks: list[Cost], partition: Partition) -> Cost:
    """Adds up blocks. Those that are recomputed in full run again only after the later ones have freed their memory."""
    count = partition.recomputation.full
    full = sum(blocks[:count], Cost())
    later = sum(blocks[count:], Cost())
    return replace(full, temporary=full.temporary - later.saved, late_temporary=full.temporary) + later


def block_cost(
    block: ViTBlock2D,
    partition: Partition,
    tokens: int,
    needs_grad: bool,
    class_token_only: bool = False,
    has_rope: bool = False,
) -> Cost:
    """Returns the cost for a sequence of `tokens`, with drop-path's skipped samples and activation checkpointing."""
    needs_grad = needs_grad or block.trains
    local_tokens = partition.local_tokens(tokens)
    local_width = partition.local_width(block.attn.dim)
    output_tokens = 1 if class_token_only else local_tokens
    output_bytes = output_tokens * local_width * partition.itemsize
    trained_scales = [scale for scale in (block.ls1, block.ls2) if isinstance(scale, LayerScale2D) and scale.trains]

    attention = _attention(block.attn, partition, tokens, class_token_only, has_rope, needs_grad)
    if block.ls1 in trained_scales:
        attention += Cost(saved=output_bytes)
    mlp = _mlp(block.mlp, partition, output_tokens, needs_grad)
    if block.ls2 in trained_scales:
        mlp += Cost(saved=output_bytes)

    drop_rate = block.drop_path1.drop_prob if partition.skips_dropped else 0
    samples = partition.micro_batch_size
    cost = attention.for_share(*computed_share(drop_rate, samples, math.ceil(samples / ATTENTION_BATCH_SIZES)))
    cost += mlp.for_share(*computed_share(drop_rate, samples)) + Cost(block_calls=1)
    if partition.compiled and needs_grad and partition.cols == 1 and not partition.saves_memory and not trained_scales:
        # The compiler saves the fp32 residual stream, and not the first norm's input in the working precision.
        cost += Cost(saved=local_tokens * local_width * (4 - partition.itemsize))
    if partition.recomputes != "full" or not needs_grad:
        return cost

    recomputed = _attention(block.attn, partition, tokens, class_token_only, has_rope, needs_grad=False)
    recomputed += _mlp(block.mlp, partition, output_tokens, needs_grad=False)
    if not trained_scales:  # the second forward pass ends before the MLP's last product, unless LayerScale needs that
        last_product = linear_cost(block.mlp.fc2, partition, output_tokens, needs_grad=False).forward
        recomputed += Cost(forward=-last_product, column_bytes=-(partition.cols - 1) * output_bytes)
    cost += recomputed.for_share(1 - drop_rate) + Cost(block_calls=1)
    temporary = attention.saved + mlp.saved + cost.temporary
    return replace(cost, saved=4 * local_tokens * local_width, saved_variance=0, temporary=temporary)


def computed_share(drop_rate: float, samples: int, multiple: int = 1) -> tuple[float, float]:
    """Returns the mean and variance of the share of `samples` that a branch computes under drop-path.

    The number that are kept is binomial, and is rounded up to a `multiple`.
    """
    variance = drop_rate * (1 - drop_rate) / samples
    if multiple == 1 or not variance:
        return 1 - drop_rate, variance
    kept = NormalDist(samples * (1 - drop_rate), samples * math.sqrt(variance))
    counts = [*range(0, samples, multiple), samples]
    at_most = [0.0, *(kept.cdf(count + 0.5) for count in counts[:-1]), 1.0]
    chances = {count / samples: high - low for count, (low, high) in zip(counts, pairwise(at_most), strict=True)}
    mean = sum(share * chance for share, chance in chances.items())
    return mean, sum((share - mean) ** 2 * chance for share, chance in chances.items())


def _attention(
    attn: ViTSelfAttention2D,
    partition: Partition,
    tokens: int,
    class_token_only: bool,
    has_rope: bool,
    needs_grad: bool,
) -> Cost:
    """Returns the cost for a sequence of `tokens`."""
    local_tokens = partition.local_tokens(tokens)
    queries = 1 if class_token_only else local_tokens
    cost = _branch(partition, attn.dim, local_tokens, queries, attn.qkv, needs_grad)
    cost += linear_cost(attn.proj, partition, queries, needs_grad)
    if class_token_only and not has_rope and partition.token_split == 1 and attn.can_fold():
        return cost
    cost += linear_cost(attn.qkv, partition, local_tokens, needs_grad)

    local_width = partition.local_width(attn.dim, attn.dim // attn.head_dim)
    token_bytes = local_width * partition.itemsize
    # Rotary positions and the norms on queries and keys make new tensors of both.
    rewritten = (local_tokens + queries) * token_bytes if has_rope or attn.k_norm is not None else 0
    if partition.token_split == 1:
        saved = (3 * local_tokens + queries) * token_bytes + rewritten
    else:
        cost += _all_to_all(partition, local_width // attn.head_dim, attn.head_dim, local_tokens, queries, needs_grad)
        saved = 0 if attn.k_norm is None else 3 * local_tokens * token_bytes
        if _saves_input(attn.proj):
            saved += queries * token_bytes
    if attn.norm is not None:
        cost += sharded_norm_cost(attn.norm, partition, queries, needs_grad)

    operations = 4 * queries * tokens * local_width
    cost += Cost(forward=operations, memory_traffic=6 * local_tokens * token_bytes + 8 * rewritten)
    if needs_grad:  # the fused kernel's backward pass computes the scores again
        cost += Cost(backward=2.5 * operations, saved=saved)
    return cost


def attention_pool_cost(pool: AttentionPool, partition: Partition, tokens: int, needs_grad: bool) -> Cost:
    """Returns the cost for a sequence of `tokens`. What follows for the one query is too small to count."""
    needs_grad = needs_grad or pool.trains
    local_tokens = partition.local_tokens(tokens)
    local_width = partition.local_width(pool.dim, pool.dim // pool.head_dim)
    cost = _branch(partition, pool.dim, local_tokens, 1, pool.kv, needs_grad)
    cost += linear_cost(pool.kv, partition, local_tokens, needs_grad)
    if partition.token_split > 1:
        cost += _all_to_all(partition, local_width // pool.head_dim, pool.head_dim, local_tokens, 1, needs_grad)
    elif needs_grad:
        cost += Cost(saved=2 * local_tokens * local_width * partition.itemsize)
    return cost


def _mlp(mlp: ViTMLP2D, partition: Partition, local_tokens: int, needs_grad: bool) -> Cost:
    cost = _branch(partition, mlp.dim, local_tokens, local_tokens, mlp.fc1, needs_grad)
    cost += linear_cost(mlp.fc1, partition, local_tokens, needs_grad)
    cost += linear_cost(mlp.fc2, partition, local_tokens, needs_grad)
    if mlp.norm is not None:
        cost += sharded_norm_cost(mlp.norm, partition, local_tokens, needs_grad)

    layout = mlp.fc2.declarations["weight"].layout
    hidden_bytes = local_tokens * partition.local_width(layout.shape[1], layout.stored_shape[1]) * partition.itemsize
    fc1_bytes = (2 if mlp.gated else 1) * hidden_bytes
    activation_bytes = (3 if mlp.gated else 1) * hidden_bytes  # all that comes before fc2's input
    whole_width_bytes = 2 * local_tokens * mlp.dim * partition.itemsize
    if not needs_grad:
        return cost + Cost(memory_traffic=2 * activation_bytes, temporary=2 * fc1_bytes + whole_width_bytes)
    saved = activation_bytes + (hidden_bytes if _saves_input(mlp.fc2) else 0)
    temporary = fc1_bytes + whole_width_bytes
    if partition.recomputes != "selective":
        return cost + Cost(memory_traffic=5 * activation_bytes, saved=saved, temporary=temporary)
    cost += _selective_pass(mlp.fc2, partition, local_tokens)
    rebuilt = saved - fc1_bytes
    return cost + Cost(memory_traffic=7 * activation_bytes, saved=fc1_bytes, temporary=temporary + rebuilt)


def _selective_pass(linear: SplitLinear, partition: Partition, local_tokens: int) -> Cost:
    """Returns the cost of redoing what comes before `linear`. An adapter follows the product, which is then redone."""
    is_redone = linear.lora is not None and not partition.compiled
    product = linear_cost(linear, partition, local_tokens, needs_grad=False).forward if is_redone else 0
    return Cost(forward=product, selective_calls=1)


def _branch(
    partition: Partition, dim: int, input_tokens: int, output_tokens: int, first: SplitLinear, needs_grad: bool
) -> Cost:
    """Returns the cost of the all-gather and the norm before the `first` layer, and of the final reduce-scatter."""
    has_columns = partition.cols > 1
    slice_bytes = partition.local_width(dim) * partition.itemsize  # per token
    sent = (partition.cols - 1) * slice_bytes
    gathered_bytes = input_tokens * dim * partition.itemsize
    if not needs_grad:
        return Cost(
            memory_traffic=4 * gathered_bytes,
            column_bytes=sent * (input_tokens + output_tokens),
            column_collectives=2 if has_columns else 0,
        )
    cost = Cost()
    extra_gathers = 0
    if partition.saves_memory and partition.recomputes != "full":
        extra_gathers = 1
        saved = input_tokens * slice_bytes
    elif partition.recomputes == "selective":
        cost = _selective_pass(first, partition, input_tokens) + Cost(memory_traffic=2 * gathered_bytes)
        saved = gathered_bytes
    else:
        saved = (2 if _saves_input(first) else 1) * gathered_bytes  # the norm's input, and its output
    return cost + Cost(
        memory_traffic=(_COPIES_WITH_COLUMNS if has_columns else COPIES) * gathered_bytes,
        saved=saved,
        column_bytes=sent * (2 * (input_tokens + output_tokens) + extra_gathers * input_tokens),
        column_collectives=4 + extra_gathers if has_columns else 0,
    )


def _all_to_all(
    partition: Partition, heads: int, head_dim: int, local_tokens: int, queries: int, needs_grad: bool
) -> Cost:
    """Returns the cost of trading a row's tokens for heads and back. It includes what attention saves."""
    rows = partition.token_split
    team = team_size(heads, rows)
    head_bytes = head_dim * partition.itemsize
    fewest_heads = heads // team
    most_heads = math.ceil(heads / team)

    def bytes_sent(own_heads: int) -> int:
        """Counts keys, values, queries and outputs, and their gradients, which go the other way."""
        own_queries = queries * (heads - own_heads)
        others_queries = (team - 1) * queries * own_heads
        forward = 2 * local_tokens * (rows // team * heads - own_heads) + own_queries + others_queries
        backward = 2 * local_tokens * (rows - 1) * own_heads + own_queries + others_queries
        return head_bytes * (forward + backward if needs_grad else forward)

    passes = 2 if needs_grad else 1
    received = head_bytes * most_heads * 2 * (rows * local_tokens + team * queries)
    return Cost(
        memory_traffic=3 * passes * received,
        saved=received if needs_grad else 0,
        temporary=received,
        sequence_bytes=max(bytes_sent(fewest_heads), bytes_sent(most_heads)),
        sequence_collectives=passes * (3 if team > 1 else 1),
    )


def sharded_norm_cost(norm: Norm, partition: Partition, local_tokens: int, needs_grad: bool) -> Cost:
    """Returns the cost of a norm on a column's slice. Across columns, several fp32 kernels each save their input."""
    needs_grad = needs_grad or norm.trains
    elements = local_tokens * partition.local_width(norm.dim, norm.groups)
    if partition.cols == 1:
        size = elements * partition.itemsize
        collectives = 0
    else:
        size = (3 if norm.centred else 2) * elements * 4
        collectives = 2 if needs_grad else 1
    return Cost(memory_traffic=5 * size, saved=size if needs_grad else 0, column_collectives=collectives)


def linear_cost(linear: SplitLinear, partition: Partition, local_tokens: int, needs_grad: bool) -> Cost:
    """Returns the cost of the matrix product alone. Here `needs_grad` is about the input, not the weight."""
    layout = linear.declarations["weight"].layout
    weight = linear.get_parameter("weight")
    elements = math.prod(layout.shape) // layout.stored_shape[1] * partition.local_width(layout.stored_shape[1])
    forward = 2 * local_tokens * elements
    gradients = [needs_grad, weight.requires_grad].count(True)  # each takes a product like the forward one
    is_upcast = weight.dtype.itemsize < partition.itemsize
    return Cost(forward, gradients * forward, scratch=elements * partition.itemsize if is_upcast else 0)


def _saves_input(linear: SplitLinear) -> bool:
    return linear.lora is not None or linear.get_parameter("weight").requires_grad

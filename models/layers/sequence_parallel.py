"""Attention over tokens that are spread over rows: they swap their tokens for heads, attend, and swap back.

This is DeepSpeed-Ulysses where every row can have a fair share of the heads. Otherwise the rows form teams. Each team
has all heads between its rows, asks with its own tokens' queries, and gets every token's keys and values.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..parallel import PartitionedLayer, SequenceShards, Swap

# From queries, keys and values [samples, heads, tokens, head width] and the part's number.
Core = Callable[[Tensor, Tensor, Tensor, int], Tensor]
_MOST_IMBALANCE = 1.25  # of the busiest row's heads, over the mean


def team_size(heads: int, rows: int) -> int:
    """Larger teams send less."""
    for size in range(min(heads, rows), 1, -1):
        if rows % size == 0 and math.ceil(heads / size) * size <= _MOST_IMBALANCE * heads:
            return size
    return 1


def swap_parts(layer: PartitionedLayer, key: Tensor, spread: SequenceShards) -> int:
    samples, heads, _, head_dim = key.shape
    swapped_bytes = 3 * samples * max(spread.counts) * heads * head_dim * key.element_size()
    return layer.overlap or layer.grid.transport.parts(swapped_bytes, torch.compiler.is_compiling())


def attend_across(
    query: Tensor, key: Tensor, value: Tensor, asking: SequenceShards, asked: SequenceShards, core: Core, parts: int
) -> Tensor:
    """Gives [samples, this row's queries, heads x head width]. One part of the heads travels while another attends."""
    axis, (samples, heads, own_queries, head_dim) = asked.axis, query.shape
    size = team_size(heads, axis.size)
    team, member = divmod(axis.index, size)
    parts = min(parts, heads // size)
    shares = [_balanced(count, parts) for count in _balanced(heads, size)]  # heads, by member and part
    cuts = [count for share in shares for count in share]
    # Tokens come first, so that what arrives is already joined along them.
    queries = query.permute(2, 0, 1, 3).split(cuts, dim=2)
    pairs = torch.stack([key.permute(2, 0, 1, 3), value.permute(2, 0, 1, 3)], dim=3).split(cuts, dim=2)
    in_team = [row // size == team for row in range(axis.size)]
    team_counts = [count if is_in else 0 for count, is_in in zip(asking.counts, in_team, strict=True)]

    arriving_pairs, arriving_queries = [], []
    for part, own_heads in enumerate(shares[member]):
        each = samples * own_heads * head_dim  # elements of one token
        for_rows = [row % size * parts + part for row in range(axis.size)]
        arriving_pairs.append(Swap.of(axis, [pairs[cut] for cut in for_rows], [2 * each * n for n in asked.counts]))
        if size > 1:
            pieces = [queries[cut] if is_in else queries[cut][:0] for cut, is_in in zip(for_rows, in_team, strict=True)]
            arriving_queries.append(Swap.of(axis, pieces, [each * count for count in team_counts]))

    def attend(part: int, flat_queries: Tensor) -> Tensor:
        shape = (samples, shares[member][part])
        pair = arriving_pairs[part].wait().view(sum(asked.counts), *shape, 2, head_dim).permute(1, 2, 0, 3, 4)
        keys, values = pair.unbind(3)
        return core(flat_queries.view(sum(team_counts), *shape, head_dim).permute(1, 2, 0, 3), keys, values, part)

    if size == 1:  # the queries stay. They are copied, since a view would keep this row's keys and values alive
        return torch.cat([attend(n, queries[n].contiguous()).transpose(1, 2) for n in range(parts)], dim=2).flatten(2)
    returning = [
        swap.reversed(attend(part, swap.wait()).permute(2, 0, 1, 3).flatten())
        for part, swap in enumerate(arriving_queries)
    ]
    arrived = [swap.wait().split(swap.received)[team * size :] for swap in returning]  # by part and member
    answers = [
        arrived[part][other].view(own_queries, samples, count, head_dim).transpose(0, 1)
        for other, share in enumerate(shares)
        for part, count in enumerate(share)
    ]
    return torch.cat(answers, dim=2).flatten(2)


def _balanced(total: int, parts: int) -> list[int]:
    return [(total + number) // parts for number in range(parts)]

"""Attention under sequence parallelism: rows exchange their tokens for heads by all-to-all, attend, and exchange back.

This is DeepSpeed-Ulysses where every row can have about as many heads as the others. Otherwise the rows form teams. A
team has all heads between its rows, attends with its own tokens' queries, and gets every token's keys and values.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..parallel import PartitionedLayer, PendingAllToAll, SequenceShards

# From queries, keys and values [samples, heads, tokens, head width], and the number of their part of the heads.
Kernel = Callable[[Tensor, Tensor, Tensor, int], Tensor]
_MAX_IMBALANCE = 1.25  # the busiest row's heads, over the mean


def first_token_slice(shards: SequenceShards | None) -> slice:
    """Returns the slice of this row's tokens that holds the sequence's first token. It is empty on the other rows."""
    return slice(0, 1 if shards is None or shards.axis.index == 0 else 0)


def team_size(heads: int, rows: int) -> int:
    """Returns the most rows that can share out the heads about evenly. Larger teams send less."""
    for size in range(min(heads, rows), 1, -1):
        if rows % size == 0 and math.ceil(heads / size) * size <= _MAX_IMBALANCE * heads:
            return size
    return 1


def count_head_parts(layer: PartitionedLayer, key: Tensor, shards: SequenceShards) -> int:
    """Returns into how many parts to cut the heads, so that one part is sent while another attends."""
    samples, heads, _, head_dim = key.shape
    sent_bytes = 3 * samples * max(shards.counts) * heads * head_dim * key.element_size()
    return layer.overlap or layer.grid.transport.parts(sent_bytes, torch.compiler.is_compiling())


def sequence_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_shards: SequenceShards,
    kv_shards: SequenceShards,
    kernel: Kernel,
    parts: int,
) -> Tensor:
    """Attends with this row's queries to the keys and values of all rows.

    Takes [samples, heads, this row's tokens, head width], and returns [samples, its queries, heads x head width].
    """
    axis = kv_shards.axis
    samples, heads, local_queries, head_dim = query.shape
    size = team_size(heads, axis.size)
    team, member = divmod(axis.index, size)
    in_team = [row // size == team for row in range(axis.size)]
    team_queries = [count if is_in else 0 for count, is_in in zip(q_shards.counts, in_team, strict=True)]

    # Cut the heads into a piece for each member of a team and each part.
    parts = min(parts, heads // size)
    head_counts = [_split_evenly(count, parts) for count in _split_evenly(heads, size)]  # by member and part
    piece_sizes = [count for of_member in head_counts for count in of_member]
    # Tokens come first, so that what arrives is already concatenated along them.
    q_pieces = query.permute(2, 0, 1, 3).split(piece_sizes, dim=2)
    kv_pieces = torch.stack([key.permute(2, 0, 1, 3), value.permute(2, 0, 1, 3)], dim=3).split(piece_sizes, dim=2)

    # Start the all-to-alls: keys and values go to every team, and queries to this row's own.
    kv_exchanges = []
    q_exchanges = []
    for part, local_heads in enumerate(head_counts[member]):
        per_token = samples * local_heads * head_dim
        piece_for_row = [row % size * parts + part for row in range(axis.size)]
        sent = [kv_pieces[piece] for piece in piece_for_row]
        kv_exchanges.append(PendingAllToAll.of(axis, sent, [2 * per_token * count for count in kv_shards.counts]))
        if size > 1:
            sent = [q_pieces[piece] if in_team[row] else q_pieces[piece][:0] for row, piece in enumerate(piece_for_row)]
            q_exchanges.append(PendingAllToAll.of(axis, sent, [per_token * count for count in team_queries]))

    def attend(part: int, flat_queries: Tensor) -> Tensor:
        shape = (samples, head_counts[member][part])
        kv = kv_exchanges[part].wait().view(sum(kv_shards.counts), *shape, 2, head_dim)
        keys, values = kv.permute(1, 2, 0, 3, 4).unbind(3)
        queries = flat_queries.view(sum(team_queries), *shape, head_dim).permute(1, 2, 0, 3)
        return kernel(queries, keys, values, part)

    if size == 1:  # the queries stay. They are copied, since a view would keep this row's keys and values alive
        outputs = [attend(part, q_pieces[part].contiguous()).transpose(1, 2) for part in range(parts)]
        return torch.cat(outputs, dim=2).flatten(2)

    # Attend, and send each output back to the row that its query came from.
    output_exchanges = [
        exchange.reversed(attend(part, exchange.wait()).permute(2, 0, 1, 3).flatten())
        for part, exchange in enumerate(q_exchanges)
    ]
    received = [exchange.wait().split(exchange.received)[team * size :] for exchange in output_exchanges]
    outputs = [
        received[part][sender].view(local_queries, samples, count, head_dim).transpose(0, 1)
        for sender, of_member in enumerate(head_counts)
        for part, count in enumerate(of_member)
    ]
    return torch.cat(outputs, dim=2).flatten(2)


def _split_evenly(total: int, parts: int) -> list[int]:
    return [(total + number) // parts for number in range(parts)]

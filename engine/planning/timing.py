"""The seconds of a step: the device's work, the traffic that this does not hide, and the host's work."""

import math
from dataclasses import dataclass, replace

from ...models.layers import team_size
from .traffic import Traffic
from .work import Work


@dataclass(frozen=True)
class _Device:
    operations_a_byte: float  # that it computes in the time in which it reads a byte
    latency: float  # seconds for a hop, of which a collective among n ranks takes log2(n)
    copy_rate: float  # bytes a second that it must itself push through a socket
    hiding_share: float  # of a step, behind which weights and gradients can travel
    never_hidden: float  # of their traffic, such as the first gather and the last reduction


_GPU = _Device(operations_a_byte=150, latency=10e-6, copy_rate=math.inf, hiding_share=0.8, never_hidden=0.1)
# Fitted to `python -m benchmarks.planner --tuning`, like the next number.
_CPU_RANK = _Device(operations_a_byte=7, latency=0.9e-3, copy_rate=625e6, hiding_share=0.9, never_hidden=0.6)
_HOST_BESIDE_PRODUCTS = 3.4  # how much longer a CPU rank takes for the host's work
# The host's seconds, from `python -m benchmarks.host`.
_FOR_A_BLOCK, _FOR_A_COMPILED_BLOCK, _FOR_A_COLLECTIVE, _FOR_A_SHARDED_PARAMETER = 1.6e-3, 1.0e-3, 1e-4, 2e-4
_TO_HOST, _IN_HOST = 25e9, 20e9  # bytes a second, for offload


@dataclass(frozen=True)
class _Link:
    """How a group's traffic travels."""

    seconds: float
    between_nodes: bool


def step_seconds(work: Work, traffic: Traffic) -> tuple[float, float]:
    """Of the step, and of the device's part in it. A GPU may have to wait for the host."""
    layout, device = work.layout, _GPU if work.hardware.is_gpu else _CPU_RANK
    columns = _ring(work, traffic.columns, layout.cols, 1)
    tokens = _all_to_all(work, traffic.tokens, layout.token_split, layout.cols)
    rows = _ring(work, traffic.rows, layout.rows, layout.cols)
    replicas = _ring(work, traffic.replicas, layout.replicas, layout.rows * layout.cols)

    computing = _computing(work, device) + traffic.total / device.copy_rate
    column_parts, token_parts = _parts(work)
    passes = _overlapped(_overlapped(computing, columns.seconds, column_parts), tokens.seconds, token_parts)
    hidable, waited_for = [rows, replicas], 0.0
    if not work.hardware.is_gpu and layout.replicas > 1:  # without streams, it waits for both reductions
        reducing = _ring(work, (layout.rows - 1) * work.reductions * work.gradient_bytes, layout.rows, layout.cols)
        hidable = [replace(rows, seconds=rows.seconds - reducing.seconds)]
        waited_for = reducing.seconds + replicas.seconds
    weights = sum(link.seconds for link in hidable)
    kinds = {link.between_nodes for link in hidable if link.seconds}
    on_same_links = sum(link.seconds for link in (columns, tokens) if link.between_nodes in kinds)
    exposed = (1 - device.hiding_share) * (passes - on_same_links)
    on_device = max(passes + device.never_hidden * weights, weights + on_same_links + exposed) + waited_for
    on_device += _hops(work) * device.latency + _offloading(work)

    host = _host(work, column_parts, token_parts)
    if work.hardware.is_gpu:
        return max(on_device, host), on_device
    return (on_device + host * _HOST_BESIDE_PRODUCTS * work.hardware.ranks_a_core,) * 2


def _computing(work: Work, device: _Device) -> float:
    cost, layout, hardware = work.cost, work.layout, work.hardware
    fused = 0.5 if work.cut.compiled else 1.0
    seconds = work.samples * (cost.forward + cost.backward + fused * cost.touched * device.operations_a_byte)
    # Where ranks share cores, those without samples leave theirs to the others.
    busy = work.config.train.batch_size / (work.samples * layout.shares)
    seconds *= max(busy, 1 / hardware.ranks_a_core)
    updated = 2 * (work.state_bytes - work.shards.stored) + 3 * work.gradient_bytes
    sharded = work.gathers * work.shards.sent + work.reductions * work.gradient_bytes
    copied = 2 * layout.rows * sharded if work.has_fsdp else 0
    return (seconds + (updated + copied) * device.operations_a_byte) / hardware.flops


def _overlapped(computing: float, sending: float, parts: int) -> float:
    """The shorter of the two is hidden, but for one part."""
    return max(computing, sending) + min(computing, sending) / parts


def _parts(work: Work) -> tuple[int, int]:
    """Of a branch's input across columns, and of the heads that are swapped for tokens."""
    spec, cut, overlap = work.spec, work.cut, work.config.parallel.overlap
    whole = work.micro_batch_size * cut.of_tokens(spec.tokens.count) * spec.embed_dim * cut.element
    across, swapped = (
        overlap if isinstance(overlap, int) else work.transport.parts(size, cut.compiled)
        for size in (whole, 3 * whole // cut.cols)
    )
    heads = cut.of_width(spec.num_heads)
    return across, min(swapped, heads // team_size(heads, cut.token_split))


def _ring(work: Work, size: float, ranks: int, stride: int) -> _Link:
    """Ranks that share a node also share the crossing to the next one, each through its own link."""
    hardware = work.hardware
    together = hardware.neighbours(ranks, stride, work.layout.processes)
    if together == ranks:
        return _Link(size / hardware.node_bandwidth, False)
    within = hardware.node_bandwidth if together > 1 else math.inf
    return _Link(size / min(within, together * hardware.bandwidth), True)


def _all_to_all(work: Work, size: float, ranks: int, stride: int) -> _Link:
    hardware = work.hardware
    together = hardware.neighbours(ranks, stride, work.layout.processes)
    leaving = (ranks - together) / max(ranks - 1, 1)
    return _Link(size * max(leaving / hardware.bandwidth, (1 - leaving) / hardware.node_bandwidth), together < ranks)


def _hops(work: Work) -> float:
    layout, cost = work.layout, work.cost
    a_pass = cost.column_calls * math.log2(layout.cols) + cost.token_calls * math.log2(layout.token_split)
    a_block = (work.gathers + work.reductions) * math.log2(layout.rows) + work.reductions * math.log2(layout.replicas)
    return layout.accumulation * a_pass + work.spec.depth * a_block


def _offloading(work: Work) -> float:
    if not work.config.parallel.offload:
        return 0
    moved = work.gathers * work.shards.stored + work.reductions * work.gradient_bytes
    return moved / _TO_HOST + 2 * (work.state_bytes + work.gradient_bytes) / _IN_HOST


def _host(work: Work, column_parts: int, token_parts: int) -> float:
    cost, a_block = work.cost, _FOR_A_COMPILED_BLOCK if work.cut.compiled else _FOR_A_BLOCK
    parts = column_parts if work.layout.cols > 1 else 1
    collectives = parts * (cost.column_calls + cost.token_calls * token_parts)
    a_pass = cost.blocks * parts * a_block + collectives * _FOR_A_COLLECTIVE
    sharding = work.reductions * work.shards.count * _FOR_A_SHARDED_PARAMETER if work.has_fsdp else 0
    return work.layout.accumulation * a_pass + sharding

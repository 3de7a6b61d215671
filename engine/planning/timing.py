"""The seconds of a step: the device's work, the traffic that this does not hide, and the host's work."""

import math
from dataclasses import dataclass, replace

from ...models.layers import team_size
from .traffic import Traffic
from .work import Work


@dataclass(frozen=True)
class _Device:
    operations_per_byte: float  # that it computes in the time in which it reads a byte
    latency: float  # seconds per hop, of which a collective among n ranks takes log2(n)
    copy_rate: float  # bytes per second that it must itself push through a socket
    hiding_share: float  # the share of a step behind which weights and gradients can travel
    never_hidden: float  # the share of their traffic that cannot, such as the first all-gather and the last reduction


@dataclass(frozen=True)
class _Host:
    """The seconds that the host takes to issue one of each."""

    block: float
    compiled_block: float
    collective: float
    sharded_parameter: float


_GPU = _Device(operations_per_byte=150, latency=10e-6, copy_rate=math.inf, hiding_share=0.8, never_hidden=0.1)
# Fitted to `python -m benchmarks.planner --tuning`, like the next line.
_CPU_RANK = _Device(operations_per_byte=7, latency=0.9e-3, copy_rate=625e6, hiding_share=0.9, never_hidden=0.6)
_CPU_RANK_HOST = _Host(block=5.44e-3, compiled_block=3.4e-3, collective=3.4e-4, sharded_parameter=6.8e-4)
# These three follow `python -m benchmarks.host`.
_GPU_HOST = _Host(block=2.7e-3, compiled_block=1.7e-3, collective=1.5e-4, sharded_parameter=1e-4)
_SECONDS_PER_CHECKPOINT = 8e-4
_SECONDS_PER_REPLAY = 2e-3
# Bytes per second, for offloading.
_DEVICE_TO_HOST_RATE = 25e9
_HOST_MEMORY_RATE = 20e9


@dataclass(frozen=True)
class _Transfer:
    """How long the traffic of a group of ranks takes, and on which links."""

    seconds: float
    between_nodes: bool


def step_seconds(work: Work, traffic: Traffic) -> tuple[float, float]:
    """Returns the seconds of a step, and those for which the device is busy. A GPU may have to wait for the host."""
    on_device = _device_seconds(work, traffic)
    on_host = _host_seconds(work)
    if work.hardware.is_gpu:
        return max(on_device, on_host), on_device
    seconds = on_device + on_host * work.hardware.ranks_per_core
    return seconds, seconds


def _device_seconds(work: Work, traffic: Traffic) -> float:
    layout = work.layout
    device = _GPU if work.hardware.is_gpu else _CPU_RANK
    columns = _ring(work, traffic.columns, layout.cols, stride=1)
    sequence = _all_to_all(work, traffic.sequence, layout.token_split, stride=layout.cols)
    rows = _ring(work, traffic.rows, layout.rows, stride=layout.cols)
    replicas = _ring(work, traffic.replicas, layout.replicas, stride=layout.rows * layout.cols)

    # The forward and backward passes, with the collectives on activations.
    column_parts, sequence_parts = _overlap_parts(work)
    passes = _compute_seconds(work, device) + traffic.total / device.copy_rate
    passes = _overlapped(passes, columns.seconds, column_parts)
    passes = _overlapped(passes, sequence.seconds, sequence_parts)

    # Weights and gradients travel behind the passes, except while activations use the same links.
    hidable = [rows, replicas]
    blocking = 0.0
    if not work.hardware.is_gpu and layout.replicas > 1:  # without streams, a rank waits for both reductions
        reduced_bytes = (layout.rows - 1) * work.gradient_reductions * work.gradient_bytes
        reduce_scatter = _ring(work, reduced_bytes, layout.rows, stride=layout.cols)
        hidable = [replace(rows, seconds=rows.seconds - reduce_scatter.seconds)]
        blocking = reduce_scatter.seconds + replicas.seconds
    weights = sum(transfer.seconds for transfer in hidable)
    links = {transfer.between_nodes for transfer in hidable if transfer.seconds}
    on_same_links = sum(transfer.seconds for transfer in (columns, sequence) if transfer.between_nodes in links)
    exposed = (1 - device.hiding_share) * (passes - on_same_links)
    seconds = max(passes + device.never_hidden * weights, weights + on_same_links + exposed) + blocking
    return seconds + (_hops(work) * device.latency + _offload_seconds(work))


def _compute_seconds(work: Work, device: _Device) -> float:
    """Returns the time of all kernels: the model's, the optimizer's, and FSDP's copies."""
    cost = work.cost
    unfused = 0.5 if work.partition.compiled else 1.0
    per_sample = cost.forward + cost.backward + unfused * cost.memory_traffic * device.operations_per_byte
    # Where ranks share cores, those without samples leave theirs to the others.
    busy_share = work.config.train.batch_size / (work.samples * work.layout.batch_shards)
    operations = work.samples * per_sample * max(busy_share, 1 / work.hardware.ranks_per_core)
    optimizer_bytes = 2 * (work.state_bytes - work.shards.stored_bytes) + 3 * work.gradient_bytes
    shard_bytes = work.weight_gathers * work.shards.gathered_bytes + work.gradient_reductions * work.gradient_bytes
    copied_bytes = 2 * work.layout.rows * shard_bytes if work.has_fsdp else 0
    if work.config.optimizer.name == "muon":  # its iterations take about 24 widths of operations for each weight
        operations += 24 * work.spec.embed_dim * work.shards.trainable_elements / work.layout.replicas
    return (operations + (optimizer_bytes + copied_bytes) * device.operations_per_byte) / work.hardware.flops


def _overlapped(computing: float, sending: float, parts: int) -> float:
    """Returns the time for both. The shorter of the two is hidden, but for one part."""
    return max(computing, sending) + min(computing, sending) / parts


def _overlap_parts(work: Work) -> tuple[int, int]:
    """Returns the number of parts of a branch's input, and of the heads in sequence parallelism."""
    partition = work.partition
    overlap = work.config.parallel.overlap

    def parts(size: int) -> int:
        return overlap if isinstance(overlap, int) else work.transport.parts(size, partition.compiled)

    tokens = work.micro_batch_size * partition.local_tokens(work.spec.tokens.count)
    gathered_bytes = tokens * work.spec.embed_dim * partition.itemsize
    qkv_bytes = 3 * gathered_bytes // partition.cols
    heads = partition.local_width(work.spec.num_heads)
    return parts(gathered_bytes), min(parts(qkv_bytes), heads // team_size(heads, partition.token_split))


def _ring(work: Work, size: float, ranks: int, stride: int) -> _Transfer:
    """Times a ring collective. Ranks that share a node also share the crossing to the next, each by its own link."""
    hardware = work.hardware
    on_one_node = hardware.neighbours(ranks, stride, work.layout.processes)
    if on_one_node == ranks:
        return _Transfer(size / hardware.node_bandwidth, between_nodes=False)
    within_node = hardware.node_bandwidth if on_one_node > 1 else math.inf
    return _Transfer(size / min(within_node, on_one_node * hardware.bandwidth), between_nodes=True)


def _all_to_all(work: Work, size: float, ranks: int, stride: int) -> _Transfer:
    hardware = work.hardware
    on_one_node = hardware.neighbours(ranks, stride, work.layout.processes)
    leaving_share = (ranks - on_one_node) / max(ranks - 1, 1)
    seconds_per_byte = max(leaving_share / hardware.bandwidth, (1 - leaving_share) / hardware.node_bandwidth)
    return _Transfer(size * seconds_per_byte, between_nodes=on_one_node < ranks)


def _hops(work: Work) -> float:
    """Returns how many latencies the collectives of a step add up to."""
    layout = work.layout
    per_micro_batch = work.cost.column_collectives * math.log2(layout.cols)
    per_micro_batch += work.cost.sequence_collectives * math.log2(layout.token_split)
    per_block = (work.weight_gathers + work.gradient_reductions) * math.log2(layout.rows)
    per_block += work.gradient_reductions * math.log2(layout.replicas)
    return layout.accumulation * per_micro_batch + work.spec.depth * per_block


def _offload_seconds(work: Work) -> float:
    if not work.config.parallel.offload:
        return 0
    moved = work.weight_gathers * work.shards.stored_bytes + work.gradient_reductions * work.gradient_bytes
    return moved / _DEVICE_TO_HOST_RATE + 2 * (work.state_bytes + work.gradient_bytes) / _HOST_MEMORY_RATE


def _host_seconds(work: Work) -> float:
    """Returns the time that the host takes to issue a step."""
    if work.config.train.cuda_graph:
        return _SECONDS_PER_REPLAY
    host = _GPU_HOST if work.hardware.is_gpu else _CPU_RANK_HOST
    cost = work.cost
    column_parts, sequence_parts = _overlap_parts(work)
    parts = column_parts if work.layout.cols > 1 else 1
    per_block = host.compiled_block if work.partition.compiled else host.block
    collectives = parts * (cost.column_collectives + cost.sequence_collectives * sequence_parts)
    per_micro_batch = cost.block_calls * parts * per_block + collectives * host.collective
    if not work.partition.compiled:
        per_micro_batch += cost.selective_calls * parts * _SECONDS_PER_CHECKPOINT
    seconds = work.layout.accumulation * per_micro_batch
    if work.has_fsdp:
        seconds += work.gradient_reductions * work.shards.tensors * host.sharded_parameter
    return seconds

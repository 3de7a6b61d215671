"""The most memory that a rank takes during a run: on a CPU its tensors, and on a GPU what the allocator reserves."""

import math

from .work import Work

# Copies of an FSDP group's unsharded gradients: as the backward pass leaves them, packed for sending, and as the other
# rows' arrive.
_GRADIENT_COPIES = {"fast": 3, "saving": 2}
# Drop-path keeps more samples in some steps. About one in 30,000 exceeds the mean by so many standard deviations.
_DEVIATIONS = 4
# These two are fitted to `python -m benchmarks.gpu_memory`.
_WORKSPACES = 0.05e9  # cuBLAS's, and pages that are mapped and not full
_FRAGMENTATION = 0.02  # gaps between tensors, as a share of their bytes


def device_bytes(work: Work) -> float:
    """Returns the peak on the device: as the samples arrive, at either end of the backward pass, or in the update."""
    layout = work.layout
    cost = work.cost
    offloads = work.config.parallel.offload
    gradients = 0 if offloads else work.gradient_bytes
    # On a GPU, FSDP2 reduces and gathers on streams of its own, and no stream reuses another's memory.
    on_other_streams = 0.0
    if work.hardware.is_gpu and work.has_fsdp:
        on_other_streams = gradients + _all_gather_buffers(work)
        gradients = 0
    if layout.accumulation == 1:
        accumulated = 0
    elif layout.saves_memory:
        accumulated = gradients
    else:  # the fast mode adds up a column's unsharded gradients before it reduces them
        accumulated = layout.rows * work.gradient_bytes

    saved = cost.saved + _DEVIATIONS * math.sqrt(cost.saved_variance)
    activations = work.micro_batch_size * (saved + cost.temporary) + cost.scratch
    backward_start = activations + _gathered_weights(work) + accumulated + _group_gradients(work)
    late_activations = work.micro_batch_size * max(cost.temporary, cost.late_temporary)
    backward_end = max(gradients, accumulated) + late_activations + _gradients_in_flight(work)
    if layout.saves_memory:
        backward_end += _gathered_weights(work)
    update = gradients + _muon_buffers(work)
    persistent = (0 if offloads else work.state_bytes) + work.samples * work.input_bytes
    tensors = (
        persistent
        + on_other_streams
        + _beside_a_graph(work)
        + max(backward_start, backward_end, update, _sample_buffers(work))
    )
    return tensors * (1 + _FRAGMENTATION) + _WORKSPACES if work.hardware.is_gpu else tensors


def host_bytes(work: Work) -> float:
    """Returns what offloading keeps in host memory."""
    return work.state_bytes + work.gradient_bytes if work.config.parallel.offload else 0


def _beside_a_graph(work: Work) -> float:
    """Returns the bytes that cannot reuse a CUDA graph's pool: its copy of the batch, the next batch and validation."""
    if not work.config.train.cuda_graph:
        return 0
    validation = work.micro_batch_size * work.cost.temporary + _gathered_weights(work)
    return work.samples * (2 * work.input_bytes + work.decoded_bytes) + validation


def _muon_buffers(work: Work) -> float:
    """Returns the bytes of Muon's updates: in fp32, as they are sent, and as they arrive on either trip."""
    if work.config.optimizer.name != "muon":
        return 0
    copies = 1 if work.layout.processes == 1 else 3
    return work.gradient_bytes * (1 + copies * work.partition.itemsize / 4)


def _sample_buffers(work: Work) -> float:
    """Returns the bytes for all-gathering decoded samples: every column's padded share, and this rank's own."""
    cols = work.layout.cols
    return (cols + 1) * math.ceil(work.samples / cols) * work.decoded_bytes if cols > 1 else 0


def _gathered_weights(work: Work) -> float:
    """Returns the bytes of weights that are all-gathered along the rows, or cast for computing."""
    if not work.has_fsdp:
        return work.shards.cast_bytes
    if work.layout.saves_memory:  # the FSDP group that computes, and the next one as it arrives
        return 2 * work.layout.rows * work.shards.largest_layer_bytes
    return work.layout.rows * work.shards.gathered_bytes


def _all_gather_buffers(work: Work) -> float:
    """Returns the bytes of two buffers: an FSDP group's weights are copied out of one while the next group's arrive."""
    if work.layout.rows == 1:
        return 0
    return 2 * work.layout.rows * _blocks_per_group(work) * work.shards.largest_layer_bytes


def _group_gradients(work: Work) -> float:
    """Returns the bytes of one FSDP group's unsharded gradients."""
    if not work.has_fsdp:
        return 0
    return work.layout.rows * _blocks_per_group(work) * work.shards.largest_gradient_bytes


def _gradients_in_flight(work: Work) -> float:
    copies = _GRADIENT_COPIES[work.layout.mode] if work.layout.rows > 1 else 2
    return _group_gradients(work) * copies


def _blocks_per_group(work: Work) -> int:
    if work.layout.saves_memory:
        return 1
    elements = work.layout.rows * work.shards.largest_layer_bytes // work.partition.itemsize
    return work.transport.blocks_per_group(elements, work.spec.depth)

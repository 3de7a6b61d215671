"""The most memory that a rank takes during a run: on a CPU its tensors, and on a GPU what the allocator reserves."""

import math

from .work import Work

# Of a unit's whole gradients: as the backward pass leaves them, packed for sending, and as the other rows' arrive.
_COPIES_UNDER_WAY = {"fast": 3, "saving": 2}
# Drop-path keeps more samples in some steps. About one in 30,000 exceeds the mean by so many standard deviations.
_DEVIATIONS = 4
# These two are fitted to `python -m benchmarks.gpu_memory`.
_WORKSPACES = 0.05e9  # cuBLAS's, and pages that are mapped and not full
_GAPS = 0.02  # between tensors, as a share of their bytes


def device_bytes(work: Work) -> float:
    """The peak comes as the samples arrive, as the backward pass starts, or as it ends."""
    layout, cost, on_device = work.layout, work.cost, not work.config.parallel.offload
    gradients = work.gradient_bytes if on_device else 0
    # On a GPU, FSDP2 reduces and gathers on streams of its own, and no stream reuses another's memory.
    on_other_streams = 0.0
    if work.hardware.is_gpu and work.has_fsdp:
        on_other_streams = gradients + _gather_buffers(work)
        gradients = 0
    if layout.accumulation == 1:
        earlier_gradients = 0
    else:  # the fast mode adds up a column's whole gradients before it reduces them
        earlier_gradients = gradients if layout.saving else layout.rows * work.gradient_bytes

    kept = cost.kept + _DEVIATIONS * math.sqrt(cost.kept_variance)
    activations = work.micro_batch_size * (kept + cost.working) + cost.scratch
    at_start = activations + _gathered(work) + earlier_gradients + _of_one_unit(work)
    at_end = max(gradients, earlier_gradients) + work.micro_batch_size * cost.working + _under_way(work)
    if layout.saving:
        at_end += _gathered(work)
    held = (work.state_bytes if on_device else 0) + work.samples * work.input_bytes
    tensors = held + on_other_streams + max(at_start, at_end, _samples_arriving(work))
    return tensors * (1 + _GAPS) + _WORKSPACES if work.hardware.is_gpu else tensors


def host_bytes(work: Work) -> float:
    return work.state_bytes + work.gradient_bytes if work.config.parallel.offload else 0


def _samples_arriving(work: Work) -> float:
    """Each column's part, padded to the longest, and this rank's own."""
    cols = work.layout.cols
    return (cols + 1) * math.ceil(work.samples / cols) * work.decoded_bytes if cols > 1 else 0


def _gathered(work: Work) -> float:
    """Weights that are whole along the rows, or cast for computing."""
    if not work.has_fsdp:
        return work.shards.cast
    if work.layout.saving:  # the unit at work, and the next one as it arrives
        return 2 * work.layout.rows * work.shards.largest_layer
    return work.layout.rows * work.shards.sent


def _gather_buffers(work: Work) -> float:
    """One unit's weights are copied out of one while the next unit's arrive in another."""
    if work.layout.rows == 1:
        return 0
    return 2 * work.layout.rows * _blocks_per_unit(work) * work.shards.largest_layer


def _of_one_unit(work: Work) -> float:
    """Its whole gradients."""
    return work.layout.rows * _blocks_per_unit(work) * work.shards.largest_gradient if work.has_fsdp else 0


def _blocks_per_unit(work: Work) -> int:
    if work.layout.saving:
        return 1
    elements = work.layout.rows * work.shards.largest_layer // work.cut.element
    return work.transport.blocks_per_group(elements, work.spec.depth)


def _under_way(work: Work) -> float:
    return _of_one_unit(work) * (_COPIES_UNDER_WAY[work.layout.mode] if work.layout.rows > 1 else 2)

"""The most bytes of tensors that a rank holds during a step."""

import math

from .work import Work

# Of a unit's whole gradients: as the backward pass leaves them, packed for sending, and as the other rows' arrive.
_COPIES_UNDER_WAY = {"fast": 3, "saving": 2}


def device_bytes(work: Work) -> float:
    """The peak comes as the samples arrive, as the backward pass starts, or as it ends."""
    layout, cost, on_device = work.layout, work.cost, not work.config.parallel.offload
    gradients = work.gradient_bytes if on_device else 0
    if layout.accumulation == 1:
        earlier_gradients = 0
    else:  # the fast mode adds up a column's whole gradients before it reduces them
        earlier_gradients = gradients if layout.saving else layout.rows * work.gradient_bytes

    activations = work.samples_a_pass * (cost.kept + cost.working) + cost.scratch
    at_start = activations + _gathered(work) + earlier_gradients + _of_one_unit(work)
    at_end = max(gradients, earlier_gradients) + work.samples_a_pass * cost.working + _under_way(work)
    if layout.saving:
        at_end += _gathered(work)
    held = (work.state_bytes if on_device else 0) + work.samples * work.input_bytes
    return held + max(at_start, at_end, _samples_arriving(work))


def host_bytes(work: Work) -> float:
    return work.state_bytes + work.gradient_bytes if work.config.parallel.offload else 0


def _samples_arriving(work: Work) -> float:
    """Each column's part, padded to the longest, and this rank's own."""
    cols = work.layout.cols
    return (cols + 1) * math.ceil(work.samples / cols) * work.decoded_bytes if cols > 1 else 0


def _gathered(work: Work) -> float:
    """Weights that are whole along the rows, or cast for computing."""
    if not work.has_fsdp:
        return work.shards.sent if work.cut.element == 2 else 0
    if work.layout.saving:  # the unit at work, and the next one as it arrives
        return 2 * work.layout.rows * work.shards.largest_layer
    return work.layout.rows * work.shards.sent


def _of_one_unit(work: Work) -> float:
    """Its whole gradients."""
    if not work.has_fsdp:
        return 0
    rows, blocks = work.layout.rows, 1
    if not work.layout.saving:
        blocks = work.transport.blocks_a_unit(rows * work.shards.largest_layer // work.cut.element, work.spec.depth)
    return rows * blocks * work.shards.largest_gradient


def _under_way(work: Work) -> float:
    return _of_one_unit(work) * (_COPIES_UNDER_WAY[work.layout.mode] if work.layout.rows > 1 else 2)

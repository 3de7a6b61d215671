"""The grid, its collectives, FSDP over its rows, and random numbers that do not depend on it."""

from ..layer_settings import MAX_OVERLAP
from .collectives import Axis, PendingAllToAll, PendingCollective
from .cpu import DirectTransport
from .fixed_inputs import FixedInputs, to_device
from .fsdp import PRECISIONS, FsdpGroup, ShardOptions, fsdp_group_of
from .grid import Grid
from .layout import Declaration, Init, Layout, Use, pack_nibbles, unpack_nibbles
from .mesh import NeedsWholeBatch, check_token_split, divisors, grid_name, grids_for, replica_count, squarest
from .parameters import (
    adopt_first_ranks_buffers,
    fsdp_groups,
    global_norm,
    grid_of,
    initialise,
    matching,
    named_by,
    own_squares,
    saved_buffers,
    slots,
    spared_from_decay,
    sum_over_ranks,
    weights_held,
)
from .partitioned import PartitionedLayer, compute_dtype, outputs_in_order, run_in_order
from .randomness import IN_GRAPH, RngKey, generator_for, host_generators_restored, reseed_host, seed_for, torch_seeded
from .sequence_parallel import SequenceShards
from .slot import Slot
from .torch_internals import local
from .transport import Transport
from .whole_tensors import WholeTensors
from .world import World, lost_contact, process_count

__all__ = [
    "IN_GRAPH",
    "MAX_OVERLAP",
    "PRECISIONS",
    "Axis",
    "Declaration",
    "DirectTransport",
    "FixedInputs",
    "FsdpGroup",
    "Grid",
    "Init",
    "Layout",
    "NeedsWholeBatch",
    "PartitionedLayer",
    "PendingAllToAll",
    "PendingCollective",
    "RngKey",
    "SequenceShards",
    "ShardOptions",
    "Slot",
    "Transport",
    "Use",
    "WholeTensors",
    "World",
    "adopt_first_ranks_buffers",
    "check_token_split",
    "compute_dtype",
    "divisors",
    "fsdp_group_of",
    "fsdp_groups",
    "generator_for",
    "global_norm",
    "grid_name",
    "grid_of",
    "grids_for",
    "host_generators_restored",
    "initialise",
    "local",
    "lost_contact",
    "matching",
    "named_by",
    "outputs_in_order",
    "own_squares",
    "pack_nibbles",
    "process_count",
    "replica_count",
    "reseed_host",
    "run_in_order",
    "saved_buffers",
    "seed_for",
    "slots",
    "spared_from_decay",
    "squarest",
    "sum_over_ranks",
    "to_device",
    "torch_seeded",
    "unpack_nibbles",
    "weights_held",
]

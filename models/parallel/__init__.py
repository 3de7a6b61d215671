"""The grid, every collective, and random numbers."""

from .allocation import initialise
from .collectives import Arriving, Axis
from .cpu import DirectTransport
from .fsdp import FsdpGroup
from .grid import Grid
from .layout import Declaration, Init, Layout, Use, pack_nibbles, unpack_nibbles
from .mesh import NeedsWholeBatch, check_token_split, divisors, grid_name, grids_for, replica_count, squarest
from .options import MOST_OVERLAP, PRECISIONS
from .parameters import (
    adopt_first_ranks_buffers,
    fsdp_groups,
    grid_of,
    is_named,
    matching,
    named_by,
    saved_buffers,
    slots,
    spared_from_decay,
    weights_held,
)
from .partitioned import PartitionedLayer, compute_dtype, outputs_in_order, run_in_order
from .randomness import IN_GRAPH, RngKey, generator_for, host_generators_restored, reseed_host, torch_seeded
from .sequence_parallel import SequenceShards, Swap, overlap
from .slot import Slot
from .torch_internals import local
from .totals import global_norm, own_squares, sum_over_ranks
from .transport import Transport
from .world import World, lost_contact, process_count

__all__ = [
    "IN_GRAPH",
    "MOST_OVERLAP",
    "PRECISIONS",
    "Arriving",
    "Axis",
    "Declaration",
    "DirectTransport",
    "FsdpGroup",
    "Grid",
    "Init",
    "Layout",
    "NeedsWholeBatch",
    "PartitionedLayer",
    "RngKey",
    "SequenceShards",
    "Slot",
    "Swap",
    "Transport",
    "Use",
    "World",
    "adopt_first_ranks_buffers",
    "check_token_split",
    "compute_dtype",
    "divisors",
    "fsdp_groups",
    "generator_for",
    "global_norm",
    "grid_name",
    "grid_of",
    "grids_for",
    "host_generators_restored",
    "initialise",
    "is_named",
    "local",
    "lost_contact",
    "matching",
    "named_by",
    "outputs_in_order",
    "overlap",
    "own_squares",
    "pack_nibbles",
    "process_count",
    "replica_count",
    "reseed_host",
    "run_in_order",
    "saved_buffers",
    "slots",
    "spared_from_decay",
    "squarest",
    "sum_over_ranks",
    "torch_seeded",
    "unpack_nibbles",
    "weights_held",
]

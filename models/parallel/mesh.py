"""The arrangement of ranks as replicas x rows x cols.

Columns are tensor-parallel ranks, rows are FSDP's, and replicas are data-parallel copies of the whole grid.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..errors import InputError
from .collectives import Axis
from .cpu import DirectTransport, NativeOnGloo, network_identity
from .fixed_inputs import FixedInputs
from .loop_checks import MeanLossCheck, OptimizerCheck, PeerExchange
from .randomness import RngKey, torch_seeded
from .transport import Transport
from .world import World, process_count, subgroup


class NeedsWholeBatch(BaseException):
    """Code that couples samples was given one of several micro-batches. A user's `except Exception` lets it pass."""


class Mesh:
    """A rank's axes and process groups, and the micro-batch that is running. `Grid` adds the methods for users."""

    def __init__(self, rows: int, cols: int, device: str, timeout: float, transport: str, token_split: int) -> None:
        check_token_split(rows, cols, token_split)
        self.rows = rows
        self.cols = cols
        self.token_split = token_split
        self.replicas = replica_count(rows, cols, 1 if device == "meta" else process_count())
        self.world = World(device, timeout)
        self.device: torch.device = self.world.device
        self.rank: int = self.world.rank
        self.transport = self._choose_transport(transport)

        self.column_axis = self._axis("cols", cols, self.rank % cols)
        self.row_axis = self._axis("rows", rows, self.rank // cols % rows)
        self.token_axis = self._token_axis()
        # The ranks of this axis have different samples. It has no process group: see `Grid.gather`.
        self.batch_axis = Axis(self.replicas * rows // token_split, self.rank // self.ranks_per_batch_shard)
        self.replica_axis = Axis()
        if self.replicas > 1:
            self.replica_axis = self._axis("replicas", self.replicas, self.rank // (rows * cols))

        # The running micro-batch, which `at` sets.
        self.rng_key: RngKey | None = None
        self.shares: Sequence[int] | None = None
        self.micro_batches_begun = 0
        self.is_batch_incomplete = False
        # While a step is prepared for a CUDA graph, or captured: where its layers find what the host draws.
        self.fixed_inputs: FixedInputs | None = None

        self.mean_loss_check: MeanLossCheck | None = None
        self.optimizer_check: OptimizerCheck | None = None
        if self.batch_axis.size > 1 and self.world.has_peers:
            exchange = PeerExchange(self.rank, self.world.timeout)
            self.mean_loss_check = MeanLossCheck(exchange, self.ranks_per_batch_shard)
            peer = (self.rank + self.ranks_per_batch_shard) % self.world.size
            self.optimizer_check = OptimizerCheck(exchange, peer, str(self))

    @property
    def ranks_per_batch_shard(self) -> int:
        """How many neighbouring ranks work on the same samples, and compute the same outputs and losses."""
        return self.token_split * self.cols

    @property
    def is_shard_leader(self) -> bool:
        """Whether this is the first rank of those with the same samples, or a rank whose peers are simulated."""
        return self.rank % self.ranks_per_batch_shard == 0 or self.world.is_simulated

    @property
    def averages_gradients(self) -> bool:
        return self.replicas * self.rows > 1

    def shares_of(self, total: int) -> list[int]:
        """Returns how many of `total` samples each rank of `batch_axis` gets."""
        return [len(self.batch_axis.span(total, index)) for index in range(self.batch_axis.size)]

    @contextmanager
    def at(self, rng_key: RngKey, seed: int, shares: Sequence[int] | None = None) -> Iterator[None]:
        """Tells all layers which micro-batch runs within, and seeds torch's generator for ordinary code.

        Columns repeat that code's work, so they must draw alike. `shares` has the number of samples that each rank of
        `batch_axis` has in this micro-batch.
        """
        self.rng_key = rng_key
        self.shares = shares
        self.micro_batches_begun += 1
        seeded = torch_seeded(self.device, seed, "ordinary code", rng_key.step, rng_key.first_sample)
        try:
            with seeded if self.fixed_inputs is None else nullcontext():  # CUDA refuses a new seed in a capture
                yield
        finally:
            self.rng_key = None
            self.shares = None

    @contextmanager
    def batch_incomplete(self) -> Iterator[None]:
        """Makes collectives over the batch raise `NeedsWholeBatch` within, as they would see one micro-batch only."""
        self.is_batch_incomplete = True
        try:
            yield
        finally:
            self.is_batch_incomplete = False

    def require_whole_batch(self) -> None:
        if self.is_batch_incomplete:
            raise NeedsWholeBatch

    @cached_property
    def mesh(self) -> DeviceMesh:
        ranks = torch.arange(self.world.size).view(self.replicas, self.rows, self.cols)
        names = ["replicas", "rows", "cols"]
        if self.replicas == 1:
            ranks = ranks[0]
            names = names[1:]
        groups = [self._group_along(name, ranks, dim) for dim, name in enumerate(names)]
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=tuple(names))

    def _group_along(self, name: str, ranks: torch.Tensor, dim: int) -> dist.ProcessGroup:
        if ranks.shape[dim] == self.world.size:
            return self.world.whole_group()
        return subgroup(name, ranks.movedim(dim, -1).flatten(0, -2).tolist(), self.world.timeout)

    def _choose_transport(self, name: str) -> Transport:
        if transport_name(name, self.device.type) == "native":
            return NativeOnGloo() if self.device.type == "cpu" else Transport()
        return DirectTransport(self.world.collect(network_identity()), self.ranks_per_batch_shard)

    def _axis(self, name: str, size: int, index: int) -> Axis:
        if self.world.size == 1:
            return Axis()
        return Axis(size, index, self.transport.group_name(self.mesh.get_group(name)))

    def _token_axis(self) -> Axis:
        """Returns the axis of sequence parallelism."""
        if self.token_split == 1:
            return Axis()
        # It has a process group of its own even if it spans all rows, so that activations never queue behind weights.
        ranks = torch.arange(self.world.size).view(-1, self.token_split, self.cols).mT.flatten(0, 1)
        group = subgroup("tokens", ranks.tolist(), self.world.timeout)
        return Axis(self.token_split, self.rank // self.cols % self.token_split, self.transport.group_name(group))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __str__(self) -> str:
        return grid_name(self.replicas, self.rows, self.cols, self.token_split)


def transport_name(name: str, device_type: str) -> str:
    if name not in ("auto", "native", "direct"):
        raise InputError(f"transport must be auto, native or direct, not '{name}'")
    if name == "direct" and device_type == "cuda":
        raise InputError("the direct transport is for CPU ranks. On GPUs, choose auto or native.")
    if name == "auto":
        return "direct" if device_type == "cpu" else "native"
    return name


def grid_name(replicas: int, rows: int, cols: int, token_split: int = 1) -> str:
    name = f"{rows}x{cols}"
    if replicas > 1:
        name = f"{replicas} replicas of {name}"
    if token_split > 1:
        name = f"{name}, tokens split {token_split}"
    return name


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def check_token_split(rows: int, cols: int, token_split: int) -> None:
    if type(token_split) is not int:
        raise InputError(f"token_split must be a whole number, not {token_split!r}")
    if rows >= 1 and token_split not in divisors(rows):
        raise InputError(
            f"token_split must divide the rows, and {token_split} does not divide those of {rows}x{cols}. "
            f"Choose from: {', '.join(map(str, divisors(rows)))}, or take a grid with more rows."
        )


def replica_count(rows: int, cols: int, processes: int) -> int:
    if rows < 1 or cols < 1:
        raise InputError(f"a grid needs at least one row and one column, not {rows}x{cols}")
    if processes % (rows * cols):
        raise InputError(
            f"a {rows}x{cols} grid needs {rows * cols} processes or a multiple of that, and this job has {processes}. "
            f"Start it with --nproc-per-node {rows * cols}, or choose another grid."
        )
    return processes // (rows * cols)


def grids_for(processes: int) -> list[tuple[int, int]]:
    """Returns every (rows, cols) that fits `processes`. The remaining factor is the number of replicas."""
    return [(rows, cols) for cols in divisors(processes) for rows in divisors(processes // cols)]


def squarest(
    processes: int, heads: int | None = None, per_node: int | None = None, token_split: int = 1
) -> tuple[int, int]:
    """Returns the grid of all processes that is nearest to a square, with no more columns than rows.

    Its columns neither outnumber the `heads` nor straddle nodes, and `token_split` divides its rows if it can.
    """
    widths = [
        cols
        for cols in divisors(math.gcd(processes, per_node or processes))
        if cols * cols <= processes and cols <= (heads or cols) and processes // cols % token_split == 0
    ]
    cols = max(widths, default=1)
    return processes // cols, cols

"""The replicas x rows x cols arrangement of ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..errors import InputError
from .axis import Axis
from .cpu import DirectTransport, network_identity
from .randomness import Place, torch_seeded
from .transport import Transport
from .world import World, process_count


class Mesh:
    """A rank's place among the others and its ways to reach them: a `Grid`, less what it does with modules."""

    def __init__(self, rows: int, cols: int, device: str, timeout: float, transport: str) -> None:
        self.rows, self.cols = rows, cols
        self.replicas = replica_count(rows, cols, 1 if device == "meta" else process_count())
        self.world = World(device, timeout)
        self.device: torch.device = self.world.device
        self.rank: int = self.world.rank
        self.transport = self._choose_transport(transport)
        self.column_axis = self._axis("cols", cols, self.rank % cols)
        self.row_axis = self._axis("rows", rows, self.rank // cols % rows)
        self.batch_axis = Axis(self.replicas * rows, self.rank // cols)
        self.replica_axis = Axis()
        if self.replicas > 1:
            self.replica_axis = self._axis("replicas", self.replicas, self.rank // (rows * cols))
        self.place: Place | None = None

    @contextmanager
    def at(self, place: Place, seed: int) -> Iterator[None]:
        """Tells all layers where the passes within stand in the run, and seeds the draws of ordinary torch code.

        Columns repeat that code's work, so they must draw alike.
        """
        self.place = place
        try:
            with torch_seeded(self.device, seed, "ordinary code", *place):
                yield
        finally:
            self.place = None

    @cached_property
    def mesh(self) -> DeviceMesh:
        self.world.connect()
        sizes = {"replicas": self.replicas} if self.replicas > 1 else {}
        sizes |= {"rows": self.rows, "cols": self.cols}
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():
            self.world.limit_waiting(group)
        return mesh

    def _choose_transport(self, name: str) -> Transport:
        if transport_name(name, self.device.type) == "native":
            return Transport()
        return DirectTransport(self.world.collect(network_identity()), self.cols)

    def _axis(self, name: str, size: int, index: int) -> Axis:
        if self.world.size == 1:
            return Axis()
        return Axis(size, index, self.transport.group_name(self.mesh.get_group(name)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __str__(self) -> str:
        return grid_name(self.replicas, self.rows, self.cols)


def transport_name(name: str, device_type: str) -> str:
    if name not in ("auto", "native", "direct"):
        raise InputError(f"transport must be auto, native or direct, not '{name}'")
    if name == "direct" and device_type == "cuda":
        raise InputError("the direct transport is for CPU ranks. On GPUs, choose auto or native.")
    if name == "auto":
        return "direct" if device_type == "cpu" else "native"
    return name


def grid_name(replicas: int, rows: int, cols: int) -> str:
    return f"{rows}x{cols}" if replicas == 1 else f"{replicas} replicas of {rows}x{cols}"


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
    """Every rows x cols that fits, the rest of the processes being replicas."""
    divisors = [size for size in range(1, processes + 1) if processes % size == 0]
    return [(rows, cols) for cols in divisors for rows in divisors if processes % (rows * cols) == 0]


def squarest(processes: int) -> tuple[int, int]:
    """The grid that uses all processes and is nearest to a square, with no more columns than rows."""
    return min(((rows, cols) for rows, cols in grids_for(processes) if rows * cols == processes), key=sum)

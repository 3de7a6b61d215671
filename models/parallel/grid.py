"""The replicas x rows x cols arrangement of ranks."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..errors import InputError
from .axis import Axis
from .sharding import ShardOptions, shard
from .world import DEFAULT_TIMEOUT, World, process_count

M = TypeVar("M", bound=nn.Module)


class Grid:
    """Rows split the batch, columns split the hidden width, and each weight matrix is cut both ways.

    Processes beyond rows x cols form data-parallel replicas. `Grid()` without a launcher is one plain process.
    `device` is "auto", "cpu" or "cuda"; "meta" gives a one-process grid whose models have shapes and no values.
    A rank that waits longer than `timeout` seconds for a peer raises an error.
    """

    def __init__(self, rows: int = 1, cols: int = 1, *, device: str = "auto", timeout: float = DEFAULT_TIMEOUT) -> None:
        self.rows, self.cols = rows, cols
        self.replicas = replica_count(rows, cols, 1 if device == "meta" else process_count())
        self.world = World(device, timeout)
        self.device: torch.device = self.world.device
        self.rank: int = self.world.rank
        self.column_axis = self._axis("cols", cols, self.rank % cols)
        self.row_axis = self._axis("rows", rows, self.rank // cols % rows)
        self.batch_axis = Axis(self.replicas * rows, self.rank // cols)

    def split(self, batch: Tensor) -> Tensor:
        """This row's samples of a global batch, on this rank's device."""
        return self.batch_axis.part(batch, dim=0).to(self.device, non_blocking=self.device.type == "cuda")

    def shard(
        self,
        module: M,
        *,
        seed: int = 0,
        dtype: torch.dtype = torch.float32,
        precision: str = "fp32",
        memory: str = "fast",
        offload: bool = False,
        bf16_weights: Sequence[str] = (),
    ) -> M:
        """Spreads `module` over the grid, in place, and gives its partitioned layers their initial weights.

        Parts that are already spread are left as they are. Ordinary torch modules keep rank 0's weights; they are
        split by rows and repeated in every column. The options are those of `create_model`.
        """
        shard(self, module, ShardOptions(seed, dtype, precision, memory, offload, tuple(bf16_weights)))
        return module

    @cached_property
    def mesh(self) -> DeviceMesh:
        self.world.connect()
        sizes = {"replicas": self.replicas} if self.replicas > 1 else {}
        sizes |= {"rows": self.rows, "cols": self.cols}
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():
            group.set_timeout(self.world.timeout)
        return mesh

    def _axis(self, name: str, size: int, index: int) -> Axis:
        if self.world.size == 1:
            return Axis()
        group: dist.ProcessGroup = self.mesh.get_group(name)
        return Axis(size, index, group, direct_messages=self.device.type == "cpu")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Grid":
        return self

    def __str__(self) -> str:
        return grid_name(self.replicas, self.rows, self.cols)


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

"""Memory and initial values for a parameter's shard."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..errors import InputError
from .mesh import Mesh
from .partitioned import PartitionedLayer
from .slot import Slot
from .torch_internals import local


def allocate(slot: Slot, dtype: torch.dtype, frozen: bool, for_fsdp: bool) -> None:
    """FSDP2 cuts the rows itself, so `for_fsdp` gives a column's whole slice."""
    grid, outline = slot.grid, slot.parameter
    if outline.ndim == 0:
        raise InputError(f"{slot.name} is a scalar, which cannot be sharded: give it the shape (1,)")
    if (slot.declaration and slot.declaration.dtype) or not outline.is_floating_point():
        dtype = outline.dtype
    if slot.declaration:
        tensor = torch.empty(slot.column_shape, dtype=dtype, device=grid.device)
    else:
        tensor = from_first_rank(grid, outline.detach().to(dtype))
    if for_fsdp and not slot.bypasses_fsdp:
        tensor = _distributed(slot, tensor, grid.mesh["cols"])
    elif for_fsdp or grid.cols > 1:
        # A parameter that FSDP2 does not take is placed like its siblings by hand.
        tensor = _distributed(slot, tensor[slot.rows.start : slot.rows.stop], grid.mesh)
    slot.register(nn.Parameter(tensor, requires_grad=outline.requires_grad and not frozen))


def from_first_rank(grid: Mesh, tensor: Tensor) -> Tensor:
    tensor = tensor.to(grid.device).contiguous()
    if grid.world.size > 1:
        dist.broadcast(tensor, src=0)
    return tensor


@torch.no_grad()
def initialise(slot: Slot) -> None:
    layer = slot.owner
    if isinstance(layer, PartitionedLayer) and slot.declaration and not slot.parameter.is_meta:
        shard, shape = local(slot.parameter), slot.layout.stored_shape
        slot.declaration.init.fill(shard, shape, slot.rows, slot.columns, *layer.identity, slot.attribute)


def _distributed(slot: Slot, tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    placement = {"replicas": Replicate(), "rows": Shard(0), "cols": Shard(1) if slot.layout.by_columns else Replicate()}
    whole = torch.empty(slot.layout.stored_shape, device="meta")
    placements = [placement[name] for name in mesh.mesh_dim_names or ()]
    return DTensor.from_local(tensor, mesh, placements, shape=whole.shape, stride=whole.stride())

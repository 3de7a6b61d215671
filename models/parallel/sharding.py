"""Spreading a module over a grid: memory for its shards, FSDP2 along the rows, and initial values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..errors import InputError
from .local_forward import LocalForward, units_of
from .partitioned import PartitionedLayer
from .randomness import torch_seeded
from .row_traffic import GradientMean, GradientsUnderWay, WeightGather
from .slots import Slot, local, matching, slots

if TYPE_CHECKING:
    from .grid import Grid

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class ShardOptions:
    seed: int
    dtype: torch.dtype
    precision: str
    memory: str
    offload: bool
    bf16_weights: tuple[str, ...]

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision must be fp32, bf16 or fp16, not '{self.precision}'")
        if self.memory not in ("fast", "saving"):
            raise InputError(f"memory must be fast or saving, not '{self.memory}'")


def shard(grid: "Grid", root: nn.Module, options: ShardOptions) -> None:
    placed = {(slot.owner, slot.attribute) for unit in units_of(root) for slot in unit.slots}
    fresh = [slot for slot in slots(root, grid) if (slot.owner, slot.attribute) not in placed]
    if placed and not fresh and (options.precision, options.memory, options.offload) != ("fp32", "fast", False):
        raise InputError("this model is already on the grid: pass precision, memory and offload when creating it")
    halved = {slot.name for slot in matching(fresh, options.bf16_weights)}
    for name, layer in root.named_modules():
        if isinstance(layer, PartitionedLayer) and layer.identity == (0, ""):
            layer.identity, layer.saves_memory = (options.seed, name or "."), options.memory == "saving"

    along_rows = _AlongRows(grid, options)
    units = []
    for unit in _find_units(root):
        members = set(unit.modules())
        own = [slot for slot in fresh if slot.owner in members]
        fresh = [slot for slot in fresh if slot.owner not in members]
        if own:
            for slot in own:
                _allocate(slot, torch.bfloat16 if slot.name in halved else None, options.dtype, along_rows.needed)
            along_rows.apply(unit, own)
            for slot in own:
                initialise(slot)
            autocast = PRECISIONS[options.precision]
            unit.forward = LocalForward(unit, own, options.dtype, autocast, keeps=options.memory == "fast")
            units.append(unit)
    for layer in root.modules():
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.to(grid.device))
    along_rows.join(root, units)
    if grid.cols > 1 and not isinstance(root, PartitionedLayer):
        _seed_ordinary_layers(grid, root, options.seed)


def _find_units(module: nn.Module) -> Iterator[nn.Module]:
    """Modules whose weights are gathered together, children first. Each takes what its children have left."""
    layers = sum(isinstance(member, PartitionedLayer) for member in module.modules())
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
    is_whole = getattr(module, "gathered_as_one", isinstance(module, PartitionedLayer) or not layers)
    if is_container or not is_whole:
        for child in module.children():
            yield from _find_units(child)
    if not is_container:
        yield module


def _allocate(slot: Slot, frozen_dtype: torch.dtype | None, dtype: torch.dtype, for_fsdp: bool) -> None:
    grid, outline = slot.grid, slot.parameter
    if outline.ndim == 0:
        raise InputError(f"{slot.name} is a scalar, which cannot be sharded: give it the shape (1,)")
    declared = slot.attribute in getattr(slot.owner, "layouts", {})
    keeps_dtype = (declared and not outline.requires_grad) or not outline.is_floating_point()
    dtype = outline.dtype if keeps_dtype else frozen_dtype or dtype
    if declared:
        tensor = torch.empty(slot.column_shape, dtype=dtype, device=grid.device)
    else:
        tensor = outline.detach().to(grid.device, dtype).contiguous()
        if grid.world.size > 1:
            dist.broadcast(tensor, src=0)
    if for_fsdp and not slot.bypasses_fsdp:
        tensor = _distributed(slot, tensor, grid.mesh["cols"])
    elif for_fsdp or grid.cols > 1:
        # A parameter that FSDP2 does not take is placed like its siblings by hand.
        tensor = _distributed(slot, tensor[slot.rows.start : slot.rows.stop], grid.mesh)
    trains = outline.requires_grad and frozen_dtype is None
    slot.owner.register_parameter(slot.attribute, nn.Parameter(tensor, requires_grad=trains))


def _distributed(slot: Slot, tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    placement = {"replicas": Replicate(), "rows": Shard(0), "cols": Shard(1) if slot.layout.by_columns else Replicate()}
    whole = torch.empty(slot.layout.stored_shape, device="meta")
    placements = [placement[name] for name in mesh.mesh_dim_names or ()]
    return DTensor.from_local(tensor, mesh, placements, shape=whole.shape, stride=whole.stride())


@torch.no_grad()
def initialise(slot: Slot) -> None:
    layer = slot.owner
    if isinstance(layer, PartitionedLayer) and slot.attribute in layer.inits and not slot.parameter.is_meta:
        shard, shape = local(slot.parameter), slot.layout.stored_shape
        layer.inits[slot.attribute].fill(shard, shape, slot.rows, slot.columns, *layer.identity, slot.attribute)


class _AlongRows:
    """FSDP2 over the replicas and rows, where there is more than one or the shards live in host memory."""

    def __init__(self, grid: "Grid", options: ShardOptions) -> None:
        self._grid, self._options = grid, options
        self.needed = grid.device.type != "meta" and (grid.batch_axis.size > 1 or options.offload)
        # Replicas and offload make FSDP2 read a reduced gradient at once.
        may_lag = grid.replicas == 1 and not options.offload
        self._under_way = GradientsUnderWay(limit=3 if options.memory == "fast" else 1) if may_lag else None

    def apply(self, unit: nn.Module, own: Sequence[Slot]) -> None:
        if not self.needed:
            return
        grid, options = self._grid, self._options
        half = PRECISIONS[options.precision]
        ignored = [slot for slot in own if slot.bypasses_fsdp]
        fully_shard(
            unit,
            mesh=grid.mesh[("replicas", "rows") if grid.replicas > 1 else "rows"],
            reshard_after_forward=options.memory == "saving",
            mp_policy=MixedPrecisionPolicy(half, options.dtype if half else None, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(grid.device.type == "cuda") if options.offload else OffloadPolicy(),
            ignored_params={slot.parameter for slot in ignored},
        )
        for slot in ignored if options.offload else ():
            on_host = nn.Parameter(slot.parameter.detach().cpu(), slot.parameter.requires_grad)
            slot.owner.register_parameter(slot.attribute, on_host)
        sharded = cast(Any, unit)
        if grid.row_axis.direct_messages:
            sharded.set_force_sum_reduction_for_comms(True)
            if grid.rows > 1:
                shards = [slot.parameter for slot in own if not slot.bypasses_fsdp]
                sharded.set_gradient_divide_factor(1.0)
                sharded.set_custom_all_gather(WeightGather())
                sharded.set_custom_reduce_scatter(GradientMean(shards, grid.batch_axis.size, self._under_way))

    def join(self, root: nn.Module, units: Sequence[nn.Module]) -> None:
        """Makes `root` the module that starts a pass."""
        if not self.needed:
            return
        if not isinstance(root, FSDPModule):
            self.apply(root, [])
            if hasattr(root, "forward_features"):
                register_fsdp_forward_method(root, "forward_features")
        if self._grid.row_axis.direct_messages and isinstance(root, PartitionedLayer):
            # Only a partitioned layer is known to run its parts in order. A GPU's host runs ahead by itself.
            for unit, following in pairwise(cast(Sequence[FSDPModule], units)):
                unit.set_modules_to_forward_prefetch([following])


def _seed_ordinary_layers(grid: "Grid", root: nn.Module, seed: int) -> None:
    """Columns repeat the work of ordinary layers, so they must draw the same dropout masks for them."""
    calls = count(1)

    def seeded(forward: Any, *args: Any, **kwargs: Any) -> Any:
        with torch_seeded(grid.device, seed, "ordinary layers", next(calls), grid.batch_axis.index):
            return forward(*args, **kwargs)

    if isinstance(root.forward, LocalForward):
        root.forward._forward = partial(seeded, root.forward._forward)
    else:
        root.forward = partial(seeded, root.forward)

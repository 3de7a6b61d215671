"""FSDP2 over the replicas and rows, where there is more than one or the shards live in host memory."""

from collections.abc import Sequence

from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from .mesh import Mesh
from .options import ShardOptions
from .slot import Slot
from .torch_internals import FsdpState

# How many units' gradients may be under way, and how many units' weights may travel ahead of their use.
_LAG = {"fast": 6, "saving": 1}
_AHEAD = {"fast": 8, "saving": 1}


def needs_fsdp(grid: Mesh, options: ShardOptions) -> bool:
    return grid.device.type != "meta" and (grid.averages_gradients or options.offload)


def shard_along_rows(grid: Mesh, options: ShardOptions, modules: Sequence[nn.Module], own: Sequence[Slot]) -> FsdpState:
    """Gives FSDP2 the `own` parameters of `modules`."""
    # An ordinary module may need its weights in fp32 under autocast, as BatchNorm does.
    half = options.half if all(slot.declaration for slot in own) else None
    bypassing = [slot for slot in own if slot.bypasses_fsdp]
    fully_shard(
        modules[0] if len(modules) == 1 else list(modules),  # type: ignore[arg-type]
        mesh=grid.mesh[("replicas", "rows") if grid.replicas > 1 else "rows"],
        reshard_after_forward=options.saves_memory,
        mp_policy=MixedPrecisionPolicy(half, options.dtype if half else None, cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy(grid.device.type == "cuda") if options.offload else OffloadPolicy(),
        ignored_params={slot.parameter for slot in bypassing},
    )
    if options.offload:
        for slot in bypassing:
            slot.register(nn.Parameter(slot.parameter.detach().cpu(), slot.parameter.requires_grad))
    lag = 0 if options.offload else _LAG[options.memory]  # offloading reads a reduced gradient at once
    shards = [slot.parameter for slot in own if not slot.bypasses_fsdp]
    grid.transport.route_rows(modules[0], shards, grid.rows, grid.replicas, lag)
    state = FsdpState(modules[0])
    state.gather_as_plain_tensors()
    return state


def prefetch_in_order(grid: Mesh, options: ShardOptions, units: Sequence[nn.Module]) -> None:
    grid.transport.prefetch(units, _AHEAD[options.memory])

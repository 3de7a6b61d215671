"""What `Grid.shard` does: it divides a module into FSDP groups, and gives each parameter its shard."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..errors import InputError
from .cpu import spare_memory_for
from .fsdp import FsdpGroup, ShardOptions, apply_fsdp, fsdp_group_of, needs_fsdp, set_prefetching
from .mesh import Mesh
from .parameters import broadcast_from_rank_0, fsdp_groups, initialise, matching, slots
from .partitioned import PartitionedLayer
from .slot import Slot

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def shard(grid: Mesh, root: nn.Module, options: ShardOptions) -> None:
    """Shards the parameters of `root` that are not on the grid yet."""
    unsharded = _unsharded_slots(grid, root, options)
    in_bf16 = set(matching(unsharded, options.bf16_weights))
    _prepare_layers(grid, root, options)
    if grid.device.type == "cpu":
        spare_memory_for(sum(slot.parameter.nbytes for slot in unsharded) / (grid.rows * grid.cols))

    new_groups = []
    for modules in _candidate_groups(root, grid, options):
        group_slots = _slots_within(modules, unsharded)
        needs_root_group = modules == [root] and fsdp_group_of(root) is None
        if not group_slots and not needs_root_group:
            continue
        taken = set(group_slots)
        unsharded = [slot for slot in unsharded if slot not in taken]
        for slot in group_slots:
            dtype = torch.bfloat16 if slot in in_bf16 else options.dtype
            _allocate(slot, dtype, frozen=slot in in_bf16, for_fsdp=needs_fsdp(grid, options))
        new_groups.append(_make_group(grid, options, modules, group_slots))
    if unsharded:
        raise InputError(f"{unsharded[0].name} belongs to no module that is called: put it in an nn.Module of your own")

    root_group = fsdp_group_of(root)
    if root_group is None:
        return
    for group in fsdp_groups(root):
        group.root = root_group
    if not isinstance(root, PartitionedLayer):
        root_group.seeds_ordinary_layers = grid.ranks_per_batch_shard > 1
    elif needs_fsdp(grid, options):
        # Only a partitioned layer is known to run its children in order.
        set_prefetching(root_group, [group for group in new_groups if group is not root_group], options)


def _unsharded_slots(grid: Mesh, root: nn.Module, options: ShardOptions) -> list[Slot]:
    """Returns the slots that no FSDP group has. If there are none, it refuses options that would have no effect."""
    sharded = {(owner, name) for group in fsdp_groups(root) for slot in group.slots for _, owner, name in slot.holders}
    unsharded = []
    for slot in slots(root, grid):
        new_names = [holder.name for holder in slot.holders if (holder.owner, holder.attribute) not in sharded]
        if new_names and isinstance(slot.parameter, DTensor):
            raise InputError(
                f"{new_names[0]} is already spread over devices. Tie weights before either of them is on the grid."
            )
        if len(new_names) == len(slot.holders):
            unsharded.append(slot)
    if sharded and not unsharded and replace(options, seed=0, dtype=torch.float32, bf16_weights=()) != ShardOptions():
        raise InputError(
            "this model is already on the grid: pass precision, memory, offload and overlap when creating it"
        )
    return unsharded


def _prepare_layers(grid: Mesh, root: nn.Module, options: ShardOptions) -> None:
    """Gives each new partitioned layer its name and options, and every module rank 0's buffers."""
    for name, layer in root.named_modules():
        if isinstance(layer, PartitionedLayer) and layer.identity == (0, ""):
            layer.identity = (options.seed, name or ".")
            layer.saves_memory = options.saves_memory
            layer.overlap = options.overlap if isinstance(options.overlap, int) else None
        # Buffers such as running statistics meet the layer's weights, and need their dtype.
        has_new_weights = fsdp_group_of(layer) is None and bool(list(layer.parameters(recurse=False)))
        for attribute, buffer in layer.named_buffers(recurse=False):
            dtype = options.dtype if buffer.is_floating_point() and has_new_weights else buffer.dtype
            setattr(layer, attribute, broadcast_from_rank_0(grid, buffer.to(dtype)))


def _candidate_groups(module: nn.Module, grid: Mesh, options: ShardOptions) -> Iterator[list[nn.Module]]:
    """Yields lists of modules that may form an FSDP group, children first. Each takes what its children have left."""
    if isinstance(module, PartitionedLayer) and fsdp_group_of(module) is None:
        blocks: list[nn.Module] = list(module.layers_in_order())
        size = _blocks_per_group(grid, options, blocks)
        # Beside groups of several blocks, the few other layers are not worth a group each.
        if module.gathered_as_one or size > 1:
            for ordinary in _ordinary_modules(module):
                yield from _candidate_groups(ordinary, grid, options)
            if grid.transport.halves_blocks and grid.rows > 1 and not options.saves_memory:
                yield from module.halves()
            for start in range(0, len(blocks), size):
                yield blocks[start : start + size]
            yield [module]
            return
    if isinstance(module, _CONTAINERS) or any(_is_partitioned_or_sharded(member) for member in module.modules()):
        for child in module.children():
            yield from _candidate_groups(child, grid, options)
    if not isinstance(module, _CONTAINERS):
        yield [module]


def _blocks_per_group(grid: Mesh, options: ShardOptions, blocks: Sequence[nn.Module]) -> int:
    if options.saves_memory or not blocks:
        return 1
    elements = sum(math.prod(slot.layout.stored_shape) for slot in slots(blocks[0], grid))
    return grid.transport.blocks_per_group(elements // grid.cols, len(blocks))


def _is_partitioned_or_sharded(module: nn.Module) -> bool:
    return isinstance(module, PartitionedLayer) or fsdp_group_of(module) is not None


def _ordinary_modules(layer: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost modules within `layer` that contain no partitioned layer."""
    for child in layer.children():
        if any(isinstance(member, PartitionedLayer) for member in child.modules()):
            yield from _ordinary_modules(child)
        else:
            yield child


def _slots_within(modules: Sequence[nn.Module], candidates: Sequence[Slot]) -> list[Slot]:
    """Returns the slots in `modules`, or none if one is tied to a parameter outside: an outer group then takes all."""
    occurrences = Counter(member for module in modules for _, member in module.named_modules(remove_duplicate=False))
    within = []
    for slot in candidates:
        registrations = {(holder.owner, holder.attribute) for holder in slot.holders}
        holders_within = sum(occurrences[owner] for owner, _ in registrations)
        if holders_within == len(slot.holders):
            within.append(slot)
        elif holders_within:
            return []
    return within


def _allocate(slot: Slot, dtype: torch.dtype, frozen: bool, for_fsdp: bool) -> None:
    """Gives a parameter its memory. FSDP2 shards over the rows itself, so `for_fsdp` leaves a column's whole slice."""
    grid = slot.grid
    original = slot.parameter
    if original.ndim == 0:
        raise InputError(f"{slot.name} is a scalar, which cannot be sharded: give it the shape (1,)")
    if (slot.declaration and slot.declaration.dtype) or not original.is_floating_point():
        dtype = original.dtype
    if slot.declaration:
        tensor = torch.empty(slot.column_shape, dtype=dtype, device=grid.device)
    else:
        tensor = broadcast_from_rank_0(grid, original.detach().to(dtype))
    if for_fsdp and not slot.bypasses_fsdp:
        tensor = _as_dtensor(slot, tensor, grid.mesh["cols"])
    elif for_fsdp or grid.cols > 1:
        # A parameter that FSDP2 does not take is sharded like the others by hand.
        tensor = _as_dtensor(slot, tensor[slot.rows.start : slot.rows.stop], grid.mesh)
    slot.register(nn.Parameter(tensor, requires_grad=original.requires_grad and not frozen))


def _as_dtensor(slot: Slot, tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    placement = {"replicas": Replicate(), "rows": Shard(0), "cols": Shard(1) if slot.layout.by_columns else Replicate()}
    placements = [placement[name] for name in mesh.mesh_dim_names or ()]
    whole = torch.empty(slot.layout.stored_shape, device="meta")
    return DTensor.from_local(tensor, mesh, placements, shape=whole.shape, stride=whole.stride())


def _make_group(grid: Mesh, options: ShardOptions, modules: list[nn.Module], group_slots: Sequence[Slot]) -> FsdpGroup:
    """Returns the group of `modules`, with `group_slots` added to it and initialised."""
    group = fsdp_group_of(modules[0])
    if group is None:
        group = FsdpGroup(grid, options, modules)
        if not isinstance(modules[0], PartitionedLayer):
            group.open_around_calls(modules[0])
    elif group.fsdp is not None:
        raise InputError(
            f"{group_slots[0].name} was added to a module that is already on the grid: put it in a module of its own"
        )
    if needs_fsdp(grid, options):
        group.fsdp = apply_fsdp(grid, options, modules, group_slots)
    for slot in group_slots:
        initialise(slot)
    group.add(group_slots)

    for module in modules:
        for member in module.modules():
            if fsdp_group_of(member) is None:
                vars(member)["fsdp_group"] = group
    return group

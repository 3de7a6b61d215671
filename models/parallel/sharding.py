"""Spreading a module over a grid, unit by unit."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..errors import InputError
from .allocation import allocate, from_first_rank, initialise
from .along_rows import needs_fsdp, prefetch_in_order, shard_along_rows
from .cpu import spare_memory_for
from .fsdp import FsdpGroup, fsdp_group_of
from .mesh import Mesh
from .options import ShardOptions
from .parameters import fsdp_groups, matching, slots
from .partitioned import PartitionedLayer
from .slot import Slot

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def shard(grid: Mesh, root: nn.Module, options: ShardOptions) -> None:
    placed = {(owner, name) for unit in fsdp_groups(root) for slot in unit.slots for _, owner, name in slot.holders}
    waiting = [slot for slot in slots(root, grid) if not _is_placed(slot, placed)]
    if placed and not waiting and replace(options, seed=0, dtype=torch.float32, bf16_weights=()) != ShardOptions():
        raise InputError(
            "this model is already on the grid: pass precision, memory, offload and overlap when creating it"
        )
    halved = set(matching(waiting, options.bf16_weights))
    _prepare_layers(grid, root, options)
    if grid.device.type == "cpu":
        spare_memory_for(sum(slot.parameter.nbytes for slot in waiting) / (grid.rows * grid.cols))

    made = []
    for modules in _candidates(root, grid, options):
        own = _share_of(modules, waiting)
        taken = set(own)
        waiting = [slot for slot in waiting if slot not in taken]
        if own or (modules == [root] and fsdp_group_of(root) is None):
            for slot in own:
                dtype = torch.bfloat16 if slot in halved else options.dtype
                allocate(slot, dtype, frozen=slot in halved, for_fsdp=needs_fsdp(grid, options))
            made.append(_make_unit(grid, options, modules, own))
    if waiting:
        raise InputError(f"{waiting[0].name} belongs to no module that is called: put it in an nn.Module of your own")

    if outermost := fsdp_group_of(root):
        for unit in fsdp_groups(root):
            unit.root = outermost
        # Only a partitioned layer is known to run its parts in order.
        if not isinstance(root, PartitionedLayer):
            outermost.seeds_ordinary_layers = grid.ranks_per_batch_shard > 1
        elif needs_fsdp(grid, options):
            inner = [unit for unit in made if unit is not outermost]
            prefetch_in_order(grid, options, [unit.modules[0] for unit in inner])
            if not grid.transport.runs_ahead:
                outermost.fetched_ahead += [unit.fsdp for unit in inner if unit.fsdp is not None]


def blocks_per_group(grid: Mesh, options: ShardOptions, blocks: Sequence[nn.Module]) -> int:
    if options.saves_memory or not blocks:
        return 1
    elements = sum(math.prod(slot.layout.stored_shape) for slot in slots(blocks[0], grid))
    return grid.transport.blocks_per_group(elements // grid.cols, len(blocks))


def _is_placed(slot: Slot, placed: set[tuple[nn.Module, str]]) -> bool:
    new = [holder.name for holder in slot.holders if (holder.owner, holder.attribute) not in placed]
    if new and isinstance(slot.parameter, DTensor):
        raise InputError(f"{new[0]} is already spread over devices. Tie weights before either of them is on the grid.")
    return len(new) < len(slot.holders)


def _prepare_layers(grid: Mesh, root: nn.Module, options: ShardOptions) -> None:
    for name, layer in root.named_modules():
        if isinstance(layer, PartitionedLayer) and layer.identity == (0, ""):
            layer.identity = (options.seed, name or ".")
            layer.saves_memory = options.saves_memory
            layer.overlap = options.overlap if isinstance(options.overlap, int) else None
        for attribute, buffer in layer.named_buffers(recurse=False):
            dtype = options.dtype if buffer.is_floating_point() and _has_trained_weights(layer) else buffer.dtype
            setattr(layer, attribute, from_first_rank(grid, buffer.to(dtype)))


def _has_trained_weights(layer: nn.Module) -> bool:
    """Then its buffers, such as running statistics, meet those weights and need their dtype."""
    return fsdp_group_of(layer) is None and any(True for _ in layer.parameters(recurse=False))


def _candidates(module: nn.Module, grid: Mesh, options: ShardOptions) -> Iterator[list[nn.Module]]:
    """Modules whose weights may be gathered together, children first. Each takes what its children have left."""
    if isinstance(module, PartitionedLayer) and fsdp_group_of(module) is None:
        in_order: list[nn.Module] = list(module.layers_in_order())
        size = blocks_per_group(grid, options, in_order)
        if module.gathered_as_one or size > 1:
            # Beside large units, the few other layers are not worth one each.
            for ordinary in _ordinary_parts(module):
                yield from _candidates(ordinary, grid, options)
            if grid.transport.halves_blocks and grid.rows > 1 and not options.saves_memory:
                yield from module.halves()
            yield from (in_order[start : start + size] for start in range(0, len(in_order), size))
            yield [module]
            return
    if isinstance(module, _CONTAINERS) or any(_is_ours(member) for member in module.modules()):
        for child in module.children():
            yield from _candidates(child, grid, options)
    if not isinstance(module, _CONTAINERS):
        yield [module]


def _is_ours(module: nn.Module) -> bool:
    return isinstance(module, PartitionedLayer) or fsdp_group_of(module) is not None


def _ordinary_parts(layer: nn.Module) -> Iterator[nn.Module]:
    for child in layer.children():
        if any(isinstance(member, PartitionedLayer) for member in child.modules()):
            yield from _ordinary_parts(child)
        else:
            yield child


def _share_of(modules: Sequence[nn.Module], candidates: Sequence[Slot]) -> list[Slot]:
    """The slots within `modules`, or none if one is tied to a holder outside: an outer module then takes them all."""
    paths = Counter(member for module in modules for _, member in module.named_modules(remove_duplicate=False))

    def holders_within(slot: Slot) -> int:
        return sum(paths[owner] for owner, _ in {(holder.owner, holder.attribute) for holder in slot.holders})

    within = [slot for slot in candidates if holders_within(slot)]
    return within if all(holders_within(slot) == len(slot.holders) for slot in within) else []


def _make_unit(grid: Mesh, options: ShardOptions, modules: list[nn.Module], own: Sequence[Slot]) -> FsdpGroup:
    unit = fsdp_group_of(modules[0])
    if unit is not None and unit.fsdp is not None:
        raise InputError(
            f"{own[0].name} was added to a module that is already on the grid: put it in a module of its own"
        )
    if unit is None:
        unit = FsdpGroup(grid, options, modules)
        if not isinstance(modules[0], PartitionedLayer):
            unit.surround(modules[0])
    if needs_fsdp(grid, options):
        unit.fsdp = shard_along_rows(grid, options, modules, own)
    for slot in own:
        initialise(slot)
    unit.add(own)

    for member in (member for module in modules for member in module.modules()):
        if fsdp_group_of(member) is None:
            vars(member)["fsdp_group"] = unit
    return unit

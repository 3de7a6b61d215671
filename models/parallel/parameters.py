"""A sharded model's parameters and buffers: finding them, initialising them, and their norms over the grid."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import InputError
from .fsdp import FsdpGroup, fsdp_group_of
from .layout import Layout
from .mesh import Mesh
from .partitioned import PartitionedLayer
from .slot import Holder, Slot
from .torch_internals import is_persistent, local, norm_of_each


def grid_of(model: nn.Module) -> Mesh:
    for layer in model.modules():
        if isinstance(layer, PartitionedLayer):
            return layer.grid
        group = fsdp_group_of(layer)
        if group is not None:
            return group.grid
    raise InputError(f"{type(model).__name__} holds no vit2d layer")


def slots(model: nn.Module, grid: Mesh | None = None) -> list[Slot]:
    """Returns a slot for each distinct parameter of `model`. Tied parameters share one."""
    grid = grid or grid_of(model)
    holders_by_parameter: dict[Tensor, list[Holder]] = {}
    for path, owner in model.named_modules(remove_duplicate=False):
        prefix = path.split(".") if path else []
        if isinstance(owner, PartitionedLayer) and owner.parameters_belong_to_parent:
            prefix = prefix[:-1]
        for attribute, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            holder = Holder(".".join([*prefix, attribute]), owner, attribute)
            holders_by_parameter.setdefault(parameter, []).append(holder)
    found = []
    for parameter, holders in holders_by_parameter.items():
        _, owner, attribute = holders[0]
        declaration = owner.declarations.get(attribute) if isinstance(owner, PartitionedLayer) else None
        layout = declaration.layout if declaration else Layout.repeated_in_columns(*parameter.shape)
        found.append(Slot(tuple(holders), declaration, layout, grid))
    return found


def named_by(candidates: Sequence[Slot], patterns: Sequence[str], optional_prefix: str = "") -> list[Slot]:
    """Returns the slots that patterns such as `patch_embed`, `blocks.[0-5]` or `*.mlp` name, or that lie under them."""
    return [
        slot
        for slot in candidates
        if _is_named(slot.name, patterns) or _is_named(slot.name.removeprefix(optional_prefix), patterns)
    ]


def matching(candidates: Sequence[Slot], patterns: Sequence[str], optional_prefix: str = "") -> list[Slot]:
    """Returns what `named_by` does, but refuses a pattern that names nothing."""
    names = {slot.name for slot in candidates}
    for pattern in patterns:
        if pattern not in names and not named_by(candidates, [pattern], optional_prefix):
            raise InputError(
                f"'{pattern}' names no parameter. Names are timm's, such as patch_embed, blocks.0 or head."
            )
    return named_by(candidates, patterns, optional_prefix)


def _is_named(name: str, patterns: Sequence[str]) -> bool:
    if name in patterns:
        return True
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def spared_from_decay(model: nn.Module) -> set[str]:
    """Returns the names, as in `named_parameters`, that get no weight decay. In ordinary modules, vectors get none."""
    decays = {
        slot.parameter: slot.declaration.decays if slot.declaration else len(slot.layout.shape) > 1
        for slot in slots(model)
    }
    return {name for name, parameter in model.named_parameters() if not decays[parameter]}


@torch.no_grad()
def initialise(slot: Slot) -> None:
    """Fills this rank's shard with its initial values. An ordinary module's parameter keeps its own."""
    layer = slot.owner
    if isinstance(layer, PartitionedLayer) and slot.declaration and not slot.parameter.is_meta:
        shard = local(slot.parameter)
        purpose = (*layer.identity, slot.attribute)
        slot.declaration.init.fill(shard, slot.layout.stored_shape, slot.rows, slot.columns, *purpose)


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Returns the buffers that a state dict holds. They are not sharded: every rank has its own."""
    return {
        f"{path}.{name}".removeprefix("."): buffer
        for path, owner in model.named_modules(remove_duplicate=False)
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
        if is_persistent(owner, name)
    }


def adopt_first_ranks_buffers(model: nn.Module) -> None:
    """Broadcasts rank 0's buffers, as DDP does. Rank 0's own never change, so it does not matter how often."""
    for buffer in saved_buffers(model).values():
        buffer.detach().copy_(broadcast_from_rank_0(grid_of(model), buffer))


def broadcast_from_rank_0(grid: Mesh, tensor: Tensor) -> Tensor:
    """Returns rank 0's `tensor`, on this rank's device."""
    tensor = tensor.to(grid.device).contiguous()
    if grid.world.size > 1:
        dist.broadcast(tensor, src=0)
    return tensor


def fsdp_groups(model: nn.Module) -> list[FsdpGroup]:
    """Returns each FSDP group of `model` once, the outermost first."""
    groups = dict.fromkeys(fsdp_group_of(module) for module in model.modules())
    return [group for group in groups if group is not None]


@contextmanager
def weights_held(groups: Sequence[FsdpGroup]) -> Iterator[None]:
    """All-gathers each weight once for all passes within, unless its model saves memory. The shards must not change."""
    keeping = [group for group in groups if not group.options.saves_memory]
    for group in keeping:
        group.release()
        group.keeps_weights = True
    try:
        yield
    finally:
        for group in keeping:
            group.keeps_weights = False
    for group in keeping:
        group.release()


def sum_over_ranks(grid: Mesh, values: Tensor) -> Tensor:
    """All-reduces a copy of `values` over the whole job. The host does not wait for the result."""
    total = values.to(grid.device, copy=True).contiguous()
    if grid.world.size > 1:
        dist.all_reduce(total)
    return total


def own_squares(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the squared 2-norm of this rank's shard of each tensor, in float64."""
    return torch.stack(norm_of_each([local(tensor) for tensor in tensors])).double().square()


@torch.no_grad()
def global_norm(grid: Mesh, slots: Sequence[Slot], tensors: Sequence[Tensor]) -> Tensor:
    """Returns the 2-norm of tensors that are sharded like the slots' parameters, with one all-reduce."""
    tensors_by_copies: dict[int, list[Tensor]] = {}
    for slot, tensor in zip(slots, tensors, strict=True):
        tensors_by_copies.setdefault(_copies(slot), []).append(tensor)
    squares = torch.zeros(1, dtype=torch.float64, device=grid.device)
    for copies, shards in tensors_by_copies.items():
        squares += own_squares(shards).sum().to(grid.device) / copies
    return sum_over_ranks(grid, squares)[0].sqrt()


def _copies(slot: Slot) -> int:
    """Returns how many ranks hold each element of the parameter."""
    return slot.grid.replicas * (1 if slot.layout.by_columns else slot.grid.cols)

"""What a model holds: its parameters, buffers and units."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

from torch import Tensor, nn

from ..errors import InputError
from .allocation import from_first_rank
from .fsdp import FsdpGroup, fsdp_group_of
from .layout import Layout
from .mesh import Mesh
from .partitioned import PartitionedLayer
from .slot import Holder, Slot
from .torch_internals import is_persistent


def slots(model: nn.Module, grid: Mesh | None = None) -> list[Slot]:
    """One for each distinct parameter, however many names it has."""
    grid = grid or grid_of(model)
    holders: dict[Tensor, list[Holder]] = {}
    for path, owner in model.named_modules(remove_duplicate=False):
        prefix = path.split(".") if path else []
        if isinstance(owner, PartitionedLayer) and owner.parameters_belong_to_parent:
            prefix = prefix[:-1]
        for attribute, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(parameter, []).append(Holder(".".join([*prefix, attribute]), owner, attribute))
    found = []
    for parameter, places in holders.items():
        _, owner, attribute = places[0]
        declaration = owner.declarations.get(attribute) if isinstance(owner, PartitionedLayer) else None
        layout = declaration.layout if declaration else Layout.repeated_in_columns(*parameter.shape)
        found.append(Slot(tuple(places), declaration, layout, grid))
    return found


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that a state dict holds. Every rank has its own, whole."""
    return {
        f"{path}.{name}".removeprefix("."): buffer
        for path, owner in model.named_modules(remove_duplicate=False)
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
        if is_persistent(owner, name)
    }


def adopt_first_ranks_buffers(model: nn.Module) -> None:
    """As under DDP. Rank 0's own values never change by this, so it does not matter how often it is done."""
    for buffer in saved_buffers(model).values():
        buffer.detach().copy_(from_first_rank(grid_of(model), buffer))


def matching(candidates: Sequence[Slot], patterns: Sequence[str], optional_prefix: str = "") -> list[Slot]:
    """`named_by`, but each pattern must name something."""
    names = {slot.name for slot in candidates}
    for pattern in patterns:
        if pattern not in names and not named_by(candidates, [pattern], optional_prefix):
            raise InputError(
                f"'{pattern}' names no parameter. Names are timm's, such as patch_embed, blocks.0 or head."
            )
    return named_by(candidates, patterns, optional_prefix)


def named_by(candidates: Sequence[Slot], patterns: Sequence[str], optional_prefix: str = "") -> list[Slot]:
    """The slots named by patterns such as `patch_embed`, `blocks.[0-5]` or `*.mlp`, with all that lies under them."""
    return [
        slot
        for slot in candidates
        if is_named(slot.name, patterns) or is_named(slot.name.removeprefix(optional_prefix), patterns)
    ]


def is_named(name: str, patterns: Sequence[str]) -> bool:
    return name in patterns or any(
        fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns
    )


def spared_from_decay(model: nn.Module) -> set[str]:
    """Names as `named_parameters` gives them. Of ordinary modules, these are the vectors."""
    decays = {
        slot.parameter: slot.declaration.decays if slot.declaration else len(slot.layout.shape) > 1
        for slot in slots(model)
    }
    return {name for name, parameter in model.named_parameters() if not decays[parameter]}


def grid_of(model: nn.Module) -> Mesh:
    for layer in model.modules():
        if isinstance(layer, PartitionedLayer):
            return layer.grid
        if unit := fsdp_group_of(layer):
            return unit.grid
    raise InputError(f"{type(model).__name__} holds no vit2d layer")


def fsdp_groups(model: nn.Module) -> list[FsdpGroup]:
    return list(dict.fromkeys(unit for module in model.modules() if (unit := fsdp_group_of(module))))


@contextmanager
def weights_held(units: Sequence[FsdpGroup]) -> Iterator[None]:
    """Gathers each weight once for several passes, unless the model saves memory. The shards must not change."""
    keeping = [unit for unit in units if not unit.options.saves_memory]
    for unit in keeping:
        unit.release()
        unit.holding = True
    try:
        yield
    finally:
        for unit in keeping:
            unit.holding = False
    for unit in keeping:
        unit.release()

"""vit2d's own files: timm's names, and a header that describes the model."""

import json
from dataclasses import replace
from pathlib import Path

from ...architecture import Role, options
from ...checkpoint import PINNED_BASE, Base, Description
from ..contents import Export, LazyTensor, Source, Weights
from .timm_family import own_names


def own_description(source: Source) -> Description | None:
    return Description.from_json(json.loads(source.header["vit2d"])) if "vit2d" in source.header else None


def set_backbone_apart(source: Source, description: Description | None) -> dict[str, LazyTensor]:
    """Leaves the ViT's tensors in `source`, under timm's names, and returns the others."""
    if description is None or description.backbone_prefix == "":
        return {}
    prefix, saved = description.backbone_prefix, source.as_saved
    beside = {name: tensor for name, tensor in saved.items() if prefix is None or not name.startswith(prefix)}
    source.tensors = {name.removeprefix(prefix or ""): tensor for name, tensor in saved.items() if name not in beside}
    return beside


def from_vit2d(source: Source) -> Weights | None:
    description = own_description(source)
    if description is None:
        return None
    spec = description.architecture
    facts = {name: getattr(spec, name) for name, option in options().items() if option.role is not Role.TRAINING}
    grid = spec.tokens.patch_grid
    return Weights(
        "vit2d",
        own_names(source.tensors)[0],
        facts,
        description.preprocessing,
        description.class_names,
        position_grid=grid,
        task=description.task,
        backbone_prefix=description.backbone_prefix,
        base=description.base and _moved_with(description.base, source),
    )


def _moved_with(base: Base, source: Source) -> Base:
    """Returns `base` where it is now. A pinned one lies in the run's folder, and so moves with it."""
    if Path(base.location).name != PINNED_BASE:
        return base
    # The source is the run's weights, or a checkpoint two levels further down.
    places = [folder / PINNED_BASE for folder in Path(source.origin).absolute().parents[:2]]
    own = [place for place in places if place.is_dir() and not Path(source.origin).absolute().is_relative_to(place)]
    return replace(base, location=str(own[0])) if own else base


def to_vit2d(description: Description) -> Export:
    return Export(files={})

"""vit2d's own files: timm's names, and a header that describes the model."""

import json
from dataclasses import replace
from pathlib import Path

from ...architecture import Role, options
from ...checkpoint import PINNED_BASE, Base, Description
from ..contents import Export, LazyTensor, Source, Weights
from .timm_family import from_timm_names


def own_description(source: Source) -> Description | None:
    """Returns the description in the source's header, if vit2d wrote it."""
    if "vit2d" not in source.header:
        return None
    return Description.from_json(json.loads(source.header["vit2d"]))


def split_off_extra_tensors(source: Source, description: Description) -> dict[str, LazyTensor]:
    """Leaves the backbone's tensors in `source`, without their prefix, and returns the others."""
    prefix = description.backbone_prefix
    if prefix == "":
        return {}
    saved = source.as_saved
    extra = {name: tensor for name, tensor in saved.items() if prefix is None or not name.startswith(prefix)}
    source.tensors = {name.removeprefix(prefix or ""): tensor for name, tensor in saved.items() if name not in extra}
    return extra


def from_vit2d(source: Source) -> Weights | None:
    description = own_description(source)
    if description is None:
        return None
    spec = description.architecture
    known = {name: getattr(spec, name) for name, option in options().items() if option.role is not Role.TRAINING}
    tensors, _ = from_timm_names(source.tensors)
    return Weights(
        "vit2d",
        tensors,
        known,
        preprocessing=description.preprocessing,
        class_names=description.class_names,
        position_grid=spec.tokens.patch_grid,
        task=description.task,
        backbone_prefix=description.backbone_prefix,
        base=description.base and _relocated(description.base, source),
    )


def _relocated(base: Base, source: Source) -> Base:
    """Returns `base` where it is now. A pinned one lies in the run's folder, and so moves with it."""
    if Path(base.location).name != PINNED_BASE:
        return base
    # The source is the run's weights, or a checkpoint two levels further down.
    origin = Path(source.origin).absolute()
    for folder in origin.parents[:2]:
        pinned = folder / PINNED_BASE
        if pinned.is_dir() and not origin.is_relative_to(pinned):
            return replace(base, location=str(pinned))
    return base


def to_vit2d(description: Description) -> Export:
    return Export(files={})

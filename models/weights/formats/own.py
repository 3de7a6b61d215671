"""vit2d's own files: timm's names, and a header that describes the model."""

import json

from ...architecture import Role, options
from ..contents import Description, Export, Source, Weights


def own_description(source: Source) -> Description | None:
    return Description.from_json(json.loads(source.header["vit2d"])) if "vit2d" in source.header else None


def from_vit2d(source: Source) -> Weights | None:
    description = own_description(source)
    if description is None:
        return None
    spec = description.architecture
    facts = {name: getattr(spec, name) for name, option in options().items() if option.role is not Role.TRAINING}
    grid = spec.tokens.patch_grid
    return Weights(
        "vit2d", source.tensors, facts, description.preprocessing, description.class_names, position_grid=grid
    )


def to_vit2d(description: Description) -> Export:
    return Export(files={})

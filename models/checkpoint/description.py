"""The description of a model that vit2d stores with its tensors, in checkpoints and in safetensors headers."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ..architecture import Architecture
from ..preprocessing import Preprocessing
from .upgrade import DESCRIPTION_VERSION, upgrade_description

PINNED_BASE = "pinned-base"  # a run's own copy of a base that belongs to another run


@dataclass(frozen=True)
class Base:
    """The weights from which a model's frozen tensors come, so that its own files can leave them out."""

    location: str
    fingerprint: str
    ema: bool = False
    prefix: str | None = None
    bf16_weights: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Description:
    """All that it takes to rebuild a model and to feed it."""

    architecture: Architecture
    preprocessing: Preprocessing | None
    class_names: list[str] | None
    task: dict[str, Any] | None = None  # its `name` and `state`; None for a plain ViT, with or without a classifier
    backbone_prefix: str | None = ""  # what the ViT's names start with; None if the model has no ViT
    base: Base | None = None

    def to_json(self) -> dict[str, Any]:
        """Returns the description as JSON. Architecture fields at their default are left out."""
        stored = asdict(self)
        stored["architecture"] = {name: stored["architecture"][name] for name in self.architecture.differences()}
        return {"version": DESCRIPTION_VERSION, **stored}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Description":
        """Reads a description of any version."""
        stored = upgrade_description(stored)
        return cls(
            Architecture(**stored["architecture"]),
            stored["preprocessing"] and Preprocessing(**stored["preprocessing"]),
            stored["class_names"],
            stored["task"],
            stored["backbone_prefix"],
            stored["base"] and Base(**stored["base"]),
        )

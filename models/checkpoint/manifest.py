"""checkpoint.json: what a run settled when it began, and how far it has come."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..parallel import Layout
from .description import Description
from .upgrade import MANIFEST_VERSION, upgrade_manifest


@dataclass(frozen=True)
class Recipe:
    """The values that a run chose for the keys that its config left unset."""

    name: str
    source: str = ""
    values: dict[str, Any] = field(default_factory=dict)  # by dotted key
    pinned: list[str] = field(default_factory=list)  # keys whose value stands even where the config has another


@dataclass(frozen=True)
class SplitRecord:
    """Which samples a run trains and validates on."""

    train_samples: int
    fingerprint: str  # of the list of files and labels
    # The subfolders of data.root that may be splits, in lower case. None allows any name that vit2d knows for one.
    folders: list[str] | None = None
    groups_rows: bool = True  # whether a list's rows for one file stay on one side
    # If false, a test split validates in the absence of another, and the metadata in shards may count as samples.
    is_strict: bool = True
    reading: dict[str, Any] = field(default_factory=dict)  # keys of `data` that the files settled, not the config
    val_files: str | None = None  # base64 of each validation file's hashed name, size and hashed bytes
    val_fingerprint: str = ""  # what `fingerprint` was when those files were chosen
    val_groups: str = ""  # base64 of a hash of each held-out group
    shares_images: bool = False  # whether training files may have the same bytes as validation files
    covers_area: bool = False  # whether an epoch takes windows in proportion to an image's area, or one of each
    probes: dict[str, list[list[float] | None]] = field(default_factory=dict)  # by split: a few samples in brief


@dataclass
class Progress:
    """How far a run has come. With the seed, the step fixes the position in the data and in the schedule."""

    step: int = 0
    skipped_samples: int = 0
    awaiting_validation: dict[str, Any] | None = None  # the step's record, if a stop came before its scores
    scores: dict[str, float] = field(default_factory=dict)  # of the last validation
    score_name: str = ""  # of the score that picks the best step
    best_score: float | None = None
    best_step: int | None = None
    # Patience counts regular validations only, so that a pause at `max_steps` does not move an early stop.
    score_to_beat: float | None = None
    validations_since_best: int = 0
    stopped_early: bool = False


@dataclass(frozen=True)
class LossScaleState:
    """The state of fp16's dynamic loss scale."""

    scale: float
    good_steps: int
    skipped_steps: int


@dataclass(frozen=True)
class Manifest:
    """The content of checkpoint.json."""

    progress: Progress
    config: dict[str, Any]  # with the recipe's values. A key that is absent has its default
    recipe: Recipe
    splits: SplitRecord
    classes: list[str]  # the data's, in the order of the head's rows
    schedule_steps: int
    description: Description  # with the preprocessing and the base
    task_digest: str | None = None  # of the code of a user's own Task
    variable_digests: dict[str, str] = field(default_factory=dict)  # of the values that `config` holds as ${NAME}
    # The rest is filled in as the checkpoint is written.
    loss_scale: LossScaleState | None = None
    layouts: dict[str, Layout] = field(default_factory=dict)  # how each parameter is stored
    buffers: list[str] = field(default_factory=list)
    constants: dict[str, float] = field(default_factory=dict)  # tensors that are in no file, and hold one number
    files: dict[str, int] = field(default_factory=dict)  # their sizes
    file_checksums: dict[str, list[int]] = field(default_factory=dict)

    def splits_for(self, settings: Mapping[str, Any]) -> SplitRecord:
        """Returns the splits. They forget the validation files if `settings` ask for other ones."""
        is_same = all(
            settings["data"][key] == self.config["data"].get(key) for key in ("val_fraction", "fold", "group")
        )
        if is_same and "data.val" not in settings["checkpoint"]["allow_changes"]:
            return self.splits
        has_new_keys = settings["data"]["fold"] is not None or settings["data"]["group"] is not None
        return replace(self.splits, val_files=None, is_strict=self.splits.is_strict or has_new_keys)

    def to_json(self) -> dict[str, Any]:
        return {"version": MANIFEST_VERSION, **asdict(self), "description": self.description.to_json()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], folder: Path) -> "Manifest":
        """Reads the manifest of the checkpoint in `folder`, of any version."""
        fields = upgrade_manifest(stored, folder)
        del fields["version"]
        fields.pop("checksum", None)
        return replace(
            cls(**fields),
            progress=Progress(**fields["progress"]),
            recipe=Recipe(**fields["recipe"]),
            splits=SplitRecord(**fields["splits"]),
            description=Description.from_json(fields["description"]),
            loss_scale=fields["loss_scale"] and LossScaleState(**fields["loss_scale"]),
            layouts={name: _layout(layout) for name, layout in fields["layouts"].items()},
        )


def _layout(stored: Mapping[str, Any]) -> Layout:
    shape, view, order = (tuple(stored[key]) for key in ("shape", "view", "order"))
    return Layout(shape, view, order, stored["by_columns"], stored["packed"])

"""What a run settled when it began, and keeps even where a later release would settle it otherwise."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...models import InputError
from ...models.architecture import Architecture
from ...models.preprocessing import Preprocessing
from ...models.weights.sources.checkpoint_format import Checkpoint, checkpoint_folders
from ..config import Config
from ..messages import log

_GAINED_BY_VIT_LARGE = ("drop_path_uniform", "no_embed_class")


@dataclass(frozen=True)
class EarlierRun:
    architecture: dict[str, Any]  # the fields that it took from its weights
    preprocessing: Preprocessing | None
    has_first_split_rules: bool
    model_keys: dict[str, Any]  # that its config set

    @classmethod
    def find(cls, config: Config) -> "EarlierRun | None":
        """The one that the config would resume."""
        if (manifest := _manifest(config)) is None:
            return None
        earlier, described = manifest["config"]["model"], manifest["description"]
        names = ["global_pool"] if config.model.name else ["global_pool", "img_size"]
        has_same_weights = config.model.weights is not None and earlier.get("weights") == config.model.weights
        taken = [name for name in [*names, "num_heads", "norm_eps"] if has_same_weights and name not in earlier]
        taken += ["act_layer", "no_embed_class", "mask_token", "interpolate_antialias", "interpolate_offset"]
        stored = described.get("preprocessing")
        return cls(
            {name: described["architecture"].get(name, getattr(Architecture, name)) for name in taken},
            stored and Preprocessing(**stored),
            "split_rules" not in manifest["facts"],
            earlier,
        )

    def with_own_recipe(self, config: Config) -> Config:
        """Returns `config` without the keys that vit_large.yaml gained after this run began."""
        if config.model.name != "vit_large_2d_patch16_224":
            return config
        gained = [key for key in _GAINED_BY_VIT_LARGE if getattr(config.model, key) and key not in self.model_keys]
        for key in gained:
            log.info(f"This run began without model.{key}, and goes on without it.")
        return config.model_copy(update={"model": config.model.model_copy(update=dict.fromkeys(gained))})


def _manifest(config: Config) -> dict[str, Any] | None:
    named = [] if config.resume in ("auto", "never") else [Path(config.resume).expanduser()]
    for place in [Path(config.output or "runs/run").expanduser(), *named]:
        for folder in [*checkpoint_folders(place / "checkpoints").values(), *checkpoint_folders(place).values(), place]:
            try:
                return Checkpoint.open(folder).manifest
            except (InputError, OSError):
                continue  # `RunFolder.claim` says what is wrong
    return None

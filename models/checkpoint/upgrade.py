"""Turns the JSON of older releases into today's as it is read. No other file knows an older format.

Manifest 1 was written by two releases, of which the later added checksums, tasks and `facts.split_rules`.
Descriptions 2 to 4 each added keys to the one before: the task, the base, and the range of deep pixels.
"""

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..architecture import options
from ..errors import InputError
from .folders import MANIFEST, METADATA, checkpoint_folders

MANIFEST_VERSION = 2
DESCRIPTION_VERSION = 5

_FIRST_SPLIT_FOLDERS = ["train", "training", "val", "valid", "validation", "test"]
# vit_large.yaml sets these today. Its earlier runs go on without them.
_GAINED_BY_VIT_LARGE = ("model.drop_path_uniform", "model.no_embed_class")
# These say which experiment a run is, so a config that drops one is not completed from the record.
_IDENTITY = ("task.", "model.name", "model.weights", "model.lora", "data.source", "data.root", "data.train", "data.val")
# These may differ each time that a run is started.
_PER_LAUNCH = (
    "parallel.",
    "checkpoint.",
    "model.base",
    "train.max_steps",
    "train.patience",
    "train.profile",
    "data.workers",
)


def upgrade_description(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a stored description in the current format. Refuses one from a later release."""
    if stored["version"] > DESCRIPTION_VERSION:
        raise InputError(f"these weights have format version {stored['version']}: upgrade vit2d to read them")
    # Only fields that differ from their default are stored, so a new option needs no new version: a release refuses
    # just the weights that use it.
    unknown = sorted(stored["architecture"].keys() - options().keys())
    if unknown:
        raise InputError(f"these weights set {', '.join(unknown)}, unknown to this release: upgrade vit2d to read them")
    if stored["version"] == DESCRIPTION_VERSION:
        return stored
    description: dict[str, Any] = {"task": None, "backbone_prefix": "", "base": None, **copy.deepcopy(dict(stored))}
    preprocessing = description["preprocessing"]
    if preprocessing and not preprocessing.get("value_range"):
        preprocessing["assumed_range"] = _assumed_range(description["architecture"])
    if preprocessing and "masks" in (description["task"] or {}):  # it named a crop that segmentation never made
        preprocessing |= {"crop_pct": 1.0, "squash": description["task"]["fit"] == "resize", "style": "timm"}
    masks = (description["task"] or {}).get("masks")
    if masks:  # it ignored one value at most
        masks["ignored"] = [] if masks["ignored"] is None else [masks["ignored"]]
    if description["base"] is not None:
        # A run stood for its last checkpoint. Today one that stopped early stands for its best.
        checkpoints = checkpoint_folders(Path(description["base"]["location"], "checkpoints"))
        description["base"]["location"] = str(next(iter(checkpoints.values()), description["base"]["location"]))
    return description | {"version": DESCRIPTION_VERSION}


def _assumed_range(architecture: Mapping[str, Any]) -> str | None:
    """Returns the rule by which a model without a range was trained on deep pixels, if it may have been."""
    if architecture.get("num_frames") or architecture.get("in_chans", 3) not in (1, 3):
        return "type"
    is_of_first_release = {"num_frames", "projection_dim", "mlp_drop_rate"} <= architecture.keys()  # it wrote defaults
    return "picture" if is_of_first_release else None


def upgrade_manifest(stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Returns a stored manifest in the current format. Refuses one from a later release."""
    if stored["version"] > MANIFEST_VERSION:
        raise InputError(f"{folder} has checkpoint format {stored['version']}: upgrade vit2d to read it")
    if stored["version"] == MANIFEST_VERSION:
        return dict(stored)
    config = copy.deepcopy(stored["config"])
    invariants = stored["facts"]
    splits = {"train_samples": invariants["train_samples"], "fingerprint": invariants["file_list"], "is_strict": False}
    pinned = []
    if "split_rules" not in invariants:
        splits |= {"folders": _FIRST_SPLIT_FOLDERS, "groups_rows": False}
        if config["data"]["source"] == "list":
            config["data"]["columns"] = config["data"].get("columns", {}) | {"split": "none"}
    recipe = _recipe(config)
    if config["model"].get("name") == "vit_large_2d_patch16_224":
        pinned = [key for key in _GAINED_BY_VIT_LARGE if key not in recipe]
    return {
        "version": MANIFEST_VERSION,
        "progress": _progress(stored, folder),
        "config": config,
        "recipe": {"name": "that of an earlier release", "values": recipe | dict.fromkeys(pinned), "pinned": pinned},
        "splits": splits,
        "classes": invariants["classes"],
        "schedule_steps": invariants["schedule_steps"],
        "description": stored["description"],
        "loss_scale": _loss_scale(stored),
        "layouts": stored["layouts"],
        "buffers": stored.get("buffers", []),
        "constants": _lamb_steps(stored, folder),
        "files": stored["files"],
        "file_checksums": stored.get("file_checksums", {}),
    }


def _recipe(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the run's settings by dotted key. It did not note which were defaults, and the defaults have changed."""
    values = {
        f"{name}.{key}": value
        for name, section in config.items()
        if isinstance(section, dict)
        for key, value in section.items()
    }
    if "data.columns" in values:
        values |= {f"data.columns.{key}": value for key, value in values.pop("data.columns").items()}
    return {key: value for key, value in values.items() if not key.startswith(_IDENTITY + _PER_LAUNCH)}


def _progress(stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    progress = dict(stored["progress"], score_name=stored.get("score_name", "val_top1"))
    if "best_top1" in progress:
        progress["best_score"] = progress.pop("best_top1")
        progress["best_step"] = _first_step_with(progress["best_score"], folder)
    patience = stored["config"]["train"].get("patience")
    stopped_early = patience is not None and progress["validations_since_best"] >= patience
    return progress | {"score_to_beat": progress["best_score"], "stopped_early": stopped_early}


def _first_step_with(score: float | None, folder: Path) -> int | None:
    """Returns the earliest step of the run that has `score`. The first release did not note its best step."""
    for step, other in reversed(checkpoint_folders(folder.parent).items()):
        with suppress(OSError, ValueError, KeyError):
            if score is not None and json.loads((other / MANIFEST).read_bytes())["score"] == score:
                return step
    return None


def _loss_scale(stored: Mapping[str, Any]) -> dict[str, Any] | None:
    if stored["config"]["train"]["precision"] != "fp16":
        return None
    numbers = stored["optimization"]
    counts = {"good_steps": numbers["good_steps"], "skipped_steps": numbers.get("skipped_steps", 0)}
    return {"scale": numbers["loss_scale"], **counts}


def _lamb_steps(stored: Mapping[str, Any], folder: Path) -> dict[str, float]:
    """Returns a step count for each trained parameter. The first release kept one for all of LAMB's."""
    count = stored["optimization"].get("lamb_step")
    if not count:
        return {}
    metadata = (folder / METADATA).read_bytes()
    trained = [name for name in stored["layouts"] if f"optimizer.{name}.exp_avg".encode() in metadata]
    return {f"optimizer.{name}.step": count for name in trained}

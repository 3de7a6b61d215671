"""Refusing keys that are set and would have no effect."""

from functools import reduce
from pathlib import Path

from ...models import InputError
from ..config import Config
from ..data import LabelKind

_TRANSFORMS = ("crop", "hflip", "vflip", "quarter_turns", "color_jitter", "auto_augment", "random_erasing")


def refuse_unread_root(config: Config) -> None:
    """Refuses a folder of the user's beside a source that they did not choose, and that would not read it."""
    data = config.data
    named = [key for key in ("root", "train", "val") if getattr(data, key) is not None]
    own = [f"data.{key}" for key in named if f"data.{key}" not in config.provenance.shipped]
    is_unread = data.source == "digits"
    if data.source.startswith("fashion_") and "data.source" in config.provenance.shipped and data.root is not None:
        root = Path(data.root).expanduser()
        has_its_files = any(any(root.glob(f"{below}*-ubyte*")) for below in ("", "FashionMNIST/raw/"))
        is_unread = any(root.glob("*")) and not has_its_files
    if own and is_unread:
        raise InputError(
            f"{own[0]} is set, and data.source is {data.source}, which would not train on those files. Set data.source "
            "to folder for a folder of classes, or to list, masks, video, shards or custom."
        )


def refuse_unused_keys(config: Config, kind: LabelKind, has_finished_inputs: bool) -> None:
    """Passes over keys at their defaults, and those of a shipped config, which also serves as a base for other jobs."""
    defaults = Config.model_construct()
    for key, reason in _without_effect(config, kind, has_finished_inputs).items():
        value, default = (reduce(getattr, key.split("."), settings) for settings in (config, defaults))
        if value != default and key not in config.provenance.shipped:
            raise InputError(f"{key} would have no effect: {reason}. Leave it out.")


def _without_effect(config: Config, kind: LabelKind, has_finished_inputs: bool) -> dict[str, str]:
    source = config.data.source
    task = config.task.name if config.task.own is None else None
    reasons: dict[str, str] = {}

    def unused(reason: str, *keys: str) -> None:
        reasons.update(dict.fromkeys(keys, reason))

    if kind != "mask":
        unused("it is for segmentation", "data.fit", "data.window_overlap", "data.mask_values", "data.ignore_value")
    elif source == "custom":
        unused(
            "a Dataset's masks should hold the classes' indices, and 255 where a pixel is ignored",
            "data.mask_values",
            "data.ignore_value",
        )
    if kind == "mask" and config.data.crop_pct != 1:
        unused("segmentation does not crop", "data.crop_pct")
    if source not in ("list", "shards", "custom"):
        unused(f"data.source {source} has no columns", "data.columns", "data.tag_separator")
    if has_finished_inputs and kind != "mask":
        unused("the Dataset gives float tensors, which are used as they are", *(f"augment.{k}" for k in _TRANSFORMS))
    if task not in (None, "classification"):
        unused("it is for classification", "train.loss", "train.bce_threshold")
    if task in ("regression", "mae"):
        unused(f"{task} has no labels to smooth", "train.label_smoothing")
    if config.optimizer.name != "sgd":
        unused("it is for sgd", "optimizer.momentum", "optimizer.nesterov")
    return reasons

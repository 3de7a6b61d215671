"""The values of the keys that a config leaves unset, for each kind of job. docs/recipes.md has their sources."""

import math
from dataclasses import dataclass
from typing import Any

from ...models.checkpoint import Recipe
from ..config import Config
from ..model_builder import ModelBuilder

_SMALLEST_BATCH = 16
_LARGEST_BATCH = 256
_SEGMENTATION_BATCH = 16  # each image gives thousands of labels
_FEWEST_STEPS = 500  # the batch grows only while the run keeps this many
_FEWEST_STEPS_AN_EPOCH = 16  # likewise, where the length is given in steps
_WARMUP_SHARE = 0.05
_SHALLOWEST_WITH_DROP_PATH = 12
_USUAL_WIDTH = 768  # a narrower body bears a higher rate


@dataclass(frozen=True)
class _Kind:
    """Its rates are AdamW's at `batch`, and follow the batch's square root."""

    name: str
    source: str
    batch: int
    lr: float
    epochs: int
    head_lr: float | None = None
    layer_decay: float | None = None
    weight_decay: float = 0.05
    drop_path_rate: float = 0.0


_SCRATCH = _Kind("from scratch", "DeiT", batch=1024, lr=1e-3, epochs=100, drop_path_rate=0.1)
_MAE = _Kind("from scratch", "MAE", batch=4096, lr=2.4e-3, epochs=100)
_FINE_TUNING = _Kind(
    "fine-tuning", "EoMT, DINOv2 and MAE", batch=16, lr=3.5e-5, epochs=20, head_lr=1e-3, layer_decay=0.9
)
_LORA = _Kind("LoRA", "PEFT", batch=16, lr=9e-4, epochs=20, head_lr=1e-3)
_FROZEN = _Kind("frozen body", "MAE", batch=16, lr=2e-3, epochs=20, weight_decay=0.0)


def choose_recipe(
    builder: ModelBuilder, names: list[str], samples: int | None = None, can_augment: bool = True
) -> Recipe:
    """Returns the recipe for a new run on so many training `samples`, or on a large set if they are not known."""
    config = builder.config
    if config.recipe == "none":
        return Recipe("none")
    kind = _kind_of(config)
    has_new_head = config.model.weights is not None and builder.has_new_head(names)
    batch = config.train.batch_size if config.is_set("train.batch_size") else _batch_size(config, kind, samples)
    values: dict[str, Any] = {"train.batch_size": batch}
    if config.train.max_steps is None:
        values["train.epochs"] = kind.epochs
    values |= _optimizer(builder, kind, min(batch, samples or batch), has_new_head)
    if samples is not None and not config.is_set("schedule.warmup_epochs"):
        values["schedule.warmup_steps"] = round(_WARMUP_SHARE * _total_steps(config, kind, samples, batch))
    values["train.clip_grad_norm"] = 1.0
    if config.task.own is None:  # what helps a user's own objective is not known
        values |= _regularisation(builder, kind, has_new_head)
        values |= _augmentation(config) if can_augment else {}
    return Recipe(kind.name, kind.source, {key: value for key, value in values.items() if not config.is_set(key)})


def _kind_of(config: Config) -> _Kind:
    if config.model.weights is None:
        return _MAE if config.task.name == "mae" else _SCRATCH
    if config.model.overrides.get("lora"):
        return _LORA
    return _FROZEN if config.train.freeze_backbone else _FINE_TUNING


def _batch_size(config: Config, kind: _Kind, samples: int | None) -> int:
    largest = _SEGMENTATION_BATCH if config.task.name == "segmentation" else _LARGEST_BATCH
    if samples is None:
        ideal = float(largest)
    elif config.train.epochs is None and config.train.max_steps is not None:
        ideal = samples / _FEWEST_STEPS_AN_EPOCH
    else:
        ideal = samples * (config.train.epochs or kind.epochs) / _FEWEST_STEPS
    batch = 2 ** math.floor(math.log2(min(max(ideal, _SMALLEST_BATCH), largest)))
    return max(batch, config.train.accumulation)


def _total_steps(config: Config, kind: _Kind, samples: int, batch: int) -> int:
    if config.train.epochs is None and config.train.max_steps is not None:
        return config.train.max_steps
    return (config.train.epochs or kind.epochs) * math.ceil(samples / batch)


def _optimizer(builder: ModelBuilder, kind: _Kind, batch: int, has_new_head: bool) -> dict[str, Any]:
    config = builder.config
    values: dict[str, Any] = {}
    if config.optimizer.name in ("adamw", "adam"):  # the rates are no guide to another optimizer's
        scale = math.sqrt(batch / kind.batch)
        narrowness = 1.0
        if builder.has_vit and kind not in (_LORA, _FROZEN):
            narrowness = _USUAL_WIDTH / builder.outline().architecture.embed_dim
        values["optimizer.lr"] = _rounded(kind.lr * scale * math.sqrt(narrowness))
        # A rate that the user sets is the highest of any parameter.
        if kind.head_lr and has_new_head and not config.is_set("optimizer.lr"):
            values["optimizer.head_lr"] = _rounded(kind.head_lr * scale)
    if kind.layer_decay and builder.has_vit:
        values["optimizer.layer_decay"] = kind.layer_decay
    values["optimizer.weight_decay"] = kind.weight_decay
    if config.task.name == "mae":
        values["optimizer.betas"] = [0.9, 0.95]
    return values


def _regularisation(builder: ModelBuilder, kind: _Kind, has_new_head: bool) -> dict[str, Any]:
    config = builder.config
    architecture = builder.outline().architecture
    values: dict[str, Any] = {}
    has_own_rate = architecture.drop_path_rate or "drop_path_rate" in config.model.arguments
    if config.task.name != "mae" and not has_own_rate:
        values["model.drop_path_rate"] = kind.drop_path_rate if architecture.depth >= _SHALLOWEST_WITH_DROP_PATH else 0
    if config.task.name == "classification" and config.train.loss == "ce":
        values["train.label_smoothing"] = 0.1
    if has_new_head and config.task.name != "mae":
        values["model.head_init_scale"] = 0.001
    return values


def _augmentation(config: Config) -> dict[str, Any]:
    """Returns only what cannot change a label. A crop can cut off a tag or a counted thing, and a flip swaps sides."""
    if config.task.name == "mae":
        crop = {"augment.crop": "resized", "augment.scale": [0.2, 1.0]}
        return ({} if config.is_set("augment.crop") else crop) | {"augment.hflip": 0.5}
    if config.task.name == "classification" and not config.is_set("augment.crop"):
        return {"augment.crop": "resized", "augment.scale": [0.7, 1.0]}
    return {}


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")

"""The values of the keys that a config leaves unset, for each kind of job. docs/recipes.md has their sources."""

import math
from typing import Any

from ...models.checkpoint import Recipe
from ..config import Config
from ..model_builder import ModelBuilder
from ..tasks import Hyperparameters, Task, TaskRecipe

_SMALLEST_BATCH = 16
_MIN_STEPS = 500  # the batch grows only while the run keeps this many
_MIN_STEPS_PER_EPOCH = 16  # the same limit, for a run whose length is given in steps
_MIN_DEPTH_FOR_DROP_PATH = 12
_REFERENCE_WIDTH = 768  # from scratch, a narrower backbone bears a higher rate
# Adam moves each weight by about the rate, so in fine-tuning, small weights need a small rate.
_REFERENCE_RMS = 0.02
_RMS_RANGE = (0.005, 0.1)
_NEW_HEAD_SCALE = 0.001
_MUON_MOMENTUM = 0.95  # timm's default

_FROM_SCRATCH = Hyperparameters("from scratch", "DeiT", batch_size=1024, lr=1e-3, epochs=100, drop_path_rate=0.1)
_FINE_TUNING = Hyperparameters(
    "fine-tuning", "EoMT, DINOv2 and MAE", batch_size=16, lr=3e-5, epochs=20, head_lr=1e-3, layer_decay=0.9
)
_LORA = Hyperparameters("LoRA", "PEFT", batch_size=16, lr=9e-4, epochs=20, head_lr=1e-3, follows_model=False)
_FROZEN = Hyperparameters(
    "frozen body", "MAE", batch_size=16, lr=2e-3, epochs=20, weight_decay=0.0, follows_model=False
)


def choose_recipe(
    builder: ModelBuilder, task: Task, names: list[str], samples: int | None = None, can_augment: bool = True
) -> Recipe:
    """Returns the recipe for a new run on so many training `samples`, or on a large set if they are not known."""
    config = builder.config
    if config.recipe == "none":
        return Recipe("none")
    saved = builder.saved_task(task).get("state", {})
    inherited = {f"task.{key}": saved[key] for key in type(task).recipe_keys if key in saved}
    task_recipe = type(task).default_recipe(config.with_values(inherited))
    job = _hyperparameters(config, task_recipe)
    has_new_head = config.model.weights is not None and builder.has_new_head(task, names)
    batch_size = _batch_size(config, job, samples, task_recipe.largest_batch_size)

    values: dict[str, Any] = {"train.batch_size": batch_size}
    if config.train.max_steps is None:
        values["train.epochs"] = job.epochs
    real_batch_size = min(batch_size, samples or batch_size)
    values |= _optimizer_values(builder, job, real_batch_size, has_new_head, task_recipe.head_lr_factor)
    if samples is not None:
        steps = _total_steps(config, job, samples, batch_size)
        if not config.is_set("schedule.warmup_epochs"):
            values["schedule.warmup_steps"] = round(job.warmup_share * steps)
        if task_recipe.validations and not config.is_set("train.eval_every_epochs"):
            values["train.eval_every_steps"] = math.ceil(steps / task_recipe.validations)
    values["train.clip_grad_norm"] = 1.0
    if task_recipe.uses_drop_path:
        values |= _drop_path_values(builder, job)
    if task_recipe.shrinks_new_head and has_new_head:
        values["model.head_init_scale"] = _NEW_HEAD_SCALE
    for key, value in task_recipe.values.items():
        if can_augment or not key.startswith("augment."):
            values[key] = value
    return Recipe(job.name, job.source, {key: value for key, value in values.items() if not config.is_set(key)})


def _hyperparameters(config: Config, task_recipe: TaskRecipe) -> Hyperparameters:
    if task_recipe.job is not None:
        return task_recipe.job
    if config.model.weights is None:
        return _FROM_SCRATCH
    if config.model.overrides.get("lora"):
        return _LORA
    return _FROZEN if config.train.freeze_backbone else _FINE_TUNING


def _batch_size(config: Config, job: Hyperparameters, samples: int | None, largest: int) -> int:
    """Returns the config's batch size, or else the largest power of two that leaves the run enough steps."""
    if config.is_set("train.batch_size"):
        return config.train.batch_size
    if samples is None:
        ideal = float(largest)
    elif config.train.epochs is None and config.train.max_steps is not None:
        ideal = samples / _MIN_STEPS_PER_EPOCH
    else:
        ideal = samples * (config.train.epochs or job.epochs) / _MIN_STEPS
    bounded = min(max(ideal, _SMALLEST_BATCH), largest)
    batch_size: int = 2 ** math.floor(math.log2(bounded))
    return max(batch_size, config.train.accumulation)


def _total_steps(config: Config, job: Hyperparameters, samples: int, batch_size: int) -> int:
    if config.train.epochs is None and config.train.max_steps is not None:
        return config.train.max_steps
    return (config.train.epochs or job.epochs) * math.ceil(samples / batch_size)


def _optimizer_values(
    builder: ModelBuilder, job: Hyperparameters, batch_size: int, has_new_head: bool, head_lr_factor: float
) -> dict[str, Any]:
    config = builder.config
    values: dict[str, Any] = {}
    if config.optimizer.name == "muon":
        values["optimizer.momentum"] = _MUON_MOMENTUM
    if config.optimizer.name in ("adamw", "adam", "muon"):  # the rates are no guide to another optimizer's
        batch_scale = math.sqrt(batch_size / job.batch_size)
        values["optimizer.lr"] = _two_digits(job.lr * batch_scale * _model_scale(builder, job))
        # A rate that the user sets is the highest of any parameter.
        if job.head_lr and has_new_head and not config.is_set("optimizer.lr"):
            values["optimizer.head_lr"] = _two_digits(job.head_lr * batch_scale * head_lr_factor)
    if job.layer_decay and builder.has_vit:
        values["optimizer.layer_decay"] = job.layer_decay
    values["optimizer.weight_decay"] = job.weight_decay
    return values


def _model_scale(builder: ModelBuilder, job: Hyperparameters) -> float:
    """Returns the factor by which this backbone's rate differs from the job's."""
    if not builder.has_vit or not job.follows_model:
        return 1.0
    architecture = builder.outline().architecture
    if builder.weights is None:
        return math.sqrt(_REFERENCE_WIDTH / architecture.embed_dim)
    # One matrix stands for all, since a model's blocks differ far less than models do.
    matrix = builder.weights.tensors.get(f"blocks.{architecture.depth // 2}.attn.proj.weight")
    if matrix is None:
        return 1.0
    rms = float(matrix.load().double().square().mean().sqrt())
    lowest, highest = _RMS_RANGE
    return min(highest, max(lowest, rms)) / _REFERENCE_RMS


def _drop_path_values(builder: ModelBuilder, job: Hyperparameters) -> dict[str, Any]:
    """Returns the rate of drop-path, unless the model has one of its own."""
    architecture = builder.outline().architecture
    if architecture.drop_path_rate or "drop_path_rate" in builder.config.model.arguments:
        return {}
    is_deep = architecture.depth >= _MIN_DEPTH_FOR_DROP_PATH
    return {"model.drop_path_rate": job.drop_path_rate if is_deep else 0}


def _two_digits(rate: float) -> float:
    return float(f"{rate:.2g}")

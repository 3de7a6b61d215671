"""The config's ViT before it is built: its arguments, its weights and its preprocessing."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..models import Grid, InputError, VisionTransformer2D, create_model
from ..models.architecture import Role, options
from ..models.building import Options
from ..models.checkpoint import PINNED_BASE, Description, Manifest
from ..models.layers import Lora
from ..models.parallel import World, check_token_split, process_count, replica_count
from ..models.preprocessing import Preprocessing
from ..models.registry import outline
from ..models.weights import (
    Weights,
    WeightsSource,
    find,
    open_weights,
    open_without_base,
    require_preprocessing,
    require_settled,
    resolve_arguments,
)
from .config import Config
from .data import Fields, Fit, source_for
from .monitoring import log
from .tasks import Task, task_name


@dataclass(frozen=True)
class ModelBuilder:
    """Creates the config's ViT: it holds its name and arguments, and the weights that it starts from."""

    config: Config
    name: str | None
    arguments: dict[str, Any]
    weights: Weights | None
    makes_head_from_text: bool = False
    measured: Mapping[str, Any] = field(default_factory=dict)  # fields of the preprocessing, from deep pixels
    record: Description | None = None  # of the run that is resumed

    @classmethod
    def for_training(cls, config: Config, classes: int | None = None, world: World | None = None) -> "ModelBuilder":
        """Returns the builder for a new run. Without a number of `classes`, that comes from the config, if it tells."""
        model = config.model
        weights = open_config_weights(config, world)
        arguments = model.overrides
        count = classes or len(config.data.classes) or source_for(config.data.source).class_count
        if count:
            arguments = {"num_classes": count} | arguments
        if classes and arguments["num_classes"] < classes:
            raise InputError(
                f"model.num_classes is {arguments['num_classes']}, and the data has {classes}. Leave it out."
            )
        if weights is not None and model.name is None:
            arguments = {"quantization": None, "lora": None} | arguments
            weights, arguments = resolve_arguments(weights, arguments, model.strict)
        elif weights is not None and model.name is not None:
            if model.strict and outline(model.name, **model.arguments).architecture.rope_type == "none":
                require_settled(weights, arguments)
            arguments = _variant_of(weights, model.strict) | arguments
        elif model.name is None:  # a Task's own model, of which only the input's shape is known
            arguments = {"patch_size": 1} | arguments
        # SigLIP gets a plain head unless it is asked, since timm and transformers can take only that.
        return cls(config, model.name, arguments, weights).with_text_head(bool(model.templates) or _is_clip(weights))

    @classmethod
    def resuming(cls, config: Config, manifest: Manifest, world: World | None = None) -> "ModelBuilder":
        """Returns the builder for the model that a run recorded. Its first weights are opened only as its base."""
        record = manifest.description
        roles = (Role.VARIANT, Role.SIZE, Role.INPUT)
        recorded = {name: getattr(record.architecture, name) for role in roles for name in options(role)}
        if config.model.name is not None:  # the name gives the rest, and its factory may not take every field
            outlined = outline(config.model.name, **config.model.arguments).architecture
            recorded = {name: value for name, value in recorded.items() if value != getattr(outlined, name)}
        weights = None if record.base is None else _open_base(config, manifest, world)
        return cls(config, config.model.name, recorded | config.model.overrides, weights, record=record)

    @classmethod
    def for_inference(cls, config: Config, world: World | None = None) -> "ModelBuilder":
        """Returns the builder for the model that the config's weights were made for."""
        weights = open_config_weights(config, world)
        if weights is None:
            raise InputError("name the weights: a file, a folder, a run, a Hugging Face id or a timm name")
        trained = weights.known_fields.get("lora")
        asked = config.model.overrides.get("lora")
        if trained and asked and Lora.of(asked) != trained:
            log.info(f"model.lora is not used: {weights.origin} keeps the adapters that it was trained with.")
        overrides = config.model.overrides
        if config.model.name and "num_heads" not in weights.known_fields:
            overrides = {"num_heads": _configured_heads(config)} | overrides
        weights, arguments = resolve_arguments(weights, overrides, config.model.strict)
        builder = cls(config, None, arguments, weights)
        is_zero_shot = weights.has_text_tower and not weights.known_fields["num_classes"]
        return builder.with_text_head(bool(config.model.templates) or _is_clip(weights) or is_zero_shot)

    def with_text_head(self, wanted: bool) -> "ModelBuilder":
        """Returns a builder whose head is made from the classes' names by the weights' text tower, if `wanted`."""
        if not wanted:
            return self
        cosine = {} if self.arguments.get("projection_dim") else {"cosine_head": True}
        return replace(self, arguments=self.arguments | cosine, makes_head_from_text=True)

    @property
    def has_vit(self) -> bool:
        saved = self.record or self.weights
        return self.name is not None or (saved is not None and saved.backbone_prefix is not None)

    def has_new_head(self, task: Task, names: list[str]) -> bool:
        """Returns whether the weights lack a head or decoder for this task and these classes, tags or numbers."""
        if self.weights is None or self.makes_head_from_text:
            return self.weights is None
        if task_name(task) != (self.weights.task["name"] if self.weights.task else "classification"):
            return True
        return set(map(str.casefold, self.weights.class_names or [])) != set(map(str.casefold, names))

    def saved_task(self, task: Task) -> dict[str, Any]:
        """Returns what the resumed run, or else the weights, record of their task, if it is this one."""
        saved = self.record or self.weights
        if saved is None or saved.task is None or saved.task["name"] != task_name(task):
            return {}
        return saved.task

    def fit(self, task: Task) -> Fit:
        """Returns how images reach the model's size. A task with a value for each pixel must see all of them."""
        if not Fields.of(task.labels).main.is_dense:
            return "crop"
        if self.config.data.fit == "windows" or self.config.data.fit == "resize":
            return self.config.data.fit
        return self.saved_task(task).get("fit") or "windows"

    def with_values(self, values: Mapping[str, Any]) -> "ModelBuilder":
        """Returns the builder with these values for the dotted keys that its config leaves unset."""
        config = self.config.with_values(values)
        gained = {name: value for name, value in config.model.overrides.items() if f"model.{name}" in values}
        return replace(self, config=config, arguments=self.arguments | gained)

    def of_a_vit(self) -> "ModelBuilder":
        """Returns itself, and raises if the config names no ViT, but leaves the whole model to a Task."""
        if not self.has_vit:
            raise InputError("this needs a ViT: set model.name (see `vit2d models`) or model.weights")
        return self

    def with_classes(self, count: int) -> "ModelBuilder":
        return replace(self, arguments=self.arguments | {"num_classes": count})

    def options(self) -> Options:
        train = self.config.train
        parallel = self.config.parallel
        return Options(
            seed=self.config.seed,
            dtype=self.arguments.get("dtype", torch.float32),
            precision=train.precision,
            recompute=train.recomputation.setting,
            memory=parallel.memory or "fast",
            offload=parallel.offload,
            bf16_weights=tuple(self.config.model.bf16_weights),
            compile=train.compile,
            overlap=parallel.overlap,
            freeze_backbone=train.freeze_backbone,
        )

    def create(self, grid: Grid, **chosen: Any) -> VisionTransformer2D:
        arguments: dict[str, Any] = self.arguments | vars(self.options()) | chosen
        if self.name is None:
            return VisionTransformer2D(grid=grid, **arguments)
        return create_model(self.name, grid=grid, **arguments)

    def outline(self) -> VisionTransformer2D:
        """Returns the ViT on the meta device."""
        return self.create(Grid(device="meta"))

    def preprocessing(self, data_default: Preprocessing | None, channels: int, fit: Fit = "crop") -> Preprocessing:
        """Returns what the config sets; else what was measured; else that of the run, the weights or the data set."""
        data = self.config.data
        saved = None
        if self.record is not None:
            saved = self.record.preprocessing
        elif self.weights is not None:
            saved = self.weights.preprocessing or self.weights.family_preprocessing
            if "mean" not in self.measured and not (data.mean and data.std):
                require_preprocessing(self.weights)
        default = replace(saved or data_default or Preprocessing(), **self.measured)

        keys = ("mean", "std", "crop_pct", "interpolation", "value_range", *(["spacing"] if default.spacing else []))
        given = {name: getattr(data, name) for name in keys}
        value_range = data.value_range or default.value_range
        if value_range and not all(0 <= mean <= 1 for mean in data.mean):
            low, high = value_range  # the mean and the deviation are in the files' own units
            given["mean"] = [(mean - low) / (high - low) for mean in data.mean]
            given["std"] = [std / (high - low) for std in data.std]
        chosen = replace(default, **{name: value for name, value in given.items() if value}).for_channels(channels)
        if fit != "crop":
            return replace(chosen, crop_pct=1.0, squash=fit == "resize", border=False, style="timm")
        if data.fit in ("squash", "pad"):
            return replace(chosen, squash=data.fit == "squash", border=data.fit == "pad", crop_pct=data.crop_pct or 1.0)
        return replace(chosen, squash=False, border=False) if data.fit == "crop" else chosen


def join_world(config: Config) -> World:
    """Joins the job's processes. A grid that does not fit them is refused here, before any data is read."""
    parallel = config.parallel
    if parallel.shape is not None:
        replica_count(*parallel.shape, process_count())
        if parallel.token_split != "auto":
            check_token_split(*parallel.shape, parallel.token_split)
    world = World(parallel.device, parallel.timeout)
    torch.backends.cuda.matmul.allow_tf32 = config.train.tf32
    if config.notice:
        log.info(config.notice)
    return world


def open_config_weights(config: Config, world: World | None = None) -> Weights | None:
    """Opens model.weights. In a `world` rank 0 alone looks for them, so all open the same, and one asks the hub."""
    model = config.model
    if model.weights is None:
        return None
    try:
        source = _find_on_first_rank(model.weights, world)
    except InputError as error:
        if model.base is None:
            raise
        raise InputError(f"{error}. If it has moved, change model.weights: model.base is for a run's base.") from None
    return open_weights(
        source, ema=model.ema, num_heads=_configured_heads(config), prefix=model.prefix, base=model.base
    )


def _open_base(config: Config, manifest: Manifest, world: World | None) -> Weights:
    """Opens the weights that hold a run's frozen body: those that it recorded, unless they have moved."""
    base = manifest.description.base
    assert base is not None
    if config.model.weights is None:
        raise InputError("this run holds only what was trained: set model.weights to its base")
    places = [base.location, config.model.weights]
    if Path(base.location).name == PINNED_BASE:
        places.insert(0, str(Path(config.output or "runs/run").expanduser() / PINNED_BASE))
    if config.model.weights != manifest.config["model"].get("weights") and Path(base.location).name != PINNED_BASE:
        places = [config.model.weights]
    place = next((place for place in places if place.startswith("hf-hub:") or Path(place).exists()), places[-1])
    moved = config.model.model_copy(update={"weights": place})
    architecture = manifest.description.architecture
    if moved.num_heads is None:
        moved = moved.model_copy(update={"num_heads": architecture.num_heads})
    weights = open_config_weights(config.model_copy(update={"model": moved}), world)
    assert weights is not None
    # The fingerprint covers the tensors. Settings files beside them may have been edited since.
    settled = {name: getattr(architecture, name) for name in ("act_layer", "norm_eps", "num_heads")}
    return replace(weights, known_fields=weights.known_fields | settled)


def recorded_in_config_weights(config: Config) -> Weights:
    """Joins the ranks, and opens the weights without their base."""
    assert config.model.weights is not None
    world = World(config.parallel.device, config.parallel.timeout)
    return open_without_base(_find_on_first_rank(config.model.weights, world), config.model.prefix)


def _find_on_first_rank(weights: str, world: World | None) -> WeightsSource:
    look = partial(find, weights)
    return look() if world is None else world.on_first_rank_without_limit(look)


def _variant_of(weights: Weights, strict: bool) -> dict[str, Any]:
    """Returns the fields in which a named model follows its weights. Unless `strict`, keys may simply be missing."""
    known = weights.assumed | weights.known_fields
    variant = {name: known[name] for name in options(Role.VARIANT) if name in known}
    if not strict and "global_pool" in weights.assumed:
        for name in ("class_token", "pos_embed", "final_norm", "proj_bias", "fc_norm"):
            del variant[name]
        variant["global_pool"] = "avg" if "fc_norm.weight" in weights.tensors else "token"
    return variant


def _is_clip(weights: Weights | None) -> bool:
    if weights is None or not weights.has_text_tower:
        return False
    return bool(weights.known_fields.get("projection_dim")) and not weights.known_fields["num_classes"]


def _configured_heads(config: Config) -> int | None:
    model = config.model
    if model.num_heads or model.name is None:
        return model.num_heads
    return outline(model.name, **model.arguments).architecture.num_heads

"""Every config key, with its type and default. docs/config.md explains them."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from functools import reduce
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    create_model,
    field_validator,
    model_validator,
)

from ...models.architecture import Architecture
from ...models.layer_settings import MOST_OVERLAP, Target
from .provenance import Provenance
from .task_schema import TaskConfig
from .values import (
    Amount,
    AnyCase,
    BelowOne,
    Chance,
    Count,
    Positive,
    Section,
    Text,
    Texts,
    Whole,
    as_list,
    as_text,
    auto_or,
    composed,
)

_architecture_keys: dict[str, Any] = {field.name: (field.type | None, None) for field in fields(Architecture)}  # type: ignore[operator]


class LoraConfig(Section):
    rank: Count = 8
    alpha: Positive | None = None
    targets: Annotated[list[Target], BeforeValidator(as_list), Field(min_length=1)] = list(get_args(Target))


_architecture_keys["lora"] = (LoraConfig | None, None)
_ArchitectureKeys: Any = create_model("_ArchitectureKeys", __base__=Section, **_architecture_keys)


class ModelConfig(_ArchitectureKeys):
    name: Text | None = None
    weights: Text | None = None
    strict: bool = True
    ema: bool = False
    prefix: Text | None = None
    base: Text | None = None
    class_order: Annotated[Literal["data", "listed", "timm", "torchvision"], AnyCase] = "data"
    bf16_weights: Texts = []
    templates: Texts = []
    head_init_scale: Amount = 1.0
    arguments: dict[str, Any] = {}

    @property
    def overrides(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in _architecture_keys if getattr(self, name) is not None}
        if self.lora is not None:
            given["lora"] = self.lora.model_dump()
        return given | self.arguments


class ParallelConfig(Section):
    grid: str | None = None
    memory: Annotated[Literal["fast", "saving"], AnyCase] | None = None
    offload: bool = False
    transport: Annotated[Literal["auto", "native", "direct"], AnyCase] = "auto"
    overlap: Annotated[
        Literal["auto"] | int,
        auto_or(Annotated[Count, Field(le=MOST_OVERLAP)], f"a whole number from 1 to {MOST_OVERLAP}"),
    ] = "auto"
    token_split: Annotated[Literal["auto"] | int, auto_or(Count, "a whole number from 1")] = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    timeout: Positive = 600
    device_memory_gb: Positive | None = None
    device_tflops: Positive | None = None
    bandwidth_gbit: Positive | None = None
    node_bandwidth_gbit: Positive | None = None
    gpus_per_node: Count | None = None

    @property
    def shape(self) -> tuple[int, int] | None:
        rows, _, cols = (self.grid or "").partition("x")
        return (int(rows), int(cols)) if cols else None

    @field_validator("grid")
    @classmethod
    def _rows_by_columns(cls, grid: str | None) -> str | None:
        tidy = grid and re.sub(r"\s*[x*\u00d7]\s*", "x", grid.strip().lower())
        if tidy is not None and not re.fullmatch(r"auto|[1-9]\d*x[1-9]\d*", tidy):
            raise ValueError("should be auto, or rows x columns such as 2x2")
        return tidy


SourceName = Literal[
    "digits",
    "cifar10",
    "cifar100",
    "mnist",
    "fashion_mnist",
    "fashion_mosaics",
    "folder",
    "list",
    "masks",
    "video",
    "shards",
    "custom",
]


class ColumnsConfig(Section):
    path: Text | None = None
    label: Texts = []
    split: Text | None = None


def _mask_value(value: Any) -> Any:
    """A grey level or index stays a number. A colour becomes #rrggbb."""
    if isinstance(value, list | tuple) and len(value) == 3 and all(re.fullmatch(r"\d{1,3}", str(v)) for v in value):
        value = "#" + "".join(f"{int(part):02x}" for part in value)
    text = str(value).lower()
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if not re.fullmatch(r"#[0-9a-f]{6}", text):
        raise ValueError("should hold whole numbers, or colours such as '#ff0000' in quotes or [255, 0, 0]")
    return text


def _ignore_value(value: Any) -> Any:
    word = "none" if value is None else str(value).lower()
    return word if word in ("auto", "none") else _mask_value(value)


def _rising(bounds: list[float] | None) -> list[float] | None:
    if bounds is not None and (len(bounds) != 2 or bounds[0] >= bounds[1]):
        raise ValueError("should be [lowest, highest]")
    return bounds


class DataConfig(Section):
    source: Annotated[SourceName, AnyCase] = "digits"
    root: Text | None = None
    train: Any = None
    val: Any = None
    classes: Annotated[Texts, AfterValidator(composed)] = []
    val_fraction: BelowOne = 0.1
    max_train_samples: Count | None = None
    max_val_samples: Count | None = None
    download: bool = True
    workers: Whole | None = None
    skip_damaged: bool = False
    max_pixels: Count = 100_000_000
    frame_stride: Count = 1
    columns: ColumnsConfig = ColumnsConfig()
    tag_separator: Annotated[str, Field(min_length=1)] | None = None
    mask_values: Annotated[list[Annotated[int | str, BeforeValidator(_mask_value)]], BeforeValidator(as_list)] = []
    ignore_value: Annotated[int | str, BeforeValidator(_ignore_value)] = "auto"
    fit: Annotated[Literal["windows", "resize"], AnyCase] | None = None
    window_overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.25
    value_range: Annotated[list[float] | None, AfterValidator(_rising)] = None
    mean: Annotated[list[float], BeforeValidator(as_list)] = []
    std: Annotated[list[Positive], BeforeValidator(as_list)] = []
    crop_pct: Annotated[float, Field(gt=0, le=1)] | None = None
    interpolation: Annotated[Literal["bicubic", "bilinear", "nearest"], AnyCase] | None = None


class AugmentConfig(Section):
    crop: Annotated[Literal["none", "resized", "padded"], AnyCase] = "none"
    scale: tuple[Positive, Chance] = (0.08, 1.0)
    padding: Whole = 4
    hflip: Chance = 0.0
    vflip: Chance = 0.0
    quarter_turns: bool = False
    color_jitter: Amount = 0.0
    auto_augment: str | None = None
    random_erasing: Chance = 0.0
    mixup: Amount = 0.0
    cutmix: Amount = 0.0
    mix_prob: Chance = 1.0
    repeats: Count = 1


def _steps_to_profile(value: Any) -> Any:
    return {"true": 3, "false": 0, "none": 0}.get(str(value).lower(), value)


class TrainConfig(Section):
    batch_size: Count = 256
    epochs: Count | None = None
    max_steps: Count | None = None
    accumulation: Count = 1
    precision: Annotated[Literal["fp32", "bf16", "fp16"], AnyCase] = "fp32"
    initial_scale: Positive = 65536
    tf32: bool = True
    recompute: bool = False
    compile: Annotated[Literal["auto"] | bool, auto_or(bool, "true or false")] = False
    loss: Annotated[Literal["ce", "bce"], AnyCase] = "ce"
    label_smoothing: BelowOne = 0.0
    bce_threshold: BelowOne | None = None
    clip_grad_norm: Positive | None = None
    ema_decay: BelowOne | None = None
    freeze: Texts = []
    freeze_backbone: bool = False
    shuffle: bool = True
    drop_last: bool = False
    log_every: Count = 10
    eval_every_epochs: Count = 1
    eval_every_steps: Count | None = None
    patience: Count | None = None
    profile: Annotated[Whole, BeforeValidator(_steps_to_profile)] = 0
    trackers: Annotated[list[Annotated[Literal["wandb", "mlflow"], AnyCase]], BeforeValidator(as_list)] = []


class OptimizerConfig(Section):
    name: Annotated[Literal["adamw", "adam", "sgd", "lamb"], AnyCase] = "adamw"
    lr: Amount = 1e-3
    head_lr: Amount | None = None
    weight_decay: Amount = 0.05
    decay_everything: bool = False
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: Positive = 1e-8
    momentum: BelowOne = 0.9
    nesterov: bool = False
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = None


class ScheduleConfig(Section):
    name: Annotated[Literal["cosine", "linear", "constant"], AnyCase] = "cosine"
    warmup_epochs: Amount = 0
    warmup_steps: Whole | None = None
    min_lr: Amount = 0.0
    by_epoch: bool = False


class CheckpointConfig(Section):
    every_steps: Count | None = 500
    every_epochs: Count | None = None
    keep: Count = 3
    allow_changes: Texts = []


def _none_as_word(value: Any) -> Any:
    return "none" if value is None else value


def _name_of(value: Any) -> str:
    return getattr(value, "__qualname__", None) or str(value)


class Config(Section):
    task: TaskConfig = TaskConfig()
    model: ModelConfig = ModelConfig()
    parallel: ParallelConfig = ParallelConfig()
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    recipe: Annotated[Literal["auto", "none"], BeforeValidator(_none_as_word), AnyCase] = "auto"
    seed: Whole = 0
    output: Text | None = None
    resume: Text = "auto"
    notice: str | None = None
    _provenance: Provenance = Provenance()

    @field_validator("resume", mode="before")
    @classmethod
    def _yes_or_no(cls, resume: Any) -> Any:
        words = {"true": "auto", "auto": "auto"} | dict.fromkeys(("false", "no", "none", "never"), "never")
        return words.get(str(resume).lower(), resume)

    @model_validator(mode="after")
    def _consistent(self) -> "Config":
        if self.model.name is None and self.model.weights is None and self.task.own is None:
            raise ValueError("set model.name (see `vit2d models`) or model.weights")
        if self.train.accumulation > self.train.batch_size:
            raise ValueError("train.accumulation cuts the global train.batch_size into parts, so cannot exceed it")
        if self.augment.crop == "resized" and self.augment.scale[0] > self.augment.scale[1]:
            raise ValueError("augment.scale should be [smallest, largest]")
        if self.optimizer.nesterov and not self.optimizer.momentum:
            raise ValueError("optimizer.nesterov needs a momentum")
        if self.optimizer.head_lr is not None and not self.optimizer.lr:
            raise ValueError("optimizer.head_lr needs an optimizer.lr above 0. See train.freeze_backbone.")
        return self

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    def note_provenance(self, provenance: Provenance) -> None:
        self._provenance = provenance

    def is_set(self, key: str) -> bool:
        """Returns whether the settings name this dotted key, even if they give it its default."""
        *sections, name = key.split(".")
        section: Section = reduce(getattr, sections, self)
        return name in section.model_fields_set

    def with_values(self, values: Mapping[str, Any], pinned: Collection[str] = ()) -> "Config":
        """Returns the config with these values for the dotted keys that it leaves unset, and for `pinned` ones."""
        config = self
        for key, value in values.items():
            if key in pinned or not self.is_set(key):
                config = _with_value(config, key.split("."), value)
        return config

    def for_records(self) -> dict[str, Any]:
        """Returns `plain` settings in which paths that came from the environment are still ${NAME}."""
        return self._provenance.unexpanded(self.plain())

    def plain(self) -> dict[str, Any]:
        """For YAML and JSON. A user's Dataset or Task is replaced by its class's name."""
        settings = self.model_dump(
            mode="json", exclude={"data": {"train", "val"}, "task": {"own"}, "model": {"arguments"}}
        )
        settings["model"]["arguments"] = json.loads(json.dumps(self.model.arguments, default=_name_of))
        own = self.task.own
        settings["task"]["own"] = own if own is None or isinstance(own, str) else type(own).__name__
        for split, value in (("train", self.data.train), ("val", self.data.val)):
            if self.data.source == "shards" and isinstance(value, list | tuple):
                settings["data"][split] = list(map(str, value))
                continue
            value = as_text(value)
            settings["data"][split] = value if value is None or isinstance(value, str) else type(value).__name__
        settings["model"] = {name: value for name, value in settings["model"].items() if value is not None}
        return settings


S = TypeVar("S", bound=Section)


def _with_value(section: S, path: list[str], value: Any) -> S:
    name, *rest = path
    if rest:
        return section.model_copy(update={name: _with_value(getattr(section, name), rest, value)})
    return section.model_copy(update={name: getattr(type(section).model_validate({name: value}), name)})

"""Every config key, with its type and default. docs/config.md explains them."""

import json
import os
import pkgutil
import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from functools import reduce
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from ...models.architecture import Architecture
from ...models.layer_settings import MAX_OVERLAP, Lora, Recomputation, Target
from ..registry import SOURCES
from .provenance import Provenance
from .task_schema import TaskConfig
from .values import (
    AnyCase,
    BelowOne,
    NonNegativeFloat,
    NonNegativeInt,
    OneOrMany,
    PositiveFloat,
    PositiveInt,
    Probability,
    Section,
    Text,
    Texts,
    as_text,
    auto_or,
    nfc_normalized,
    one_of,
)


class LoraConfig(Section):
    """The fields of `Lora`, with the types that turn a config's text into numbers."""

    rank: PositiveInt = Lora.rank
    alpha: PositiveFloat | None = Lora.alpha
    targets: Annotated[list[Target], OneOrMany, Field(min_length=1)] = list(Lora.targets)  # type: ignore[arg-type]


# Each field of `Architecture` is a key. None leaves it to the model's name or weights.
_architecture_keys: dict[str, Any] = {field.name: (field.type | None, None) for field in fields(Architecture)}  # type: ignore[operator]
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
    head_init_scale: NonNegativeFloat = 1.0
    arguments: dict[str, Any] = {}

    @property
    def overrides(self) -> dict[str, Any]:
        """The model's keyword arguments: the architecture's keys that are set, and `arguments`."""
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
        auto_or(Annotated[PositiveInt, Field(le=MAX_OVERLAP)], f"a whole number from 1 to {MAX_OVERLAP}"),
    ] = "auto"
    token_split: Annotated[Literal["auto"] | int, auto_or(PositiveInt, "a whole number from 1")] = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    timeout: PositiveFloat = 600
    device_memory_gb: PositiveFloat | None = None
    device_tflops: PositiveFloat | None = None
    bandwidth_gbit: PositiveFloat | None = None
    node_bandwidth_gbit: PositiveFloat | None = None
    gpus_per_node: PositiveInt | None = None

    @property
    def shape(self) -> tuple[int, int] | None:
        """The grid's rows and columns, or None if they are left to be chosen."""
        rows, _, cols = (self.grid or "").partition("x")
        return (int(rows), int(cols)) if cols else None

    @field_validator("grid")
    @classmethod
    def _parse_grid(cls, grid: str | None) -> str | None:
        tidy = grid and re.sub(r"\s*[x*\u00d7]\s*", "x", grid.strip().lower())
        if tidy is not None and not re.fullmatch(r"auto|[1-9]\d*x[1-9]\d*", tidy):
            raise ValueError("should be auto, or rows x columns such as 2x2")
        return tidy


SourceName: Any = one_of(SOURCES)


class ColumnsConfig(Section):
    path: Text | None = None
    label: Texts = []
    split: Text | None = None
    untitled: Annotated[Literal["first", "last"], AnyCase] | None = None


def _mask_value(value: Any) -> Any:
    """Returns a grey level or an index as a number, and a colour as #rrggbb."""
    if isinstance(value, list | tuple) and len(value) == 3 and all(re.fullmatch(r"\d{1,3}", str(v)) for v in value):
        value = "#" + "".join(f"{int(part):02x}" for part in value)
    text = str(value).lower()
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if re.fullmatch(r"-?\d+\.\d+", text):
        return int(float(text)) if float(text).is_integer() else float(text)
    if not re.fullmatch(r"#[0-9a-f]{6}", text):
        raise ValueError("should hold numbers, or colours such as '#ff0000' in quotes or [255, 0, 0]")
    return text


def _ignore_value(value: Any) -> Any:
    """Returns one of three words, or a list of mask values. Three whole numbers are three values, and not a colour."""
    word = "none" if value is None else str(value).lower()
    if word in ("auto", "none", "rest"):
        return word
    return [_mask_value(one) for one in value] if isinstance(value, list | tuple) else _mask_value(value)


def _fold(value: Any) -> Any:
    found = re.fullmatch(r"(\d+) ?/ ?(\d+)", str(value))
    if not found or not int(found[1]) < int(found[2]) > 1:
        raise ValueError("should be the fold's number from 0 and the count of folds, such as 0/5")
    return f"{int(found[1])}/{int(found[2])}"


def _tag_values(values: Any) -> Any:
    return {str(key).lower(): meaning for key, meaning in values.items()} if isinstance(values, dict) else values


def _check_range(bounds: list[float] | None) -> list[float] | None:
    if bounds is not None and (len(bounds) != 2 or bounds[0] >= bounds[1]):
        raise ValueError("should be [lowest, highest]")
    return bounds


def _check_spacing(spacing: list[float] | None) -> list[float] | None:
    if spacing is not None and len(spacing) != 3:
        raise ValueError("should be millimetres along the model's [frames, height, width]")
    return spacing


def _orientation(letters: str) -> str:
    letters = letters.upper()
    if len(letters) != 3 or not all(set(pair) & set(letters) for pair in ("LR", "AP", "SI")):
        raise ValueError("should be one letter each of L or R, A or P, and S or I, such as SPL")
    return letters


class DataConfig(Section):
    source: SourceName = "digits"
    root: Text | None = None
    train: Any = None
    val: Any = None
    test: Any = None
    images: Text | None = None
    masks: Text | None = None
    ids: Text | None = None
    classes: Annotated[Texts, AfterValidator(nfc_normalized)] = []
    val_fraction: BelowOne = 0.1
    fold: Annotated[str, BeforeValidator(_fold)] | None = None
    group: Text | None = None
    max_train_samples: PositiveInt | None = None
    max_val_samples: PositiveInt | None = None
    download: bool = True
    workers: NonNegativeInt | None = None
    skip_damaged: bool = False
    max_pixels: PositiveInt = 100_000_000
    frame_stride: PositiveInt = 1
    columns: ColumnsConfig = ColumnsConfig()
    tag_separator: Annotated[str, Field(min_length=1)] | None = None
    tag_values: Annotated[dict[str, Literal["present", "absent", "unknown"]], BeforeValidator(_tag_values)] = {}
    mask_values: Annotated[list[Annotated[int | str, BeforeValidator(_mask_value)]], OneOrMany] = []
    ignore_value: Annotated[int | float | str | list[int | float | str], BeforeValidator(_ignore_value)] = "auto"
    fit: Annotated[Literal["windows", "resize", "crop", "squash", "pad"], AnyCase] | None = None
    window_overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.25
    rare_class_windows: Probability | None = None
    spacing: Annotated[list[PositiveFloat] | None, AfterValidator(_check_spacing)] = None
    orientation: Annotated[str, AfterValidator(_orientation)] | None = None
    value_range: Annotated[list[float] | None, AfterValidator(_check_range)] = None
    mean: Annotated[list[float], OneOrMany] = []
    std: Annotated[list[PositiveFloat], OneOrMany] = []
    crop_pct: Annotated[float, Field(gt=0, le=1)] | None = None
    interpolation: Annotated[Literal["bicubic", "bilinear", "nearest"], AnyCase] | None = None

    @property
    def fold_numbers(self) -> tuple[int, int] | None:
        """data.fold as the fold's number and the count of folds."""
        if self.fold is None:
            return None
        number, count = self.fold.split("/")
        return int(number), int(count)


class AugmentConfig(Section):
    crop: Annotated[Literal["none", "resized", "padded"], AnyCase] = "none"
    scale: tuple[PositiveFloat, Probability] = (0.08, 1.0)
    padding: NonNegativeInt = 4
    hflip: Probability = 0.0
    vflip: Probability = 0.0
    quarter_turns: bool = False
    color_jitter: NonNegativeFloat = 0.0
    auto_augment: str | None = None
    random_erasing: Probability = 0.0
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0
    mix_prob: Probability = 1.0
    repeats: PositiveInt = 1


def _steps_to_profile(value: Any) -> Any:
    return {"true": 3, "false": 0, "none": 0}.get(str(value).lower(), value)


def _recompute(value: Any) -> Any:
    """Returns a flag, `selective`, `auto`, or the numbers of blocks as a dict."""
    if isinstance(value, str) and value.lower() in ("selective", "auto"):
        return value.lower()
    try:
        if isinstance(value, dict):
            return TypeAdapter(dict[Literal["full", "selective"], NonNegativeInt]).validate_python(value)
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(
            "should be false, selective, true, auto, or numbers of blocks such as {full: 2, selective: 10}"
        ) from None


class TrainConfig(Section):
    batch_size: PositiveInt = 256
    epochs: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    accumulation: PositiveInt = 1
    precision: Annotated[Literal["fp32", "bf16", "fp16"], AnyCase] = "fp32"
    initial_scale: PositiveFloat = 65536
    tf32: bool = True
    recompute: Annotated[bool | Literal["selective", "auto"] | dict[str, int], BeforeValidator(_recompute)] = False
    compile: Annotated[Literal["auto"] | bool, auto_or(bool, "true or false")] = False
    cuda_graph: bool = False
    image_sizes: Annotated[list[PositiveInt], OneOrMany] = []
    loss: Annotated[Literal["ce", "bce"], AnyCase] = "ce"
    label_smoothing: BelowOne = 0.0
    bce_threshold: BelowOne | None = None
    clip_grad_norm: PositiveFloat | None = None
    ema_decay: BelowOne | None = None
    freeze: Texts = []
    freeze_backbone: bool = False
    shuffle: bool = True
    drop_last: bool = False
    log_every: PositiveInt = 10
    eval_every_epochs: PositiveInt = 1
    eval_every_steps: PositiveInt | None = None
    patience: PositiveInt | None = None
    profile: Annotated[NonNegativeInt, BeforeValidator(_steps_to_profile)] = 0
    trackers: Annotated[list[Annotated[Literal["wandb", "mlflow"], AnyCase]], OneOrMany] = []

    @property
    def recomputation(self) -> Recomputation:
        """`recompute` as numbers of blocks. `auto` is none, until the planner has chosen."""
        return Recomputation() if self.recompute == "auto" else Recomputation.of(self.recompute)


class OptimizerConfig(Section):
    name: Annotated[Literal["adamw", "adam", "sgd", "lamb", "muon"], AnyCase] = "adamw"
    lr: NonNegativeFloat = 1e-3
    head_lr: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat = 0.05
    final_weight_decay: NonNegativeFloat | None = None
    decay_everything: bool = False
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    momentum: BelowOne = 0.9
    nesterov: bool = False
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = None


class ScheduleConfig(Section):
    name: Annotated[Literal["cosine", "linear", "constant"], AnyCase] = "cosine"
    warmup_epochs: NonNegativeFloat = 0
    warmup_steps: NonNegativeInt | None = None
    min_lr: NonNegativeFloat = 0.0
    by_epoch: bool = False


class CheckpointConfig(Section):
    every_steps: PositiveInt | None = 500
    every_epochs: PositiveInt | None = None
    keep: PositiveInt = 3
    allow_changes: Texts = []


def _none_as_word(value: Any) -> Any:
    """Returns YAML's null as the word `none`."""
    return "none" if value is None else value


def _name_of(value: Any) -> str:
    return getattr(value, "__qualname__", None) or str(value)


class Config(Section):
    """All settings of a run."""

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
    seed: NonNegativeInt = 0
    output: Text | None = None
    resume: Text = "auto"
    notice: str | None = None
    _provenance: Provenance = Provenance()

    @field_validator("resume", mode="before")
    @classmethod
    def _parse_resume(cls, resume: Any) -> Any:
        word = str(resume).lower()
        if word in ("true", "auto"):
            return "auto"
        return "never" if word in ("false", "no", "none", "never") else resume

    @model_validator(mode="after")
    def _check_combinations(self) -> "Config":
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

    def set_provenance(self, provenance: Provenance) -> None:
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
        """Returns the settings as plain data, for YAML and JSON. A user's Dataset or Task becomes its class's name."""
        objects = {"data": {"train", "val", "test"}, "task": {"own"}, "model": {"arguments"}}
        settings = self.model_dump(mode="json", exclude=objects)
        settings["model"]["arguments"] = json.loads(json.dumps(self.model.arguments, default=_name_of))
        settings["model"] = {name: value for name, value in settings["model"].items() if value is not None}
        settings["task"]["own"] = _text_or_class_name(self.task.own)
        for split in ("train", "val", "test"):
            settings["data"][split] = _plain_split(getattr(self.data, split), self.data.source)
        return settings


def _plain_split(split: Any, source: str) -> str | list[str] | None:
    """Returns `data.train`, `data.val` or `data.test` as a path, a list of paths, or the name of a Dataset's class."""
    is_list_of_paths = isinstance(split, list | tuple) and all(isinstance(entry, str | os.PathLike) for entry in split)
    if is_list_of_paths and not pkgutil.resolve_name(SOURCES[source]).wraps_dataset:  # a list can be a Dataset too
        return [str(entry) for entry in split]
    return _text_or_class_name(as_text(split))


def _text_or_class_name(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else type(value).__name__


S = TypeVar("S", bound=Section)


def _with_value(section: S, path: list[str], value: Any) -> S:
    """Returns a copy of `section` with the key at `path` set to `value`, which is validated."""
    name, *rest = path
    if rest:
        return section.model_copy(update={name: _with_value(getattr(section, name), rest, value)})
    context = {"name": section.name} if isinstance(section, TaskConfig) else {}  # which declares the other keys
    validated = type(section).model_validate(context | {name: value})
    return section.model_copy(update={name: getattr(validated, name)})

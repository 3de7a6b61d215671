"""Every config key, with its type and default. docs/config.md explains them."""

import re
import unicodedata
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from ...models.architecture import Architecture
from ...models.parallel import MOST_OVERLAP


def _number_not_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    # YAML's scalars arrive as text, and people write step counts as 1e4 or 10_000.
    is_whole = isinstance(value, str) and re.fullmatch(r"[\d_]+(\.\d+)?[eE]\+?\d{1,2}", value)
    return float(value) if is_whole else value


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    return str(value) if hasattr(value, "__fspath__") or type(value) is int else value


def _composed(names: list[str]) -> list[str]:
    """As the readers of folders and lists spell accents."""
    return [unicodedata.normalize("NFC", name) for name in names]


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _auto_or(kind: Any, others: str) -> BeforeValidator:
    """One message for both alternatives, where pydantic would complain only that the value is not auto."""
    adapter = TypeAdapter(kind)

    def validate(value: Any) -> Any:
        try:
            return "auto" if _lowered(value) == "auto" else adapter.validate_python(value)
        except ValidationError:
            raise ValueError(f"should be auto, or {others}") from None

    return BeforeValidator(validate)


Whole = Annotated[int, BeforeValidator(_number_not_flag), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_number_not_flag), Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Chance = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]
AnyCase = BeforeValidator(_lowered)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


_architecture_keys: dict[str, Any] = {field.name: (field.type | None, None) for field in fields(Architecture)}  # type: ignore[operator]
_ArchitectureKeys: Any = create_model("_ArchitectureKeys", __base__=Section, **_architecture_keys)


class ModelConfig(_ArchitectureKeys):
    name: Text | None = None
    weights: Text | None = None
    strict: bool = True
    ema: bool = False
    bf16_weights: Texts = []
    templates: Texts = []
    arguments: dict[str, Any] = {}

    @property
    def overrides(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in _architecture_keys if getattr(self, name) is not None}
        return given | self.arguments


class ParallelConfig(Section):
    grid: str | None = None
    memory: Annotated[Literal["fast", "saving"], AnyCase] | None = None
    offload: bool = False
    transport: Annotated[Literal["auto", "native", "direct"], AnyCase] = "auto"
    overlap: Annotated[
        Literal["auto"] | int,
        _auto_or(Annotated[Count, Field(le=MOST_OVERLAP)], f"a whole number from 1 to {MOST_OVERLAP}"),
    ] = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    timeout: Positive = 600
    device_memory_gb: Positive | None = None
    device_tflops: Positive | None = None
    bandwidth_gbit: Positive | None = None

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


SourceName = Literal["digits", "cifar10", "cifar100", "mnist", "fashion_mnist", "folder", "list", "video", "custom"]


class DataConfig(Section):
    source: Annotated[SourceName, AnyCase] = "digits"
    root: Text | None = None
    train: Any = None
    val: Any = None
    classes: Annotated[Texts, AfterValidator(_composed)] = []
    val_fraction: BelowOne = 0.1
    max_train_samples: Count | None = None
    max_val_samples: Count | None = None
    download: bool = True
    workers: Whole | None = None
    skip_damaged: bool = False
    max_pixels: Count = 100_000_000
    frame_stride: Count = 1
    mean: Annotated[list[float], BeforeValidator(_as_list)] = []
    std: Annotated[list[Positive], BeforeValidator(_as_list)] = []
    crop_pct: Annotated[float, Field(gt=0, le=1)] | None = None
    interpolation: Annotated[Literal["bicubic", "bilinear", "nearest"], AnyCase] | None = None


class AugmentConfig(Section):
    crop: Annotated[Literal["none", "resized", "padded"], AnyCase] = "none"
    scale: tuple[Positive, Chance] = (0.08, 1.0)
    padding: Whole = 4
    hflip: Chance = 0.0
    color_jitter: Amount = 0.0
    auto_augment: str | None = None
    random_erasing: Chance = 0.0
    mixup: Amount = 0.0
    cutmix: Amount = 0.0
    mix_prob: Chance = 1.0
    repeats: Count = 1


class TrainConfig(Section):
    batch_size: Count = 256
    epochs: Count | None = None
    max_steps: Count | None = None
    accumulation: Count = 1
    precision: Annotated[Literal["fp32", "bf16", "fp16"], AnyCase] = "fp32"
    initial_scale: Positive = 65536
    tf32: bool = True
    recompute: bool = False
    compile: Annotated[Literal["auto"] | bool, _auto_or(bool, "true or false")] = False
    loss: Annotated[Literal["ce", "bce"], AnyCase] = "ce"
    label_smoothing: BelowOne = 0.0
    bce_threshold: BelowOne | None = None
    clip_grad_norm: Positive | None = None
    ema_decay: BelowOne | None = None
    freeze: Texts = []
    shuffle: bool = True
    drop_last: bool = False
    log_every: Count = 10
    eval_every_epochs: Count = 1
    eval_every_steps: Count | None = None


class OptimizerConfig(Section):
    name: Annotated[Literal["adamw", "adam", "sgd", "lamb"], AnyCase] = "adamw"
    lr: Amount = 1e-3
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


class Config(Section):
    model: ModelConfig = ModelConfig()
    parallel: ParallelConfig = ParallelConfig()
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    seed: Whole = 0
    output: Text | None = None
    resume: Text = "auto"
    notice: str | None = None

    @field_validator("resume", mode="before")
    @classmethod
    def _yes_or_no(cls, resume: Any) -> Any:
        words = {"true": "auto", "auto": "auto"} | dict.fromkeys(("false", "no", "none", "never"), "never")
        return words.get(str(resume).lower(), resume)

    @model_validator(mode="after")
    def _consistent(self) -> "Config":
        if self.model.name is None and self.model.weights is None:
            raise ValueError("set model.name (see `vit2d models`) or model.weights")
        if self.train.accumulation > self.train.batch_size:
            raise ValueError("train.accumulation cuts the global train.batch_size into parts, so cannot exceed it")
        if self.optimizer.nesterov and not self.optimizer.momentum:
            raise ValueError("optimizer.nesterov needs a momentum")
        return self

    def plain(self) -> dict[str, Any]:
        """For YAML and JSON. A user's Dataset is replaced by its class's name."""
        settings = self.model_dump(mode="json", exclude={"data": {"train", "val"}})
        for split, value in (("train", self.data.train), ("val", self.data.val)):
            value = _as_text(value)
            settings["data"][split] = value if value is None or isinstance(value, str) else type(value).__name__
        settings["model"] = {name: value for name, value in settings["model"].items() if value is not None}
        return settings

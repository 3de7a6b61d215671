"""Settings: their schema, and the readers of YAML and Python configs."""

from .early_check import check_early
from .loader import config_for_opening, load_config, shipped_configs
from .provenance import with_names
from .schema import AugmentConfig, Config, DataConfig, ModelConfig, OptimizerConfig, ParallelConfig, TrainConfig
from .task_schema import TaskConfig, TaskObject, is_unset
from .values import (
    AnyCase,
    BelowOne,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    OneOrMany,
    PositiveFloat,
    PositiveInt,
    Probability,
    Section,
    Text,
    nfc_normalized,
)
from .yaml_reader import RUN_HEADER, run_config_text

__all__ = [
    "RUN_HEADER",
    "AnyCase",
    "AugmentConfig",
    "BelowOne",
    "Config",
    "DataConfig",
    "Fraction",
    "ModelConfig",
    "NonNegativeFloat",
    "NonNegativeInt",
    "OneOrMany",
    "OptimizerConfig",
    "ParallelConfig",
    "PositiveFloat",
    "PositiveInt",
    "Probability",
    "Section",
    "TaskConfig",
    "TaskObject",
    "Text",
    "TrainConfig",
    "check_early",
    "config_for_opening",
    "is_unset",
    "load_config",
    "nfc_normalized",
    "run_config_text",
    "shipped_configs",
    "with_names",
]

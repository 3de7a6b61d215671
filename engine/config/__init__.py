"""Settings: their schema, and the readers of YAML and Python configs."""

from .early_check import check_early
from .loading import config_for_opening, load_config, shipped_configs
from .provenance import with_names
from .schema import AugmentConfig, Config, DataConfig, OptimizerConfig, ParallelConfig, TrainConfig
from .task_schema import TaskConfig, TaskObject
from .yaml_reader import RUN_HEADER, run_config_text

__all__ = [
    "RUN_HEADER",
    "AugmentConfig",
    "Config",
    "DataConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "TaskConfig",
    "TaskObject",
    "TrainConfig",
    "check_early",
    "config_for_opening",
    "load_config",
    "run_config_text",
    "shipped_configs",
    "with_names",
]

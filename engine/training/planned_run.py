"""What `vit2d plan` shows: a config's run in every layout, without its data or its devices."""

from dataclasses import dataclass

import torch

from ...models.architecture import Architecture
from ..config import Config
from ..model_builder import ModelBuilder
from ..placement import planned_model
from ..planning import Estimate, Hardware, plan
from ..tasks import task_for
from .cuda_graph import capture_obstacle, refuse_uncapturable
from .recipes import choose_recipe


@dataclass(frozen=True)
class PlannedRun:
    """A run's estimated costs on so many `devices`."""

    config: Config  # with the recipe's values
    architecture: Architecture
    devices: int
    hardware: Hardware
    estimates: list[Estimate]
    can_capture: bool  # whether train.cuda_graph would be accepted

    @classmethod
    def of(cls, config: Config, devices: int) -> "PlannedRun":
        if config.parallel.device == "cpu":
            hardware = Hardware.of(config.parallel, torch.device("cpu"), devices)
        else:
            hardware = Hardware.of(config.parallel)
        builder = ModelBuilder.for_training(config)
        task = task_for(config.task)
        builder = builder.with_values(choose_recipe(builder, task, config.data.classes).values)
        model = planned_model(builder, task, [])
        config = builder.config
        refuse_uncapturable(config, task, model, hardware.is_gpu)
        estimates = plan(model, config, devices, hardware)
        can_capture = capture_obstacle(config, task, model, hardware.is_gpu) is None
        return cls(config, builder.outline().architecture, devices, hardware, estimates, can_capture)

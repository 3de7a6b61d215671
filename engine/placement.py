"""Choosing the grid, the token split and the recomputation that a config leaves open."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ..models import Grid
from ..models.parallel import World, divisors, named_by, slots, squarest
from ..models.preprocessing import Preprocessing
from .backbones import BackboneFactory
from .config import Config
from .data import Fields, ImageTransform, MaskCoding
from .model_builder import ModelBuilder
from .planning import Hardware, ParallelPlan, estimate_for, plan, recommend
from .tasks import Setup, Task, task_name

_USUAL_CLASSES = 20  # for planning a dense head without the data
_ABOUT_AS_WELL = 1.25


def choose_grid(
    builder: ModelBuilder, world: World, task: Task, names: list[str], trains: bool = True
) -> tuple[ModelBuilder, Grid]:
    """Returns the builder, with what the planner chose in its config, and the grid."""
    config = builder.config
    parallel = config.parallel
    ranks_per_node = world.ranks_per_node()
    hardware = Hardware.of(parallel, world.device, ranks_per_node)
    if parallel.grid == "auto":
        layout = world.on_first_rank(partial(_best_layout, builder, task, names, trains, world.size, hardware))
        rows = layout.rows
        cols = layout.cols
        token_split = layout.token_split
        train = config.train.model_copy(
            update={"accumulation": layout.accumulation, "recompute": layout.recompute.setting}
        )
        chosen = parallel.model_copy(update={"memory": layout.mode})
        config = config.model_copy(update={"train": train, "parallel": chosen})
    else:
        token_split = 1 if parallel.token_split == "auto" else parallel.token_split
        heads = builder.outline().architecture.num_heads if builder.has_vit and parallel.shape is None else None
        rows, cols = parallel.shape or squarest(world.size, heads, ranks_per_node, token_split)
        if parallel.token_split == "auto" and builder.has_vit:
            token_split = _split_for_idle_rows(config, rows, world.size // cols)
    grid = Grid(
        rows,
        cols,
        device=world.device.type,
        timeout=parallel.timeout,
        transport=parallel.transport,
        token_split=token_split,
    )
    if config.train.recompute == "auto" and trains:
        setting = world.on_first_rank(partial(_least_recomputation, builder, task, names, grid, hardware))
        config = config.model_copy(update={"train": config.train.model_copy(update={"recompute": setting})})
    return replace(builder, config=config), grid


def planned_model(builder: ModelBuilder, task: Task, names: list[str], trains: bool = True) -> nn.Module:
    """Returns the model on the meta device, frozen as the run would be. Of a user's own Task it is one ViT alone."""
    config = builder.of_a_vit().config
    if config.task.own is None and type(task).plans_whole_model:
        model = type(task)().build(_planning_setup(builder, task, names, trains))
    else:
        model = builder.outline()
    for slot in named_by(slots(model), config.train.freeze, "backbone."):
        slot.parameter.requires_grad_(False)
    return model


def _best_layout(
    builder: ModelBuilder, task: Task, names: list[str], trains: bool, devices: int, hardware: Hardware
) -> ParallelPlan:
    model = planned_model(builder, task, names, trains)
    if not trains:
        model.requires_grad_(False)
    return recommend(plan(model, builder.config, devices, hardware), builder.config).layout


def _least_recomputation(
    builder: ModelBuilder, task: Task, names: list[str], grid: Grid, hardware: Hardware
) -> bool | str | dict[str, int]:
    return estimate_for(planned_model(builder, task, names), builder.config, hardware, grid).layout.recompute.setting


def _split_for_idle_rows(config: Config, rows: int, rows_in_all: int) -> int:
    """Returns the least token split that spreads a micro-batch about as well as any, if it has too few samples."""
    samples = math.ceil(config.train.batch_size / config.train.accumulation)
    if samples >= rows_in_all:
        return 1
    loads = {split: math.ceil(samples * split / rows_in_all) / split for split in divisors(rows)}  # of the busiest row
    return next(split for split, load in loads.items() if load <= _ABOUT_AS_WELL * min(loads.values()))


def _planning_setup(builder: ModelBuilder, task: Task, names: list[str], trains: bool) -> Setup:
    """Returns a Setup on the meta device, which needs no data."""
    config = builder.config
    grid = Grid(device="meta")
    usual = 1 if Fields.of(task.labels).main.has_units else _USUAL_CLASSES
    names = names or config.data.classes or [str(index) for index in range(config.model.num_classes or usual)]
    backbones = BackboneFactory(builder, grid)
    recorded = builder.weights.task if builder.weights else None

    def unsharded(model: Any) -> Any:
        return model

    def image_transform(training: bool) -> ImageTransform:
        return ImageTransform(builder.outline().architecture, Preprocessing(), config.data)

    return Setup(
        grid=grid,
        config=config,
        names=names,
        backbone=backbones,
        shard=unsharded,
        saved=recorded["state"] if recorded and recorded["name"] == task_name(task) else {},
        training_labels=None,
        preprocessing=Preprocessing(),
        image_transform=image_transform,
        outline=lambda: builder.outline().architecture,
        describe=backbones.describe,
        trains=trains,
        masks=MaskCoding.of_indices(len(names)),
    )

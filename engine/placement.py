"""Choosing the grid and the token split that a config leaves open."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ..models import Grid
from ..models.parallel import World, divisors, named_by, slots, squarest
from ..models.preprocessing import Preprocessing
from .config import Config
from .data import MaskCoding
from .model_builder import ModelBuilder
from .planning import Hardware, Layout, plan, recommend
from .tasks import Setup, Task

_USUAL_MASK_CLASSES = 20
_ABOUT_AS_WELL = 1.25


def place(
    builder: ModelBuilder, world: World, task: Task, names: list[str], trains: bool = True
) -> tuple[ModelBuilder, Grid]:
    """Also returns the builder with what was chosen in its config."""
    config, per_node = builder.config, world.ranks_per_node()
    parallel, has_vit = config.parallel, builder.has_vit
    if parallel.grid == "auto":
        hardware = Hardware.of(parallel, world.device, per_node)

        def choose() -> Layout:
            model = planned_model(builder, task, names)
            return recommend(
                plan(model if trains else model.requires_grad_(False), config, world.size, hardware), config
            ).layout

        layout = world.on_first_rank(choose)
        rows, cols, split = layout.rows, layout.cols, layout.token_split
        train = config.train.model_copy(update={"accumulation": layout.accumulation, "recompute": layout.recompute})
        config = config.model_copy(
            update={"train": train, "parallel": parallel.model_copy(update={"memory": layout.mode})}
        )
    else:
        split = 1 if parallel.token_split == "auto" else parallel.token_split
        heads = builder.outline().architecture.num_heads if has_vit and parallel.shape is None else None
        rows, cols = parallel.shape or squarest(world.size, heads, per_node, split)
        if parallel.token_split == "auto" and has_vit:
            split = _split_for_idle_rows(config, rows, world.size // cols)
    grid = Grid(
        rows, cols, device=world.device.type, timeout=parallel.timeout, transport=parallel.transport, token_split=split
    )
    return replace(builder, config=config), grid


def _split_for_idle_rows(config: Config, rows: int, rows_in_all: int) -> int:
    """Only if a pass has fewer samples than there are rows: the least that spreads them about as well as any."""
    samples = math.ceil(config.train.batch_size / config.train.accumulation)
    if samples >= rows_in_all:
        return 1
    loads = {split: math.ceil(samples * split / rows_in_all) / split for split in divisors(rows)}  # of the busiest row
    return next(split for split, load in loads.items() if load <= _ABOUT_AS_WELL * min(loads.values()))


def planned_model(builder: ModelBuilder, task: Task, names: list[str]) -> nn.Module:
    """An outline that can tell its costs, frozen as the run would be. Of a user's own Task it is the ViT alone."""
    config, grid = builder.of_a_vit().config, Grid(device="meta")

    def as_it_is(model: Any) -> Any:
        return model

    if config.task.own is None and task.labels in ("mask", "none"):
        count = config.model.num_classes or _USUAL_MASK_CLASSES
        names = names or config.data.classes or list(map(str, range(count)))
        unweighted = config.model_copy(update={"task": config.task.model_copy(update={"class_weights": None})})
        backbone, masks = partial(builder.create, grid), MaskCoding.of_indices(len(names))
        recorded = builder.weights.task if builder.weights else None
        saved = recorded["state"] if recorded and recorded["name"] == config.task.name else {}
        setup = Setup(grid, unweighted, names, backbone, as_it_is, saved, None, Preprocessing(), masks)
        model = type(task)().build(setup)
    else:
        model = builder.outline()
    for slot in named_by(slots(model), config.train.freeze, "backbone."):
        slot.parameter.requires_grad_(False)
    return model

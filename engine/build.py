"""From a config to a task's model on its grid."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from ..models import Grid, InputError, VisionTransformer2D
from ..models.architecture import Architecture
from ..models.building import Options, build
from ..models.checkpoint import Description
from ..models.parallel import World, fsdp_group_of, fsdp_groups, slots, torch_seeded
from ..models.preprocessing import Preprocessing
from ..models.weights import Weights
from .backbones import BackboneFactory
from .config import Config
from .data import Fields, Fit, ImageTransform, MaskCoding, fits_in_bytes
from .model_builder import ModelBuilder
from .placement import choose_grid
from .tasks import Setup, Task, check_built, has_own_transform, task_name

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class TaskModel:
    """A Task, the model that it built, and what they were built from.

    `model` is `backbone`, or holds it, or is made of vit2d's layers without one.
    """

    task: Task
    model: nn.Module
    backbone: VisionTransformer2D | None
    architecture: Architecture  # the backbone's, or else one with the input's shape
    options: Options
    setup: Setup
    builder: ModelBuilder
    backbones: BackboneFactory
    # By `batch.training`, how to join the model's outputs, once the loss was seen to need the whole batch.
    output_layouts: dict[bool, Any]

    @property
    def config(self) -> Config:
        return self.builder.config

    @property
    def grid(self) -> Grid:
        return self.setup.grid

    @property
    def preprocessing(self) -> Preprocessing:
        return self.setup.preprocessing

    @property
    def names(self) -> list[str]:
        return self.setup.names

    @property
    def masks(self) -> MaskCoding | None:
        return self.setup.masks

    @property
    def fields(self) -> Fields:
        return Fields.of(self.task.labels)

    @property
    def fit(self) -> Fit:
        return self.builder.fit(self.task)

    @property
    def backbone_prefix(self) -> str | None:
        return self.prefix_of(self.backbone)

    def prefix_of(self, module: nn.Module | None) -> str | None:
        """Returns what the names of a module's parameters start with in the model, or None if it is not there."""
        for path, candidate in self.model.named_modules():
            if candidate is module:
                return f"{path}." if path else ""
        return None

    @property
    def training_flops(self) -> int | None:
        """The floating-point operations of training on one sample, if they are known."""
        if self.backbone is None:
            return getattr(self.model, "training_flops", None)
        if self.architecture.patch_drop_rate or self.config.train.image_sizes:
            return None
        # A layer has three matrix products. Frozen, it skips its weight's gradient, and without adapters its input's.
        products = 3
        if self.architecture.lora:
            products = 2
        elif self.options.freeze_backbone:
            products = 1
        return getattr(self.model, "training_flops", self.architecture.training_flops) * products // 3

    @torch.no_grad()
    def after_load(self) -> None:
        """Tells the Task that the model has its weights."""
        self.task.after_load(self.model)

    def describe(self) -> Description:
        """Returns what is stored with the weights, so that the model can be rebuilt from them."""
        architecture = self.architecture
        task: dict[str, Any] = {"name": task_name(self.task), "state": self.task.state()}
        if self.masks is not None:
            task["masks"] = self.masks.to_json()
            task["fit"] = self.fit
            task["window_overlap"] = self.config.data.window_overlap
        if type(self.task).learns_features:
            task["gives_backbone"] = True
            names = self.task.head_names() or None
            return Description(architecture, self.preprocessing, names, task, self.backbone_prefix)
        has_class_head = self.fields.main.is_one_of_names and architecture.num_classes
        if self.model is self.backbone and has_class_head and not task["state"]:
            # It is a plain classifier, whatever loss it was trained with.
            spare_rows = [str(index) for index in range(len(self.names), architecture.num_classes)]
            return Description(architecture, self.preprocessing, self.names + spare_rows)
        return Description(architecture, self.preprocessing, self.names, task, self.backbone_prefix)


def build_task_model(
    builder: ModelBuilder,
    world: World,
    task: Task,
    names: list[str],
    data_preprocessing: Preprocessing | None = None,
    masks: MaskCoding | None = None,
    training_labels: Callable[[], np.ndarray] | None = None,
    steps: int = 0,
) -> TaskModel:
    """Chooses the grid, and has the Task build its model there, with initial weights: see `load_pretrained`."""
    builder, grid = choose_grid(builder, world, task, names, trains=training_labels is not None)
    options = builder.options()
    architecture = builder.outline().architecture
    preprocessing = builder.preprocessing(data_preprocessing, architecture.in_chans, builder.fit(task))
    masks = masks or Fields.of(task.labels).main.default_coding(names)
    backbones = BackboneFactory(builder, grid)
    setup = Setup(
        grid=grid,
        config=builder.config,
        names=names,
        backbone=backbones,
        shard=partial(_shard, grid=grid, options=options),
        saved=builder.saved_task(task).get("state", {}),
        training_labels=training_labels,
        preprocessing=preprocessing,
        image_transform=partial(_image_transform, builder, task, architecture, preprocessing),
        outline=lambda: architecture,
        describe=backbones.describe,
        trains=training_labels is not None,
        masks=masks,
        resumes=builder.record is not None,
        steps=steps,
    )

    with torch_seeded(torch.device("cpu"), options.seed, "ordinary modules"):
        model = task.build(setup)
    if not isinstance(model, nn.Module):
        raise InputError(f"{type(task).__name__}.build should return the model, not {model!r}")
    check_built(task)
    backbone = backbones.finish(model, type(task).__name__)
    _shard(model, grid, options)

    if backbone is not None:  # the Task may have overridden its arguments
        architecture = backbone.architecture
        setup = replace(setup, image_transform=partial(_image_transform, builder, task, architecture, preprocessing))
    elif architecture.lora is not None or options.freeze_backbone:
        raise InputError(
            "model.lora and train.freeze_backbone are for the ViT of `setup.backbone`, which this model does not hold"
        )
    return TaskModel(task, model, backbone, architecture, options, setup, builder, backbones, output_layouts={})


def saved_masks(weights: Weights | Description | None) -> MaskCoding | None:
    """Returns how the masks were coded that these weights were trained on."""
    stored = weights and weights.task and weights.task.get("masks")
    return MaskCoding(**stored) if stored else None


def _image_transform(
    builder: ModelBuilder, task: Task, architecture: Architecture, preprocessing: Preprocessing, training: bool
) -> ImageTransform:
    """Returns the config's transform. A Task's own `transform` may do anything with its images, so it gets floats."""
    config = builder.config
    is_finished_on_host = has_own_transform(task)
    return ImageTransform(
        architecture,
        preprocessing,
        config.data,
        augment=config.augment if training else None,
        as_bytes=not is_finished_on_host and fits_in_bytes(architecture, preprocessing, training),
        fit=builder.fit(task),
        erases=is_finished_on_host,
    )


def _shard(model: M, grid: Grid, options: Options) -> M:
    """Puts on the grid whatever of `model` is not there yet."""
    sharded = {slot.parameter for group in fsdp_groups(model) for slot in group.slots}
    if any(slot.parameter not in sharded for slot in slots(model, grid)):
        build(model, grid, replace(options, bf16_weights=(), freeze_backbone=False))
    elif fsdp_group_of(model) is None:
        grid.shard(model)
    return model

"""A task's model on its grid."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from ..models import Grid, InputError, VisionTransformer2D, load_text_head
from ..models.architecture import Architecture
from ..models.building import Options, build
from ..models.errors import some_of
from ..models.parallel import World, fsdp_groups, local, slots, torch_seeded
from ..models.preprocessing import Preprocessing
from ..models.weights import (
    DEFAULT_TEMPLATES,
    Description,
    Weights,
    gives_numbers,
    load_beside,
    load_opened,
    standardised,
    with_rows_for,
)
from .data import MaskCoding
from .model_builder import ModelBuilder
from .monitoring import log
from .placement import place
from .tasks import TASKS, Setup, Task, check_built

M = TypeVar("M", bound=nn.Module)
_LAST_LAYER = re.compile(r"((.*\.)?head|decoder\.linears\.\d+|decoder\.pred)\.weight")


@dataclass(frozen=True)
class TaskModel:
    """`model` is `backbone`, or holds it, or is made of vit2d's layers without one."""

    task: Task
    model: nn.Module
    backbone: VisionTransformer2D | None
    grid: Grid
    builder: ModelBuilder
    options: Options
    architecture: Architecture  # the backbone's, or else one with the input's shape
    preprocessing: Preprocessing
    names: list[str]
    masks: MaskCoding | None

    @property
    def backbone_prefix(self) -> str | None:
        paths = (path for path, module in self.model.named_modules() if module is self.backbone)
        return next((f"{path}." if path else "" for path in paths), None)

    @property
    def resizes_masks(self) -> bool:
        saved = self.builder.saved_task(_name(self.task)).get("fit")
        return (self.builder.config.data.fit or saved) == "resize"

    @property
    def training_flops(self) -> int | None:
        if self.backbone is None:
            return getattr(self.model, "training_flops", None)
        # Of three products a layer, a frozen one spares that for its weight, and with no adapter that for its input.
        products = 2 if self.backbone.architecture.lora else 1 if self.options.freeze_backbone else 3
        return getattr(self.model, "training_flops", self.backbone.architecture.training_flops) * products // 3

    def describe(self) -> Description:
        spec = self.backbone.architecture if self.backbone else self.architecture
        task: dict[str, Any] = {"name": _name(self.task), "state": self.task.state()}
        if self.masks is not None:
            task |= {"masks": self.masks.to_json(), "fit": "resize" if self.resizes_masks else "windows"}
            task["window_overlap"] = self.builder.config.data.window_overlap
        if self.model is self.backbone and self.task.labels == "class" and spec.num_classes and not task["state"]:
            # A classifier, whatever loss it was trained with.
            names = self.names + [str(index) for index in range(len(self.names), spec.num_classes)]
            return Description(spec, self.preprocessing, names)
        return Description(spec, self.preprocessing, self.names, task, self.backbone_prefix)

    def load(self, whole: bool = False) -> None:
        """Loads the config's weights, if any. If `whole`, no part of the model may start afresh."""
        settings, weights = self.builder.config.model, self.builder.weights
        if weights is None:
            if settings.templates or settings.quantization or settings.bf16_weights:
                raise InputError("model.templates, quantization and bf16_weights need model.weights to start from")
            self._scale_new_head([slot.name for slot in slots(self.model)])
            return
        is_continued = bool(_saved(weights, self.task))
        beside = weights.beside if is_continued else {}
        lines = [f"Loaded {weights.origin}"]
        if self.backbone is not None:
            lines = self._load_backbone(self.backbone, replace(weights, beside={}) if is_continued else weights, whole)
        elif not is_continued:
            raise InputError("model.weights is for the ViT of `setup.backbone`, which this Task's model does not hold")
        lacking = load_beside(self.model, self.backbone_prefix, beside)
        if lacking and whole:
            raise InputError(
                f"{weights.origin} was not trained with this task and model: it has no {some_of(lacking, 3)}"
            )
        self._scale_new_head(lacking)
        if loaded := [name for name in beside if name not in lacking]:
            lines.append(f"  {len(loaded)} keys loaded beside the ViT: {some_of(loaded, 2)}")
        log.info("\n".join([*lines, *([f"  starting afresh: {some_of(lacking, 3)}"] if lacking else [])]))

    def _load_backbone(self, backbone: VisionTransformer2D, weights: Weights, whole: bool) -> list[str]:
        settings = self.builder.config.model
        if not whole and not self._can_keep_head(weights):
            tensors = {name: tensor for name, tensor in weights.tensors.items() if not name.startswith("head.")}
            weights = replace(weights, tensors=tensors, facts=weights.facts | {"num_classes": 0})
        if isinstance(self.task, TASKS["regression"]):
            weights = standardised(weights, self.task.state())
        notes: list[str] = []
        if (
            not whole
            and self.task.labels in ("class", "tags")
            and backbone.num_classes
            and "head.bias" in weights.tensors
        ):
            weights, notes = with_rows_for(weights, self.names, backbone.num_classes, settings.class_order)
        report = load_opened(backbone, weights, strict=settings.strict, quiet=True)
        # The summary's `pixels` line has the preprocessing that the run uses, which the config may have changed.
        lines = [line for line in str(report).splitlines() if whole or not line.startswith("  preprocessing:")]
        if "head.weight" not in report.loaded:
            self._scale_new_head([f"{self.backbone_prefix}head.weight"])
        if self.builder.makes_head_from_text and backbone.num_classes and self.task.labels == "class":
            assert settings.weights is not None
            load_text_head(backbone, settings.weights, self.names, settings.templates or DEFAULT_TEMPLATES)
            lines.append(f"  the head is built from the names of {len(self.names)} classes")
        else:
            lines += [f"  {note}" for note in notes]
        return lines

    def _scale_new_head(self, new: list[str]) -> None:
        """Multiplies the last layer's weights, if they are among the `new` ones, by model.head_init_scale."""
        scale = self.builder.config.model.head_init_scale
        for slot in slots(self.model) if scale != 1 else []:
            if slot.name in new and _LAST_LAYER.fullmatch(slot.name):
                local(slot.parameter).detach().mul_(scale)

    def _can_keep_head(self, weights: Weights) -> bool:
        """Classes' logits are no start for numbers, nor are numbers for classes or for other numbers."""
        if (
            weights.tensors.get("head.weight")
            and weights.tensors["head.weight"].shape[-1] != self.architecture.head_inputs
        ):
            return False
        if self.task.labels == "numbers" or gives_numbers(weights):
            return bool(_saved(weights, self.task)) and weights.class_names == self.names
        return True


def build_task_model(
    builder: ModelBuilder,
    world: World,
    task: Task,
    names: list[str],
    of_data: Preprocessing | None = None,
    masks: MaskCoding | None = None,
    training_labels: Callable[[], np.ndarray] | None = None,
) -> TaskModel:
    """The model has its initial weights."""
    builder, grid = place(builder, world, task, names, trains=training_labels is not None)
    options, spec = builder.options(), builder.outline().architecture
    preprocessing = builder.preprocessing(of_data, spec.in_chans)
    if task.labels == "mask":
        masks = masks or MaskCoding.of_indices(len(names))
        resizes = (builder.config.data.fit or builder.saved_task(_name(task)).get("fit")) == "resize"
        # A mask must stay aligned with its image, so nothing is cropped.
        preprocessing = replace(preprocessing, crop_pct=1.0, squash=resizes, border=False, style="timm")
    backbones: list[VisionTransformer2D] = []

    def backbone(**overrides: Any) -> VisionTransformer2D:
        if backbones:
            raise InputError("`setup.backbone` can be called once. Make a further ViT with create_model or load_model.")
        backbones.append(builder.of_a_vit().create(grid, **overrides))
        return backbones[0]

    def shard(model: M) -> M:
        return _on_grid(model, grid, options)

    saved = builder.saved_task(_name(task)).get("state", {})
    setup = Setup(grid, builder.config, names, backbone, shard, saved, training_labels, preprocessing, masks)
    with torch_seeded(torch.device("cpu"), options.seed, "ordinary modules"):
        model = task.build(setup)
    if not isinstance(model, nn.Module):
        raise InputError(f"{type(task).__name__}.build should return the model, not {model!r}")
    check_built(task)
    held = next((module for module in shard(model).modules() if module in backbones), None)
    assert held is None or isinstance(held, VisionTransformer2D)
    if held is None and (spec.lora is not None or options.freeze_backbone):
        raise InputError(
            "model.lora and train.freeze_backbone are for the ViT of `setup.backbone`, which this model does not hold"
        )
    spec = held.architecture if held else spec
    return TaskModel(task, model, held, grid, builder, options, spec, preprocessing, names, masks)


def saved_masks(weights: Weights | None) -> MaskCoding | None:
    stored = weights and weights.task and weights.task.get("masks")
    return MaskCoding(**stored) if stored else None


def _on_grid(model: M, grid: Grid, options: Options) -> M:
    placed = {slot.parameter for unit in fsdp_groups(model) for slot in unit.slots}
    if all(slot.parameter in placed for slot in slots(model, grid)):
        return grid.shard(model) if vars(model).get("fsdp_group") is None else model
    build(model, grid, replace(options, bf16_weights=(), freeze_backbone=False))
    return model


def _name(task: Task) -> str:
    return next((name for name, kind in TASKS.items() if type(task) is kind), type(task).__name__)


def _saved(weights: Weights | None, task: Task) -> dict[str, Any]:
    """What the weights record of their task, if it is this one."""
    if weights is None or weights.task is None or weights.task["name"] != _name(task):
        return {}
    return weights.task

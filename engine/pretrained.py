"""Loading the config's weights into a task's model."""

import re
from dataclasses import replace

from ..models import InputError, VisionTransformer2D, load_text_head
from ..models.errors import some_of
from ..models.parallel import local, slots
from ..models.weights import (
    DEFAULT_TEMPLATES,
    Weights,
    has_regression_head,
    in_standardised_units,
    load_extra_tensors,
    load_opened,
    with_head_for,
    without_head,
)
from .build import TaskModel
from .monitoring import log
from .tasks import task_name

_LAST_LAYER = re.compile(r"((.*\.)?head|decoder\.linears\.\d+|decoder\.pred)\.weight")


def load_pretrained(task_model: TaskModel, whole: bool = False) -> None:
    """Loads the config's weights, if it has any. If `whole`, no part of the model may start afresh."""
    settings = task_model.config.model
    weights = task_model.builder.weights
    if weights is None:
        if settings.templates or settings.quantization or settings.bf16_weights:
            raise InputError("model.templates, quantization and bf16_weights need model.weights to start from")
        names = [slot.name for slot in slots(task_model.model)]
        _scale_new_head(task_model, _outside(names, task_model, task_model.backbones.from_own_weights))
        return

    # Only weights from this same task have tensors for the rest of its model.
    is_same_task = _is_same_task(task_model, weights)
    extra_tensors = weights.extra_tensors if is_same_task else {}
    lines = [f"Loaded {weights.origin}"]
    if task_model.backbone is not None:
        for_backbones = replace(weights, extra_tensors={}) if is_same_task else weights
        reports = [_load_backbone(task_model, vit, for_backbones, whole) for vit in task_model.backbones.from_config]
        lines = reports[0]
    elif not is_same_task:
        raise InputError("model.weights is for the ViT of `setup.backbone`, which this Task's model does not hold")

    missing = load_extra_tensors(task_model.model, task_model.backbone_prefix, extra_tensors)
    loaded = [name for name in extra_tensors if name not in missing]
    missing = _outside(missing, task_model, task_model.backbones.from_config + task_model.backbones.from_own_weights)
    if missing and whole:
        raise InputError(f"{weights.origin} was not trained with this task and model: it has no {some_of(missing, 3)}")
    _scale_new_head(task_model, missing)
    if loaded:
        lines.append(f"  {len(loaded)} keys loaded beside the ViT: {some_of(loaded, 2)}")
    if missing:
        lines.append(f"  starting afresh: {some_of(missing, 3)}")
    log.info("\n".join(lines))


def _load_backbone(task_model: TaskModel, backbone: VisionTransformer2D, weights: Weights, whole: bool) -> list[str]:
    """Loads one ViT, with as much of the weights' head as suits the data. Returns the lines of its report."""
    settings = task_model.config.model
    field = task_model.fields.main
    if not whole and not _can_keep_head(task_model, backbone, weights):
        weights = without_head(weights)
    if _is_same_task(task_model, weights):
        weights = in_standardised_units(weights, task_model.task.state())
    notes: list[str] = []
    has_rows_by_name = field.has_head_rows and not field.has_units and backbone.num_classes
    if not whole and has_rows_by_name and "head.bias" in weights.tensors:
        weights, notes = with_head_for(weights, task_model.names, backbone.num_classes, settings.class_order)

    report = load_opened(backbone, weights, strict=settings.strict, quiet=True)
    if "head.weight" not in report.loaded:
        if whole and backbone.num_classes and not task_model.builder.makes_head_from_text:
            raise InputError(
                f"{weights.origin} has no head for the {backbone.num_classes} outputs that this task and config ask "
                "for, so the results would be random. Use the settings that it was trained with."
            )
        _scale_new_head(task_model, [f"{task_model.prefix_of(backbone)}head.weight"])
    if task_model.builder.makes_head_from_text and backbone.num_classes and field.is_one_of_names:
        assert settings.weights is not None
        load_text_head(backbone, settings.weights, task_model.names, settings.templates or DEFAULT_TEMPLATES)
        notes = [f"the head is built from the names of {len(task_model.names)} classes"]
    # The summary's `pixels` line has the preprocessing that a run uses, which its config may have changed.
    lines = [line for line in str(report).splitlines() if whole or not line.startswith("  preprocessing:")]
    return lines + [f"  {note}" for note in notes]


def _can_keep_head(task_model: TaskModel, backbone: VisionTransformer2D, weights: Weights) -> bool:
    """Returns whether the weights' head is a start. Logits are none for numbers, nor numbers for anything else."""
    head = weights.tensors.get("head.weight")
    if head and head.shape[-1] != backbone.architecture.head_inputs:
        return False
    if task_model.fields.main.has_units or has_regression_head(weights):
        return _is_same_task(task_model, weights) and weights.class_names == task_model.names
    return True


def _scale_new_head(task_model: TaskModel, new: list[str]) -> None:
    """Multiplies the last layer's weights, if they are among the `new` ones, by model.head_init_scale."""
    scale = task_model.config.model.head_init_scale
    if scale == 1:
        return
    for slot in slots(task_model.model):
        if slot.name in new and _LAST_LAYER.fullmatch(slot.name):
            local(slot.parameter).detach().mul_(scale)


def _is_same_task(task_model: TaskModel, weights: Weights) -> bool:
    return weights.task is not None and weights.task["name"] == task_name(task_model.task)


def _outside(names: list[str], task_model: TaskModel, backbones: list[VisionTransformer2D]) -> list[str]:
    """Returns the names of those tensors that belong to none of these backbones."""
    prefixes = [task_model.prefix_of(backbone) for backbone in backbones]
    return [name for name in names if not any(prefix is not None and name.startswith(prefix) for prefix in prefixes)]

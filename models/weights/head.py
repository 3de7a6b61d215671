"""Decides what becomes of a source's head.

1. On opening: which tensors are the head (`find_head`).
2. For some data: which row is which class (`match_classes`, `with_head_for`, `as_two_classes`), and a regression
   head's units (`in_original_units`, `in_standardised_units`).
3. For a model: whether the head is kept or starts afresh (`fit_head`).
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.utils import natural_key
from torch import Tensor

from ..errors import InputError, some_of
from .contents import LazyTensor, Weights

HEAD_KEYS = ("head.weight", "head.bias")
_USUAL_HEAD_NAME = re.compile(r"(head|heads|classifier|fc|linear)(\.\d+)?")
_SORT_KEYS = {"timm": natural_key, "torchvision": str}


def find_head(weights: Weights, wrapper_tensors: dict[str, LazyTensor]) -> None:
    """Takes a single linear layer for the head, whether it replaces the backbone's or lies in the wrapper.

    Any other head is left out, with a note.
    """
    tensors = weights.tensors
    # transformers' DINOv2 classifier reads the class token and the mean of the patches.
    reads_two_vectors = weights.format.endswith("DINOv2")
    if reads_two_vectors:
        _drop_zero_patch_columns(tensors)
    kernel = tensors.get("patch_embed.proj.weight")
    if kernel is None:
        weights.unused += wrapper_tensors
        return
    width = kernel.shape[0]
    input_widths = (width, 2 * width) if reads_two_vectors else (width,)

    custom_head = {name: tensors.pop(name) for name in list(tensors) if re.match(r"head\.(?!(weight|bias)$)", name)}
    candidates = custom_head or _layer_tensors(wrapper_tensors, width)
    layer = None if "head.weight" in tensors else _single_linear_layer(candidates, input_widths)
    if layer is not None:
        tensors |= {name.replace(layer, "head", 1): tensor for name, tensor in candidates.items()}
        weights.notes.append(f"{layer} is taken for the head, on the ViT's pooled output")
    elif candidates and not weights.has_text_tower:
        listing = some_of(list(candidates), 3)
        weights.lost_head = f"vit2d takes one linear layer for a head, and it has {listing}"
        weights.notes.append(f"{listing} left out: the outputs are those of the ViT itself")
    weights.unused += [name for name in (*custom_head, *wrapper_tensors) if layer is None or name not in candidates]
    if "head.weight" in tensors:
        tensors.setdefault("head.bias", LazyTensor.zeros(tensors["head.weight"].shape[0]))


def _drop_zero_patch_columns(tensors: dict[str, LazyTensor]) -> None:
    """Narrows a DINOv2 classifier to the class token if its weights for the patches are zero, as in vit2d's exports."""
    head = tensors.get("head.weight")
    if head is None:
        return
    width = tensors["cls_token"].shape[-1]
    if not head.load()[:, width:].any():
        tensors["head.weight"] = head.map(lambda weight: weight[:, :width], (head.shape[0], width))


def _layer_tensors(tensors: dict[str, LazyTensor], width: int) -> dict[str, LazyTensor]:
    """Returns the tensors that may belong to a layer. Other vectors, such as a loss's class weights, are no head."""
    linear = {name: tensor for name, tensor in tensors.items() if len(tensor.shape) > 1 or name.endswith(".bias")}
    norms = {name: tensor for name, tensor in tensors.items() if tensor.shape == (width,)}
    return linear | norms


def _single_linear_layer(tensors: dict[str, LazyTensor], input_widths: tuple[int, ...]) -> str | None:
    """Returns the layer's name, if the tensors are those of exactly one linear layer with such an input."""
    layers = {name.rpartition(".")[0] for name in tensors}
    if len(layers) != 1:
        return None
    layer = layers.pop()
    weight = tensors.get(f"{layer}.weight")
    has_bias = f"{layer}.bias" in tensors
    if weight is None or len(weight.shape) != 2 or weight.shape[1] not in input_widths or len(tensors) != 1 + has_bias:
        return None
    if weight.dtype.is_floating_point and (has_bias or _USUAL_HEAD_NAME.fullmatch(layer)):
        return layer
    return None


def drop_stale_class_names(weights: Weights) -> None:
    """Drops class names that are not one per row of the head. Those of a decoder stay."""
    if len(weights.class_names or []) != weights.known_fields["num_classes"] and not weights.extra_tensors:
        weights.class_names = None


def without_head(weights: Weights) -> Weights:
    """Returns the weights without their head."""
    tensors = {name: tensor for name, tensor in weights.tensors.items() if not name.startswith("head.")}
    return replace(weights, tensors=tensors, known_fields=weights.known_fields | {"num_classes": 0})


def fit_head(
    tensors: dict[str, LazyTensor], saved_classes: int, model_classes: int
) -> tuple[list[str], dict[str, str]]:
    """Removes a head of another size from `tensors`. Returns the removed keys, and a reason per key that is reset."""
    if saved_classes == model_classes or (not saved_classes and "head.bias" in tensors):
        return [], {}
    removed = [name for name in HEAD_KEYS if name in tensors]
    for name in removed:
        del tensors[name]
    if not model_classes:
        return removed, {}
    saved = f"{saved_classes} classes" if saved_classes else "no head for them"
    return removed, dict.fromkeys(HEAD_KEYS, f"reset for {model_classes} classes (the weights have {saved})")


@dataclass(frozen=True)
class ClassMatch:
    """Which rows of a head belong to the data's classes."""

    rows: list[list[int]]  # for each of the data's classes, the rows that have its name
    names: list[str]  # of the head's rows
    note: str | None = None  # what was assumed

    @property
    def is_complete(self) -> bool:
        return all(len(rows) == 1 for rows in self.rows)


def match_classes(classes: list[str], weights: Weights, order: str) -> ClassMatch:
    """Matches the data's classes by name; else by ImageNet's ids; else, if the counts are equal, in `order`.

    Rows that have other names than the data's classes are matched by order only if the user chose one.
    """
    match = _match(classes, weights, order)
    if not any(match.rows) and len(classes) == len(match.names):
        listing = ", ".join(classes[:5]) + (", ..." if len(classes) > 5 else "")
        raise InputError(
            f"{weights.origin} names its outputs {some_of(weights.class_names or [])}, and the data has "
            f"{some_of(classes)}. If they mean the same, list the data's in the order of the weights: "
            f"--set model.class_order=listed --set 'data.classes=[{listing}]'"
        )
    return match


def _match(classes: list[str], weights: Weights, order: str) -> ClassMatch:
    real_names = _real_names(weights)
    count = len(weights.class_names or []) or weights.known_fields["num_classes"]
    names = weights.class_names or list(map(str, range(count)))
    rows = rows_named(classes, weights.class_names or [])
    if any(rows):
        return ClassMatch(rows, names)

    subset = infer_imagenet_subset({"num_classes": count})
    if subset and all(re.fullmatch(r"n\d{8}", name) for name in classes):
        imagenet = ImageNetInfo(subset)
        rows_by_id = rows_named(classes, imagenet.label_names())
        if all(rows_by_id) and (real_names is None or _are_imagenet_names(real_names, imagenet)):
            note = (
                f"The data's classes are ids of {subset}, and the head's {count:,} rows are taken to be in its order."
            )
            return ClassMatch(rows_by_id, real_names or imagenet.label_names(), note)

    if len(classes) != count or (real_names and order == "data"):
        return ClassMatch(rows, names)
    ordered = sorted(classes, key=_SORT_KEYS[order]) if order in _SORT_KEYS else classes
    note = f"The classes are matched by order: {some_of(ordered)}."
    if order == "data":
        note += (
            " The weights do not name theirs. If they were trained with another order, set model.class_order to timm "
            "or torchvision, or list data.classes."
        )
    return ClassMatch(rows_named(classes, ordered), real_names or ordered, note)


def _real_names(weights: Weights) -> list[str] | None:
    """Returns the weights' class names, unless they are the placeholders that transformers writes."""
    names = weights.class_names or []
    return None if all(name == f"LABEL_{row}" for row, name in enumerate(names)) else names


def _are_imagenet_names(names: list[str], imagenet: ImageNetInfo) -> bool:
    """Returns whether most rows are named like ImageNet's class at their index. Publishers word some differently."""
    descriptions = imagenet.label_descriptions(detailed=True)
    first_words = [name.partition(",")[0].replace("_", " ").casefold() for name in names]
    agreeing = sum(words in text.casefold() for words, text in zip(first_words, descriptions, strict=True))
    return 2 * agreeing > len(names)


def rows_named(wanted: Sequence[str], names: Sequence[str]) -> list[list[int]]:
    """Returns the indices in `names` of each wanted name. An exact match wins over those in another case."""
    exact: dict[str, list[int]] = {}
    folded: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        exact.setdefault(name, []).append(row)
        folded.setdefault(name.casefold(), []).append(row)
    return [exact.get(name) or folded.get(name.casefold(), []) for name in wanted]


def with_head_for(weights: Weights, classes: list[str], outputs: int, order: str) -> tuple[Weights, list[str]]:
    """Returns the weights with a head of `outputs` rows in the data's order, if theirs can give one, and notes."""
    match = _match(classes, weights, order)
    count = weights.known_fields["num_classes"]
    if _real_names(weights) and not any(match.rows):
        note = f"the weights' head is not kept, since it is for {some_of(match.names, 3)}"
        return replace(without_head(weights), class_names=None), [note]
    if count != outputs and not (match.is_complete and outputs == len(classes)):
        return weights, []

    class_by_row: dict[int, int] = {}
    for index, rows in enumerate(match.rows):
        if len(rows) == 1:
            class_by_row.setdefault(rows[0], index)
    row_by_class = {index: row for row, index in class_by_row.items()}
    spare_rows = (row for row in range(count) if row not in class_by_row)
    chosen = torch.tensor([row_by_class[i] if i in row_by_class else next(spare_rows) for i in range(outputs)])
    tensors = dict(weights.tensors)
    for name in HEAD_KEYS:
        tensors[name] = tensors[name].map(lambda values: values[chosen], (outputs, *tensors[name].shape[1:]))
    note = match.note or (
        f"the head is kept, and {len(class_by_row)} of {len(classes)} classes have the row of their name"
    )
    return replace(
        weights, tensors=tensors, known_fields=weights.known_fields | {"num_classes": outputs}, class_names=None
    ), [note]


def as_two_classes(weights: Weights, classes: list[str], order: str) -> tuple[Weights, str]:
    """Returns a classifier with one logit as one with two, and a note. softmax([0, x])[1] equals sigmoid(x)."""
    matched_rows = rows_named(classes, weights.class_names or [])
    named = [name for name, rows in zip(classes, matched_rows, strict=True) if rows]
    if not named and _real_names(weights) and order == "data":
        raise InputError(
            f"{weights.origin} has one logit, for {some_of(weights.class_names or [])}, and the data has "
            f"{some_of(classes)}. List the class that it stands for second: "
            f"--set model.class_order=listed --set 'data.classes=[{', '.join(classes)}]'"
        )
    positive = named[0] if named else classes[1]
    tensors = dict(weights.tensors)
    for name in HEAD_KEYS:
        shape = (2, *tensors[name].shape[1:])
        tensors[name] = tensors[name].map(lambda row: torch.cat([torch.zeros_like(row), row]), shape)
    names = [*(name for name in classes if name != positive), positive]
    note = f"The model has one logit, which is taken to be that of {positive}."
    if not named:
        note += " For the other class, list that one second in data.classes."
    return replace(
        weights, tensors=tensors, known_fields=weights.known_fields | {"num_classes": 2}, class_names=names
    ), note


def has_regression_head(weights: Weights) -> bool:
    """Returns whether the weights have a regression head."""
    return weights.task is not None and weights.task["name"] == "regression" and "head.bias" in weights.tensors


def in_original_units(weights: Weights) -> Weights:
    """Returns the weights with a regression head that gives the targets' own units. It learnt standardised targets."""
    if weights.task is None or not has_regression_head(weights) or weights.task.get("own_units"):
        return weights
    mean, std = _mean_and_std(weights.task["state"])
    return replace(_with_scaled_outputs(weights, std, mean), task=weights.task | {"own_units": True})


def in_standardised_units(weights: Weights, state: dict[str, Any]) -> Weights:
    """Returns the weights with a regression head that gives standardised targets, for a task with this `state`."""
    if weights.task is None or not has_regression_head(weights) or not weights.task.get("own_units"):
        return weights
    mean, std = _mean_and_std(state)
    return _with_scaled_outputs(weights, 1 / std, -mean / std)


def _mean_and_std(state: dict[str, Any]) -> Tensor:
    return torch.tensor([state["mean"], state["deviation"]], dtype=torch.float64)


def _with_scaled_outputs(weights: Weights, scale: Tensor, shift: Tensor) -> Weights:
    tensors = dict(weights.tensors)
    tensors["head.weight"] = tensors["head.weight"].map(lambda weight: weight * scale[:, None])
    tensors["head.bias"] = tensors["head.bias"].map(lambda bias: bias * scale + shift)
    return replace(weights, tensors=tensors)

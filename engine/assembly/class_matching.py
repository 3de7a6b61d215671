"""Which row of a head belongs to which of the data's classes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.utils import natural_key

from ...models.errors import some_of
from ...models.weights import Weights

_SORT_KEYS = {"timm": natural_key, "torchvision": str}


@dataclass(frozen=True)
class Matching:
    rows: list[list[int]]  # for each of the data's classes, the rows that answer to its name
    names: list[str]  # of the head's rows
    note: str | None = None  # what was assumed

    @property
    def is_complete(self) -> bool:
        return all(len(rows) == 1 for rows in self.rows)


def match_classes(of_data: list[str], weights: Weights, order: str) -> Matching:
    """By name; else by ImageNet's ids; else, if the counts are equal, in `order`."""
    known, count = weights.class_names, len(weights.class_names or []) or weights.facts["num_classes"]
    names, rows = known or list(map(str, range(count))), rows_named(of_data, known or [])
    if any(rows):
        return Matching(rows, names)
    subset = infer_imagenet_subset({"num_classes": count})
    if subset and all(re.fullmatch(r"n\d{8}", name) for name in of_data):
        ids = ImageNetInfo(subset).label_names()
        if all(by_id := rows_named(of_data, ids)):
            note = (
                f"The data's classes are ids of {subset}, and the head's {count:,} rows are taken to be in its order."
            )
            return Matching(by_id, known or ids, note)
    if len(of_data) != count:
        return Matching(rows, names)
    ordered = of_data if order == "data" else sorted(of_data, key=_SORT_KEYS[order])
    cause = "The model's classes have other names than the data's" if known else "The weights do not name their classes"
    note = (
        f"{cause}, so they are matched by order: {some_of(ordered)}. If the weights were trained with another, set "
        "model.class_order to timm or torchvision, or list data.classes."
    )
    return Matching(rows_named(of_data, ordered), known or ordered, note)


def rows_named(wanted: Sequence[str], names: Sequence[str]) -> list[list[int]]:
    """An exact match wins over those in another case."""
    exact: dict[str, list[int]] = {}
    folded: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        exact.setdefault(name, []).append(row)
        folded.setdefault(name.casefold(), []).append(row)
    return [exact.get(name) or folded.get(name.casefold(), []) for name in wanted]


def with_rows_for(weights: Weights, of_data: list[str], outputs: int, order: str) -> tuple[Weights, list[str]]:
    """The weights with a head of `outputs` rows in the data's order, if theirs can give one. Also returns notes."""
    matching, count = match_classes(of_data, weights, order), weights.facts["num_classes"]
    if count != outputs and not (matching.is_complete and outputs == len(of_data)):
        return weights, []
    taken: dict[int, int] = {}  # the data's class, by the head's row
    for place, rows in enumerate(matching.rows):
        if len(rows) == 1:
            taken.setdefault(rows[0], place)
    row_of, others = {place: row for row, place in taken.items()}, (row for row in range(count) if row not in taken)
    chosen = torch.tensor([row_of[place] if place in row_of else next(others) for place in range(outputs)])
    tensors = dict(weights.tensors)
    for name in ("head.weight", "head.bias"):
        tensors[name] = tensors[name].then(lambda values: values[chosen], (outputs, *tensors[name].shape[1:]))
    note = matching.note or f"the head is kept, and {len(taken)} of {len(of_data)} classes have the row of their name"
    return replace(weights, tensors=tensors, facts=weights.facts | {"num_classes": outputs}, class_names=None), [note]


def as_two_classes(weights: Weights, of_data: list[str]) -> tuple[Weights, str]:
    """For a classifier with one logit. Beside a logit of zero, its softmax is its sigmoid."""
    named = [name for name, rows in zip(of_data, rows_named(of_data, weights.class_names or []), strict=True) if rows]
    positive = named[0] if named else of_data[1]
    tensors = dict(weights.tensors)
    for name in ("head.weight", "head.bias"):
        shape = (2, *tensors[name].shape[1:])
        tensors[name] = tensors[name].then(lambda row: torch.cat([torch.zeros_like(row), row]), shape)
    names = [*(name for name in of_data if name != positive), positive]
    note = f"The model has one logit, which is taken to be that of {positive}."
    if not named:
        note += " For the other class, list that one second in data.classes."
    return replace(weights, tensors=tensors, facts=weights.facts | {"num_classes": 2}, class_names=names), note

"""Which row of a head belongs to which of the data's classes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.utils import natural_key

from ..errors import InputError, some_of
from .contents import Weights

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
    """Matches by name; else by ImageNet's ids; else, if the counts are equal, in `order`.

    Rows that have other names than the data's classes are matched by order only if the user chose one.
    """
    matching = _match(of_data, weights, order)
    if not any(matching.rows) and len(of_data) == len(matching.names):
        raise _other_names(of_data, weights)
    return matching


def _match(of_data: list[str], weights: Weights, order: str) -> Matching:
    known = _real_names(weights)
    count = len(weights.class_names or []) or weights.facts["num_classes"]
    names = weights.class_names or list(map(str, range(count)))
    rows = rows_named(of_data, weights.class_names or [])
    if any(rows):
        return Matching(rows, names)
    subset = infer_imagenet_subset({"num_classes": count})
    if subset and all(re.fullmatch(r"n\d{8}", name) for name in of_data):
        imagenet = ImageNetInfo(subset)
        by_id = rows_named(of_data, imagenet.label_names())
        if all(by_id) and (known is None or _are_imagenets(known, imagenet)):
            note = (
                f"The data's classes are ids of {subset}, and the head's {count:,} rows are taken to be in its order."
            )
            return Matching(by_id, known or imagenet.label_names(), note)
    if len(of_data) != count or (known and order == "data"):
        return Matching(rows, names)
    ordered = sorted(of_data, key=_SORT_KEYS[order]) if order in _SORT_KEYS else of_data
    note = f"The classes are matched by order: {some_of(ordered)}."
    if order == "data":
        note += (
            " The weights do not name theirs. If they were trained with another order, set model.class_order to timm "
            "or torchvision, or list data.classes."
        )
    return Matching(rows_named(of_data, ordered), known or ordered, note)


def _real_names(weights: Weights) -> list[str] | None:
    """Returns the weights' class names, unless they are the placeholders that transformers writes."""
    names = weights.class_names or []
    return None if all(name == f"LABEL_{row}" for row, name in enumerate(names)) else names


def _are_imagenets(names: list[str], imagenet: ImageNetInfo) -> bool:
    """Whether most rows have a name of the ImageNet class in their place. Publishers word some differently."""
    described = imagenet.label_descriptions(detailed=True)
    first_words = [name.partition(",")[0].replace("_", " ").casefold() for name in names]
    agreeing = sum(words in text.casefold() for words, text in zip(first_words, described, strict=True))
    return 2 * agreeing > len(names)


def _other_names(of_data: list[str], weights: Weights) -> InputError:
    return InputError(
        f"{weights.origin} names its outputs {some_of(weights.class_names or [])}, and the data has "
        f"{some_of(of_data)}. If they mean the same, list the data's in the order of the weights: "
        f"--set model.class_order=listed --set 'data.classes=[{', '.join(of_data[:5])}{', ...' * (len(of_data) > 5)}]'"
    )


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
    matching = _match(of_data, weights, order)
    count = weights.facts["num_classes"]
    if _real_names(weights) and not any(matching.rows):
        body = {name: tensor for name, tensor in weights.tensors.items() if not name.startswith("head.")}
        headless = replace(weights, tensors=body, facts=weights.facts | {"num_classes": 0}, class_names=None)
        return headless, [f"the weights' head is not kept, since it is for {some_of(matching.names, 3)}"]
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


def as_two_classes(weights: Weights, of_data: list[str], order: str) -> tuple[Weights, str]:
    """For a classifier with one logit. Beside a logit of zero, its softmax is its sigmoid."""
    named = [name for name, rows in zip(of_data, rows_named(of_data, weights.class_names or []), strict=True) if rows]
    if not named and _real_names(weights) and order == "data":
        raise InputError(
            f"{weights.origin} has one logit, for {some_of(weights.class_names or [])}, and the data has "
            f"{some_of(of_data)}. List the class that it stands for second: "
            f"--set model.class_order=listed --set 'data.classes=[{', '.join(of_data)}]'"
        )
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

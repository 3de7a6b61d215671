"""Scoring finished weights on a config's data."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...models import InputError
from ...models.errors import some_of
from ..assembly import Blueprint, Feeder, join_world, saved_masks
from ..config import Config
from ..data import LabelKind, Relabelled, Samples, at_most, checked_label, open_data
from ..messages import log
from ..tasks import task_for
from .evaluation import Evaluation, evaluate
from .trained import trained_network


def score(config: Config) -> tuple[Evaluation, list[dict[str, Any]]]:
    """The scores on the config's validation data, and on rank 0 those of each class."""
    world, blueprint, task = join_world(config), Blueprint.for_inference(config), task_for(config.task)
    assert blueprint.weights is not None
    data, known = config.data, blueprint.weights.class_names
    if task.labels == "mask" and known:
        data = data.model_copy(update={"classes": known})  # masks have values, which the weights tell the meaning of
    splits = open_data(data, world, task.labels, saved_masks(blueprint.weights), known)
    if not len(splits.val):  # nothing is held out, so all of it is scored
        splits = replace(splits, val=at_most(splits.train, config.data.max_val_samples))
    if not len(splits.val):
        raise InputError("the data has no validation samples")
    for note in splits.notes:
        log.info(note)
    network = trained_network(blueprint, world, task, splits.classes, of_data=splits.preprocessing)
    samples = _in_the_models_order(splits.val, task.labels, splits.classes, network.names)
    evaluation = evaluate(network, Feeder(network).for_evaluation(samples))
    assert evaluation is not None
    return evaluation, task.by_class(evaluation.rows) if world.rank == 0 and evaluation.scores["samples"] else []


def _in_the_models_order(samples: Samples, kind: LabelKind, of_data: list[str], of_model: list[str]) -> Samples:
    if kind not in ("class", "tags", "numbers") or of_data == of_model:
        return samples
    places = {name.casefold(): place for place, name in enumerate(of_model)}
    places |= {name: place for place, name in reversed(list(enumerate(of_model)))}
    of_each = [places.get(name, places.get(name.casefold(), -1)) for name in of_data]
    if len(of_data) == len(of_model) and max(of_each) < 0:
        log.info("The data's classes have other names than the model's: they are matched by order.")
        return samples
    if strangers := [name for name, place in zip(of_data, of_each, strict=True) if place < 0]:
        listing = f"{len(of_model)} classes ({some_of(of_model, 3)})"
        raise InputError(f"the model's {listing} do not include the data's {some_of(strangers)}")
    absent = some_of([of_model[place] for place in sorted(set(range(len(of_model))) - set(of_each))])
    if absent and kind == "numbers":
        raise InputError(f"the data lacks the model's {absent}")
    if absent and kind == "tags":
        log.info(f"The data never has {absent}, which count as absent.")

    def change(label: Any, index: int) -> Any:
        label = checked_label(kind, label, of_data, index)
        if kind == "class":
            return of_each[label]
        values = np.zeros(len(of_model))
        values[of_each] = label.numpy()
        return values

    return Relabelled(samples, change)

"""A config's data as a run would read it, before any model is built."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from ...models import InputError
from ...models.parallel import World
from ..assembly import Blueprint, with_measured_scale, with_stored_scale
from ..config import Config
from ..data import LabelKind, Order, Splits, are_grouped, open_data, read_labels, refuse_unlikely_classes
from .earlier_run import EarlierRun

_SPLIT_RULES = 2  # those that know a split by a column, and by a name such as seg_train


@dataclass(frozen=True)
class TrainingData:
    splits: Splits
    kind: LabelKind
    labels: Callable[[], np.ndarray]  # of the training samples; all ranks call it
    order: Order
    blueprint: Blueprint  # with the data's classes and scale
    pixel_notes: list[str]
    facts: dict[str, Any]  # what a resumed run must find again


def open_training_data(config: Config, world: World, kind: LabelKind) -> TrainingData:
    if config.task.balanced_sampling and kind != "class":
        raise InputError("task.balanced_sampling needs one class for each image. See task.class_weights.")
    earlier = world.on_first_rank(partial(EarlierRun.find, config))
    config = config if earlier is None else earlier.with_own_recipe(config)
    has_first_rules = earlier is not None and earlier.has_first_split_rules
    splits = open_data(config.data, world, kind, as_first_released=has_first_rules)
    if not len(splits.train):
        raise InputError("the data has no training samples")
    if config.train.patience is not None and not len(splits.val):
        raise InputError("train.patience counts validations, and the data has no validation samples")
    if earlier is None and kind == "class":
        refuse_unlikely_classes(splits, config.data)
    labels = cache(partial(read_labels, splits.train, kind, splits.classes, world))
    if kind == "mask" and config.data.source == "custom" and np.count_nonzero(labels().sum(0)) < 2:
        raise InputError(
            f"the Dataset's masks hold only one class, in the {len(labels()):,} that were read. They should hold "
            "classes' indices: 255 is ignored."
        )

    classes = len(splits.classes) if kind != "mask" else None
    blueprint = Blueprint.for_training(config, classes, earlier.architecture if earlier else None, world)
    if earlier is None:
        blueprint, notes = with_measured_scale(blueprint, splits, world)
    else:
        blueprint, notes = with_stored_scale(blueprint, earlier.preprocessing), []

    train, size = config.train, len(splits.train)
    balance = labels() if config.task.balanced_sampling else None
    shards = None if splits.shards is None or are_grouped(splits) else splits.shards
    order = Order(
        size, train.batch_size, config.seed, train.shuffle, config.augment.repeats, train.drop_last, balance, shards
    )
    facts = {"classes": splits.classes, "train_samples": size, "file_list": splits.fingerprint}
    rules = {} if has_first_rules else {"split_rules": _SPLIT_RULES}
    return TrainingData(splits, kind, labels, order, blueprint, notes, facts | rules)

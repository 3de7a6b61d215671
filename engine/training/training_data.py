"""A config's data as a run would read it, and the recipe that follows, before any model is built."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ...models import InputError
from ...models.checkpoint import Checkpoint, Recipe, SplitRecord
from ...models.parallel import World
from ..config import Config
from ..data import (
    LabelKind,
    Order,
    Splits,
    are_grouped,
    gives_finished_inputs,
    open_data,
    read_labels,
    refuse_unlikely_classes,
    take_probes,
)
from ..model_builder import ModelBuilder
from ..training.pixel_scale import with_measured_scale
from .changes import refuse_moved_classes
from .recipes import choose_recipe
from .unused_keys import refuse_unread_root, refuse_unused_keys


@dataclass(frozen=True)
class TrainingData:
    splits: Splits
    kind: LabelKind
    labels: Callable[[], np.ndarray]  # of the training samples; all ranks call it
    order: Order
    builder: ModelBuilder  # with the data's classes and scale, and the recipe's values
    pixel_notes: list[str]
    recipe: Recipe

    def split_record(self) -> SplitRecord:
        """Reads a few samples."""
        splits = self.splits
        probes = {"train": take_probes(splits.train), "val": take_probes(splits.val)}
        return SplitRecord(
            len(splits.train), splits.fingerprint, splits.folders, splits.groups_rows, splits.held_out, probes
        )


def open_training_data(config: Config, world: World, kind: LabelKind, resumed: Checkpoint | None) -> TrainingData:
    """For a run that is `resumed`, follows its record. `config` then has that run's recipe already."""
    if config.task.balanced_sampling and kind != "class":
        raise InputError("task.balanced_sampling needs one class for each image. See task.class_weights.")
    if resumed is None:
        refuse_unread_root(config)
    settled = None if resumed is None else resumed.manifest.splits_for(config.plain())
    splits = open_data(config.data, world, kind, settled=settled)
    if not len(splits.train):
        raise InputError("the data has no training samples")
    if config.train.patience is not None and not len(splits.val):
        raise InputError("train.patience counts validations, and the data has no validation samples")
    labels = cache(partial(read_labels, splits.train, kind, splits.classes, world))
    if resumed is None:
        builder, notes, recipe = _settle(config, world, kind, splits, labels)
    else:
        refuse_moved_classes(resumed.manifest.classes, splits.classes, resumed.folder)
        builder = ModelBuilder.resuming(config, resumed.manifest, world)
        notes = []
        recipe = resumed.manifest.recipe

    config = builder.config
    order = Order(
        len(splits.train),
        config.train.batch_size,
        config.seed,
        config.train.shuffle,
        config.augment.repeats,
        config.train.drop_last,
        balance=labels() if config.task.balanced_sampling else None,
        shards=None if splits.shards is None or are_grouped(splits) else splits.shards,
    )
    return TrainingData(splits, kind, labels, order, builder, notes, recipe)


def _settle(
    config: Config, world: World, kind: LabelKind, splits: Splits, labels: Callable[[], np.ndarray]
) -> tuple[ModelBuilder, list[str], Recipe]:
    """Checks a new run's data, and chooses its recipe and its scale of pixels."""
    is_finished = config.data.source == "custom" and gives_finished_inputs(splits.train)
    refuse_unused_keys(config, kind, is_finished)
    if kind == "class":
        refuse_unlikely_classes(splits, config.data)
    if kind == "mask" and config.data.source == "custom" and np.count_nonzero(labels().sum(0)) < 2:
        raise InputError(
            f"the Dataset's masks hold only one class, in the {len(labels()):,} that were read. They should hold "
            "classes' indices: 255 is ignored."
        )
    builder = ModelBuilder.for_training(config, len(splits.classes) if kind != "mask" else None, world)
    recipe = choose_recipe(builder, splits.classes, len(splits.train), can_augment=not is_finished)
    builder, notes = with_measured_scale(builder.with_values(recipe.values), splits, world)
    return builder, notes, recipe

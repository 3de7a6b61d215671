"""A config's data as a run would read it, and the recipe that follows, before any model is built."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from ...models import InputError
from ...models.checkpoint import Checkpoint, Recipe, SplitRecord
from ...models.parallel import World
from ..build import saved_masks
from ..config import Config
from ..data import (
    Fields,
    Order,
    Splits,
    are_grouped,
    cropped_share,
    gives_finished_inputs,
    open_data,
    read_labels,
    refuse_unread_root,
    source_for,
    take_probes,
    window_counts,
)
from ..model_builder import ModelBuilder
from ..tasks import Task, knn_samples, open_with_any_classes
from .changes import refuse_moved_classes
from .pixel_scale import with_measured_scale
from .recipes import choose_recipe
from .unused_keys import refuse_unused_keys
from .volume_scale import volumes_in, with_volume_scale


@dataclass(frozen=True)
class TrainingData:
    """The opened data of a task, and what it settles about the run."""

    splits: Splits
    task: Task
    labels: Callable[[], np.ndarray]  # of the training samples; all ranks call it
    order: Order
    builder: ModelBuilder  # with the data's classes and scale, and the recipe's values
    pixel_notes: list[str]
    recipe: Recipe
    window_counts: np.ndarray | None  # of each training sample in an epoch, for a task that takes windows
    covers_area: bool

    @property
    def fields(self) -> Fields:
        return Fields.of(self.task.labels)

    def split_record(self) -> SplitRecord:
        """Returns what a run records about its splits. It reads a few samples."""
        splits = self.splits
        probes = {"train": take_probes(splits.train), "val": take_probes(splits.val)}
        return SplitRecord(
            train_samples=len(splits.train),
            fingerprint=splits.fingerprint,
            folders=splits.folders,
            groups_rows=splits.groups_rows,
            is_strict=splits.is_strict,
            reading=splits.reading,
            val_files=splits.val_files,
            val_fingerprint=splits.val_fingerprint,
            val_groups=splits.val_groups,
            shares_images=splits.shares_images,
            covers_area=self.covers_area,
            probes=probes,
        )


def open_training_data(config: Config, world: World, task: Task, resumed: Checkpoint | None) -> TrainingData:
    """Opens the data for a task. A run that is `resumed` follows its record, and `config` has its recipe already."""
    if config.task.balanced_sampling and not Fields.of(task.labels).main.is_one_of_names:
        raise InputError("task.balanced_sampling needs one class for each image. See task.class_weights.")
    splits = _open_splits(config, world, task, resumed)
    fields = Fields.of(task.labels)
    if not len(splits.train):
        raise InputError("the data has no training samples")
    if config.train.patience is not None and not len(splits.val):
        raise InputError("train.patience counts validations, and the data has no validation samples")
    labels = cache(partial(read_labels, splits.train, fields.main, splits.classes, world))
    if resumed is None:
        builder, notes, recipe = _settle(config, world, task, splits, labels)
    else:
        refuse_moved_classes(resumed.manifest.classes, splits.classes, resumed.folder)
        builder = ModelBuilder.resuming(config, resumed.manifest, world)
        notes = []
        recipe = resumed.manifest.recipe

    config = builder.config
    covers_area = resumed is None or resumed.manifest.splits.covers_area
    counts = _window_counts(builder, task, splits, covers_area)
    shards = None if splits.shards is None or are_grouped(splits) else splits.shards
    order = Order(
        len(splits.train) if counts is None else int(counts.sum()),
        config.train.batch_size,
        config.seed,
        config.train.shuffle,
        config.augment.repeats,
        config.train.drop_last,
        balance=labels() if config.task.balanced_sampling else None,
        shards=shards if shards is None or counts is None else shards.repeat(counts),
    )
    return TrainingData(splits, task, labels, order, builder, notes, recipe, counts, covers_area)


def _open_splits(config: Config, world: World, task: Task, resumed: Checkpoint | None) -> Splits:
    if resumed is None:
        refuse_unread_root(config)
        if type(task).learns_features:
            return open_with_any_classes(task, config, partial(open_data, config.data, world))
        return open_data(config.data, world, Fields.of(task.labels))
    manifest = resumed.manifest
    if type(task).learns_features and manifest.classes and knn_samples(config):
        task.labels = "class"
    coding = saved_masks(manifest.description)
    record = manifest.splits_for(config.plain())
    return open_data(config.data, world, Fields.of(task.labels), coding, manifest.classes, record)


def _settle(
    config: Config, world: World, task: Task, splits: Splits, labels: Callable[[], np.ndarray]
) -> tuple[ModelBuilder, list[str], Recipe]:
    """Checks a new run's data, and chooses its recipe and its scale of pixels."""
    fields = Fields.of(task.labels)
    source = source_for(config.data.source)
    is_finished = source.wraps_dataset and gives_finished_inputs(splits.train)
    refuse_unused_keys(config, task, is_finished)
    source.check(splits, config.data, fields)
    if fields.main.name == "mask" and source.wraps_dataset and np.count_nonzero(labels().sum(0)) < 2:
        raise InputError(
            f"the Dataset's masks hold only one class, in the {len(labels()):,} that were read. They should hold "
            "classes' indices: 255 is ignored."
        )
    head_rows = None if fields.main.is_dense or type(task).learns_features else len(splits.classes)
    builder = ModelBuilder.for_training(config, head_rows, world)
    has_volumes = volumes_in(splits.train) is not None
    notes: list[str] = []
    if has_volumes:
        builder, notes = with_volume_scale(builder, splits.train, world)
    elif config.data.spacing or config.data.orientation:
        raise InputError("data.spacing and data.orientation are for NIfTI volumes with masks. Leave them out.")
    elif fields.main.is_dense and builder.outline().architecture.num_frames:
        raise InputError("model.num_frames makes this a model of volumes, and the data has no NIfTI files with masks")
    counts = _window_counts(builder, task, splits)
    epoch_length = len(splits.train) if counts is None else int(counts.sum())
    recipe = choose_recipe(builder, task, splits.classes, epoch_length, can_augment=not is_finished)
    if not fields.main.is_dense and not is_finished and _crop_would_lose_most(builder, splits, world):
        recipe = replace(recipe, values=recipe.values | {"data.fit": "squash"})
    builder = builder.with_values(recipe.values)
    if not has_volumes:
        builder, notes = with_measured_scale(builder, splits, world)
    return builder, notes, recipe


def _window_counts(builder: ModelBuilder, task: Task, splits: Splits, covers_area: bool = True) -> np.ndarray | None:
    """Returns how many windows an epoch takes of each training sample, or None if the task takes none."""
    if builder.fit(task) != "windows":
        return None
    if not covers_area:
        return np.ones(len(splits.train), dtype=np.int64)
    recorded = builder.record and builder.record.preprocessing
    spacing = recorded.spacing if recorded else builder.measured.get("spacing")
    return window_counts(splits.train, builder.outline().architecture.sample_shape[1:], spacing)


def _crop_would_lose_most(builder: ModelBuilder, splits: Splits, world: World) -> bool:
    """Returns whether data.fit is left to the recipe, and the images are too long or tall for a crop."""
    config = builder.config
    architecture = builder.outline().architecture
    if config.recipe == "none" or config.is_set("data.fit") or architecture.num_frames:
        return False
    return cropped_share(splits.train, architecture.image_shape, config.data, world) >= 0.5

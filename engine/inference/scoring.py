"""Scoring finished weights on a config's data."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...models import InputError
from ...models.checkpoint import MANIFEST, Checkpoint, Manifest, whole_checkpoints
from ...models.errors import some_of
from ...models.parallel import World
from ...models.weights import Weights, as_two_classes, match_classes, rows_named
from ..build import TaskModel, build_task_model, saved_masks
from ..config import Config, DataConfig
from ..data import LabelKind, Relabelled, Samples, Splits, at_most, checked_label, open_data
from ..loaders import Feeder
from ..model_builder import ModelBuilder, join_world
from ..monitoring import log
from ..tasks import NearestNeighbours, Task, task_for
from .evaluation import Evaluation, batches_of, evaluate, evaluating
from .trained import trained_task_model


def score(config: Config, neighbours: int | None = None) -> tuple[Evaluation, list[dict[str, Any]]]:
    """The scores on the config's validation data, and on rank 0 those of each class.

    With `neighbours`, so many of the nearest training samples vote, and the weights' head is not used.
    """
    world = join_world(config)
    builder = ModelBuilder.for_inference(config, world)
    if neighbours is None:
        task_model, samples = _with_own_head(builder, world, task_for(config.task))
    else:
        task_model, samples = _with_neighbours(builder, world, NearestNeighbours(neighbours))
    evaluation = evaluate(task_model, Feeder(task_model).for_evaluation(samples), title="Scoring")
    assert evaluation is not None
    if neighbours is not None:
        evaluation.scores.pop("loss", None)  # a class without votes has none
    has_table = world.rank == 0 and evaluation.scores["samples"]
    return evaluation, task_model.task.by_class(evaluation.rows) if has_table else []


def _with_own_head(builder: ModelBuilder, world: World, task: Task) -> tuple[TaskModel, Samples]:
    config, weights = builder.config, builder.weights
    assert weights is not None
    data, known = config.data, weights.class_names
    if task.labels == "mask" and known:
        data = data.model_copy(update={"classes": known})  # masks have values, which the weights tell the meaning of
    splits = _open_as_trained(data, world, weights, task.labels, known)
    if not len(splits.val):  # nothing is held out, so all of it is scored
        val = at_most(splits.train, config.data.max_val_samples)
        part = "all" if val is splits.train else "a fixed sample (data.max_val_samples)"
        splits = replace(splits, val=val, origins=("", f"{part} of {splits.origins[0] or data.source}"))
    if not len(splits.val):
        raise InputError("the data has no validation samples")
    notes, names, rows = [*splits.notes, _what_is_scored(splits, data.source)], splits.classes, None
    if task.labels == "class" and weights.facts["num_classes"] == 1 and not weights.beside:
        if len(names) != 2:
            raise InputError(f"the model has one logit, which tells two classes apart, and the data has {len(names)}")
        weights, note = as_two_classes(weights, names, config.model.class_order)
        builder, notes = replace(builder, weights=weights).with_classes(2), [*notes, note]
    if task.labels in ("class", "tags", "numbers") and not (builder.makes_head_from_text and weights.task is None):
        matching = match_classes(names, weights, config.model.class_order)
        names, rows, notes = matching.names, matching.rows, [*notes, *filter(None, [matching.note])]
        if not any(rows) and weights.class_names is None:  # folders may be named by the rows' numbers
            rows = rows_named(splits.classes, names)
    for note in notes:
        log.info(note)
    task_model = trained_task_model(builder, world, task, names, of_data=splits.preprocessing)
    if rows is None or splits.classes == task_model.names:
        return task_model, splits.val
    return task_model, _in_the_models_order(splits.val, task.labels, splits.classes, task_model.names, rows)


def _with_neighbours(builder: ModelBuilder, world: World, task: NearestNeighbours) -> tuple[TaskModel, Samples]:
    assert builder.weights is not None
    splits = _open_as_trained(builder.config.data, world, builder.weights, "class", None)
    if not len(splits.train) or not len(splits.val):
        raise InputError("nearest neighbours need both training and validation samples: see data.val_fraction")
    task_model = build_task_model(builder.of_a_vit(), world, task, splits.classes, splits.preprocessing)
    task_model.load(whole=True)
    among = f"Looking for the neighbours among {len(splits.train):,} training samples."
    for note in [*splits.notes, _what_is_scored(splits, builder.config.data.source), among]:
        log.info(note)
    with evaluating(task_model):
        for batch in batches_of(Feeder(task_model).for_evaluation(splits.train), "Embedding the training samples"):
            task.remember(task_model.model, batch)
            for damage in batch.damaged:
                warnings.warn(f"skipped: {damage}", stacklevel=1)
    return task_model, splits.val


def _open_as_trained(
    data: DataConfig, world: World, weights: Weights, kind: LabelKind, names: list[str] | None
) -> Splits:
    """Opens the data. If the weights are from a run on it, the splits are those that the run recorded."""
    manifest = world.on_first_rank(partial(_manifest_of, Path(weights.origin)))
    if manifest is None or not _is_same_data(manifest, data):
        return open_data(data, world, kind, saved_masks(weights), names)
    if data.source == "list" and data.columns.split is None:
        columns = data.columns.model_copy(update={"split": manifest.config["data"].get("columns", {}).get("split")})
        data = data.model_copy(update={"columns": columns})
    splits = open_data(data, world, kind, saved_masks(weights), names, manifest.splits)
    is_derived = splits.is_held_out and manifest.splits.held_out is None
    if is_derived and splits.fingerprint != manifest.splits.fingerprint:
        raise InputError(
            "the data has changed since the run, which did not record the samples that it held out, so the scores "
            "would include training samples. Restore the data, or name other data with --data."
        )
    return splits


def _manifest_of(origin: Path) -> Manifest | None:
    """Returns the manifest of a checkpoint, or of the run whose final weights these are."""
    if (origin / MANIFEST).exists():
        return Checkpoint.open(origin).manifest
    last = next(whole_checkpoints(origin.parent / "checkpoints"), None) if origin.is_file() else None
    return None if last is None else last.manifest


def _is_same_data(manifest: Manifest, data: DataConfig) -> bool:
    """The root may have moved, but then its last part must be the same."""
    recorded = manifest.config["data"]
    if (recorded["source"], recorded["val_fraction"]) != (data.source, data.val_fraction) or data.source == "custom":
        return False
    places = [(recorded[key], getattr(data, key)) for key in ("root", "train", "val")]
    return all("${" in str(old) or Path(str(old)).name == Path(str(new)).name for old, new in places)


def _what_is_scored(splits: Splits, source: str) -> str:
    return f"Scoring {len(splits.val):,} samples: {splits.origins[1] or f'the validation split of {source}'}"


def _in_the_models_order(
    samples: Samples, kind: LabelKind, of_data: list[str], of_model: list[str], rows: list[list[int]]
) -> Samples:
    if strangers := [name for name, found in zip(of_data, rows, strict=True) if not found]:
        listing = f"{len(of_model)} classes ({some_of(of_model, 3)})"
        raise InputError(f"the model's {listing} do not include the data's {some_of(strangers)}")
    for name, found in zip(of_data, rows, strict=True):
        if len(found) > 1:
            raise InputError(
                f"the model has several classes called {name}, numbers {some_of(list(map(str, found)))}, so the data's "
                "could be any of them. Give them names of their own in the weights' config.json."
            )
    of_each = [found[0] for found in rows]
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

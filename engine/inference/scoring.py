"""Scoring finished weights on a config's data."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...models import InputError
from ...models.checkpoint import MANIFEST, Checkpoint, Manifest, whole_checkpoints
from ...models.errors import some_of
from ...models.parallel import World
from ...models.weights import Weights, as_two_classes, match_classes, rows_named
from ..build import TaskModel, build_task_model, saved_masks
from ..config import Config, DataConfig
from ..data import Field, Fields, Relabelled, Samples, Scored, Splits, as_recorded, at_most, open_data
from ..loaders import EvalLoader, build_eval_loader, build_validation_loader
from ..model_builder import ModelBuilder, join_world
from ..monitoring import log
from ..pretrained import load_pretrained
from ..tasks import NearestNeighbours, Task, open_with_any_classes, task_for
from .evaluation import Evaluation, evaluate
from .trained import trained_task_model


def score(
    config: Config, neighbours: int | None = None, split: Scored = "val"
) -> tuple[Evaluation, list[dict[str, Any]]]:
    """Returns the scores on one `split` of the config's data, and on rank 0 those of each class.

    With `neighbours`, so many of the nearest training samples vote, and the weights' head is not used.
    """
    world = join_world(config)
    builder = ModelBuilder.for_inference(config, world)
    task = task_for(config.task) if neighbours is None else NearestNeighbours(neighbours)
    if isinstance(task, NearestNeighbours):
        task_model, loader = _with_neighbours(builder, world, task, split)
    elif type(task).learns_features:
        task_model, loader = _by_features(builder, world, task, split)
    else:
        task_model, samples = _with_own_head(builder, world, task, split)
        loader = build_eval_loader(task_model, samples)
    evaluation = evaluate(task_model, loader, title="Scoring")
    assert evaluation is not None
    if neighbours is not None:
        evaluation.scores.pop("loss", None)  # a class without votes has none
    if world.rank != 0 or not evaluation.scores["samples"]:
        return evaluation, []
    cases = []
    if loader.windows is not None:
        lines = zip(evaluation.indices, task_model.task.by_sample(evaluation.rows), strict=False)
        cases = [{"name": str(loader.windows.scenes.samples[index]["image"]), **line} for index, line in lines]
    return replace(evaluation, cases=cases), task_model.task.by_class(evaluation.rows)


def _with_own_head(builder: ModelBuilder, world: World, task: Task, split: Scored) -> tuple[TaskModel, Samples]:
    """Returns the trained model, and the validation samples with their labels in the model's order."""
    config = builder.config
    weights = builder.weights
    assert weights is not None
    fields = Fields.of(task.labels)
    data = config.data
    if fields.main.is_dense and weights.class_names:  # masks have values, which the weights tell the meaning of
        data = data.model_copy(update={"classes": weights.class_names})
    splits = _open_as_trained(data, world, weights, fields, weights.class_names, split)
    if not len(splits.val):  # nothing is held out, so all of it is scored
        val = at_most(splits.train, config.data.max_val_samples)
        part = "all" if val is splits.train else "a fixed sample (data.max_val_samples)"
        splits = replace(splits, val=val, origins=("", f"{part} of {splits.origins[0] or data.source}"))
    if not len(splits.val):
        raise InputError("the data has no validation samples")

    notes = [*splits.notes, _what_is_scored(splits, data.source)]
    names = splits.classes
    rows = None
    if fields.main.is_one_of_names and weights.known_fields["num_classes"] == 1 and not weights.extra_tensors:
        if len(names) != 2:
            raise InputError(f"the model has one logit, which tells two classes apart, and the data has {len(names)}")
        weights, note = as_two_classes(weights, names, config.model.class_order)
        builder = replace(builder, weights=weights).with_classes(2)
        notes.append(note)
    if fields.main.has_head_rows and not (builder.makes_head_from_text and weights.task is None):
        matching = match_classes(names, weights, config.model.class_order)
        names = matching.names
        rows = matching.rows
        if matching.note:
            notes.append(matching.note)
        if not any(rows) and weights.class_names is None:  # folders may be named by the rows' numbers
            rows = rows_named(splits.classes, names)
    for note in notes:
        log.info(note)
    task_model = trained_task_model(builder, world, task, names, of_data=splits.preprocessing)
    if rows is None or splits.classes == task_model.names:
        return task_model, splits.val
    return task_model, _in_the_models_order(splits.val, fields.main, splits.classes, task_model.names, rows)


def _with_neighbours(
    builder: ModelBuilder, world: World, task: NearestNeighbours, split: Scored
) -> tuple[TaskModel, EvalLoader]:
    """Returns the ViT, and the validation samples with all training samples as their references."""
    assert builder.weights is not None
    splits = _open_as_trained(builder.config.data, world, builder.weights, Fields.of(task.labels), None, split)
    if not len(splits.train) or not len(splits.val):
        raise InputError("nearest neighbours need both training and validation samples: see data.val_fraction")
    task_model = build_task_model(builder.of_a_vit(), world, task, splits.classes, splits.preprocessing)
    load_pretrained(task_model, whole=True)
    among = f"Looking for the neighbours among {len(splits.train):,} training samples."
    for note in [*splits.notes, _what_is_scored(splits, builder.config.data.source), among]:
        log.info(note)
    references = build_eval_loader(task_model, splits.train, whole_batches=False)
    return task_model, replace(build_eval_loader(task_model, splits.val), references=references)


def _by_features(builder: ModelBuilder, world: World, task: Task, split: Scored) -> tuple[TaskModel, EvalLoader]:
    """Returns the model of a task that learns features, and its validation as in training."""
    weights = builder.weights
    assert weights is not None
    builder = builder.with_values({"task.knn_samples": builder.saved_task(task).get("state", {}).get("knn_samples")})
    config = builder.config
    splits = open_with_any_classes(
        task, config, lambda fields: _open_as_trained(config.data, world, weights, fields, None, split)
    )
    if not len(splits.val):
        raise InputError("the data has no validation samples: see data.val_fraction")
    for note in [*splits.notes, _what_is_scored(splits, config.data.source)]:
        log.info(note)
    task_model = build_task_model(builder, world, task, splits.classes, splits.preprocessing)
    load_pretrained(task_model, whole=True)
    return task_model, build_validation_loader(task_model, splits)


def _open_as_trained(
    data: DataConfig, world: World, weights: Weights, fields: Fields, names: list[str] | None, split: Scored
) -> Splits:
    """Opens the data. If the weights are from a run on it, the splits are those that the run recorded."""
    manifest = world.on_first_rank(partial(_manifest_of, Path(weights.origin)))
    recorded_data = None if manifest is None else as_recorded(data, manifest.config["data"])
    if manifest is None or recorded_data is None:
        return open_data(data, world, fields, saved_masks(weights), names, scored="any" if split == "val" else split)
    splits = open_data(recorded_data, world, fields, saved_masks(weights), names, manifest.splits, split)
    is_derived = splits.is_held_out and manifest.splits.val_files is None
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


def _what_is_scored(splits: Splits, source: str) -> str:
    return f"Scoring {len(splits.val):,} samples: {splits.origins[1] or f'the validation split of {source}'}"


def _in_the_models_order(
    samples: Samples, field: Field, of_data: list[str], of_model: list[str], rows: list[list[int]]
) -> Samples:
    """Returns the samples with labels that refer to the model's names. `rows` are those of each name of the data."""
    strangers = [name for name, found in zip(of_data, rows, strict=True) if not found]
    if strangers:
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
    note = field.absent_note(absent) if absent else None
    if note:
        log.info(note)

    def reordered(value: Any, index: int) -> Any:
        return field.reordered(field.checked(value, of_data, index), of_each, len(of_model))

    return Relabelled(samples, field.key, reordered)

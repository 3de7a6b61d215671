"""From a config to the finished parts of a run."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...models import InputError
from ...models.weights.sources.checkpoint_format import Checkpoint, DamagedCheckpoint, best_of
from ..assembly import Blueprint, Feed, Feeder, Network, assemble, join_world
from ..config import Config
from ..data import Batches, Order, open_data, read_labels
from ..messages import RunLog, log
from ..monitoring import Monitor, OnLog
from ..tasks import task_for
from .cadence import Cadence
from .checkpoints import Checkpoints
from .frozen_base import FrozenBase
from .optimization import Optimization
from .progress import Goal, Progress
from .readings import Readings
from .run_folder import RunFolder, begun_with
from .summary import data_notes, start_up_summary


@dataclass(frozen=True)
class Experiment:
    """All that follows from the config and the data. Making it writes nothing."""

    config: Config
    network: Network
    batches: Batches
    validation: Feed
    cadence: Cadence
    goal: Goal
    facts: dict[str, Any]  # what a resumed run must find again
    notes: list[str]


@dataclass(frozen=True)
class Run:
    """An experiment in its folder, ready for its next step."""

    experiment: Experiment
    folder: Path
    progress: Progress
    optimization: Optimization
    frozen: FrozenBase
    checkpoints: Checkpoints
    readings: Readings
    monitor: Monitor


def prepare(config: Config) -> Experiment:
    world, task, train = join_world(config), task_for(config.task), config.train
    if config.task.balanced_sampling and task.labels != "class":
        raise InputError("task.balanced_sampling needs one class for each image. See task.class_weights.")
    splits = open_data(config.data, world, task.labels)
    if not len(splits.train):
        raise InputError("the data has no training samples")
    if train.patience is not None and not len(splits.val):
        raise InputError("train.patience counts validations, and the data has no validation samples")
    labels = cache(partial(read_labels, splits.train, task.labels, splits.classes, world))
    if task.labels == "mask" and config.data.source == "custom" and np.count_nonzero(labels().sum(0)) < 2:
        raise InputError(
            f"the Dataset's masks hold only one class, in the {len(labels()):,} that were read. They should hold "
            "classes' indices: 255 is ignored."
        )
    classes = len(splits.classes) if task.labels != "mask" else None
    blueprint = Blueprint.for_training(config, classes, world.on_first_rank(partial(begun_with, config)))
    network = assemble(blueprint, world, task, splits.classes, splits.preprocessing, splits.coding, labels)

    balance = labels() if config.task.balanced_sampling else None
    size, repeats = len(splits.train), config.augment.repeats
    order = Order(size, train.batch_size, config.seed, train.shuffle, repeats, train.drop_last, balance)
    batches, validation = Feeder(network).for_training(splits.train, order), Feeder(network).for_evaluation(splits.val)
    cadence = Cadence.of(config, order.steps_per_epoch, validates=len(splits.val) > 0)
    facts = {
        "classes": splits.classes,
        "train_samples": size,
        "file_list": splits.fingerprint,
        "schedule_steps": cadence.schedule_steps,
    }
    notes = data_notes(splits, network, validation)
    return Experiment(config, network, batches, validation, cadence, Goal.of(task, config), facts, notes)


@contextmanager
def opened_run(experiment: Experiment, run_log: RunLog, on_log: OnLog | None = None) -> Iterator[Run]:
    """Claims the output folder, and resumes from it or loads the first weights."""
    config, network, cadence = experiment.config, experiment.network, experiment.cadence
    world, order = network.grid.world, experiment.batches.order
    with closing(RunFolder(config, experiment.facts)) as folder:
        candidates = world.on_first_rank(folder.claim)
        frozen = FrozenBase.load(network, candidates[0] if candidates else None)
        optimization = Optimization(
            network.model, config, order.steps_per_epoch, cadence.schedule_steps, network.backbone_prefix
        )
        checkpoints = Checkpoints(
            folder.path / "checkpoints", network.model, optimization, config.checkpoint.keep, frozen.left_out
        )
        progress, notices = _resume(checkpoints, candidates, experiment.goal, warns=world.rank == 0)
        settings = world.on_first_rank(partial(folder.start, progress.step))
        run_log.write_to(folder.path / "train.log")
        feeds = (experiment.batches, experiment.validation)
        log.info(start_up_summary(network, *feeds, cadence, experiment.goal, experiment.notes, config))
        for notice in notices:
            log.info(notice)
        readings = Readings(network.grid, network.training_flops, optimization, order, progress.skipped_samples)
        logged = progress.step if progress.awaiting_validation is None else progress.step - 1
        with closing(
            Monitor(folder.path, world.rank == 0, logged, cadence.last_step, settings, experiment.goal.name, on_log)
        ) as monitor:
            yield Run(experiment, folder.path, progress, optimization, frozen, checkpoints, readings, monitor)


def _resume(
    checkpoints: Checkpoints, candidates: list[Checkpoint], goal: Goal, warns: bool
) -> tuple[Progress, list[str]]:
    """Takes the first checkpoint that can be read. Also returns what the user should know."""
    for position, checkpoint in enumerate(candidates):
        try:
            notices = checkpoints.restore(checkpoint)
        except DamagedCheckpoint as damage:
            if checkpoint is candidates[-1]:
                raise InputError(f"{damage}. There is no earlier checkpoint.") from None
            if warns:
                warnings.warn(f"{damage}. Skipping it.", stacklevel=1)
            continue
        best = best_of(candidates[position:])
        progress = Progress.from_json(checkpoint.manifest["progress"], best.step if best else None)
        if checkpoint.score_name != goal.name:
            progress.forget_best()
            notices.append(f"The best checkpoint is now chosen by {goal.name}, among the validations to come.")
        return progress, [f"Resumed after step {progress.step}.", *notices]
    return Progress(), []

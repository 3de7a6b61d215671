"""From a config to the finished parts of a run."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from ...models import InputError
from ...models.weights.sources.checkpoint_format import Checkpoint, DamagedCheckpoint, best_of
from ..assembly import Feed, Feeder, Network, assemble, join_world
from ..config import Config
from ..data import Batches
from ..messages import RunLog, log
from ..monitoring import Monitor, OnLog, require_trackers
from ..tasks import task_for
from .cadence import Cadence
from .checkpoints import Checkpoints
from .data_summary import Line, data_lines, window_lines
from .frozen_base import FrozenBase
from .hangs import HangWatch
from .optimization import Optimization
from .progress import Goal, Progress
from .readings import Readings
from .rescue import RollCall
from .run_folder import RunFolder
from .status import Status
from .summary import start_up_summary
from .training_data import open_training_data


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
    data_lines: list[Line]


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
    status: Status
    hangs: HangWatch
    roll_call: RollCall


def prepare(config: Config) -> Experiment:
    require_trackers(config.train.trackers)
    world, task = join_world(config), task_for(config.task)
    data = open_training_data(config, world, task.labels)
    config = data.blueprint.config
    splits = data.splits
    network = assemble(data.blueprint, world, task, splits.classes, splits.preprocessing, splits.coding, data.labels)
    feeder = Feeder(network)
    batches, validation = feeder.for_training(splits.train, data.order), feeder.for_evaluation(splits.val)
    batches.watch_for_loss()
    validation.batches.watch_for_loss()
    cadence = Cadence.of(config, data.order.steps_per_epoch, validates=len(splits.val) > 0)
    facts = data.facts | {"schedule_steps": cadence.schedule_steps}
    lines = data_lines(data, network.preprocessing) + window_lines(network, validation)
    return Experiment(config, network, batches, validation, cadence, Goal.of(task, config), facts, lines)


@contextmanager
def opened_run(experiment: Experiment, run_log: RunLog, on_log: OnLog | None = None) -> Iterator[Run]:
    """Claims the output folder, and resumes from it or loads the first weights."""
    config, network, cadence = experiment.config, experiment.network, experiment.cadence
    world, order = network.grid.world, experiment.batches.order
    with closing(RunFolder(config, experiment.facts)) as folder:
        candidates = world.on_first_rank_without_limit(folder.claim)  # it may wait for a dead node's lock
        status = Status(folder.path, world.rank)
        try:
            frozen = FrozenBase.load(network, candidates[0] if candidates else None)
            optimization = Optimization(
                network.model, config, order.steps_per_epoch, cadence.schedule_steps, network.backbone_prefix
            )
            checkpoints = Checkpoints(
                folder.path / "checkpoints", network.model, optimization, config.checkpoint.keep, frozen.left_out
            )
            progress, notices = _resume(checkpoints, candidates, experiment.goal, warns=world.rank == 0)
            settings = world.on_first_rank(partial(folder.start, progress.step, cadence.last_step))
        except InputError as error:
            if candidates:  # or the folder would still say that the run has only stopped
                run_log.write_to(folder.path / "train.log")
                status.note("failed", candidates[0].step, str(error))
            raise
        restart, attempt = world.on_first_rank(lambda: (status.begin(progress.step), f"{datetime.now():%F-%H%M%S.%f}"))
        run_log.write_to(folder.path / "train.log")
        log.info(start_up_summary(network, experiment.batches, cadence, experiment.goal, experiment.data_lines, config))
        for notice in filter(None, [restart, *notices]):
            log.info(notice)
        readings = Readings(network.grid, network.training_flops, optimization, order, progress.skipped_samples)
        logged = progress.step if progress.awaiting_validation is None else progress.step - 1
        monitor = Monitor(
            folder.path,
            world.rank == 0,
            logged,
            cadence.last_step,
            settings,
            experiment.goal.name,
            on_log,
            config.train.trackers,
        )
        with closing(monitor), closing(HangWatch(world, folder.path / "hangs" / attempt)) as hangs:
            parts = (progress, optimization, frozen, checkpoints, readings, monitor, status, hangs)
            yield Run(experiment, folder.path, *parts, RollCall(world, attempt))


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

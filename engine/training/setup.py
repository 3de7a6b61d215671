"""From a config to the finished parts of a run."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path

from ...models import InputError
from ...models.checkpoint import Checkpoint, DamagedCheckpoint, Manifest, Progress
from ...models.parallel import World
from ..build import TaskModel, build_task_model
from ..config import Config
from ..data import Line, Loader
from ..loaders import EvalLoader, build_train_loader, build_validation_loader
from ..model_builder import join_world
from ..monitoring import Monitor, OnLog, RunLog, log, require_trackers
from ..tasks import task_for
from .cadence import Cadence
from .changes import changed_since, refuse, task_digest, variable_digests
from .checkpoints import Checkpoints
from .cuda_graph import refuse_uncapturable
from .data_summary import data_lines, window_lines
from .frozen_base import FrozenBase
from .goal import Goal
from .hangs import HangWatch
from .image_sizes import ImageSizes
from .metrics import MetricsBuffer
from .optimization import Optimization
from .rescue import SaveVote
from .run_folder import RunFolder, checkpoint_to_resume
from .status import Status
from .summary import recipe_lines, start_up_summary
from .training_data import open_training_data


@dataclass(frozen=True)
class Experiment:
    """All that follows from the config and the data. Making it writes nothing."""

    config: Config
    task_model: TaskModel
    batches: Loader
    validation: EvalLoader
    cadence: Cadence
    image_sizes: ImageSizes
    goal: Goal
    manifest: Manifest  # as at step 0, and without a base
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
    metrics: MetricsBuffer
    monitor: Monitor
    status: Status
    hangs: HangWatch
    save_vote: SaveVote


def run_to_continue(config: Config, world: World) -> tuple[Config, Checkpoint | None]:
    """Returns the checkpoint that the config would go on from, if any, and the config with that run's recipe."""
    resumed = world.on_first_rank(partial(checkpoint_to_resume, config))
    if resumed is None:
        return config, None
    recipe = resumed.manifest.recipe
    return config.with_values(recipe.values, recipe.pinned), resumed


def prepare(config: Config) -> Experiment:
    """Opens the data, and builds the model and the loaders. It writes nothing, and loads no weights yet."""
    require_trackers(config.train.trackers)
    world = join_world(config)
    task = task_for(config.task)
    code = None if config.task.own is None else world.on_first_rank(partial(task_digest, task))
    config, resumed = run_to_continue(config, world)
    if resumed is not None:
        refuse(changed_since(resumed.manifest, config), resumed.folder)
    data = open_training_data(config, world, task, resumed)
    config = data.builder.config
    splits = data.splits
    cadence = Cadence.of(config, data.order.steps_per_epoch, validates=len(splits.val) > 0)
    task_model = build_task_model(
        data.builder,
        world,
        task,
        splits.classes,
        splits.preprocessing,
        splits.coding,
        data.labels,
        cadence.schedule_steps,
    )
    image_sizes = ImageSizes(task_model, cadence.schedule_steps)
    refuse_uncapturable(config, task, task_model.model, task_model.grid.device.type == "cuda")
    batches = build_train_loader(task_model, splits.train, data.order, data.window_counts)
    validation = build_validation_loader(task_model, splits)
    batches.enable_storage_check()
    validation.batches.enable_storage_check()
    goal = Goal.of(task, config)
    manifest = Manifest(
        Progress(score_name=goal.name),
        config.for_records(),
        data.recipe,
        world.on_first_rank(data.split_record),
        splits.classes,
        cadence.schedule_steps,
        task_model.describe(),
        code,
        variable_digests(config),
    )
    lines = data_lines(data, task_model.preprocessing) + window_lines(task_model, validation)
    return Experiment(config, task_model, batches, validation, cadence, image_sizes, goal, manifest, lines)


@contextmanager
def opened_run(experiment: Experiment, run_log: RunLog, on_log: OnLog | None = None) -> Iterator[Run]:
    """Claims the output folder, and resumes from it or loads the first weights."""
    config = experiment.config
    task_model = experiment.task_model
    cadence = experiment.cadence
    world = task_model.grid.world
    order = experiment.batches.order
    with closing(RunFolder(config, experiment.manifest)) as folder:
        # It may wait for a dead node's lock.
        candidates = world.on_first_rank_without_limit(partial(folder.claim, cadence.last_step))
        status = Status(folder.path, world.rank)
        try:
            frozen = FrozenBase.load(task_model, candidates[0] if candidates else None, folder.path)
            optimization = Optimization(
                task_model.model,
                config,
                order.steps_per_epoch,
                cadence.schedule_steps,
                task_model.backbone_prefix,
                task_model.task,
            )
            checkpoints = Checkpoints(
                folder.path / "checkpoints", task_model.model, optimization, config.checkpoint.keep, frozen.left_out
            )
            resumed, notices = _restore(checkpoints, candidates, warns=world.rank == 0)
            task_model.after_load()
            if resumed is None:
                optimization.average.restart()  # the Task may have changed the weights
            progress = _progress(resumed, experiment.goal, notices)
            notices += _length_notices(resumed, progress, cadence, config)
            settings = world.on_first_rank_without_limit(partial(folder.start, resumed, cadence.last_step))
        except InputError as error:
            if candidates:  # or the folder would still say that the run has only stopped
                run_log.write_to(folder.path / "train.log")
                status.note("failed", candidates[0].step, str(error))
            raise
        restart = world.on_first_rank(partial(status.begin, progress.step))
        attempt = world.on_first_rank(lambda: f"{datetime.now():%F-%H%M%S.%f}")
        run_log.write_to(folder.path / "train.log")
        lines = experiment.data_lines + recipe_lines(experiment.manifest.recipe, config)
        log.info(start_up_summary(task_model, experiment.batches, cadence, experiment.goal, lines, config))
        for notice in filter(None, [restart, *notices]):
            log.info(notice)
        metrics = MetricsBuffer(
            task_model.grid, task_model.training_flops, optimization, order, progress.skipped_samples
        )
        is_logged = resumed is not None and progress.awaiting_validation is None
        logged = progress.step if is_logged else progress.step - 1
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
            yield Run(
                experiment=experiment,
                folder=folder.path,
                progress=progress,
                optimization=optimization,
                frozen=frozen,
                checkpoints=checkpoints,
                metrics=metrics,
                monitor=monitor,
                status=status,
                hangs=hangs,
                save_vote=SaveVote(world, attempt),
            )


def _restore(
    checkpoints: Checkpoints, candidates: list[Checkpoint], warns: bool
) -> tuple[Checkpoint | None, list[str]]:
    """Loads the first checkpoint that can be read. Returns it, and what the user should know."""
    for checkpoint in candidates:
        try:
            notices = checkpoints.restore(checkpoint)
        except DamagedCheckpoint as damage:
            if checkpoint is candidates[-1]:
                raise InputError(f"{damage}. There is no earlier checkpoint.") from None
            if warns:
                warnings.warn(f"{damage}. Skipping it.", stacklevel=1)
            continue
        return checkpoint, [f"Resumed after step {checkpoint.step}.", *notices]
    return None, []


def _progress(resumed: Checkpoint | None, goal: Goal, notices: list[str]) -> Progress:
    """Returns where the run stands. With another score to go by, the search for the best step starts over."""
    if resumed is None:
        return Progress(score_name=goal.name)
    progress = resumed.manifest.progress
    if progress.score_name == goal.name:
        return replace(progress)
    notices.append(f"The best checkpoint is now chosen by {goal.name}, among the validations to come.")
    return Progress(progress.step, progress.skipped_samples, progress.awaiting_validation, progress.scores, goal.name)


def _length_notices(resumed: Checkpoint | None, progress: Progress, cadence: Cadence, config: Config) -> list[str]:
    """Returns what the user should know if a resumed run's length has changed."""
    notices = []
    if (config.train.max_steps or 0) > cadence.schedule_steps == progress.step:
        notices.append(
            f"train.max_steps only ends a run early, and this one ends at step {progress.step}. To train longer, raise "
            "train.epochs, with --set checkpoint.allow_changes=train.epochs."
        )
    if resumed is not None and cadence.schedule_steps > resumed.manifest.schedule_steps:
        notices.append(
            f"The schedule now has {cadence.schedule_steps:,} steps, and had {resumed.manifest.schedule_steps:,}. The "
            "rate is that of the longer schedule, so scores may dip before they rise."
        )
    return notices

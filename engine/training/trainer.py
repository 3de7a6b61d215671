"""The training loop."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace

import torch

from ...models import InputError, full_state_dict
from ...models.checkpoint import Checkpoint, best_checkpoint, checkpoint_folders
from ...models.parallel import adopt_first_ranks_buffers, fsdp_groups, global_norm, local, lost_contact
from ...models.weights import save_weights
from ..data import Batch
from ..inference import evaluate
from ..launch import ask_for_requeue
from ..monitoring import Record, log, lost_contact_message, tracing
from .cadence import Due
from .cuda_graph import StepGraph
from .metrics import Collapsed, Diverged
from .run_folder import AVERAGED_WEIGHTS, FINAL_WEIGHTS, as_previous
from .setup import Run
from .step import accumulate_gradients, with_teachers_targets
from .stopping import StopRequests, stop_requests
from .summary import closing_lines


class Trainer:
    """Takes a run from its present step to its last. To follow the work, read `_loop` and `_train_step`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._experiment = run.experiment
        self._progress = run.progress
        self._metrics = run.metrics
        self._monitor = run.monitor
        self._task_model = run.experiment.task_model
        self._grid = self._task_model.grid
        self._config = self._task_model.config.train
        self._fsdp_groups = fsdp_groups(self._task_model.model)
        self._saved_step = self._progress.step
        self._is_updating = False  # while it is, the weights belong to no step
        self._graph = None
        if self._config.cuda_graph:
            self._graph = StepGraph(self._task_model, run.optimization, run.experiment.batches.order.batch_length(1))

    def train(self) -> bool:
        """Trains, and returns whether the run came to its end. If not, a signal stopped it."""
        world = self._grid.world
        progress = self._progress
        first_step = progress.step
        runs_ahead = self._grid.transport.runs_ahead
        with stop_requests(world, runs_ahead, lambda: self._monitor.callback_error is not None) as stop:
            try:
                finished = self._train_and_save(stop)
            except Exception as error:
                raise self._after_failure(error)  # noqa: B904  (it is this error, or has it as its context)
            if finished:
                self._run.status.note("finished", progress.step)
            else:
                self._run.status.note("stopped", progress.step, stop.cause())
        if not finished and progress.step > first_step:  # a job that gets nowhere would be requeued for ever
            ask_for_requeue()
        self._monitor.close()
        if world.is_simulated:
            log.info(f"Ended at step {progress.step}. The other ranks are simulated, so nothing was saved.")
        else:
            log.info(closing_lines(progress, self._experiment.goal, self._run.folder, finished))
        return finished

    def _loop(self, stop_requested: Callable[[], bool], step_profiler: Callable[[], None]) -> bool:
        """Runs the remaining steps. Returns False if a signal stopped them."""
        progress = self._progress
        cadence = self._experiment.cadence
        if not self._catch_up(stop_requested):
            return False
        if progress.stopped_early:
            return True
        self._metrics.restart_clock()
        for batch in self._experiment.batches.between(progress.step + 1, cadence.last_step):
            due = cadence.at(batch.step)
            self._train_step(batch, due)
            step_profiler()
            stop = stop_requested() and batch.step < cadence.last_step
            if stop or due.validates or due.saves:
                self._metrics.start_record()
                if not self._validate_and_save(due, self._metrics.finish_record(), stop_requested, stop):
                    return False
                if progress.stopped_early:
                    break
            elif due.logs:
                self._metrics.start_record()
                if not self._grid.transport.runs_ahead:
                    self._monitor.log(self._metrics.finish_record())
        return True

    def _train_step(self, batch: Batch, due: Due) -> None:
        """Runs forward and backward on the micro-batches, and updates the weights."""
        task_model = self._task_model
        optimization = self._run.optimization
        batch = self._experiment.image_sizes.resized(batch)
        if optimization.average.is_teacher:
            batch = with_teachers_targets(task_model, optimization.average, batch, self._config.accumulation)
        graph = self._graph
        with nullcontext() if graph is None else graph.own_stream():
            if graph is not None and graph.prepare(batch):
                self._begin_update(batch.step)
                losses, norm = graph.replay(batch)
            else:
                accumulation = self._config.accumulation
                losses = accumulate_gradients(
                    task_model, self._fsdp_groups, batch, accumulation, optimization.loss_factor
                )
                self._begin_update(batch.step)
                norm = optimization.update(batch.step, wants_norm=due.logs)
        with torch.no_grad():
            task_model.task.after_step(task_model.model, batch.step)
        self._is_updating = False

        # The record of the step before has arrived by now, while the device works on this one.
        self._monitor.log(self._metrics.finish_record())
        self._metrics.add(batch, losses, norm)
        self._monitor.advance(batch.step)

    def _begin_update(self, step: int) -> None:
        self._progress.step = step
        self._is_updating = True

    def _train_and_save(self, stop: StopRequests) -> bool:
        """Runs the loop with the loaders' workers alive, and then writes the final weights."""
        experiment = self._experiment
        world = self._grid.world
        traced_steps = self._config.profile if self._grid.rank == 0 else 0
        steps_left = experiment.cadence.last_step - self._progress.step
        validation = experiment.validation.batches

        def stop_requested() -> bool:
            self._run.hangs.advance()
            return stop()

        with (
            experiment.batches.workers_kept(steps_left, stop.is_signalled),
            validation.workers_kept(validation.order.steps_per_epoch, stop.is_signalled),
            tracing(traced_steps, steps_left, self._run.folder / "trace.json") as step_profiler,
            nullcontext() if self._graph is None else closing(self._graph),
        ):
            finished = self._loop(stop_requested, step_profiler)
        if world.any(not self._run.checkpoints.wait()):
            self._saved_step = self._progress.step  # trying again at once would fail again
            raise InputError(f"the last checkpoint could not be written to {self._run.folder}")
        if world.any(self._monitor.callback_error is not None):
            world.raise_together(self._monitor.callback_error)
        if finished:
            self._metrics.warn_if_nothing_was_learnt()
            if not world.is_simulated:  # one rank's shards are no model
                self._save_final_weights()
        return finished

    def _catch_up(self, stop_requested: Callable[[], bool]) -> bool:
        """Does what a run owes before its next step. Returns whether to go on."""
        progress = self._progress
        is_scored_first = type(self._task_model.task).learns_features and self._experiment.cadence.validate_every
        if is_scored_first and progress.step == 0 and not progress.scores:
            progress.awaiting_validation = {"step": 0}
        if progress.awaiting_validation is not None:
            due = self._experiment.cadence.at(progress.step)
            if not self._validate_and_save(due, progress.awaiting_validation, stop_requested, stop=False):
                return False
        if progress.stopped_early != self._is_out_of_patience():  # train.patience has changed
            progress.stopped_early = self._is_out_of_patience()
            self._save()
        return True

    def _validate_and_save(
        self, due: Due, record: Record | None, stop_requested: Callable[[], bool], stop: bool
    ) -> bool:
        """Validates, logs and saves as the step requires. Returns whether to go on."""
        progress = self._progress
        adopt_first_ranks_buffers(self._task_model.model)
        scores = None
        if due.validates:
            progress.awaiting_validation = record  # a checkpoint from before the scores makes the next start validate
            if not stop:
                scores = self._validate(stop_requested)
        if due.validates and scores is None:
            stop = True
        else:
            progress.awaiting_validation = None
            if due.logs and record is not None:
                self._monitor.log(record | (scores or {}))
        if scores is not None:
            self._stop_if_failing(scores)
            progress.scores = scores
            self._update_best(scores, due.is_regular)
            progress.stopped_early = self._is_out_of_patience()
        if stop or due.saves or progress.best_step == progress.step or progress.stopped_early:
            self._save()
        self._metrics.restart_clock()
        return not stop

    def _validate(self, stop_requested: Callable[[], bool]) -> dict[str, float] | None:
        """Returns the scores of the weights and of their EMA, or None if a signal came first."""
        loader = self._experiment.validation
        average = self._run.optimization.average
        with self._resulting_weights():
            evaluation = evaluate(self._task_model, loader, stop_requested)
        if evaluation is None:
            return None
        scores = {f"val_{name}": value for name, value in evaluation.scores.items()}
        if average and not average.is_teacher:
            with average.in_place_of_weights():
                averaged = evaluate(self._task_model, loader, stop_requested)
            if averaged is None:
                return None
            scores |= {f"val_ema_{name}": value for name, value in averaged.scores.items()}
        for damage in evaluation.damaged:
            warnings.warn(f"skipped: {damage}", stacklevel=1)
        if evaluation.examples:
            self._monitor.show(
                self._progress.step, lambda: self._task_model.task.pictures(evaluation.examples, evaluation.rows)
            )
        return scores

    def _resulting_weights(self) -> AbstractContextManager[None]:
        """Returns a context in which the model has the weights that are the run's result: its own, or its teacher's."""
        average = self._run.optimization.average
        return average.in_place_of_weights() if average.is_teacher else nullcontext()

    def _stop_if_failing(self, scores: dict[str, float]) -> None:
        failure = self._task_model.task.diagnose(self._progress.step, scores)
        if failure is not None:
            self._run.checkpoints.wait()
            raise Collapsed(f"{failure} The checkpoint of step {self._progress.best_step} is kept: --best takes it.")

    def _is_out_of_patience(self) -> bool:
        return self._config.patience is not None and self._progress.validations_since_best >= self._config.patience

    def _update_best(self, scores: dict[str, float], is_regular: bool) -> None:
        goal = self._experiment.goal
        if goal.name in scores:
            goal.compete(self._progress, scores[goal.name], is_regular)
        elif self._grid.rank == 0:
            others = [name for name in scores if not name.endswith(("_samples", "_skipped"))]
            advice = f"Set task.best to one of {', '.join(others)}." if others else "It gave no other score either."
            warnings.warn(
                f"validation gave no finite {goal.name}, so it cannot choose the best checkpoint. {advice}",
                stacklevel=1,
            )

    def _save(self) -> None:
        """Starts writing a checkpoint, unless the weights are not finite."""
        trained = self._run.optimization.slots
        step = self._progress.step
        if not global_norm(self._grid, trained, [slot.parameter for slot in trained]).isfinite():
            raise Diverged(f"the weights are not finite after step {step}, so the run stops.")
        self._write_checkpoint()
        self._run.status.note("running", step)

    def _write_checkpoint(self) -> None:
        progress = self._progress
        progress.skipped_samples = self._metrics.skipped_samples
        self._monitor.flush()
        description = self._run.frozen.describe()
        self._run.checkpoints.save(replace(self._experiment.manifest, progress=progress, description=description))
        self._saved_step = progress.step

    def _save_final_weights(self) -> None:
        """Writes the last step's weights, or after an early stop the best step's."""
        if self._progress.stopped_early:
            best = self._grid.world.on_first_rank(lambda: Checkpoint.open(best_checkpoint(self._run.folder)))
            self._run.checkpoints.restore(best)
        average = self._run.optimization.average
        with self._resulting_weights():
            self._write_weights(FINAL_WEIGHTS)
        if average and not average.is_teacher:
            with average.in_place_of_weights():
                self._write_weights(AVERAGED_WEIGHTS)

    def _write_weights(self, name: str) -> None:
        frozen = self._run.frozen
        description = frozen.describe()
        if frozen.base is None:
            merged = replace(description.architecture, quantization=None, lora=None)
            description = replace(description, architecture=merged)
            state = full_state_dict(self._task_model.model, mask_token=True)
        else:
            state = frozen.own_tensors()
        self._grid.world.on_first_rank(lambda: save_weights(self._run.folder / name, state, description))
        as_previous(self._run.folder / name).unlink(missing_ok=True)
        self._run.hangs.advance()

    def _after_failure(self, error: Exception) -> Exception:
        """Records the failure, saves if it can, and returns the error to raise."""
        if type(error) is Diverged and checkpoint_folders(self._run.folder / "checkpoints"):
            error = Diverged(f"{error} Its last checkpoint is kept.")
        lost_peer = lost_contact(error)
        if lost_peer:
            error = InputError(lost_contact_message(lost_peer, self._run.hangs.diagnosis()))
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        self._run.status.fail(self._progress.step, cause)
        self._run.hangs.close()
        if not lost_peer:
            with suppress(Exception):  # the first error is the one to tell
                self._rescue(weights_are_usable=not self._is_updating and not isinstance(error, Diverged))
        return error

    def _rescue(self, weights_are_usable: bool) -> None:
        """Saves the steps since the last checkpoint, if every rank still has usable weights of the same step."""
        step = self._progress.step
        checkpoints = self._run.checkpoints
        try:
            self._monitor.log(self._metrics.finish_record())
        except Diverged:
            weights_are_usable = False
        except OSError:
            pass  # the reader of the output may be what failed
        if weights_are_usable:
            weights_are_usable = all(local(slot.parameter).isfinite().all() for slot in self._run.optimization.slots)
        is_new = step > self._saved_step
        if self._run.save_vote.all_can_save(step if weights_are_usable and is_new else None):
            self._write_checkpoint()
            if checkpoints.wait():
                log.info(f"Saved step {step} before stopping.")
        checkpoints.wait()

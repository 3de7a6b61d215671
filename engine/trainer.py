"""The training loop."""

import warnings
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from ..models import InputError, full_state_dict
from ..models.parallel import global_norm, units_of
from ..models.weights import save_weights
from ..models.weights.sources.checkpoint_format import Checkpoint, DamagedCheckpoint
from .assembly import Blueprint, join_world
from .checkpoints import Checkpoints
from .config.schema import Config
from .data.batches import Batches
from .data.order import Order
from .data.sources import open_data
from .data.transforms import Transform
from .evaluation import evaluate
from .monitoring.monitor import Monitor
from .monitoring.readings import Readings
from .monitoring.summary import start_up_summary
from .optimization import Optimization
from .run_folder import RunFolder
from .step import accumulate_gradients
from .stopping import stop_requests

_DEFAULT_EPOCHS = 100


@dataclass
class Progress:
    """With the seed, the step fixes the position in the data and in the schedule."""

    step: int = 0
    best_top1: float | None = None
    skipped_samples: int = 0
    awaiting_validation: dict[str, Any] | None = None  # the step's record, if a stop came before its scores


class Trainer:
    def __init__(self, config: Config) -> None:
        self.config, train = config, config.train
        self.world = join_world(config)
        splits = open_data(config.data, self.world)
        if not len(splits.train):
            raise InputError("the data has no training samples")
        self.blueprint = Blueprint.for_training(config, len(splits.classes))
        self.model = self.blueprint.build(self.world)
        self.description = self.blueprint.describe(self.model, splits.classes, splits.preprocessing)

        spec, grid = self.model.architecture, self.model.grid
        assert self.description.preprocessing is not None
        transform = partial(Transform, spec, self.description.preprocessing, config.data)
        batches = partial(Batches, grid=grid, model=spec, data=config.data, classes=len(splits.classes))
        order = Order(
            len(splits.train), train.batch_size, config.seed, train.shuffle, config.augment.repeats, train.drop_last
        )
        self.batches = batches(splits.train, order, transform(config.augment), seed=config.seed, augment=config.augment)
        self.validation = batches(
            splits.val, Order(len(splits.val), -(-train.batch_size // train.accumulation)), transform()
        )

        epochs = train.epochs or (None if train.max_steps else _DEFAULT_EPOCHS)
        self.schedule_steps = epochs * order.steps_per_epoch if epochs else train.max_steps or 0
        self.last_step = min(self.schedule_steps, train.max_steps or self.schedule_steps)
        self.facts: dict[str, Any] = {
            "classes": splits.classes,
            "train_samples": len(splits.train),
            "file_list": splits.fingerprint,
            "schedule_steps": self.schedule_steps,
        }
        self.folder = RunFolder(config, self.facts)
        self.progress = Progress()

    def run(self) -> None:
        try:
            self._start()
            late = self.model.grid.transport.runs_ahead
            with self.monitor, stop_requests(self.world, late) as self._stop_requested:
                finished = self._train()
                if self.world.any(not self.checkpoints.wait()):
                    raise InputError(f"the last checkpoint could not be written to {self.folder.path}")
                if finished:
                    self.readings.warn_if_nothing_was_learnt()
                    self._save_weights()
                else:
                    self.monitor.say(f"Saved and stopped at step {self.progress.step}. The same command continues.")
        finally:
            self.folder.release()

    def _start(self) -> None:
        candidates = self.world.on_first_rank(self.folder.claim)
        if not candidates:
            self.blueprint.load(self.model, self.facts["classes"])
        self.optimization = Optimization(
            self.model, self.config, self.batches.order.steps_per_epoch, self.schedule_steps
        )
        self.checkpoints = Checkpoints(
            self.folder.path / "checkpoints", self.model, self.optimization, self.config.checkpoint.keep
        )
        notices = self._restore(candidates)
        settings = self.world.on_first_rank(partial(self.folder.start, self.progress.step))
        logged = self.progress.step - (self.progress.awaiting_validation is not None)
        self.monitor = Monitor(self.folder.path, self.world.rank == 0, logged, self.last_step, settings)
        self.monitor.say(start_up_summary(self.model, self.config, self.batches, self.validation, self.last_step))
        if candidates:
            self.monitor.say("\n".join([f"Resumed after step {self.progress.step}.", *notices]))
        self.readings = Readings(self.model, self.optimization, self.batches.order, self.progress.skipped_samples)

    def _restore(self, candidates: list[Checkpoint]) -> list[str]:
        """Takes the first checkpoint that can be read. Returns what the user should know."""
        for checkpoint in candidates:
            try:
                notices = self.checkpoints.restore(checkpoint)
            except DamagedCheckpoint as damage:
                if checkpoint is candidates[-1]:
                    raise InputError(f"{damage}. There is no earlier checkpoint.") from None
                if self.world.rank == 0:
                    warnings.warn(f"{damage}. Skipping it.", stacklevel=1)
            else:
                self.progress = Progress(**checkpoint.manifest["progress"])
                return notices
        return []

    def _train(self) -> bool:
        """Returns whether the run reached its last step."""
        train, progress, units = self.config.train, self.progress, units_of(self.model)
        if progress.awaiting_validation is not None and not self._pause(progress.awaiting_validation, stop=False):
            return False
        try:
            for batch in self.batches.between(progress.step + 1, self.last_step):
                loss = accumulate_gradients(self.model, units, batch, train, self.optimization.loss_factor)
                progress.step = batch.step
                logs = batch.step % train.log_every == 0 or batch.step in (1, self.last_step) or self._validates()
                norm = self.optimization.update(batch.step, wants_norm=logs)
                # The reading of the step before is ready by now, while the device works on this one.
                self.monitor.log(self.readings.finish())
                self.readings.note(batch, loss, norm)
                self.monitor.advance(batch.step)
                stop = self._stop_requested() and batch.step < self.last_step
                pauses = stop or self._validates() or self._saves()
                if pauses or logs:
                    self.readings.start()
                if pauses:
                    record = self.readings.finish()
                    if not self._pause(record if logs else None, stop):
                        return False
                elif not self.model.grid.transport.runs_ahead:
                    self.monitor.log(self.readings.finish())
        except InputError:
            self.checkpoints.wait()
            raise
        return True

    def _pause(self, record: dict[str, Any] | None, stop: bool) -> bool:
        """Validates, logs and saves as the step requires. Returns whether to go on."""
        progress, score = self.progress, None
        progress.awaiting_validation = None
        if self._validates() and record is not None:
            scores = None if stop else self._validate()
            if scores is None:
                progress.awaiting_validation, record, stop = record, None, True
            else:
                record = record | scores
                # A score taken only because max_steps cut the run short would make a continued run differ.
                score = scores["val_top1"] if self._validation_is_scheduled() else None
        self.monitor.log(record)
        is_best = score is not None and (progress.best_top1 is None or score > progress.best_top1)
        if is_best:
            progress.best_top1 = score
        if stop or is_best or self._saves():
            self._save(score)
        self.readings.restart_clock()
        return not stop

    def _validate(self) -> dict[str, float] | None:
        scores = evaluate(self.model, self.validation, interrupted=self._stop_requested)
        if scores is None:
            return None
        summary = scores.summary()
        if self.optimization.averages:
            with self.optimization.averaged_weights():
                averaged = evaluate(self.model, self.validation, interrupted=self._stop_requested)
            if averaged is None:
                return None
            summary |= averaged.summary("val_ema_")
        self.monitor.show(self.progress.step, scores, self.validation, self.description)
        return summary

    def _save(self, score: float | None) -> None:
        trained = self.optimization.slots
        if not global_norm(self.model.grid, trained, [slot.parameter for slot in trained]).isfinite():
            raise InputError(
                f"the weights are not finite after step {self.progress.step}. The last checkpoint is kept."
            )
        self.progress.skipped_samples = self.readings.skipped_samples
        self.monitor.flush()
        state = {"progress": asdict(self.progress), "score": score, "facts": self.facts}
        self.checkpoints.save(state | {"config": self.config.plain(), "description": self.description.to_json()})

    def _save_weights(self) -> None:
        description = replace(self.description, architecture=replace(self.model.architecture, quantization=None))

        def save(name: str) -> None:
            state = full_state_dict(self.model)
            self.world.on_first_rank(lambda: save_weights(self.folder.path / name, state, description))

        save("model.safetensors")
        if self.optimization.averages:
            with self.optimization.averaged_weights():
                save("model_ema.safetensors")
        self.monitor.say(f"Finished at step {self.progress.step}. Weights: {self.folder.path / 'model.safetensors'}")

    def _validation_is_scheduled(self) -> bool:
        train, step = self.config.train, self.progress.step
        period = train.eval_every_steps or train.eval_every_epochs * self.batches.order.steps_per_epoch
        return step % period == 0 or step == self.schedule_steps

    def _validates(self) -> bool:
        return len(self.validation.samples) > 0 and (
            self._validation_is_scheduled() or self.progress.step == self.last_step
        )

    def _saves(self) -> bool:
        checkpoint, step = self.config.checkpoint, self.progress.step
        periods = (checkpoint.every_steps, (checkpoint.every_epochs or 0) * self.batches.order.steps_per_epoch)
        return step == self.last_step or any(period and step % period == 0 for period in periods)

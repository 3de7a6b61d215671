"""Writes each record to the terminal, metrics.jsonl, TensorBoard and trackers."""

import json
import math
import sys
import textwrap
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from tqdm import tqdm

from .appending import AppendedFile
from .history import rewind_events, rewind_metrics
from .messages import log
from .records import Record, loss_terms, scalars_of, score_text
from .trackers import Tracker

OnLog = Callable[[Record], object]
_SECONDS_BETWEEN_IMAGES = 30
_COUNTS = ("val_samples", "val_ema_samples", "val_skipped", "val_ema_skipped")


class Monitor:
    """Logs a run's records. Only an `active` monitor, which is rank 0's, writes anything."""

    def __init__(
        self,
        folder: Path,
        active: bool,
        step: int,
        last_step: int,
        settings: str,
        best_metric: str,
        on_log: OnLog | None,
        trackers: Sequence[str] = (),
    ) -> None:
        """Cuts the logs back to `step`, after which the run continues. A new run's is -1.

        `settings` is the config as YAML. `best_metric` names the score that chooses the best checkpoint.
        """
        self._active = active
        kept_step = step
        step = max(0, step)
        self._first_step = step
        self._last_step = last_step
        self._best_metric = best_metric
        self._on_log = on_log
        self._bar: tqdm[Any] | None = None
        self._trackers: list[Tracker] = []
        self.callback_error: Exception | None = None  # kept until all ranks have saved
        if not active:
            return
        from .event_writer import EventWriter  # slow to import, and only this rank needs it

        self._metrics = AppendedFile(folder / "metrics.jsonl")
        rewind_metrics(self._metrics.path, kept_step)
        rewind_events(folder / "tensorboard", kept_step)
        self._metrics.path.touch()
        self._events = EventWriter(folder / "tensorboard", step)
        self._events.add_text("config", textwrap.indent(settings, "    "), step)  # indented, so it is not Markdown
        for name in dict.fromkeys(trackers):
            self._trackers.append(Tracker(name, self._metrics.path, step, yaml.safe_load(settings), best_metric))
        self._images_logged_at = -math.inf
        self._started = time.monotonic()
        if sys.stdout.isatty():
            self._bar = tqdm(
                total=last_step, initial=step, unit="step", file=sys.stdout, dynamic_ncols=True, smoothing=0.02
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self.flush()
        for tracker in self._trackers:
            tracker.start_closing()
        while self._trackers:
            self._trackers.pop().finish_closing()

    def advance(self, step: int) -> None:
        """Moves the progress bar to `step`."""
        if self._bar is not None:
            self._bar.update(step - self._bar.n)

    def log(self, record: Record | None) -> None:
        """Writes the record's finite values. An error that `on_log` raises is kept in `callback_error`."""
        if not self._active or record is None:
            return
        record = {name: value for name, value in record.items() if math.isfinite(value)}  # JSON has no infinity
        self._metrics.write(f"{json.dumps(record)}\n".encode())
        self._events.add_scalars(scalars_of(record, self._best_metric), record["step"])
        for tracker in self._trackers:
            tracker.warn_if_silent()
        problem = self._metrics.problem or self._events.file.problem
        if problem:
            warnings.warn(problem, stacklevel=1)
        if "loss" in record:
            self._print_step(record)
        if "val_samples" in record:
            log.info(_validation_line(record))
        if self._on_log is not None and self.callback_error is None:
            try:
                self._on_log(record)
            except Exception as error:
                self.callback_error = error

    def show(self, step: int, draw: Callable[[], dict[str, np.ndarray]]) -> None:
        """Calls `draw`, and logs its images to TensorBoard.

        All ranks wait while they are drawn, so very short epochs do not each get them. The last step always does.
        """
        if not self._active:
            return
        if step < self._last_step and time.monotonic() < self._images_logged_at + _SECONDS_BETWEEN_IMAGES:
            return
        try:
            for number, (name, image) in enumerate(draw().items()):
                self._events.add_image(f"val/{name}", image, step)
                if number == 0:
                    self._events.add_image(f"overview/val_{name}", image, step)
        except Exception as error:
            warnings.warn(f"the pictures could not be drawn: {type(error).__name__}: {error}", stacklevel=1)
        self._images_logged_at = time.monotonic()

    def flush(self) -> None:
        if self._active:
            self._metrics.flush()
            self._events.file.flush()

    def _print_step(self, record: Record) -> None:
        """Updates the progress bar's text, or logs a line if there is no bar."""
        step = record["step"]
        parts = [f"epoch {record['epoch']}", f"loss {record['loss']:.4f}"]
        parts += [score_text(name, record[name]) for name in loss_terms(record)]
        parts += [f"lr {record['lr']:.2e}", f"{record['images_per_second']:,.1f} images/s"]
        status = "  ".join(parts)
        if self._bar is not None:
            self._bar.set_postfix_str(status)
            return
        seconds_per_step = (time.monotonic() - self._started) / max(1, step - self._first_step)
        eta = tqdm.format_interval(seconds_per_step * (self._last_step - step))
        log.info(f"step {step}/{self._last_step}  {status}  ETA {eta}")


def _validation_line(record: Record) -> str:
    """Returns a line with all scores of the trained weights, and the first score of their EMA."""
    names = [name for name in record if name.startswith("val_") and name not in _COUNTS]
    ema_names = [name for name in names if name.startswith("val_ema_")]
    shown = [name for name in names if name not in ema_names] + ema_names[:1]
    if record.get("val_top5") == 100:  # as it always is with five classes or fewer
        shown.remove("val_top5")
    scores = "  ".join(score_text(name, record[name]) for name in shown)
    return f"validation at step {record['step']}: {scores}  ({record['val_samples']:,} samples)"

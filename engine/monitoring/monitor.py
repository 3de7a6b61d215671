"""Writing each record to the terminal, metrics.jsonl, TensorBoard and trackers. Ranks other than 0 write nothing."""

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
from .records import Record, scalars_of, score_text
from .trackers import Tracker

OnLog = Callable[[Record], object]
_SECONDS_BETWEEN_FIGURES = 30
_COUNTS = ("val_samples", "val_ema_samples", "val_skipped", "val_ema_skipped")


class Monitor:
    def __init__(
        self,
        folder: Path,
        active: bool,
        step: int,
        last_step: int,
        settings: str,
        goal: str,
        on_log: OnLog | None,
        trackers: Sequence[str] = (),
    ) -> None:
        """For a run that goes on after `step`. `settings` is its config as YAML, and `goal` the score it goes by."""
        self._active = active
        self._first_step = step
        self._last_step = last_step
        self._goal = goal
        self._on_log = on_log
        self._bar: tqdm[Any] | None = None
        self._trackers: list[Tracker] = []
        self.callback_error: Exception | None = None  # kept until all ranks have saved
        if not active:
            return
        from .event_writer import Board  # slow to import, and only this rank needs it

        self._metrics = AppendedFile(folder / "metrics.jsonl")
        rewind_metrics(self._metrics.path, step)
        rewind_events(folder / "tensorboard", step)
        self._metrics.path.touch()
        self._board = Board(folder / "tensorboard", step)
        self._board.add_text("config", textwrap.indent(settings, "    "), step)  # indented, so it is not Markdown
        for name in dict.fromkeys(trackers):
            self._trackers.append(Tracker(name, self._metrics.path, step, yaml.safe_load(settings), goal))
        self._last_figures = -math.inf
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
        if self._bar is not None:
            self._bar.update(step - self._bar.n)

    def log(self, record: Record | None) -> None:
        if not self._active or record is None:
            return
        record = {name: value for name, value in record.items() if math.isfinite(value)}  # JSON has no infinity
        self._metrics.write(f"{json.dumps(record)}\n".encode())
        self._board.add_scalars(scalars_of(record, self._goal), record["step"])
        for tracker in self._trackers:
            tracker.warn_if_silent()
        if problem := self._metrics.problem or self._board.file.problem:
            warnings.warn(problem, stacklevel=1)
        self._say(record)
        if self._on_log is not None and self.callback_error is None:
            try:
                self._on_log(record)
            except Exception as error:
                self.callback_error = error

    def show(self, step: int, draw: Callable[[], dict[str, np.ndarray]]) -> None:
        """All ranks wait while figures are drawn, so very short epochs do not each get them."""
        if not self._active or (
            step < self._last_step and time.monotonic() < self._last_figures + _SECONDS_BETWEEN_FIGURES
        ):
            return
        try:
            for number, (name, picture) in enumerate(draw().items()):
                self._board.add_picture(f"val/{name}", picture, step)
                if number == 0:
                    self._board.add_picture(f"overview/val_{name}", picture, step)
        except Exception as error:
            warnings.warn(f"the pictures could not be drawn: {type(error).__name__}: {error}", stacklevel=1)
        self._last_figures = time.monotonic()

    def flush(self) -> None:
        if self._active:
            self._metrics.flush()
            self._board.file.flush()

    def _say(self, record: Record) -> None:
        step = record["step"]
        status = f"epoch {record['epoch']}  loss {record['loss']:.4f}  lr {record['lr']:.2e}"
        status += f"  {record['images_per_second']:,.1f} images/s"
        if self._bar is not None:
            self._bar.set_postfix_str(status)
        else:
            left = (time.monotonic() - self._started) * (self._last_step - step) / max(1, step - self._first_step)
            log.info(f"step {step}/{self._last_step}  {status}  ETA {tqdm.format_interval(left)}")
        if "val_samples" in record:
            names = [name for name in record if name.startswith("val_") and name not in _COUNTS]
            plain = [name for name in names if not name.startswith("val_ema_")]
            averaged = [name for name in names if name not in plain][:1]
            if record.get("val_top5") == 100:  # as it always is with five classes or fewer
                plain.remove("val_top5")
            scores = "  ".join(score_text(name, record[name]) for name in plain + averaged)
            log.info(f"validation at step {step}: {scores}  ({record['val_samples']:,} samples)")

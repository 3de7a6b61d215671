"""Writing each record to the terminal, metrics.jsonl and TensorBoard. Ranks other than 0 write nothing."""

import json
import math
import sys
import textwrap
import time
import warnings
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...models.weights import Description
from ..data.batches import Batches
from ..evaluation import Scores
from .history import rewind_events, rewind_metrics

_SECONDS_BETWEEN_FIGURES = 30
_SPEED_TAGS = ("images_per_second", "tflops", "peak_memory_mb")


class Monitor:
    def __init__(self, folder: Path, active: bool, step: int, last_step: int, settings: str) -> None:
        self._active, self._first_step, self._last_step = active, step, last_step
        self._bar: tqdm[Any] | None = None
        if not active:
            return
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and only this rank needs it

        self._metrics = folder / "metrics.jsonl"
        rewind_metrics(self._metrics, step)
        rewind_events(folder / "tensorboard", step)
        self._metrics.touch()
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else None, flush_secs=10)
        self._board.add_text("config", textwrap.indent(settings, "    "), step)  # indented, so it is not Markdown
        self._last_figures = -math.inf

    def __enter__(self) -> None:
        self._started = time.monotonic()
        if self._active and sys.stdout.isatty():
            self._bar = tqdm(
                total=self._last_step,
                initial=self._first_step,
                unit="step",
                file=sys.stdout,
                dynamic_ncols=True,
                smoothing=0.02,
            )

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._active:
            self._board.close()

    def say(self, text: str) -> None:
        if self._active:
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()

    def advance(self, step: int) -> None:
        if self._bar is not None:
            self._bar.update(step - self._bar.n)

    def log(self, record: dict[str, Any] | None) -> None:
        if not self._active or record is None:
            return
        record = {name: value for name, value in record.items() if math.isfinite(value)}  # JSON has no infinity
        step = record["step"]
        try:
            with self._metrics.open("a") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            warnings.warn(f"{self._metrics} cannot be written: {error.strerror}", stacklevel=1)
        for name, value in record.items():
            if name not in ("step", "val_samples", "val_ema_samples"):
                group = "speed/" if name in _SPEED_TAGS else "train/"
                self._board.add_scalar(name.replace("val_", "val/") if "val_" in name else group + name, value, step)

        status = f"epoch {record['epoch']}  loss {record['loss']:.4f}  lr {record['lr']:.2e}"
        status += f"  {record['images_per_second']:,.1f} images/s"
        if self._bar is not None:
            self._bar.set_postfix_str(status)
        else:
            left = (time.monotonic() - self._started) * (self._last_step - step) / max(1, step - self._first_step)
            self.say(f"step {step}/{self._last_step}  {status}  ETA {tqdm.format_interval(left)}")
        if "val_top1" in record:
            averaged = f"  EMA top-1 {record['val_ema_top1']:.2f}%" if "val_ema_top1" in record else ""
            scores = f"top-1 {record['val_top1']:.2f}%  top-5 {record['val_top5']:.2f}%{averaged}"
            self.say(f"validation at step {step}: {scores}  ({record['val_samples']:,} samples)")

    def show(self, step: int, scores: Scores, batches: Batches, description: Description) -> None:
        """All ranks wait while figures are drawn, so very short epochs do not each get them."""
        if not self._active:
            return
        for damage in scores.damaged:
            warnings.warn(f"skipped: {damage}", stacklevel=1)
        if step < self._last_step and time.monotonic() < self._last_figures + _SECONDS_BETWEEN_FIGURES:
            return
        from . import figures

        pictures = {
            "val/predictions": figures.predictions(scores, batches, description),
            "val/confusion_matrix": figures.confusion_matrix(scores, description.class_names or []),
        }
        for tag, picture in pictures.items():
            self._board.add_image(tag, picture, step, dataformats="HWC")
        self._last_figures = time.monotonic()

    def flush(self) -> None:
        if self._active:
            self._board.flush()

"""`train()`: a whole run, from its config to its result."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config import Config, load_config, with_names
from ..launch import join_tasks, stop_with_the_launcher
from ..monitoring import OnLog, RunLog, log, on_terminal
from .setup import opened_run, prepare
from .trainer import Trainer

_MIN_VARIABLE_LENGTH = 8  # a shorter value may also be an ordinary word of a message


@dataclass(frozen=True)
class Result:
    """How a run ended. It is the same on every rank."""

    folder: Path
    step: int
    finished: bool  # False if a signal stopped the run, which the same call continues
    scores: dict[str, float]  # of the last validation
    best_step: int | None
    best_score: float | None


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    on_log: OnLog | None = None,
) -> Result:
    """Trains, or continues the run in the config's output folder. Under torchrun, every rank calls this.

    Args:
        config: a YAML or Python file, a shipped config's name, or the settings themselves.
        overrides: values by dotted key, such as {"optimizer.lr": 1e-3}.
        on_log: is called on rank 0 with each record of metrics.jsonl.
    """
    stop_with_the_launcher()
    join_tasks()
    with on_terminal(sys.stdout):
        return run_config(load_config(config, given=overrides), on_log)


def run_config(config: Config, on_log: OnLog | None = None) -> Result:
    """Trains with a config that is already loaded."""
    with _variables_by_name(config), RunLog() as run_log:
        with opened_run(prepare(config), run_log, on_log) as run:
            finished = Trainer(run).train()
        progress = run.progress
        return Result(run.folder, progress.step, finished, progress.scores, progress.best_step, progress.best_score)


@contextmanager
def _variables_by_name(config: Config) -> Iterator[None]:
    """Makes messages say ${NAME} for the paths that the config took from the environment."""
    variables = {
        name: value for name, value in config.provenance.variables.items() if len(value) >= _MIN_VARIABLE_LENGTH
    }

    def rewrite(record: logging.LogRecord) -> bool:
        record.msg = with_names(record.getMessage(), variables)
        record.args = ()
        return True

    log.addFilter(rewrite)
    try:
        yield
    finally:
        log.removeFilter(rewrite)

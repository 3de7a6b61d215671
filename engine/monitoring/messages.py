"""The logger `vit2d`, and its handlers for the terminal and for a run's train.log."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import torch.distributed as dist
from tqdm import tqdm

from ..printable import printable_lines
from .appending import AppendedFile

log = logging.getLogger("vit2d")


def launched_rank() -> int:
    """Returns this process's global rank, also before the process group exists."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


@contextmanager
def on_terminal(info_stream: TextIO) -> Iterator[None]:
    """Prints rank 0's info messages to `info_stream`, and every rank's warnings to standard error.

    A program that has given the logger a handler gets them there instead.
    """
    handlers = [] if log.handlers else [_TerminalHandler(info_stream)]
    previous_level = log.level
    previous_propagate = log.propagate
    log.setLevel(log.level or logging.INFO)
    log.propagate = False
    log.addFilter(_is_warning_or_rank_0)
    for handler in handlers:
        log.addHandler(handler)
    try:
        with warnings.catch_warnings(), _without_scheduler_notice():
            warnings.showwarning = _log_warning
            _show_own_warnings()
            yield
    finally:
        log.setLevel(previous_level)
        log.propagate = previous_propagate
        log.removeFilter(_is_warning_or_rank_0)
        for handler in handlers:
            log.removeHandler(handler)


class RunLog(logging.Handler):
    """Appends messages, and the error that ends a run, to train.log. Buffers them until the run owns its folder."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(f"%(asctime)s rank {launched_rank()} %(levelname)s %(message)s"))
        self._file: AppendedFile | None = None
        self._buffered = b""

    def write_to(self, path: Path) -> None:
        self._file = AppendedFile(path)
        self._file.write(self._buffered)

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{printable_lines(self.format(record))}\n".encode(errors="backslashreplace")
        if self._file is None:
            self._buffered += line
        else:
            self._file.write(line)

    def __enter__(self) -> "RunLog":
        _show_own_warnings()  # a Python config, or a module that it imports, may have set a filter since
        log.addHandler(self)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            text = f"{type(error).__name__}: {error}"
            self.emit(log.makeRecord(log.name, logging.ERROR, "", 0, text, (), None))
        log.removeHandler(self)
        self._file = None


class _TerminalHandler(logging.Handler):
    def __init__(self, info_stream: TextIO) -> None:
        super().__init__()
        self._info_stream = info_stream

    def emit(self, record: logging.LogRecord) -> None:
        stream = self._info_stream
        text = printable_lines(record.getMessage())
        if record.levelno >= logging.WARNING:
            stream = sys.stderr
            text = f"{record.levelname.lower()}: {text}"
        try:
            tqdm.write(text, file=stream)  # above the progress bar
            stream.flush()
        except BrokenPipeError:
            raise
        except OSError:
            pass  # a closed terminal, or the job's output file on a full disk


def _is_warning_or_rank_0(record: logging.LogRecord) -> bool:
    """Drops other ranks' info messages, which repeat rank 0's. A warning may be known to one rank alone."""
    return record.levelno >= logging.WARNING or launched_rank() == 0


def _show_own_warnings() -> None:
    """Puts vit2d's warnings ahead of the user's filters. They are its messages, which nothing may hide or raise."""
    warnings.filterwarnings("default", category=UserWarning, module=r"vit2d\.(engine|models)\.")


@contextmanager
def _without_scheduler_notice() -> Iterator[None]:
    """Drops the note of timm's schedulers that a decay of one step has no effect. It names only their own arguments."""
    loggers = [logging.getLogger(f"timm.scheduler.{name}") for name in ("cosine_lr", "poly_lr")]

    def is_kept(record: logging.LogRecord) -> bool:
        return "t_initial = t_mul = eta_mul = 1" not in str(record.msg)

    for logger in loggers:
        logger.addFilter(is_kept)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_kept)


def _log_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    log.warning("%s", message)


def lost_contact_message(reason: str, diagnosis: str | None = None) -> str:
    """Returns the error text for a failed collective. `diagnosis` is the watchdog's, if it has one."""
    return f"lost contact with another rank ({reason}): {diagnosis or 'a run continues from its last checkpoint.'}"

"""What vit2d has to say goes through the logger `vit2d`, to the terminal and to the run's log."""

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
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


@contextmanager
def on_terminal(news: TextIO) -> Iterator[None]:
    """News goes to `news`, and warnings to standard error. A program that gave the logger a handler gets them there."""
    handlers = [] if log.handlers else [_Terminal(news)]
    before = (log.level, log.propagate)
    log.setLevel(log.level or logging.INFO)
    log.propagate = False
    log.addFilter(_is_worth_saying)
    for handler in handlers:
        log.addHandler(handler)
    try:
        with warnings.catch_warnings(), _without_timms_notice():
            warnings.showwarning = _log_warning
            _show_own_warnings()
            yield
    finally:
        level, log.propagate = before
        log.setLevel(level)
        log.removeFilter(_is_worth_saying)
        for handler in handlers:
            log.removeHandler(handler)


class RunLog(logging.Handler):
    """Holds messages back until the run owns its folder, and then appends each. It also notes what ended the run."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(f"%(asctime)s rank {launched_rank()} %(levelname)s %(message)s"))
        self._file: AppendedFile | None = None
        self._held_back = b""

    def write_to(self, path: Path) -> None:
        self._file = AppendedFile(path)
        self._file.write(self._held_back)

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{printable_lines(self.format(record))}\n".encode(errors="backslashreplace")
        if self._file is None:
            self._held_back += line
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


class _Terminal(logging.Handler):
    def __init__(self, news: TextIO) -> None:
        super().__init__()
        self._news = news

    def emit(self, record: logging.LogRecord) -> None:
        stream, text = self._news, printable_lines(record.getMessage())
        if record.levelno >= logging.WARNING:
            stream, text = sys.stderr, f"{record.levelname.lower()}: {text}"
        try:
            tqdm.write(text, file=stream)  # above the progress bar
            stream.flush()
        except BrokenPipeError:
            raise
        except OSError:
            pass  # a closed terminal, or the job's output file on a full disk


def _is_worth_saying(record: logging.LogRecord) -> bool:
    """All ranks have the same news. A warning may be known to one alone."""
    return record.levelno >= logging.WARNING or launched_rank() == 0


def _show_own_warnings() -> None:
    """Puts vit2d's warnings ahead of the user's filters. They are its messages, which nothing may hide or raise."""
    warnings.filterwarnings("default", category=UserWarning, module=r"vit2d\.(engine|models)\.")


@contextmanager
def _without_timms_notice() -> Iterator[None]:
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


def lost_contact_message(how: str, verdict: str | None = None) -> str:
    return f"lost contact with another rank ({how}): {verdict or 'a run continues from its last checkpoint.'}"

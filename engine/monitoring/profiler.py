"""Traces a few steps with torch's profiler, for Perfetto or chrome://tracing."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from ...models.atomic import replacing
from .messages import log

_WARMUP_STEPS = 5  # these compile, start the workers and fill the allocator


@contextmanager
def tracing(steps: int, steps_left: int, file: Path) -> Iterator[Callable[[], None]]:
    """Writes a trace of `steps` steps to `file`, after a warm-up. Yields a function to call after each step."""
    if min(steps, steps_left) < 1:
        yield lambda: None
        return

    def write(trace: profiler.profile) -> None:
        try:
            with replacing(file) as partial:
                trace.export_chrome_trace(str(partial))
        except (OSError, ValueError, RuntimeError) as error:
            log.warning(f"{file} cannot be written: {error}")
        else:
            log.info(f"Wrote a trace to {file}")

    skipped = max(0, min(_WARMUP_STEPS, steps_left - steps))
    with warnings.catch_warnings(action="ignore"):  # that a very short run has no step to warm up in
        schedule = profiler.schedule(wait=max(0, skipped - 1), warmup=min(1, skipped), active=steps, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=write, acc_events=True) as trace:
        yield trace.step

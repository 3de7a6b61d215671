"""A watchdog that finds the rank which the others wait for.

Ranks report to each other through files, since their collectives are stuck.
"""

import faulthandler
import re
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

from ...models.errors import some_of
from ...models.parallel import World
from ...models.parallel.torch_internals import nccl_flight_record
from ..monitoring import log

# Fractions of the timeout without progress. On GPUs, NCCL ends the process as soon as all of it has passed.
_DUMP_AFTER = 0.8
_DIAGNOSE_AFTER = 0.9
_WAITING_CODE = re.compile(r"torch/distributed/|torch/cuda/|models/parallel/")
_BACKWARD_CALL = "torch/autograd/graph.py"
_REPORT = re.compile(r"Rank \d+ is (?P<state>waiting|not waiting) for others after (?P<batches>\d+) batches")


class HangWatch:
    """A thread that writes this rank's stacks into `folder` when `advance` has not been called for long."""

    def __init__(self, world: World, folder: Path) -> None:
        self._world = world
        self._folder = folder
        self._timeout = world.timeout.total_seconds()
        self._training_thread = threading.get_ident()
        self._batches = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def advance(self) -> None:
        """Counts a batch, which restarts the timer."""
        self._batches += 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=1)

    def diagnosis(self) -> str | None:
        """Returns a sentence that names the ranks which the others wait for, or None if this rank has not stalled."""
        reports = {rank: self._report(rank) for rank in range(self._world.size)}
        if reports[self._world.rank] is None:
            return None
        silent = [str(rank) for rank, report in reports.items() if report is None]
        if silent:
            return f"the others wait for rank {some_of(silent)}, which is frozen or cut off. Stacks: {self._folder}"
        busy = {rank: int(found["batches"]) for rank, found in reports.items() if found and found["state"] != "waiting"}
        stragglers = [rank for rank, batches in busy.items() if batches == min(busy.values())]
        if not stragglers or len(stragglers) == self._world.size:
            return f"no rank gets on. Stacks: {self._folder}"
        names = some_of([str(rank) for rank in stragglers])
        return f"the others wait for rank {names}. Its stack: {self._file(stragglers[0])}"

    def _watch(self) -> None:
        last_batches = self._batches
        last_progress = time.monotonic()
        has_dumped = False
        has_diagnosed = False
        while not self._closed.wait(min(1.0, self._timeout / 50)):
            if last_batches != self._batches:
                if has_dumped:  # this rank was only slow
                    with suppress(OSError):
                        self._file(self._world.rank).unlink()
                last_batches = self._batches
                last_progress = time.monotonic()
                has_dumped = False
                has_diagnosed = False
            stalled = time.monotonic() - last_progress
            if stalled > _DUMP_AFTER * self._timeout and not has_dumped:
                has_dumped = True
                with suppress(OSError):
                    self._dump_stacks()
            elif stalled > _DIAGNOSE_AFTER * self._timeout and not has_diagnosed:
                has_diagnosed = True
                self._warn(stalled)

    def _warn(self, stalled_seconds: float) -> None:
        """Logs the diagnosis once per job: on the lowest rank that has dumped its stacks."""
        if any(self._file(rank).exists() for rank in range(self._world.rank)):
            return
        diagnosis = self.diagnosis()
        if diagnosis:
            log.warning(f"no progress for {stalled_seconds:.0f} s: {diagnosis}")

    def _dump_stacks(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._file(self._world.rank).open("a") as file:
            faulthandler.dump_traceback(file, all_threads=True)
            state = "waiting" if self._is_waiting() else "not waiting"
            file.write(f"\nRank {self._world.rank} is {state} for others after {self._batches} batches\n")
        if self._world.device.type == "cuda" and self._world.size > 1:
            (self._folder / f"nccl-{self._world.rank}.json").write_bytes(nccl_flight_record())

    def _is_waiting(self) -> bool:
        """Returns whether this rank waits for its peers or its device, judging by the innermost Python frame."""
        frames = sys._current_frames()
        innermost = [_innermost_file(frames[self._training_thread])]
        if self._world.device.type == "cuda" and _BACKWARD_CALL in innermost[0]:
            # On a GPU the backward pass runs in a thread that Python did not start. It has frames only in Python code.
            started = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy-")}
            innermost = [_innermost_file(frame) for ident, frame in frames.items() if ident not in started]
        return all(_WAITING_CODE.search(name) for name in innermost)

    def _report(self, rank: int) -> re.Match[str] | None:
        try:
            return _REPORT.search(self._file(rank).read_text())
        except OSError:
            return None

    def _file(self, rank: int) -> Path:
        return self._folder / f"rank-{rank}.txt"


def _innermost_file(frame: FrameType) -> str:
    """Returns the frame's file, or that of its caller if the frame only dispatches a torch operator."""
    while frame.f_code.co_filename.endswith("torch/_ops.py") and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_filename

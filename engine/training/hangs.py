"""Finding the rank that the others wait for. Ranks tell each other through files, as their collectives are stuck."""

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

# Shares of the timeout without progress. On GPUs, NCCL ends the process as soon as the whole has passed.
_WRITES_AFTER, _JUDGES_AFTER = 0.8, 0.9
_WAITING_CODE = re.compile(r"torch/distributed/|torch/cuda/|models/parallel/")
_BACKWARD_CALL = "torch/autograd/graph.py"
_REPORT = re.compile(r"Rank \d+ is (?P<state>waiting|not waiting) for others after (?P<batches>\d+) batches")


class HangWatch:
    """A thread that writes this rank's stacks into `folder` when `advance` has not been called for long."""

    def __init__(self, world: World, folder: Path) -> None:
        self._world, self._folder, self._timeout = world, folder, world.timeout.total_seconds()
        self._watched, self._batches, self._closed = threading.get_ident(), 0, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hang watch", daemon=True)
        self._thread.start()

    def advance(self) -> None:
        self._batches += 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=1)

    def verdict(self) -> str | None:
        """None unless this rank has stood still."""
        reports = {rank: self._report(rank) for rank in range(self._world.size)}
        if reports[self._world.rank] is None:
            return None
        if silent := [str(rank) for rank, report in reports.items() if report is None]:
            return f"the others wait for rank {some_of(silent)}, which is frozen or cut off. Stacks: {self._folder}"
        busy = {rank: int(found["batches"]) for rank, found in reports.items() if found and found["state"] != "waiting"}
        behind = [rank for rank, batches in busy.items() if batches == min(busy.values())]
        if not behind or len(behind) == self._world.size:
            return f"no rank gets on. Stacks: {self._folder}"
        return f"the others wait for rank {some_of(list(map(str, behind)))}. Its stack: {self._file(behind[0])}"

    def _watch(self) -> None:
        seen, since, has_written, has_judged = self._batches, time.monotonic(), False, False
        while not self._closed.wait(min(1.0, self._timeout / 50)):
            if seen != self._batches:
                if has_written:  # it was only slow
                    with suppress(OSError):
                        self._file(self._world.rank).unlink()
                seen, since, has_written, has_judged = self._batches, time.monotonic(), False, False
            still = time.monotonic() - since
            if still > _WRITES_AFTER * self._timeout and not has_written:
                has_written = True
                with suppress(OSError):
                    self._write_stacks()
            elif still > _JUDGES_AFTER * self._timeout and not has_judged:
                has_judged = True
                if self._is_judge() and (verdict := self.verdict()):
                    log.warning(f"no progress for {still:.0f} s: {verdict}")

    def _is_judge(self) -> bool:
        return not any(self._file(rank).exists() for rank in range(self._world.rank))

    def _write_stacks(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._file(self._world.rank).open("a") as file:
            faulthandler.dump_traceback(file, all_threads=True)
            state = "waiting" if self._is_waiting() else "not waiting"
            file.write(f"\nRank {self._world.rank} is {state} for others after {self._batches} batches\n")
        if self._world.device.type == "cuda" and self._world.size > 1:
            (self._folder / f"nccl-{self._world.rank}.json").write_bytes(nccl_flight_record())

    def _is_waiting(self) -> bool:
        """Tells by the innermost Python frame whether this rank waits for its peers or its device."""
        frames = sys._current_frames()
        innermost = [_innermost_file(frames[self._watched])]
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
    while frame.f_code.co_filename.endswith("torch/_ops.py") and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_filename

"""status.json: whether a run is running, stopped, failed or finished."""

import json
import os
import socket
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from ...models.atomic import replacing

VERSION = 1


class Status:
    """Writes status.json. Rank 0 does so, except that a failure is written by the first rank to meet it."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._path = folder / "status.json"
        self._rank = rank
        self._failure_marker = folder / ".failure-reported"

    def begin(self, step: int) -> str | None:
        """Marks the run as running. On rank 0, returns how the last attempt ended, unless it finished."""
        if self._rank != 0:
            return None
        earlier = self._read()
        self._failure_marker.unlink(missing_ok=True)
        self.note("running", step)
        where = f"process {earlier.get('pid')} on {earlier.get('host')}"
        if earlier.get("status") == "running":
            return f"Restarting: the last attempt, {where}, was killed after step {earlier.get('step')}."
        if earlier.get("status") in ("stopped", "failed"):
            ending = f"{earlier['status']} at step {earlier.get('step')}: {earlier.get('cause')}"
            return f"Restarting: the last attempt, {where}, {ending}"
        return None

    def note(self, status: str, step: int, cause: str | None = None) -> None:
        """Writes the status on rank 0, and does nothing on the others."""
        if self._rank == 0:
            self._write(self._record(status, step, cause))
            if status == "running":
                self._restore_failure()

    def fail(self, step: int, cause: str) -> None:
        """Writes this rank's failure, unless another rank has already reported one."""
        try:
            self._failure_marker.touch(exist_ok=False)
        except OSError as error:
            if isinstance(error, FileExistsError) or self._rank != 0:
                return
        record = self._record("failed", step, cause)
        with suppress(OSError):
            self._failure_marker.write_text(record)
        self._write(record)

    def _restore_failure(self) -> None:
        """Writes back another rank's failure, which rank 0 may have overwritten while it was still saving.

        Checking after the write, and not before it, leaves no race.
        """
        with suppress(OSError):
            record = self._failure_marker.read_text()
            if record:
                self._write(record)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _record(self, status: str, step: int, cause: str | None) -> str:
        content = {
            "version": VERSION,
            "status": status,
            "step": step,
            "cause": cause,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "rank": self._rank,
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        }
        return json.dumps(content, indent=1) + "\n"

    def _write(self, record: str) -> None:
        try:
            with replacing(self._path) as partial:
                partial.write_text(record)
        except OSError:  # a full disk still lets a file's own block be written over
            with suppress(OSError), self._path.open("r+") as file:
                file.write(record)
                file.truncate()

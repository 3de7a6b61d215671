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
    """Rank 0 writes it. A failure is written by the first rank that meets it."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._path, self._rank = folder / "status.json", rank
        self._reported = folder / ".failure-reported"

    def begin(self, step: int) -> str | None:
        """On rank 0, returns how the attempt before ended, unless it finished."""
        if self._rank:
            return None
        earlier = self._read()
        self._reported.unlink(missing_ok=True)
        self.note("running", step)
        where = f"process {earlier.get('pid')} on {earlier.get('host')}"
        if earlier.get("status") == "running":
            return f"Restarting: the last attempt, {where}, was killed after step {earlier.get('step')}."
        if earlier.get("status") in ("stopped", "failed"):
            ending = f"{earlier['status']} at step {earlier.get('step')}: {earlier.get('cause')}"
            return f"Restarting: the last attempt, {where}, {ending}"
        return None

    def note(self, status: str, step: int, cause: str | None = None) -> None:
        if self._rank == 0:
            self._write(self._record(status, step, cause))
            if status == "running":
                self._restore_failure()

    def fail(self, step: int, cause: str) -> None:
        try:
            self._reported.touch(exist_ok=False)
        except OSError as error:
            if isinstance(error, FileExistsError) or self._rank:
                return
        record = self._record("failed", step, cause)
        with suppress(OSError):
            self._reported.write_text(record)
        self._write(record)

    def _restore_failure(self) -> None:
        """Another rank may fail while rank 0 still saves. Looking after the write leaves no gap for that."""
        with suppress(OSError):
            if record := self._reported.read_text():
                self._write(record)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _record(self, status: str, step: int, cause: str | None) -> str:
        content = {"version": VERSION, "status": status, "step": step, "cause": cause}
        content |= {"host": socket.gethostname(), "pid": os.getpid(), "rank": self._rank}
        text = json.dumps(content | {"time": datetime.now().astimezone().isoformat(timespec="seconds")}, indent=1)
        return f"{text}\n"

    def _write(self, record: str) -> None:
        try:
            with replacing(self._path) as partial:
                partial.write_text(record)
        except OSError:  # a full disk still lets a file's own block be written over
            with suppress(OSError), self._path.open("r+") as file:
                file.write(record)
                file.truncate()

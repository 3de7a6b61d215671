"""Copies metrics.jsonl to Weights & Biases or MLflow as it grows. The training thread never waits for them."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from ...models import InputError
from ...models.atomic import replacing
from .history import end_of_metrics
from .messages import log
from .records import Record, scalars_of

_RECORDS_PER_CALL = 200
_SECONDS_BETWEEN_CALLS = 5
_SECONDS_UNTIL_SILENT = 120
_SECONDS_TO_FIRST_RETRY = 30
_MAX_SECONDS_TO_RETRY = 1800
_SECONDS_TO_FINISH = 15


_SCRIPT = Path(__file__).with_name("tracker_clients.py")
_SECONDS_AS_AN_ORPHAN = 15


class TrackerCallError(Exception):
    """The library raised an error, and may be called again."""


class TrackerProcess:
    """A process that holds a tracker's library, which can then neither hang the trainer nor touch its state."""

    def __init__(self, name: str, log_path: Path) -> None:
        """Starts the process. All that it prints goes to `log_path`."""
        self._called_at: float | None = None
        self._socket, other_end = socket.socketpair()
        self._socket.settimeout(None)  # whatever default the user's program has set
        self._replies = self._socket.makefile("rb")
        with other_end, log_path.open("ab") as log_file:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(_SCRIPT), name, str(other_end.fileno()), str(_SECONDS_AS_AN_ORPHAN)],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env=_environment(),
                pass_fds=[other_end.fileno()],
                start_new_session=True,  # without a terminal, nothing can prompt for a key
            )

    def call(self, method: str, **arguments: Any) -> Any:
        """Calls a method of the client in tracker_clients.py, and waits for its result without a limit."""
        request = json.dumps({"method": method, "arguments": arguments}, default=str)
        self._called_at = time.monotonic()
        try:
            self._socket.sendall(f"{request}\n".encode())
            line = self._replies.readline()
        finally:
            self._called_at = None
        if not line:
            raise ConnectionError("its process has ended")
        reply = json.loads(line)
        if "error" in reply:
            raise TrackerCallError(reply["error"])
        return reply["result"]

    def seconds_in_call(self) -> float:
        """Returns how long the call in progress in another thread has taken, or 0."""
        called_at = self._called_at
        return 0.0 if called_at is None else time.monotonic() - called_at

    def release(self) -> None:
        """Ends any call that waits for the process, which then ends itself within seconds.

        A kill could leave MLflow's database half created.
        """
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._replies.close()
        self._socket.close()
        threading.Thread(target=self._process.wait, name="tracker reaper", daemon=True).start()


def _environment() -> dict[str, str]:
    """Returns this process's variables, less those that lead to a run that the user's program has open."""
    hidden = ["WANDB_SERVICE"]
    if getattr(sys.modules.get("wandb"), "run", None) is not None:
        hidden += ["WANDB_RUN_ID", "WANDB_SWEEP_ID"]
    return {name: value for name, value in os.environ.items() if name not in hidden}


def require_trackers(names: Iterable[str]) -> None:
    """Raises an `InputError` if a tracker's package is missing. It imports none."""
    for name in names:
        spec = find_spec(name)
        if spec is None or spec.origin is None:  # a folder of wandb's logs passes for a namespace package
            raise InputError(f"train.trackers has {name}, which is not installed: pip install 'vit2d[{name}]'")


@dataclass
class _Sent:
    """The tracker's run, and the last step that it has been given."""

    run_id: str | None = None
    step: int = 0


class Tracker:
    """A thread that follows metrics.jsonl. That file is the queue, so an outage costs no memory and loses no step."""

    def __init__(self, name: str, metrics: Path, step: int, config: dict[str, Any], best_metric: str) -> None:
        """Starts the tracker's process and thread. The run continues after `step`, to which `metrics` is cut back."""
        self._name = name
        self._metrics = metrics
        self._config = config
        self._best_metric = best_metric
        self._run_folder = metrics.parent.absolute()
        self._sent_path = self._run_folder / "trackers" / f"{name}.json"
        self._log_path = self._sent_path.with_suffix(".log")
        self._is_closing = threading.Event()
        self._deadline = 0.0
        self._warned = threading.Lock()  # taken by whichever thread warns first
        self._process: TrackerProcess | None = None
        self._thread = threading.Thread(target=self._run, name=f"{name} tracker", daemon=True)
        try:
            self._sent_path.parent.mkdir(exist_ok=True)
            self._sent = self._load_sent()
            self._save_sent(self._sent.run_id, min(self._sent.step, step))
            # Not in the thread: a loader's worker that forked meanwhile would keep Popen's pipes open.
            self._process = TrackerProcess(name, self._log_path)
        except OSError as error:
            self._warn(f"could not be started ({error})")
            return
        self._thread.start()

    def warn_if_silent(self) -> None:
        if self._process is not None and self._process.seconds_in_call() > _SECONDS_UNTIL_SILENT:
            self._warn(f"has not answered for {_SECONDS_UNTIL_SILENT} s")

    def start_closing(self) -> None:
        """Tells the thread that metrics.jsonl is complete."""
        self._deadline = time.monotonic() + _SECONDS_TO_FINISH
        self._is_closing.set()

    def finish_closing(self) -> None:
        """Waits for the last steps to be sent, but only for a few seconds from `start_closing`."""
        if self._process is None:
            return
        try:
            self._thread.join(max(0.0, self._deadline - time.monotonic()))
            if self._thread.is_alive():
                self._warn(f"did not finish within {_SECONDS_TO_FINISH} s")
        finally:
            self._process.release()

    def _run(self) -> None:
        try:
            self._start_run()
            for records in self._new_records():
                self._call("log", steps=[(record["step"], scalars_of(record, self._best_metric)) for record in records])
                if self._sent.run_id is not None:
                    with suppress(OSError):  # on a full disk, a resume only sends some steps again
                        self._save_sent(self._sent.run_id, records[-1]["step"])
            self._call("finish", status=self._final_status())
        except Exception as error:
            self._warn(f"failed ({error})")

    def _start_run(self) -> None:
        folder = str(self._sent_path.parent)
        name = self._run_folder.name
        run_id = self._call("start", run_id=self._sent.run_id, name=name, config=self._config, folder=folder)
        if run_id is None:  # the tracker is switched off, so what is on disk stays true
            self._sent.run_id = None
        elif run_id != self._sent.run_id:
            self._save_sent(run_id, 0)

    def _new_records(self) -> Iterator[list[Record]]:
        """Yields the records that have not been sent, some at a time, until the run has ended."""
        offset = end_of_metrics(self._metrics, self._sent.step)
        while True:
            is_complete = self._is_closing.is_set()
            with self._metrics.open("rb") as file:
                file.seek(offset)
                lines = [line for line in islice(file, _RECORDS_PER_CALL) if line.endswith(b"\n")]
            offset += sum(map(len, lines))
            records = list(_parse_records(lines))
            if records:
                yield records
            if len(lines) < _RECORDS_PER_CALL:
                if is_complete:
                    return
                self._is_closing.wait(_SECONDS_BETWEEN_CALLS)

    def _call(self, method: str, **arguments: Any) -> Any:
        """Calls the client, and retries with exponential backoff until the run has ended."""
        assert self._process is not None
        pause = _SECONDS_TO_FIRST_RETRY
        while True:
            try:
                return self._process.call(method, **arguments)
            except TrackerCallError as error:
                self._warn(f"failed ({error})")
                if self._is_closing.wait(pause):
                    raise
            pause = min(2 * pause, _MAX_SECONDS_TO_RETRY)

    def _load_sent(self) -> _Sent:
        try:
            return _Sent(**json.loads(self._sent_path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return _Sent()

    def _save_sent(self, run_id: str | None, step: int) -> None:
        self._sent = _Sent(run_id, step)
        with replacing(self._sent_path) as partial:
            partial.write_text(json.dumps(asdict(self._sent)))

    def _final_status(self) -> str:
        try:
            return json.loads((self._run_folder / "status.json").read_bytes())["status"]
        except (OSError, ValueError):
            return "failed"

    def _warn(self, problem: str) -> None:
        """Logs the first problem only."""
        if self._warned.acquire(blocking=False):
            log.warning(f"{self._name} {problem}. The run is not affected. See {self._log_path}.")


def _parse_records(lines: list[bytes]) -> Iterator[Record]:
    """Yields the record of each line, except those that a crash has damaged."""
    for line in lines:
        with suppress(ValueError):
            yield json.loads(line)

"""A process that holds a tracker's library, which can then neither hang the trainer nor touch its state."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_SCRIPT = Path(__file__).with_name("tracker_clients.py")
_SECONDS_AS_AN_ORPHAN = 15


class CallFailed(Exception):
    """The library raised an error, and may be called again."""


class TrackerProcess:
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
            raise CallFailed(reply["error"])
        return reply["result"]

    def seconds_in_call(self) -> float:
        """Returns how long the call that is under way in another thread has taken, or 0."""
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

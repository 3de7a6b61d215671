"""Keeps two jobs from writing to one run folder.

The system drops a dead process's file lock at once. On NFS a dead *node's* lock stays, for minutes or for good. So the
holder also counts heartbeats in the lock file, and a job on another host replaces a lock whose count has stopped.
"""

import errno
import fcntl
import os
import re
import socket
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO

from ...models import InputError
from ..monitoring import log

_HEARTBEAT_SECONDS = 5.0
_MAX_MISSED_HEARTBEATS = 12  # after which the holder is taken for dead
_RECORD = re.compile(r"(?P<owner>process \d+ on (?P<host>\S+))(?:\nheartbeat (?P<beat>\d+))?")


class RunLock:
    def __init__(self, folder: Path) -> None:
        """Takes the lock, or raises an `InputError` that names the job which has it."""
        self._path = folder / ".lock"
        self._owner = f"process {os.getpid()} on {socket.gethostname()}"
        self._released = threading.Event()
        file = self._try_to_lock()
        if file is None and self._holder_is_dead():
            self._path.unlink(missing_ok=True)
        file = file or self._try_to_lock()
        if file is None:
            found = _RECORD.match(self._read())
            owner = found["owner"] if found else "it is just starting"
            raise InputError(f"another job is writing to {folder}: {owner}. Stop it, or set another output.")
        self._file = file
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, name="run lock", daemon=True)
        self._heartbeat_thread.start()

    def sign(self) -> None:
        """Names this job in the file, before the first heartbeat would."""
        self._write(0)

    def close(self) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        self._file.close()

    def _try_to_lock(self) -> IO[bytes] | None:
        file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # other errors mean storage without locks
                file.close()
                return None
        return file

    def _read(self) -> str:
        """Returns the lock file's text. It is opened anew, which makes NFS ask the server."""
        try:
            return self._path.read_text(errors="replace")
        except OSError:
            return ""

    def _holder_is_dead(self) -> bool:
        """Waits for a heartbeat of a holder on another host, and returns True if none comes."""
        record = self._read()
        found = _RECORD.match(record)
        if not found or found["beat"] is None or found["host"] == socket.gethostname():
            return False
        seconds = _MAX_MISSED_HEARTBEATS * _HEARTBEAT_SECONDS
        log.info(f"{found['owner']} holds {self._path}. Waiting up to {seconds:g} s for a sign that it is alive.")
        for _ in range(_MAX_MISSED_HEARTBEATS):
            time.sleep(_HEARTBEAT_SECONDS)
            if self._read() != record:
                return False
        return True

    def _write(self, beat: int) -> None:
        record = f"{self._owner}\nheartbeat {beat}".encode()
        with suppress(OSError):
            os.pwrite(self._file.fileno(), record, 0)
            self._file.truncate(len(record))
            os.fsync(self._file.fileno())

    def _send_heartbeats(self) -> None:
        for beat in count(1):
            if self._released.wait(_HEARTBEAT_SECONDS):
                return
            if self._is_taken_over():
                # This job was frozen, not dead. Even a last save would now damage the other job's run.
                print(f"error: another job has taken over {self._path.parent}", file=sys.stderr, flush=True)
                os._exit(1)
            self._write(beat)

    def _is_taken_over(self) -> bool:
        """Returns whether another job has replaced the lock file.

        The file is read only after it was replaced, since closing any descriptor of our own file would drop the lock.
        """
        try:
            if os.path.samestat(self._path.stat(), os.fstat(self._file.fileno())):
                return False
        except OSError as error:
            if error.errno != errno.ESTALE:  # which is NFS's word for a file that was replaced
                return False
        found = _RECORD.match(self._read())
        return found is not None and found["owner"] != self._owner

"""An append-only log file that survives a full disk."""

from pathlib import Path


class AppendedFile:
    """Appends bytes to a file. Those that cannot be written stay in memory, and go out with the next write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: str | None = None  # why the last write failed
        self._unwritten = bytearray()

    def write(self, content: bytes) -> None:
        self._unwritten += content
        self.flush()

    def flush(self) -> None:
        if not self._unwritten:
            return
        try:
            with self.path.open("ab", buffering=0) as file:
                while self._unwritten:
                    del self._unwritten[: file.write(bytes(self._unwritten))]
        except OSError as error:
            self.problem = f"{self.path} cannot be written for now: {error.strerror}"
        else:
            self.problem = None

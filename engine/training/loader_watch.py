"""Tells the user once if the data loader is the bottleneck."""

from ..monitoring import log

# A window has at least this many steps and seconds, so that the workers' start does not decide.
_MIN_WINDOW_STEPS = 20
_MIN_WINDOW_SECONDS = 10
_MAX_WAIT_FRACTION = 0.25


class LoaderWatch:
    """Averages the time that ranks wait for batches over windows of steps."""

    def __init__(self) -> None:
        self._has_logged = False
        self._start_window()

    def note(self, steps: int, seconds: float, wait_fraction: float) -> None:
        """Adds `steps` steps that took `seconds`, of which ranks spent `wait_fraction` waiting."""
        self._steps += steps
        self._seconds += seconds
        self._waited += wait_fraction * seconds
        if self._has_logged or self._steps < _MIN_WINDOW_STEPS or self._seconds < _MIN_WINDOW_SECONDS:
            return
        if self._waited > _MAX_WAIT_FRACTION * self._seconds:
            self._has_logged = True
            log.info(
                f"The loader holds this run back: ranks wait for it {self._waited / self._seconds:.0%} of the time. "
                "Give the job more cores or raise data.workers. Smaller files, or shards on a local disk, also help."
            )
        self._start_window()

    def _start_window(self) -> None:
        self._steps = 0
        self._seconds = 0.0
        self._waited = 0.0

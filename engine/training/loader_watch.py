"""Saying once that the loader is what holds a run back."""

from ..monitoring import log

_LEAST_STEPS, _LEAST_SECONDS = 20, 10  # so that the workers' start does not decide
_TOO_MUCH = 0.25


class LoaderWatch:
    def __init__(self) -> None:
        self._steps, self._seconds, self._waited, self._has_spoken = 0, 0.0, 0.0, False

    def note(self, steps: int, seconds: float, share_waited: float) -> None:
        self._steps += steps
        self._seconds += seconds
        self._waited += share_waited * seconds
        if self._has_spoken or self._steps < _LEAST_STEPS or self._seconds < _LEAST_SECONDS:
            return
        if self._waited > _TOO_MUCH * self._seconds:
            self._has_spoken = True
            log.info(
                f"The loader holds this run back: ranks wait for it {self._waited / self._seconds:.0%} of the time. "
                "Give the job more cores or raise data.workers. Smaller files, or shards on a local disk, also help."
            )
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0

"""Shows the progress of indexing, once that has taken a while, and at most a few times a second."""

import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import repeat
from typing import TypeVar, cast

from ....models.parallel import World
from ...monitoring import log, with_progress
from ...printable import printable

S = TypeVar("S")
T = TypeVar("T")
_SECONDS_UNTIL_SHOWN = 1.5
_SECONDS_BETWEEN_UPDATES = 0.1
_SECONDS_BETWEEN_COUNTS = 30.0


def counted(items: Iterable[T], title: str, unit: str = "files", total: int | None = None) -> Iterator[T]:
    """Yields `items`, and shows how many have passed once that takes a while."""
    with closing(_Progress(title, unit, total)) as progress:
        for item in items:
            yield item
            progress.advance(1)


def share_out_counted(world: World, work: Callable[[S], T], items: Sequence[S], title: str, unit: str) -> list[T]:
    """Returns `world.share_out(work, items)`, and shows its progress as if all ranks were as far as rank 0."""
    with closing(_Progress(title, unit, len(items))) as progress:

        def work_and_count(item: S) -> T:
            result = work(item)
            progress.advance(world.size if world.has_peers else 1)
            return result

        return world.share_out(work_and_count, items)


class _Progress:
    def __init__(self, title: str, unit: str, total: int | None) -> None:
        self._title = printable(title)
        self._unit = unit
        self._total = total
        self._done = 0
        self._shown = 0
        self._next_update = time.monotonic() + _SECONDS_UNTIL_SHOWN
        self._next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS
        # It opens the bar at the first `next`, and updates it at each later one. A total of 0 gives a plain counter.
        updates = with_progress(repeat(None), total or 0, self._title, unit, size=lambda _: self._take_unshown())
        self._updates = cast(Generator[None, None, None], updates)

    def advance(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        if now < self._next_update:
            return
        self._next_update = now + _SECONDS_BETWEEN_UPDATES
        if not self._shown:
            next(self._updates)
        next(self._updates)
        if self._total is None and now >= self._next_count and not sys.stderr.isatty():
            log.info(f"{self._title}: {self._done:,} {self._unit} so far")
            self._next_count = now + _SECONDS_BETWEEN_COUNTS

    def close(self) -> None:
        self._updates.close()

    def _take_unshown(self) -> int:
        unshown = min(self._done, self._total or self._done) - self._shown
        self._shown += unshown
        return unshown

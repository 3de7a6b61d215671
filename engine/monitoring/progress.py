"""Shows the progress of a long loop."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from .messages import launched_rank, log

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 30.0


def with_progress(
    items: Iterable[T], total: int, title: str, unit: str = "samples", size: Callable[[T], int] = lambda _: 1
) -> Iterator[T]:
    """Yields `items`, each of which counts for `size(item)` of the `total`.

    Rank 0 shows a bar if standard error is a terminal, and otherwise logs a line now and then.
    """
    if launched_rank() != 0:
        yield from items
        return
    if sys.stderr.isatty():
        with tqdm(total=total, desc=title, unit=f" {unit}", file=sys.stderr, leave=False, dynamic_ncols=True) as bar:
            for item in items:
                yield item
                bar.update(size(item))
        return
    started = time.monotonic()
    last_line = started
    done = 0
    for item in items:
        yield item
        done += size(item)
        now = time.monotonic()
        if now - last_line >= _SECONDS_BETWEEN_LINES and 0 < done < total:
            left = tqdm.format_interval((now - started) * (total - done) / done)
            log.info(f"{title}: {done:,} of {total:,} {unit}, {left} left")
            last_line = now

"""How opening a data set grows with its size: python -m benchmarks.indexing [files|classes|shards|rows]"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.support.processes import on_ranks
from tests.support.shards import write_tar
from vit2d.engine.config import DataConfig
from vit2d.engine.data import Fields, Order, open_data
from vit2d.models.parallel import World

from .measuring import resident_bytes, sampling_peak
from .report import markdown

Cases = Iterator[tuple[str, dict[str, Any]]]
_COUNTS = (100_000, 300_000, 1_000_000)


def _fill(root: Path, classes: range, each: int) -> None:
    for label in classes:
        (folder := root / f"class{label}").mkdir(parents=True)
        (folder / "image_0.jpg").touch()
        for number in range(1, each):  # links need no inodes
            os.link(f"{folder}/image_0.jpg", f"{folder}/image_{number}.jpg")


def files(root: Path) -> Cases:
    for made, count in zip((0, *_COUNTS), _COUNTS, strict=False):
        _fill(root, range(made // 1000, count // 1000), 1000)
        yield f"{count:,} files", {"source": "folder", "root": root}


def classes(root: Path) -> Cases:
    for made, count in ((0, 5_250), (5_250, 42_000)):
        _fill(root, range(made, count), 2)
        yield f"{count:,} class folders", {"source": "folder", "root": root}


def shards(root: Path) -> Cases:
    samples = ([(f"{n:09}.jpg", b"image"), (f"{n:09}.cls", str(n % 1000).encode())] for n in range(10_000))
    first = write_tar(root / "0.tar", (member for sample in samples for member in sample))
    for number in range(1, _COUNTS[1] // 10_000):
        shutil.copy(first, root / f"{number}.tar")
    for count in _COUNTS[:2]:
        pattern = f"{{0..{count // 10_000 - 1}}}.tar"
        yield f"{count:,} samples in shards", {"source": "shards", "root": root, "train": pattern}


def rows(root: Path) -> Cases:
    """Every row names one of a thousand files."""
    _fill(root, range(1), 1000)
    for count in (1_000_000, 10_000_000):
        with (root / "train.csv").open("w") as file:
            file.writelines(f"class0/image_{n % 1000}.jpg,species{n % 1000}\n" for n in range(count))
        yield (
            f"a list of {count:,} rows, {(root / 'train.csv').stat().st_size / 1e6:.0f} MB",
            {"source": "list", "root": root},
        )


def distinct(root: Path) -> Cases:
    """Every row names a file of its own. They have random bytes, and about 4,000 sizes among them."""
    draw = random.Random(0)
    with (root / "train.csv").open("w") as file:
        for n in range(1_000_000):
            path = root / f"class{n % 1000}/image_{n}.jpg"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(draw.randbytes(draw.randrange(16, 4096)))
            file.write(f"{path.relative_to(root)},species{n % 1000}\n")
    yield "a list of 1,000,000 different files", {"source": "list", "root": root}


def _open(settings: dict[str, Any]) -> tuple[float, int]:
    """Up to the first batch's indices."""
    world, before, start = World(), resident_bytes(), time.perf_counter()
    with sampling_peak(resident_bytes) as peak:
        splits = open_data(DataConfig(**settings), world, Fields.of("class"))
        Order(len(splits.train), 256, shuffle=True, shards=splits.shards).batch(1)
    return time.perf_counter() - start, peak[0] - before


def main() -> None:
    kinds = {kind.__name__: kind for kind in (files, classes, shards, rows, distinct)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds, nargs="+")
    table = [["Data", "Seconds", "Peak MB", "Seconds again"]]
    for kind in parser.parse_args().kind:
        with tempfile.TemporaryDirectory() as scratch:
            for name, settings in kinds[kind](Path(scratch)):
                os.sync()  # or writing the files would go on during the measurement
                with tempfile.TemporaryDirectory() as os.environ["VIT2D_CACHE"]:
                    (first, memory), (again, _) = (on_ranks(1, _open, settings, timeout=900)[0] for _ in range(2))
                table.append([name, f"{first:.1f}", f"{memory / 1e6:,.0f}", f"{again:.1f}"])
                print(", ".join(table[-1]), file=sys.stderr, flush=True)
    print(markdown(table))


if __name__ == "__main__":
    main()

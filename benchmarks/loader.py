"""The loader against timm's, on one core with DeiT's augmentation: python -m benchmarks.loader

The photographs are the two that scikit-learn ships, tiled to size, so that large ones keep their detail.
"""

import argparse
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from timm.data import FastCollateMixup, ImageDataset, create_loader

from vit2d.engine.config import load_config
from vit2d.engine.training.setup import prepare

from .report import markdown

_CASES = {"500x375": ((375, 500), 256, 64), "12 megapixels": ((3000, 4000), 16, 16)}  # size, files and batch
Epoch = Callable[[], Iterable[Any]]


def write_photographs(root: Path, size: tuple[int, int], count: int) -> None:
    photographs, generator = load_sample_images().images, np.random.default_rng(0)
    for number in range(count):
        tiled = np.pad(photographs[number % 2], ((0, size[0]), (0, size[1]), (0, 0)), mode="symmetric")
        top, left = generator.integers(400, size=2)
        (folder := root / f"class{number % 2}").mkdir(exist_ok=True)
        Image.fromarray(tiled[top : top + size[0], left : left + size[1]]).save(folder / f"{number}.jpg", quality=90)


def ours(root: Path, batch_size: int) -> tuple[Epoch, Epoch]:
    """The workers' part; and that with the device's."""
    settings = f"data.root={root} data.val_fraction=0 data.workers=0 train.batch_size={batch_size} augment.repeats=1"
    settings += f" model.depth=1 parallel.device=cpu parallel.grid=1x1 output={root}/.run"
    batches = prepare(load_config("vit_tiny.yaml", settings.split())).batches
    steps, firsts = batches.order.steps_per_epoch, itertools.count(1, batches.order.steps_per_epoch)

    def next_epoch() -> range:
        return range(first := next(firsts), first + steps)

    def with_device() -> Iterable[Any]:
        epoch = next_epoch()
        return batches.between(epoch[0], epoch[-1])

    return lambda: (batches[step] for step in next_epoch()), with_device


def timms(root: Path, batch_size: int) -> tuple[Epoch, Epoch]:
    """As its train.py builds it: bytes are mixed in the collation, then normalised and erased on the device."""
    augment = load_config("deit.yaml").augment
    loader = create_loader(
        ImageDataset(str(root)),
        (3, 224, 224),
        batch_size,
        is_training=True,
        hflip=augment.hflip,
        auto_augment=augment.auto_augment,
        color_jitter=None,
        re_prob=augment.random_erasing,
        re_mode="pixel",
        interpolation="bicubic",
        collate_fn=FastCollateMixup(mixup_alpha=augment.mixup, cutmix_alpha=augment.cutmix, num_classes=2),
        num_workers=0,
        persistent_workers=False,
        device=torch.device("cpu"),
    )
    return lambda: loader.loader, lambda: loader


def _seconds(epoch: Epoch) -> float:
    start = time.perf_counter()
    for _ in epoch():
        pass
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    rows = [["JPEGs", "Work", "vit2d, images/s", "timm, images/s", "Ratio"]]
    for name, (size, count, batch_size) in _CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_photographs(root := Path(scratch), size, count)
            title = f"{name}, {median(file.stat().st_size for file in root.glob('*/*')) / 1e3:,.0f} kB"
            pairs = zip(ours(root, batch_size), timms(root, batch_size), strict=True)
            torch.set_num_threads(1)
            for work, pair in zip(("a worker's", "and the device's, on that core"), pairs, strict=True):
                own, theirs = np.array([[_seconds(epoch) for epoch in pair] for _ in range(1 + rounds)])[1:].T
                ratios = theirs / own
                ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
                rows.append([title, work, *(f"{count / np.median(seconds):.1f}" for seconds in (own, theirs)), ratio])
    print(markdown(rows))


if __name__ == "__main__":
    main()

"""Running finished weights on files."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...models import InputError
from ...models.parallel import Place
from ..assembly import Blueprint, Feed, Feeder, Network, join_world
from ..config import Config
from ..data import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Files, Walk, Windows, files_under, suffixes_for
from ..messages import log
from ..tasks import Classification, Features, Task, task_for
from .evaluation import evaluating
from .trained import trained_network

Record = dict[str, Any]


@dataclass(frozen=True)
class Prediction:
    path: Path
    name: Path  # below the folder in which it was found
    record: Record  # a `picture` is a PIL image


def predict(config: Config, inputs: Sequence[str], top: int) -> Iterator[Prediction]:
    """For files and the files in folders, in order. Every rank iterates, and rank 0 gets the predictions."""
    task = task_for(config.task)
    if isinstance(task, Classification):
        task.top = top
    return _run(config, inputs, task)


def embed(config: Config, inputs: Sequence[str], patches: bool) -> Iterator[Prediction]:
    """Likewise, but each record has the `features` of the weights' ViT, whatever their task."""
    return _run(config, inputs, Features(patches))


def _run(config: Config, inputs: Sequence[str], task: Task) -> Iterator[Prediction]:
    world = join_world(config)
    blueprint = Blueprint.for_inference(config, world)
    suffixes = VIDEO_SUFFIXES if blueprint.arguments.get("num_frames") else IMAGE_SUFFIXES
    files = world.on_first_rank(lambda: Files.of(Path(), _expand(inputs, suffixes)))
    network = trained_network(blueprint, world, task, config.data.classes, replace_names=True)
    feed = Feeder(network).for_evaluation(files, labelled=False)
    records = _records(network, feed)
    for index, record in records if feed.windows is None else _stitched(records, feed.windows, network):
        path, depth = files[index]
        if isinstance(record.get("picture"), np.ndarray):
            record["picture"] = Image.fromarray(record["picture"])
        yield Prediction(path, Path(*path.parts[-depth:]), record)


def _records(network: Network, feed: Feed) -> Iterator[tuple[int, Record]]:
    """With each one's index among the feed's samples. Damaged ones are left out."""
    grid, task = network.grid, network.task
    with evaluating(network):
        for batch in feed.batches.one_epoch():
            first = feed.first_index(batch)
            with grid.at(Place(0, first), seed=0):
                records = task.predict(task.forward(network.model, batch), batch)
            for damage in batch.damaged:
                warnings.warn(f"skipped: {damage}", stacklevel=1)
            numbered = zip(enumerate(records, start=first), batch.valid.tolist(), strict=True)
            own = [entry for entry, is_valid in numbered if is_valid and grid.speaks_for_share]
            for share in grid.world.collect_on_first(own):
                yield from share


def _stitched(
    records: Iterable[tuple[int, Record]], windows: Windows, network: Network
) -> Iterator[tuple[int, Record]]:
    """From a `mask` of classes for each window to a `picture` for each file, coded like the training masks."""
    assert network.masks is not None
    canvas, painting = np.zeros(0), None
    for index, record in records:
        if "mask" not in record:
            raise InputError(f"{type(network.task).__name__}.predict should give a `mask` of classes for each sample")
        window = windows.window(index)
        if painting != window.picture:
            canvas, painting = np.zeros(window.picture_size, dtype=np.int16), window.picture
        if network.resizes_masks:
            small = Image.fromarray(record["mask"].astype(np.int32))
            canvas[:] = np.asarray(small.resize(window.picture_size[::-1], Image.Resampling.NEAREST))
        else:
            canvas[window.own] = record["mask"][window.own_within]
        if window.is_last:
            yield window.picture, {"picture": network.masks.encode(canvas)}


def _expand(inputs: Sequence[str], suffixes: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    """Each file, and how many parts of its path lie below the folder that was named."""
    for path in map(Path, inputs):
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if path.suffix.lower() in (".csv", ".tsv", ".tar") and path.is_file():
            kind = "shard" if path.suffix.lower() == ".tar" else "list"
            raise InputError(f"{path} is a {kind}, and this command takes files and folders")
        if not path.is_dir():
            yield str(path), 1
            continue
        names = files_under(path, suffixes_for(path, suffixes), walk := Walk())
        found = [(str(path / name), name.count("/") + 1) for name in names]
        if not found:
            raise InputError(f"{path} holds no files that end in {', '.join(suffixes)}")
        for note in walk.notes(path):
            log.info(note)
        yield from found

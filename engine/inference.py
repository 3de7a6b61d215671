"""Scoring and labelling with finished weights, on any grid."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..models import InputError, VisionTransformer2D
from ..models.errors import some_of
from ..models.parallel import World, units_of, weights_held
from ..models.preprocessing import Preprocessing
from .assembly import Blueprint, join_world
from .config.schema import Config
from .data.batches import SKIPPED, Batches
from .data.folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES, files_under
from .data.order import Order
from .data.sources import open_data
from .data.splits import Files, Samples, at_most
from .data.transforms import Transform
from .evaluation import Scores, evaluate


@dataclass(frozen=True)
class Prediction:
    path: Path
    labels: list[str]
    probabilities: list[float]


def score(config: Config) -> tuple[Scores, list[str]]:
    """The scores on the config's validation data, and the model's class names."""
    world, blueprint = join_world(config), Blueprint.for_inference(config)
    splits = open_data(config.data, world)
    if not len(splits.val):  # nothing is held out, so all of it is scored
        splits = replace(splits, val=at_most(splits.train, config.data.max_val_samples))
    if not len(splits.val):
        raise InputError("the data has no validation samples")
    model, names = _loaded(blueprint, world, splits.classes, replace_names=False)
    if set(splits.classes) <= set(names):
        labels = list(range(len(names))) if splits.classes == names else [names.index(name) for name in splits.classes]
    elif len(splits.classes) == len(names) and not set(splits.classes) & set(names):
        labels = list(range(len(names)))
        if world.rank == 0:
            print("The data's classes have other names than the model's: they are matched by order.", file=sys.stderr)
    else:
        strangers = some_of([name for name in splits.classes if name not in names])
        raise InputError(
            f"the model's {len(names)} classes ({some_of(names, 3)}) do not include the data's {strangers}"
        )
    batches = _batches(blueprint, model, splits.val, len(splits.classes), splits.preprocessing)
    scores = evaluate(model, batches, torch.tensor(labels, device=world.device))
    assert scores is not None
    return scores, names


@torch.no_grad()
def predict(config: Config, inputs: Sequence[str], top: int) -> Iterator[Prediction]:
    """For files and the files in folders, in order. Every rank iterates, and gets all predictions."""
    world, blueprint = join_world(config), Blueprint.for_inference(config)
    suffixes = VIDEO_SUFFIXES if blueprint.arguments.get("num_frames") else IMAGE_SUFFIXES
    files = world.on_first_rank(lambda: Files.of(Path(), ((path, 0) for path in _expand(inputs, suffixes))))
    model, names = _loaded(blueprint, world, config.data.classes, replace_names=True)
    batches, index = _batches(blueprint, model.eval(), files, 1, None), 0
    with weights_held(units_of(model)):
        for batch in batches.between(1, batches.order.steps_per_epoch):
            best = model(batch.images).float().softmax(1).topk(min(top, len(names)))
            own = list(zip(best.indices.tolist(), best.values.tolist(), batch.labels.tolist(), strict=True))
            for damage in batch.damaged:
                print(f"warning: skipped: {damage}", file=sys.stderr)
            for share in world.collect(own)[:: model.grid.cols]:
                for classes, probabilities, label in share:
                    if label != SKIPPED:
                        yield Prediction(files[index][0], [names[number] for number in classes], probabilities)
                    index += 1


def _loaded(
    blueprint: Blueprint, world: World, given_names: list[str], replace_names: bool
) -> tuple[VisionTransformer2D, list[str]]:
    weights = blueprint.weights
    assert weights is not None
    count = weights.facts["num_classes"]
    if blueprint.makes_head_from_text:
        if not given_names:
            raise InputError("CLIP weights have no classes of their own: name some with --classes")
        names = given_names
    elif not count:
        raise InputError(f"{weights.origin} has no classification head. Fine-tune it first.")
    elif replace_names and given_names:
        if len(given_names) != count:
            raise InputError(f"the model has {count} classes, and {len(given_names)} names were given")
        names = given_names
    else:
        names = weights.class_names or (given_names if len(given_names) == count else list(map(str, range(count))))
    model = blueprint.with_classes(len(names)).build(world)
    blueprint.load(model, names)
    return model, names


def _batches(
    blueprint: Blueprint, model: VisionTransformer2D, samples: Samples, classes: int, of_data: Preprocessing | None
) -> Batches:
    config, spec = blueprint.config, model.architecture
    preprocessing = blueprint.describe(model, [], of_data).preprocessing
    assert preprocessing is not None
    order = Order(len(samples), -(-config.train.batch_size // config.train.accumulation))
    return Batches(samples, order, Transform(spec, preprocessing, config.data), model.grid, spec, config.data, classes)


def _expand(inputs: Sequence[str], suffixes: tuple[str, ...]) -> Iterator[str]:
    for path in map(Path, inputs):
        if not path.exists():
            raise InputError(f"{path} does not exist")
        found = [str(path / name) for name in files_under(path, suffixes)] if path.is_dir() else [str(path)]
        if not found:
            raise InputError(f"{path} holds no files that end in {', '.join(suffixes)}")
        yield from found

"""Opening data with its classes if it has any, for a task that needs them only to be scored."""

from collections.abc import Callable
from dataclasses import replace

from ...models import InputError
from ..config import Config
from ..data import Fields, Splits, Unsettled, source_for, unwrapped
from .task import Task

KNN_SAMPLES = 10_000
_PURPOSE = "The labels serve only val_knn. If they are no classes, but slides or patients, set task.knn_samples=0."


def knn_samples(config: Config) -> int:
    """Returns how many training samples vote on the validation samples' classes. With 0, no classes are read."""
    count: int = config.task.given_keys.get("knn_samples", KNN_SAMPLES)
    return count


def open_with_any_classes(task: Task, config: Config, open_with: Callable[[Fields], Splits]) -> Splits:
    """Returns the data with classes if every image has one, and else without. `task.labels` then says which."""
    images = open_with(Fields())
    if not knn_samples(config):
        return images
    fields = Fields.of("class")
    try:
        labelled = open_with(fields)
        source_for(config.data.source).check(labelled, config.data, fields)
    except Unsettled as doubt:
        if not any("skip_damaged" in choice for choice in doubt.choices):  # which would pass over unlabelled images
            raise Unsettled(f"{doubt.problem} {_PURPOSE}", doubt.choices) from None
        reason = "some rows have none"
    except InputError as error:
        reason = str(error)
    else:
        missing = len(unwrapped(images.train)[0]) - len(unwrapped(labelled.train)[0])
        if missing <= 0 and len(labelled.classes) > 1:
            task.labels = "class"
            return replace(labelled, notes=[*labelled.notes, _PURPOSE])
        reason = f"{missing:,} images have none" if missing > 0 else "there is only one"
    return replace(
        images, notes=[*images.notes, f"all images are used, without val_knn, which needs a class for each ({reason})"]
    )

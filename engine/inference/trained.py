"""Rebuilding the model that some weights were trained in."""

from ...models import InputError
from ...models.errors import some_of
from ...models.parallel import World
from ...models.preprocessing import Preprocessing
from ..build import TaskModel, build_task_model, saved_masks
from ..data import Fields
from ..model_builder import ModelBuilder
from ..pretrained import load_pretrained
from ..tasks import Task
from .settings import CannotPredict


def trained_task_model(
    builder: ModelBuilder,
    world: World,
    task: Task,
    given_names: list[str],
    replace_names: bool = False,
    of_data: Preprocessing | None = None,
) -> TaskModel:
    """Returns the task's model with all of its trained weights. `of_data` is the data set's customary preprocessing."""
    names = _names(builder, task, given_names, replace_names)
    if builder.makes_head_from_text and Fields.of(task.labels).main.is_one_of_names:
        builder = builder.with_classes(len(names))
    task_model = build_task_model(builder, world, task, names, of_data, saved_masks(builder.weights))
    load_pretrained(task_model, whole=True)
    task_model.after_load()
    return task_model


def _names(builder: ModelBuilder, task: Task, given: list[str], replace: bool) -> list[str]:
    """Returns the names of the model's outputs: the weights' own, unless those `given` are to `replace` them."""
    weights = builder.weights
    assert weights is not None
    field = Fields.of(task.labels).main
    if not field.has_names:
        return weights.class_names or []
    count = len(weights.class_names or []) or weights.known_fields["num_classes"]
    if builder.makes_head_from_text and field.is_one_of_names and weights.task is None:
        if not given:
            raise CannotPredict(
                "CLIP and SigLIP weights have no classes of their own: name some with --classes, or classes= in Python"
            )
        return given
    if not count and weights.lost_head:
        raise CannotPredict(f"the head of {weights.origin} cannot be used: {weights.lost_head}. Fine-tune a new one.")
    if not count:
        raise CannotPredict(f"{weights.origin} has no classification head. Fine-tune it, or use embed or eval --knn.")
    if replace and given:
        if len(given) != count:
            raise InputError(f"the model has {count} classes, and {len(given)} names were given")
        known = weights.class_names or []
        if sorted(given) == sorted(known):  # each row keeps its own name
            return known
        moved = [name for row, name in enumerate(given) if name in known and name != known[row]]
        if moved:
            raise InputError(
                f"the names are given to the model's classes in order, and {moved[0]} is already another one's. "
                f"Its order is {some_of(known)}."
            )
        return given
    if weights.class_names:
        return weights.class_names
    return given if len(given) == count else [str(row) for row in range(count)]

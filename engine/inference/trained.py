"""Rebuilding the model that some weights were trained in."""

from ...models import InputError
from ...models.errors import some_of
from ...models.parallel import World
from ...models.preprocessing import Preprocessing
from ..build import Network, assemble, saved_masks
from ..model_builder import Blueprint
from ..tasks import Task
from .settings import CannotPredict


def trained_network(
    blueprint: Blueprint,
    world: World,
    task: Task,
    given_names: list[str],
    replace_names: bool = False,
    of_data: Preprocessing | None = None,
) -> Network:
    names = _names(blueprint, task, given_names, replace_names)
    if blueprint.makes_head_from_text and task.labels == "class":
        blueprint = blueprint.with_classes(len(names))
    network = assemble(blueprint, world, task, names, of_data, saved_masks(blueprint.weights))
    network.load(whole=True)
    return network


def _names(blueprint: Blueprint, task: Task, given: list[str], replace: bool) -> list[str]:
    weights = blueprint.weights
    assert weights is not None
    if task.labels in ("none", "any"):
        return weights.class_names or []
    count = len(weights.class_names or []) or weights.facts["num_classes"]
    if blueprint.makes_head_from_text and task.labels == "class" and weights.task is None:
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
        if moved := [name for row, name in enumerate(given) if name in known and name != known[row]]:
            raise InputError(
                f"the names are given to the model's classes in order, and {moved[0]} is already another one's. "
                f"Its order is {some_of(known)}."
            )
        return given
    return weights.class_names or (given if len(given) == count else list(map(str, range(count))))

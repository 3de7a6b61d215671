"""Telling whether a config and its data are those of the run in its output folder."""

import ast
import hashlib
import inspect
import json
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...models import InputError
from ...models.checkpoint import Manifest
from ...models.errors import some_of
from ..config import Config
from ..data import are_other_samples
from ..tasks import Task

Changes = dict[str, str]  # how each key differs

# These change how fast or where a run goes, and what it writes, but not what it computes.
_FREE_TO_CHANGE = (
    "parallel.",
    "checkpoint.",
    "output",
    "resume",
    "recipe",
    "notice",
    "model.base",
    "data.root",
    "data.train",
    "data.val",
    "data.download",
    "data.workers",
    "data.skip_damaged",
    "data.max_pixels",
    "train.max_steps",
    "train.accumulation",
    "train.recompute",
    "train.compile",
    "train.log_every",
    "train.eval_every_epochs",
    "train.eval_every_steps",
    "train.patience",
    "train.profile",
    "train.trackers",
    "task.threshold",
)


def refuse(changes: Changes, where: Path) -> None:
    if changes:
        raise InputError(
            f"{where} belongs to a different run: {'; '.join(changes.values())}. Set another output for a new run, or "
            f"continue this one with --set 'checkpoint.allow_changes=[{', '.join(changes)}]'."
        )


def changed_settings(recorded: Mapping[str, Any], config: Config, digests: Mapping[str, str] | None = None) -> Changes:
    """Compares `config` with `recorded` settings. `digests` stand for the values that those hold as ${NAME}."""
    before = _flat(recorded)
    now = _flat(config.plain())
    shown = _flat(config.for_records())
    changes = {}
    for key in {**before, **now}:
        if digests is not None and key in digests:
            is_same = before.get(key) == now.get(key) or digests[key] == _digest(now.get(key))
        else:
            is_same = before.get(key) == now.get(key) or (digests is None and before.get(key) == shown.get(key))
        if not is_same and not _may_change(key, config):
            how = f"was {_short(before.get(key))} and is {_short(shown.get(key))}"
            changes[key] = f"{key} {'has another value than before' if before.get(key) == shown.get(key) else how}"
    return changes


def changed_since(earlier: Manifest, config: Config) -> Changes:
    changes = changed_settings(earlier.config, config, earlier.variable_digests)
    if earlier.description.base is not None:  # its fingerprint decides, so it may move
        changes.pop("model.weights", None)
    preprocessing = earlier.description.preprocessing
    if preprocessing is not None and not preprocessing.takes_deep_pixels:  # a range only admits what was refused
        changes.pop("data.value_range", None)
    for name, value in config.model.overrides.items():  # stating what the model has anyway changes nothing
        if value == getattr(earlier.description.architecture, name, None):
            changes.pop(f"model.{name}", None)
    return changes


def changed_facts(earlier: Manifest, now: Manifest, config: Config) -> Changes:
    """Compares what the two found out from their data and their Task."""
    pairs = {
        "facts.classes": (earlier.classes, now.classes),
        "facts.train_samples": (earlier.splits.train_samples, now.splits.train_samples),
        "facts.file_list": (earlier.splits.fingerprint, now.splits.fingerprint),
    }
    if not {"train.epochs", "train.max_steps"} & set(config.checkpoint.allow_changes):
        pairs["facts.schedule_steps"] = (earlier.schedule_steps, now.schedule_steps)
    changes = {key: f"{key} was {_short(old)} and is {_short(new)}" for key, (old, new) in pairs.items() if old != new}
    if not changes and are_other_samples(earlier.splits.probes, now.splits.probes):
        changes["facts.samples"] = "the data has as many samples as before, but other ones"
    if earlier.task_digest not in (None, now.task_digest) and "task.own" not in config.checkpoint.allow_changes:
        changes["facts.task_code"] = "the Task's code or numbers have changed"
    return {key: how for key, how in changes.items() if not _may_change(key, config)}


def refuse_moved_classes(earlier: list[str], now: list[str], where: Path) -> None:
    """Refuses classes that would take other rows of the head. No setting allows that."""
    moved = [name for row, name in enumerate(now) if name in earlier and earlier.index(name) != row]
    if len(earlier) != len(now) or moved:
        raise InputError(
            f"{where} belongs to a different run: its classes are {some_of(earlier)}, and the data's are "
            f"{some_of(now)}. To continue it, list the data's classes in its order in data.classes. To start a new run "
            "from it, name it in model.weights and set another output."
        )


def variable_digests(config: Config) -> dict[str, str]:
    """Returns a digest of each value that the run's records hold as ${NAME}."""
    shown = _flat(config.for_records())
    return {key: _digest(value) for key, value in _flat(config.plain()).items() if value != shown[key]}


def task_digest(task: Task) -> str:
    """Returns a digest of a user's Task: its code without comments, and the numbers that it was given or names."""
    parts: list[Any] = []
    for kind in type(task).__mro__:
        if kind is object or kind.__module__.startswith("vit2d."):
            continue
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
        except (OSError, TypeError, SyntaxError):  # as for a class that was typed at a prompt
            continue
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        parts += [ast.unparse(tree), _numbers(vars(sys.modules[kind.__module__]), names)]
    arguments = inspect.signature(type(task).__init__).parameters
    return _digest([*parts, _numbers(vars(task), {*arguments, *(f"_{name}" for name in arguments)})])


def _numbers(namespace: Mapping[str, Any], names: set[str]) -> dict[str, float]:
    return {name: namespace[name] for name in sorted(names) if isinstance(namespace.get(name), int | float)}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _may_change(key: str, config: Config) -> bool:
    free = [*_FREE_TO_CHANGE, *config.checkpoint.allow_changes]
    return any(key == name or (name.endswith(".") and key.startswith(name)) for name in free)


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values by dotted key, with defaults for those that are absent."""
    flat: dict[str, Any] = {}
    for layer in (Config.model_construct().plain(), settings):
        for name, value in layer.items():
            for key, inner in value.items() if isinstance(value, dict) else [("", value)]:
                dotted = f"{name}.{key}" if key else name
                flat[dotted] = flat[dotted] | inner if isinstance(flat.get(dotted), dict) and inner else inner
    return flat


def _short(value: Any) -> str:
    return text if len(text := str(value)) < 60 else f"{text[:57]}..."

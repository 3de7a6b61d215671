"""The checks that a config and its data are those of the run in its output folder."""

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
from ..config import Config, is_unset
from ..data import are_other_samples
from ..tasks import Task, task_class

Changes = dict[str, str]  # by dotted key, a phrase that says how it differs

# These change how fast or where a run goes, and what it writes, but not what it computes.
# A name that ends in a dot stands for its whole section.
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
    "data.test",
    "data.download",
    "data.workers",
    "data.skip_damaged",
    "data.max_pixels",
    "train.max_steps",
    "train.accumulation",
    "train.recompute",
    "train.compile",
    "train.cuda_graph",
    "train.log_every",
    "train.eval_every_epochs",
    "train.eval_every_steps",
    "train.patience",
    "train.profile",
    "train.trackers",
)


def refuse(changes: Changes, where: Path) -> None:
    """Raises InputError if there are changes, with the setting that would allow them."""
    if changes:
        raise InputError(
            f"{where} belongs to a different run: {'; '.join(changes.values())}. Set another output for a new run, or "
            f"continue this one with --set 'checkpoint.allow_changes=[{', '.join(changes)}]'."
        )


def changed_settings(recorded: Mapping[str, Any], config: Config, digests: Mapping[str, str] | None = None) -> Changes:
    """Returns the keys in which `config` differs from the `recorded` settings, and may not.

    `digests` stand for the values that the record holds as ${NAME}.
    """
    before = _flat(recorded)
    now = _flat(config.plain())
    unexpanded = _flat(config.for_records())
    changes = {}
    for key in before | now:
        old = before.get(key)
        if old == now.get(key) or _may_change(key, config):
            continue
        if digests is None and old == unexpanded.get(key):
            continue
        if digests is not None and digests.get(key) == _digest(now.get(key)):
            continue
        if old == unexpanded.get(key):
            changes[key] = f"{key} has another value than before"
        else:
            changes[key] = f"{key} was {_short(old)} and is {_short(unexpanded.get(key))}"
    return changes


def changed_since(earlier: Manifest, config: Config) -> Changes:
    """Returns the keys in which `config` differs from a checkpoint's run, apart from those that change nothing."""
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
    """Returns how two runs differ in what they found in their data, and in their Task's code."""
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
    for cls in type(task).__mro__:
        if cls is object or cls.__module__.startswith("vit2d."):
            continue
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
        except (OSError, TypeError, SyntaxError):  # as for a class that was typed at a prompt
            continue
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        parts += [ast.unparse(tree), _numbers(vars(sys.modules[cls.__module__]), names)]
    arguments = inspect.signature(type(task).__init__).parameters
    attributes = {*arguments, *(f"_{name}" for name in arguments)}
    return _digest([*parts, _numbers(vars(task), attributes)])


def _numbers(namespace: Mapping[str, Any], names: set[str]) -> dict[str, float]:
    return {name: namespace[name] for name in sorted(names) if isinstance(namespace.get(name), int | float)}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _may_change(key: str, config: Config) -> bool:
    free = [*_FREE_TO_CHANGE, *task_class(config.task.name).keys_free_on_resume, *config.checkpoint.allow_changes]
    return any(key == name or (name.endswith(".") and key.startswith(name)) for name in free)


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values by dotted key, with defaults for those that are absent."""
    flat = _by_dotted_key(Config.model_construct().plain())
    for key, value in _by_dotted_key(settings).items():
        if isinstance(flat.get(key), dict) and value:
            value = flat[key] | value
        if key.startswith("task.") and is_unset(value):
            value = None
        flat[key] = value
    return flat


def _by_dotted_key(settings: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            values |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            values[name] = value
    return values


def _short(value: Any) -> str:
    text = str(value)
    return text if len(text) < 60 else f"{text[:57]}..."

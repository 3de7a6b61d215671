"""What the engine asks of a task. docs/extending.md builds one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...models import Grid, InputError, VisionTransformer2D
from ...models.preprocessing import Preprocessing
from ..config import Config, TaskObject
from ..data import Batch, LabelKind, MaskCoding, Targets

Rows = dict[str, np.ndarray]  # each has a row for every validation sample, in the data's order
M = TypeVar("M", bound=nn.Module)


class _Shard(Protocol):
    def __call__(self, model: M) -> M: ...


@dataclass(frozen=True)
class Setup:
    """What `Task.build` gets."""

    grid: Grid
    config: Config
    names: list[str]  # of the classes, tags or numbers
    backbone: Callable[..., VisionTransformer2D]  # builds the config's ViT; any of its arguments can be overridden
    shard: _Shard  # `grid.shard` with the config's options, for a task that needs the weights within `build`
    saved: dict[str, Any]  # the `state` that came with the weights, if they are from this task
    training_labels: Callable[[], np.ndarray] | None  # a row for each sample; None in eval and predict
    preprocessing: Preprocessing
    masks: MaskCoding | None = None


@dataclass(frozen=True)
class Example:
    """A validation sample to show."""

    image: np.ndarray  # bytes, [height, width, 3]
    targets: dict[str, np.ndarray]
    prediction: dict[str, Any]


class Task(TaskObject):
    """An objective. A subclass needs only `loss`. Every rank has its own instance, and gets the same calls.

    The trainer owns accumulation, the grid's scaling, damaged samples and the division by the global weight.
    """

    labels: LabelKind = "class"  # what to read from the data
    best = "val_loss"  # the score that keeps the best checkpoint, unless `task.best` names another
    lower_is_better: Collection[str] = ("val_loss",)
    score_names: Collection[str] = ()  # if listed, a misspelt `task.best` is refused before the first step
    mixes = False  # whether `loss` understands mixup's `partner_*` and `own_weight` targets

    def build(self, setup: Setup) -> nn.Module:
        """The model to train and save. The trainer puts it on the grid and loads its weights."""
        return setup.backbone()

    def targets(self, label: Any) -> Targets:
        """One sample's. It runs in the loader, with the global generators seeded for the sample."""
        if label is None:
            return {}
        if isinstance(label, dict):
            return {name: torch.as_tensor(value) for name, value in label.items()}
        return {"label": torch.as_tensor(label)}

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        return model(batch.inputs)

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        """[samples]: each one's sum. The step's loss is their total over that of the weights."""
        raise NotImplementedError

    def weight(self, batch: Batch) -> Tensor | None:
        """[samples]: what each counts for, such as its labelled pixels. None counts samples, with no communication."""
        return None

    def measure(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """In validation: tensors [samples, ...] from which `scores` follow. Rank 0 gets those of all samples."""
        return {}

    def scores(self, rows: Rows) -> dict[str, float]:
        """On rank 0. They are logged with `val_` before their names."""
        return {name: float(values.mean()) for name, values in rows.items() if values.ndim == 1}

    def by_class(self, rows: Rows) -> list[dict[str, Any]]:
        """On rank 0: the lines of `vit2d eval`'s table, each with a `name`."""
        return []

    def predict(self, outputs: Any, batch: Batch) -> list[dict[str, Any]]:
        """For each sample, what `vit2d predict` writes: numbers, text and lists, or a `picture` as bytes."""
        if not isinstance(outputs, Tensor):
            raise InputError(f"{type(self).__name__} needs a method `predict`, since its outputs are not one tensor")
        return [{"output": output} for output in precise(outputs).tolist()]

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        """On rank 0, for TensorBoard: bytes as [height, width, 3], by name."""
        return {}

    def state(self) -> dict[str, Any]:
        """JSON that is saved with the weights, and comes back as `Setup.saved`."""
        return {}


def precise(outputs: Tensor) -> Tensor:
    """At least fp32."""
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def chosen(setup: Setup, key: str, usual: Any) -> Any:
    """A key of the `task` section: as the config has it, or else the weights, or else `usual`."""
    given = getattr(setup.config.task, key)
    return setup.saved.get(key, usual) if given in (None, []) else given

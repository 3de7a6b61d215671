"""What the engine asks of a task. docs/extending.md builds one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...models import Grid, InputError, VisionTransformer2D
from ...models.architecture import Architecture
from ...models.layers import at_least_fp32
from ...models.preprocessing import Preprocessing
from ..config import Config, Section, TaskObject
from ..data import Batch, Fields, ImageTransform, MaskCoding, Sample, Targets
from .recipe import TaskRecipe

Rows = dict[str, np.ndarray]  # each has a row for every validation sample, in the data's order
M = TypeVar("M", bound=nn.Module)
K = TypeVar("K", bound=Section)


class _Shard(Protocol):
    def __call__(self, model: M) -> M: ...


@dataclass(frozen=True)
class Pretrained:
    """What some weights record of their model."""

    architecture: Architecture
    preprocessing: Preprocessing | None
    class_names: list[str] | None
    task_name: str | None
    fingerprint: Callable[[], str]  # reads all of their bytes. All ranks call it


@dataclass(frozen=True)
class Setup:
    """What `Task.build` and `Task.transform` get."""

    grid: Grid
    config: Config
    names: list[str]  # of the classes, tags or numbers
    backbone: Callable[..., VisionTransformer2D]  # builds the config's ViT, or with `weights=` another, at each call
    shard: _Shard  # `grid.shard` with the config's options, for a task that needs the weights within `build`
    saved: dict[str, Any]  # the `state` that came with the weights, if they are from this task
    training_labels: Callable[[], np.ndarray] | None  # a row for each sample; None in eval and predict
    preprocessing: Preprocessing
    image_transform: Callable[[bool], ImageTransform]  # for training or not; `Task.transform` builds on it
    outline: Callable[[], Architecture]  # gives the config's ViT, without building it
    describe: Callable[[str], Pretrained]  # opens any other weights, without building their model
    trains: bool  # False in eval and predict
    masks: MaskCoding | None = None
    resumes: bool = False  # whether `saved` is from this same run
    steps: int = 0  # of the whole run; 0 in eval and predict
    predicting: bool = False  # in `Task.transform`: whether the samples are the user's inputs, and not data to score

    def decode(self, image: Any) -> Any:
        """Returns a sample's `image` as a PIL image, or deep pixels as floats [channels, height, width] from 0 to 1."""
        return self.image_transform(False).decode(image)

    def task_keys(self, keys_class: type[K]) -> K:
        """Returns a built-in task's `Keys`. Each is the config's if it is set, or else the weights', or its default."""
        saved = {key: value for key, value in self.saved.items() if key in keys_class.model_fields}
        return keys_class.model_construct(**(saved | self.config.task.given_keys))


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

    labels: str | Sequence[str] = "class"  # the field or fields that the data must have: see data/fields.py
    best = "val_loss"  # the score that keeps the best checkpoint, unless `task.best` names another
    lower_is_better: Collection[str] = ("val_loss",)
    score_names: Collection[str] = ()  # if listed, a misspelt `task.best` is refused before the first step
    mixes = False  # whether `loss` understands mixup's `partner_*` and `own_weight` targets

    # The engine reads these and `default_recipe` from the class, so an instance may use their names for other things.
    predicts_images: ClassVar[bool | None] = None  # whether `predict` gives a `picture` or `mask`; None if unknown
    plans_whole_model: ClassVar[bool] = False  # whether the planner calls `build` on the meta device, or takes the ViT
    is_capturable: ClassVar[bool] = True  # whether the host does the same in every step, as a CUDA graph needs
    has_teacher: ClassVar[bool] = False  # whether the weights' moving average gets to `teach`, and is the run's result
    # Whether its result is the ViT alone. Such a run reads classes if the data has any, and is scored from step 0.
    learns_features: ClassVar[bool] = False
    unused_keys: ClassVar[Mapping[str, str]] = {}  # dotted keys that a config may not set, each with the reason
    keys_free_on_resume: ClassVar[Collection[str]] = ()  # dotted keys of its own that do not change what is trained
    recipe_keys: ClassVar[Collection[str]] = ()  # its own keys that `default_recipe` reads, also from the weights

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        """Returns this task's part of the recipe. Keys that the config sets keep their values."""
        return TaskRecipe()

    def build(self, setup: Setup) -> nn.Module:
        """Returns the model to train and save. The trainer puts it on the grid and loads its weights."""
        return setup.backbone()

    def after_load(self, model: nn.Module) -> None:
        """Runs once the weights are there: on a first start, on a resume, and in eval and predict."""

    def transform(self, setup: Setup, training: bool) -> Callable[[Sample], Sample]:
        """Returns the function that turns a sample of the data into the model's `image` and the other targets.

        It runs in the loader, with the global generators seeded for the sample, and leaves its input alone.
        """
        image_transform = setup.image_transform(training)
        keys = [field.key for field in Fields.of(self.labels)]

        def usual(sample: Sample) -> Sample:
            sample = image_transform(sample)
            if any(key not in sample for key in keys):  # as in predict
                return sample
            values = {key: sample[key] for key in keys}
            others = {key: value for key, value in sample.items() if key not in keys}
            return others | targets_for(self, values)

        return usual

    def targets(self, label: Any) -> Targets:
        """Returns one sample's tensors, from its field, or from a dict of its several fields. Text is left out."""
        if label is None:
            return {}
        values = label if isinstance(label, dict) else {"label": label}
        return {name: torch.as_tensor(value) for name, value in values.items() if not isinstance(value, str)}

    def teach(self, model: nn.Module, batch: Batch) -> Targets:
        """With `has_teacher`, returns more targets for a training batch. The model has the teacher's weights."""
        raise NotImplementedError

    def teacher_momentum(self, step: int) -> float:
        """With `has_teacher`, returns the share of its weights that the teacher keeps after this step."""
        raise NotImplementedError

    def rate_factors(self, step: int) -> Mapping[str, float]:
        """Returns factors on the learning rate, by patterns of parameters' names. Every step has the same patterns."""
        return {}

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Returns the outputs that `loss`, `measure` and `predict` get."""
        return model(batch.inputs)

    def loss(self, outputs: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
        """Returns each sample's loss as [samples], or named terms of that shape, which are added up and logged.

        The step's loss is the total over the global batch, divided by that of the weights. A loss that calls
        `grid.gather`, `grid.sum` or `grid.mean` gets the whole batch, also under accumulation.
        Outside training, {} says that there is none.
        """
        raise NotImplementedError

    def after_step(self, model: nn.Module, step: int) -> None:
        """Runs without gradients after each update. `step` counts from 1 to `Setup.steps`."""

    def weight(self, batch: Batch) -> Tensor | None:
        """Returns what each sample counts for, as [samples], such as its number of labelled pixels.

        None counts each sample once, and needs no communication.
        """
        return None

    def remember(self, model: nn.Module, batch: Batch) -> None:
        """With `learns_features` and classes, gets training samples before each validation, as that reads its own."""

    def measure(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """Returns the tensors [samples, ...] from which `scores` follow. Validation gathers them on rank 0."""
        return {}

    def scores(self, rows: Rows) -> dict[str, float]:
        """Returns the validation's scores, on rank 0. They are logged with `val_` before their names."""
        return {name: float(values.mean()) for name, values in rows.items() if values.ndim == 1}

    def diagnose(self, step: int, scores: Mapping[str, float]) -> str | None:
        """Returns why the run must stop after a validation with these scores, if it must. All ranks call this."""
        return None

    def by_class(self, rows: Rows) -> list[dict[str, Any]]:
        """Returns the lines of `vit2d eval`'s table, each with a `name`. It runs on rank 0."""
        return []

    def by_sample(self, rows: Rows) -> list[dict[str, Any]]:
        """Returns more lines for `vit2d eval` of a dense task: one for each sample, or none. It runs on rank 0."""
        return []

    def predict(self, outputs: Any, batch: Batch) -> list[dict[str, Any]]:
        """Returns what `vit2d predict` writes for each sample: numbers, text and lists, or a `picture` as bytes."""
        if not isinstance(outputs, Tensor):
            raise InputError(f"{type(self).__name__} needs a method `predict`, since its outputs are not one tensor")
        return [{"output": output} for output in at_least_fp32(outputs).tolist()]

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        """Returns images for TensorBoard by name, as bytes [height, width, 3]. It runs on rank 0."""
        return {}

    def head_names(self) -> list[str]:
        """With `learns_features`, returns the classes of the ViT's head, which need not be the data's."""
        return []

    def state(self) -> dict[str, Any]:
        """Returns JSON that is saved with the weights, and comes back as `Setup.saved`."""
        return {}


def targets_for(task: Task, values: dict[str, Any]) -> Targets:
    """Returns `task.targets` of a sample's fields. It gets None, the only value, or all values by their keys."""
    label = values if len(values) > 1 else next(iter(values.values()), None)
    targets = task.targets(label)
    if not isinstance(targets, dict) or not all(isinstance(target, Tensor) for target in targets.values()):
        raise InputError(f"{type(task).__name__}.targets should return a dict of tensors")
    return targets


def require_whole_patches(architecture: Architecture, task: str, allows_frames: bool = False) -> None:
    """Refuses a ViT whose patches do not tile its input, as a task with a value for each pixel needs."""
    if architecture.num_frames and not allows_frames:
        raise InputError(f"{task} works on images, and model.num_frames makes this a video model")
    patch_size = architecture.patch_size
    if any(side % patch_size for side in architecture.image_shape):
        raise InputError(
            f"{task} needs whole patches, and model.img_size {architecture.img_size} is no multiple of {patch_size}"
        )

"""The keys of the `task` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, field_validator, model_validator

from .values import Amount, AnyCase, Count, Positive, Section, Text, as_list, composed

TaskName = Literal["classification", "multilabel", "regression", "segmentation", "mae"]
Fraction = Annotated[float, Field(gt=0, lt=1)]
_TASKS_WITH_KEY = {
    "class_weights": ("classification", "multilabel", "segmentation"),
    "threshold": ("multilabel",),
    "error": ("regression",),
    "layers": ("segmentation",),
    "detail": ("segmentation",),
    "mask_ratio": ("mae",),
    "normalize_patches": ("mae",),
    "decoder_dim": ("mae",),
    "decoder_depth": ("mae",),
    "decoder_heads": ("mae",),
    "decoder_mlp_ratio": ("mae",),
}


class TaskObject:
    """The base of `vit2d.engine.Task`, by which a config knows one."""


def is_task(value: Any) -> bool:
    """Also for the class, so that forgetting to call it gets a message."""
    return isinstance(value, TaskObject) or (isinstance(value, type) and issubclass(value, TaskObject))


def as_section(task: Any) -> Any:
    """`task` may also be just a name, or just a Task."""
    if isinstance(task, str):
        return {"name": task}
    return {"own": task} if is_task(task) else task


class TaskConfig(Section):
    """A key that is None follows the weights, or else has the value that docs/tasks.md gives."""

    name: Annotated[TaskName, AnyCase] = "classification"
    own: Any = None  # a Task; in a run's config.yaml, its class's name
    best: Text | None = None
    balanced_sampling: bool = False
    class_weights: Literal["balanced"] | list[float] | dict[str, float] | None = None
    threshold: Fraction | None = None
    error: Annotated[Literal["squared", "absolute", "huber"], AnyCase] | None = None
    layers: Annotated[list[int], BeforeValidator(as_list)] = []
    detail: Count | None = None
    mask_ratio: Fraction | None = None
    normalize_patches: bool | None = None
    decoder_dim: Count | None = None
    decoder_depth: Count | None = None
    decoder_heads: Count | None = None
    decoder_mlp_ratio: Positive | None = None

    @field_validator("own")
    @classmethod
    def _an_instance(cls, own: Any) -> Any:
        if own is not None and not isinstance(own, TaskObject | str):
            raise ValueError("should be an instance of vit2d.engine.Task, as in `task = Mine()`")
        return own

    @field_validator("best")
    @classmethod
    def _as_logged(cls, best: str | None) -> str | None:
        return best and "val_" + best.removeprefix("val_").removeprefix("val/")

    @field_validator("class_weights", mode="before")
    @classmethod
    def _one_message(cls, weights: Any) -> Any:
        if weights is None or str(weights).lower() == "balanced":
            return weights and "balanced"
        try:
            if isinstance(weights, dict):
                return dict(
                    zip(composed(list(map(str, weights))), _NUMBERS.validate_python(weights.values()), strict=True)
                )
            return _NUMBERS.validate_python(weights)
        except ValidationError:
            raise ValueError("should be balanced, or numbers from 0: one for each class, or some by name") from None

    @model_validator(mode="after")
    def _keys_of_this_task(self) -> "TaskConfig":
        name = self.name if self.own is None else "a Task of your own"
        for key, tasks in _TASKS_WITH_KEY.items():
            if getattr(self, key) not in (None, []) and name not in tasks:
                raise ValueError(f"task.{key} is for {' or '.join(tasks)}, and this is {name}")
        if self.balanced_sampling and self.class_weights == "balanced":
            raise ValueError("task.balanced_sampling and balanced task.class_weights would correct twice: choose one")
        return self


_NUMBERS = TypeAdapter(list[Amount])

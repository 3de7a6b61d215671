"""One or several numbers for each image. The model learns them standardised."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import InputError
from ...models.layers import at_least_fp32
from ..config import AnyCase, Config, Section
from ..data import Batch, Targets
from . import figures
from .classification import CLASSIFICATION_KEYS
from .recipe import TaskRecipe
from .task import Example, Rows, Setup, Task

LOSSES: dict[str, Callable[..., Tensor]] = {"squared": F.mse_loss, "absolute": F.l1_loss, "huber": F.huber_loss}
_MAX_SCATTER_PLOTS = 4


class Keys(Section):
    error: Annotated[Literal["squared", "absolute", "huber"], AnyCase] = "squared"


class Regression(Task):
    """A squared, absolute or Huber loss on standardised numbers. Scores and predictions are in the data's units."""

    labels = "numbers"
    best = "val_r2"
    lower_is_better = ("val_loss", "val_mae", "val_rmse")
    score_names = ("mae", "rmse", "r2")
    predicts_images = False
    unused_keys = CLASSIFICATION_KEYS | {"train.label_smoothing": "regression has no labels to smooth"}

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        """Returns a recipe without augmentation, since a crop can cut off a counted thing, and a flip swaps sides."""
        return TaskRecipe(uses_drop_path=True, shrinks_new_head=True)

    def build(self, setup: Setup) -> nn.Module:
        self._names = setup.names
        self._error = setup.task_keys(Keys).error
        if setup.saved.get("names") == setup.names or setup.training_labels is None:
            # The head is kept, and so are its units. Another program's head records none.
            mean = setup.saved.get("mean", [0.0] * len(setup.names))
            std = setup.saved.get("deviation", [1.0] * len(setup.names))
        else:
            mean, std = _mean_and_std(setup.training_labels(), setup.names)
        self._units = {"mean": list(map(float, mean)), "deviation": list(map(float, std))}
        self._mean = torch.tensor(mean, dtype=torch.float64, device=setup.grid.device)
        self._std = torch.tensor(std, dtype=torch.float64, device=setup.grid.device)
        return setup.backbone(num_classes=len(setup.names))

    def state(self) -> dict[str, Any]:
        return {"names": self._names, "error": self._error, **self._units}

    def targets(self, label: Tensor) -> Targets:
        return {"numbers": label}

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        outputs = at_least_fp32(outputs)
        targets = (batch.targets["numbers"] - self._mean) / self._std
        return LOSSES[self._error](outputs, targets.to(outputs.dtype), reduction="none").mean(1)

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"true": batch.targets["numbers"], "predicted": self._in_units(outputs)}

    def scores(self, rows: Rows) -> dict[str, float]:
        """Returns each score's mean over the numbers, if it is defined for all of them."""
        table = self.by_class(rows)
        defined = [name for name in self.score_names if all(line[name] is not None for line in table)]
        return {name: float(np.mean([line[name] for line in table])) for name in defined}

    def by_class(self, rows: Rows) -> list[dict[str, Any]]:
        from sklearn import metrics  # slow to import, and only rank 0 needs it

        table = []
        for name, true, predicted in zip(self._names, rows["true"].T, rows["predicted"].T, strict=True):
            line: dict[str, Any] = {"name": name, "mae": None, "rmse": None, "r2": None}
            if np.isfinite(predicted).all():
                line["mae"] = float(metrics.mean_absolute_error(true, predicted))
                line["rmse"] = float(metrics.root_mean_squared_error(true, predicted))
                line["r2"] = float(metrics.r2_score(true, predicted)) if len(true) > 1 else None
            table.append(line)
        return table

    def predict(self, outputs: Tensor, batch: Batch) -> list[dict[str, Any]]:
        return [{"values": dict(zip(self._names, row, strict=True))} for row in self._in_units(outputs).tolist()]

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        cells = []
        for example in examples:
            pairs = zip(example.prediction["values"].values(), example.targets["numbers"], strict=True)
            lines = [(f"{_short(predicted)}, is {_short(true)}", figures.PLAIN) for predicted, true in pairs]
            cells.append((example.image, lines))
        pictures = {"predictions": figures.captioned(cells)}
        for column, name in enumerate(self._names[:_MAX_SCATTER_PLOTS]):
            plot = figures.scatter(rows["true"][:, column], rows["predicted"][:, column], name)
            pictures[f"scatter_{column + 1}"] = plot
        return pictures

    def _in_units(self, outputs: Tensor) -> Tensor:
        """Returns the model's standardised outputs in the data's units."""
        return outputs.double() * self._std + self._mean


def _mean_and_std(numbers: np.ndarray, names: list[str]) -> tuple[list[float], list[float]]:
    """Returns the mean and standard deviation of each column of [samples, numbers].

    The sums are exact, so that a run finds the same on whichever machine it resumes.
    """
    means = []
    stds = []
    for name, column in zip(names, numbers.T, strict=True):
        if column.min() == column.max():
            raise InputError(f"{name} is {column[0]:g} in every training sample. Leave it out of data.columns.label.")
        mean = math.fsum(column) / len(column)
        means.append(mean)
        stds.append(math.sqrt(math.fsum((column - mean) ** 2) / len(column)))
    return means, stds


def _short(number: float) -> str:
    return f"{number:.0f}" if 1000 <= abs(number) < 1e6 else f"{number:.3g}"

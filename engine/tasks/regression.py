"""One or several numbers for each image. The model learns them standardised."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import InputError
from ..config import Config
from ..data import Batch, Targets
from . import figures
from .classification import CLASSIFICATION_KEYS
from .recipe import TaskRecipe
from .task import Example, Rows, Setup, Task, chosen, precise

_ERRORS: dict[str, Callable[..., Tensor]] = {"squared": F.mse_loss, "absolute": F.l1_loss, "huber": F.huber_loss}


class Regression(Task):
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
        self._names, self._error = setup.names, chosen(setup, "error", "squared")
        if setup.saved.get("names") == setup.names or setup.training_labels is None:
            # The head is kept, and so are its units. Another program's head records none.
            mean = setup.saved.get("mean", [0.0] * len(setup.names))
            deviation = setup.saved.get("deviation", [1.0] * len(setup.names))
        else:
            mean, deviation = _mean_and_deviation(setup.training_labels(), setup.names)
        self._mean, self._deviation = (torch.tensor(values, dtype=torch.float64) for values in (mean, deviation))
        self._on_device = (self._mean.to(setup.grid.device), self._deviation.to(setup.grid.device))
        return setup.backbone(num_classes=len(setup.names))

    def state(self) -> dict[str, Any]:
        units = {"mean": self._mean.tolist(), "deviation": self._deviation.tolist()}
        return {"names": self._names, "error": self._error, **units}

    def targets(self, label: Tensor) -> Targets:
        return {"numbers": label}

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        mean, deviation = self._on_device
        found = precise(outputs)
        wanted = ((batch.targets["numbers"] - mean) / deviation).to(found.dtype)
        return _ERRORS[self._error](found, wanted, reduction="none").mean(1)

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"true": batch.targets["numbers"], "predicted": self._in_units(outputs)}

    def scores(self, rows: Rows) -> dict[str, float]:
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
            cells.append(
                (example.image, [(f"{figures.short(p)}, is {figures.short(t)}", figures.PLAIN) for p, t in pairs])
            )
        pictures = {"predictions": figures.captioned(cells)}
        for column, name in enumerate(self._names[: figures.MOST_SCATTERS]):
            pictures[f"scatter_{column + 1}"] = figures.scatter(
                rows["true"][:, column], rows["predicted"][:, column], name
            )
        return pictures

    def _in_units(self, outputs: Tensor) -> Tensor:
        mean, deviation = self._on_device
        return outputs.double() * deviation + mean


def _mean_and_deviation(numbers: np.ndarray, names: list[str]) -> tuple[list[float], list[float]]:
    """Exact sums, so that a run finds the same on whichever machine it resumes."""
    means, deviations = [], []
    for name, column in zip(names, numbers.T, strict=True):
        if column.min() == column.max():
            raise InputError(f"{name} is {column[0]:g} in every training sample. Leave it out of data.columns.label.")
        means.append(math.fsum(column) / len(column))
        deviations.append(math.sqrt(math.fsum((column - means[-1]) ** 2) / len(column)))
    return means, deviations

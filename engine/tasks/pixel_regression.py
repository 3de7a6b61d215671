"""One or several numbers for each pixel, such as depth or height. The model learns them standardised."""

from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from matplotlib import colormaps
from pydantic import Field
from torch import Tensor, nn

from ...models import InputError
from ...models.decoders import PixelBands
from ..config import AnyCase, PositiveInt, Section
from ..data import Batch, mean_and_std
from . import figures
from .dense import DecoderName, DenseTask, DptWidth, Layers
from .regression import LOSSES
from .task import Example, Rows, Setup

_LEAST_DEVIATION = 1e-6  # as a share of the mean: less is lost in float32
_MOST_SHOWN = 4  # of the numbers


class Keys(Section):
    error: Annotated[Literal["squared", "absolute", "huber"], AnyCase] = "squared"
    layers: Layers = Field(default_factory=list)
    detail: PositiveInt = 4
    decoder: DecoderName = "linear"
    dpt_width: DptWidth = None


class _Outputs(NamedTuple):
    losses: Tensor | None  # [samples], summed over the pixels; None without masks
    predicted: Tensor | None  # [samples, numbers, *sides], in the data's units; None in training


class PixelRegression(DenseTask):
    """A squared, absolute or Huber loss over the pixels with data. Scores and predictions are in the data's units."""

    labels = "pixel_numbers"
    best = "val_r2"
    lower_is_better = ("val_loss", "val_mae", "val_rmse")
    score_names = ("mae", "rmse", "r2")
    unused_keys = DenseTask.unused_keys | {
        "train.label_smoothing": "regression has no labels to smooth",
        "data.mask_values": "these masks hold numbers",
        "data.rare_class_windows": "these masks hold numbers",
    }

    def build(self, setup: Setup) -> nn.Module:
        keys = setup.task_keys(Keys)
        self._error = keys.error
        if setup.training_labels is not None and not setup.resumes:
            mean, std = (values.tolist() for values in mean_and_std(setup.training_labels()))
        elif len(setup.saved.get("mean", [])) == len(setup.names):
            mean = setup.saved["mean"]
            std = setup.saved["deviation"]
        else:  # the planner builds the model without the data
            mean = [0.0] * len(setup.names)
            std = [1.0] * len(setup.names)
        for name, centre, spread in zip(setup.names, mean, std, strict=True):
            if spread <= _LEAST_DEVIATION * abs(centre):
                raise InputError(f"{name} is {centre:g}, or has no data, in every pixel of the training masks")
        self._units = {"mean": mean, "deviation": std}
        model = self.build_decoder(setup, keys)
        units = torch.tensor([mean, std], dtype=torch.float64, device=setup.grid.device)
        self._mean, self._std = units.view(2, -1, *[1] * len(model.kernel))
        return model

    def state(self) -> dict[str, Any]:
        return super().state() | {"error": self._error, **self._units}

    def outputs_of(self, values: Tensor, batch: Batch, bands: PixelBands) -> _Outputs:
        mean = self._mean.to(values.dtype)
        std = self._std.to(values.dtype)
        losses = None
        if "numbers" in batch.targets:
            true = (bands.own(batch.targets["numbers"], 2) - mean) / std
            errors = LOSSES[self._error](values, true, reduction="none")
            losses = bands.all_reduce(torch.where(bands.own(batch.targets["has_data"], 2), errors, 0).flatten(1).sum(1))
        return _Outputs(losses, None if batch.training else bands.all_gather(values, 2) * std + mean)

    def loss(self, outputs: _Outputs, batch: Batch) -> Tensor:
        assert outputs.losses is not None
        return outputs.losses

    def weight(self, batch: Batch) -> Tensor:
        return batch.targets["has_data"].flatten(1).sum(1)

    def measure(self, outputs: _Outputs, batch: Batch) -> dict[str, Tensor]:
        """Returns sums over the pixels, [samples, numbers]. The true numbers are centred, to keep their digits."""
        assert outputs.predicted is not None
        has_data = batch.targets["has_data"]
        true = batch.targets["numbers"].double()
        errors = torch.where(has_data, outputs.predicted - true, 0).flatten(2)
        centred = torch.where(has_data, true - self._mean, 0).flatten(2)
        return {
            "pixels": has_data.flatten(2).sum(2),
            "absolute": errors.abs().sum(2),
            "squared": errors.square().sum(2),
            "true": centred.sum(2),
            "true_squared": centred.square().sum(2),
        }

    def scores(self, rows: Rows) -> dict[str, float]:
        """Returns each score's mean over the numbers, if it is defined for all of them."""
        table = self.by_class(rows)
        defined = [name for name in self.score_names if all(line[name] is not None for line in table)]
        return {name: float(np.mean([line[name] for line in table])) for name in defined}

    def by_class(self, rows: Rows) -> list[dict[str, Any]]:
        totals = (rows[name].sum(0).tolist() for name in ("pixels", "absolute", "squared", "true", "true_squared"))
        table = []
        for name, pixels, absolute, squared, true, true_squared in zip(self.names, *totals, strict=True):
            line: dict[str, Any] = {"name": name, "mae": None, "rmse": None, "r2": None, "pixels": pixels}
            if pixels and np.isfinite(squared):
                variation = true_squared - true**2 / pixels
                line["mae"] = absolute / pixels
                line["rmse"] = (squared / pixels) ** 0.5
                line["r2"] = 1 - squared / variation if variation > _LEAST_DEVIATION**2 * true_squared else None
            table.append(line)
        return table

    def predict(self, outputs: _Outputs, batch: Batch) -> list[dict[str, Any]]:
        assert outputs.predicted is not None
        return [{"values": values} for values in outputs.predicted.cpu().numpy()]

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        """Shows each number on one scale of colours, from two deviations below its mean to two above."""
        pictures = {}
        for number in range(min(_MOST_SHOWN, len(self.names))):
            true = [np.where(one.targets["has_data"], one.targets["numbers"], np.nan) for one in examples]
            shown = {
                "image": [one.image for one in examples],
                "true": [self._coloured(values, number) for values in true],
                "predicted": [self._coloured(one.prediction["values"], number) for one in examples],
            }
            pictures[f"predictions_{number + 1}" if number else "predictions"] = figures.compared(shown)
        return pictures

    def _coloured(self, values: np.ndarray, number: int) -> np.ndarray:
        scores = (values[number] - self._units["mean"][number]) / self._units["deviation"][number]
        return colormaps["viridis"].with_extremes(bad="white")(scores / 4 + 0.5, bytes=True)[..., :3]

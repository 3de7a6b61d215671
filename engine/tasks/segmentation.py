"""A class for each pixel."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ...models.decoders import Dpt, PixelBands
from ..config import NonNegativeFloat, PositiveInt, Section
from ..data import IGNORED, Batch, Targets
from . import figures
from .class_weights import ClassWeights, class_weight_tensor, inverse_frequencies
from .dense import DecoderName, DenseTask, DptWidth, Layers
from .task import Example, Rows, Setup

_DICE_SMOOTHING = 1e-5  # as in MONAI
_IGNORED_COLOUR = (255, 255, 255)


class Keys(Section):
    class_weights: ClassWeights = None
    layers: Layers = Field(default_factory=list)  # the blocks that the head reads. By default, they are evenly spaced
    detail: PositiveInt = 4  # the cells that a token predicts along each side of its patch
    decoder: DecoderName = "linear"
    dpt_width: DptWidth = None
    dice_weight: NonNegativeFloat | None = None  # by default 1 for volumes, as in nnU-Net, and else 0


class _Outputs(NamedTuple):
    """Sums over each sample's pixels. Dice needs the whole batch's outputs at once, and logits would be too many."""

    cross_entropy: Tensor | None  # [samples]; None without masks
    overlaps: Tensor | None  # [samples, 2, classes]: Dice's numerators and denominators
    predicted: Tensor | None  # [samples, *sides]; None in training


class Segmentation(DenseTask):
    """Cross-entropy, and optionally Dice, over the labelled pixels of images or volumes."""

    labels = "mask"
    best = "val_miou"
    score_names = ("miou", "dice", "pixel_accuracy")

    def build(self, setup: Setup) -> nn.Module:
        assert setup.masks is not None
        keys = setup.task_keys(Keys)
        model = self.build_decoder(setup, keys)
        if isinstance(model.decoder, Dpt):
            model.decoder.start_with_class_channels()
        self._dice_weight = float(self.takes_volumes) if keys.dice_weight is None else keys.dice_weight
        self._grid = setup.grid
        self._colours = setup.masks.shown_colours()
        self._smoothing = setup.config.train.label_smoothing
        self._class_weights = class_weight_tensor(keys.class_weights, setup, _balanced_by_pixels)
        self._foreground = [index for index, value in enumerate(setup.masks.values) if value != 0]
        if self.takes_volumes:
            self.best = "val_dice"
        return model

    def targets(self, label: Tensor) -> Targets:
        return {"mask": label}

    def outputs_of(self, values: Tensor, batch: Batch, bands: PixelBands) -> _Outputs:
        predicted = None if batch.training else bands.all_gather(values.max(1).indices.int(), 1)
        if "mask" not in batch.targets:
            return _Outputs(None, None, predicted)
        true = bands.own(batch.targets["mask"], 1).flatten(1).long()
        cross_entropy = bands.all_reduce(self._cross_entropy(values, true, batch.training))
        overlaps = bands.all_reduce(_overlaps(values, true)) if batch.training and self._dice_weight else None
        return _Outputs(cross_entropy, overlaps, predicted)

    def loss(self, outputs: _Outputs, batch: Batch) -> Tensor | dict[str, Tensor]:
        assert outputs.cross_entropy is not None
        if outputs.overlaps is None:
            return outputs.cross_entropy
        numerators, denominators = self._grid.sum(outputs.overlaps) + _DICE_SMOOTHING
        dice = 1 - (numerators / denominators).mean()
        # The step divides by the sum of the weights, which leaves the batch's one value.
        return {"cross_entropy": outputs.cross_entropy, "dice": self._dice_weight * dice * self.weight(batch)}

    def _cross_entropy(self, logits: Tensor, true: Tensor, training: bool) -> Tensor:
        class_weights = None
        if training and self._class_weights is not None:
            class_weights = self._class_weights.to(logits.dtype)
        losses = F.cross_entropy(
            logits.flatten(2),
            true,
            class_weights,
            ignore_index=IGNORED,
            reduction="none",
            label_smoothing=self._smoothing if training else 0.0,
        )
        return losses.sum(1)

    def weight(self, batch: Batch) -> Tensor:
        mask = batch.targets["mask"].flatten(1)
        if self._class_weights is None or not batch.training:
            return (mask != IGNORED).sum(1)
        return torch.where(mask != IGNORED, self._class_weights[mask.long()], 0).sum(1)

    def measure(self, outputs: _Outputs, batch: Batch) -> dict[str, Tensor]:
        """Returns counts of pixels, [samples, classes]. They add up, so the scores are those of all pixels together."""
        assert outputs.predicted is not None
        true = batch.targets["mask"].flatten(1).long()
        predicted = outputs.predicted.flatten(1).long()

        def count_by_class(classes: Tensor, is_counted: Tensor) -> Tensor:
            return true.new_zeros(len(true), len(self.names)).scatter_add_(1, classes, is_counted.long())

        is_labelled = true != IGNORED
        return {
            "intersection": count_by_class(predicted, predicted == true),
            "predicted": count_by_class(predicted, is_labelled),
            "true": count_by_class(true.clamp(min=0), is_labelled),
        }

    def scores(self, rows: Rows) -> dict[str, float]:
        table = self.by_class(rows)
        if not table:
            return {}
        return {
            "miou": float(np.mean([line["iou"] for line in table])),
            "dice": float(np.mean([line["dice"] for line in table])),
            "pixel_accuracy": 100 * float(rows["intersection"].sum() / rows["true"].sum()),
        }

    def by_class(self, rows: Rows) -> list[dict[str, Any]]:
        """Scores images' pixels all together. Volumes are scored one by one, and without their background."""
        pixels = rows["true"].sum(0).tolist()
        if not self.takes_volumes:
            rows = {name: counts.sum(0, keepdims=True) for name, counts in rows.items()}
        iou, dice = (scores.mean(0).tolist() for scores in _iou_and_dice(rows))
        return [
            {"name": self.names[index], "iou": iou[index], "dice": dice[index], "pixels": pixels[index]}
            for index in (self._foreground if self.takes_volumes else range(len(self.names)))
            if iou[index] is not None
        ]

    def by_sample(self, rows: Rows) -> list[dict[str, Any]]:
        """Returns each volume's Dice by class."""
        cases = _iou_and_dice(rows)[1].tolist() if self.takes_volumes else []
        return [{"dice": {self.names[index]: dice[index] for index in self._foreground}} for dice in cases]

    def predict(self, outputs: _Outputs, batch: Batch) -> list[dict[str, Any]]:
        assert outputs.predicted is not None
        return [{"mask": mask} for mask in outputs.predicted.to(torch.int16).cpu().numpy()]

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        colours = np.concatenate([self._colours, [_IGNORED_COLOUR]]).astype(np.uint8)  # IGNORED is -1
        shown = {
            "image": [example.image for example in examples],
            "true": [colours[example.targets["mask"]] for example in examples],
            "predicted": [colours[example.prediction["mask"]] for example in examples],
        }
        scored = {line["name"]: line["iou"] for line in self.by_class(rows)}
        legend = dict(zip(self.names, self._colours, strict=True))
        return {"predictions": figures.compared(shown), "iou_by_class": figures.bars(scored, "IoU", legend)}


def _overlaps(logits: Tensor, true: Tensor) -> Tensor:
    """Returns Dice's numerators and denominators, [samples, 2, classes]. `true` is [samples, pixels]."""
    is_labelled = (true != IGNORED).to(logits.dtype)
    true = true.clamp(min=0)
    probabilities = logits.flatten(2).softmax(1)
    of_true_class = probabilities.gather(1, true[:, None])[:, 0] * is_labelled
    blank = logits.new_zeros(logits.shape[:2])
    numerators = 2 * blank.scatter_add(1, true, of_true_class)
    denominators = (probabilities @ is_labelled[..., None])[..., 0] + blank.scatter_add(1, true, is_labelled)
    return torch.stack([numerators, denominators], dim=1)


def _iou_and_dice(rows: Rows) -> tuple[np.ma.MaskedArray, np.ma.MaskedArray]:
    """Returns both in percent, [rows, classes]. They are masked where a class is neither true nor predicted."""
    both = np.ma.masked_equal(rows["predicted"] + rows["true"], 0)
    return 100 * rows["intersection"] / (both - rows["intersection"]), 200 * rows["intersection"] / both


def _balanced_by_pixels(pixel_counts: np.ndarray) -> np.ndarray:
    """Returns the `balanced` weight of each class, from counts [samples, classes]."""
    return inverse_frequencies(pixel_counts.sum(0))

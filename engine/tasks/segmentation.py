"""A class for each pixel."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import InputError
from ...models.decoders import Segmenter
from ..config import Config
from ..data import IGNORED, Batch, Targets
from . import figures
from .class_weights import class_weights, inverse_shares
from .classification import CLASSIFICATION_KEYS
from .dense import whole_patches
from .recipe import TaskRecipe
from .task import Example, Rows, Setup, Task, chosen

_USUAL_LAYERS = 4
_USUAL_DETAIL = 4


class _Outputs(NamedTuple):
    logits: Tensor  # of this rank's band
    predicted: Tensor | None  # [samples, height, width], except in training


class Segmentation(Task):
    labels = "mask"
    best = "val_miou"
    score_names = ("miou", "dice", "pixel_accuracy")
    predicts_images = True
    plans_whole_model = True
    unused_keys = CLASSIFICATION_KEYS

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        """Returns a recipe with a small batch, since each image gives thousands of labels."""
        return TaskRecipe(largest_batch_size=16, uses_drop_path=True, shrinks_new_head=True)

    def build(self, setup: Setup) -> nn.Module:
        assert setup.masks is not None
        backbone = setup.backbone(num_classes=0)
        spec = whole_patches(backbone, "segmentation")
        evenly = {-(-spec.depth * number // _USUAL_LAYERS) - 1 for number in range(1, _USUAL_LAYERS + 1)}
        layers = chosen(setup, "layers", evenly)
        if not all(-spec.depth <= layer < spec.depth for layer in layers):
            raise InputError(f"task.layers is {layers}, and the model's blocks are 0 to {spec.depth - 1}")
        self._layers = sorted({layer % spec.depth for layer in layers})
        self._detail = min(chosen(setup, "detail", _USUAL_DETAIL), spec.patch_size)
        self._names, self._colours = setup.names, setup.masks.shown_colours()
        self._smoothing = setup.config.train.label_smoothing
        self._weights = class_weights(setup, lambda pixels: inverse_shares(pixels.sum(0)))
        self._model = Segmenter(backbone, len(setup.names), self._layers, self._detail)
        return self._model

    def state(self) -> dict[str, Any]:
        return {"layers": self._layers, "detail": self._detail}

    def targets(self, label: Tensor) -> Targets:
        return {"mask": label}

    def forward(self, model: nn.Module, batch: Batch) -> _Outputs:
        logits = model(batch.inputs)
        return _Outputs(logits, None if batch.training else self._model.joined(logits.argmax(1).int()))

    def loss(self, outputs: _Outputs, batch: Batch) -> Tensor:
        weights = self._weights.to(outputs.logits.dtype) if batch.training and self._weights is not None else None
        losses = F.cross_entropy(
            outputs.logits.flatten(2),
            batch.targets["mask"][:, self._model.band].flatten(1).long(),
            weights,
            ignore_index=IGNORED,
            reduction="none",
            label_smoothing=self._smoothing if batch.training else 0.0,
        )
        return self._model.total(losses.sum(1))

    def weight(self, batch: Batch) -> Tensor:
        mask = batch.targets["mask"]
        if self._weights is None or not batch.training:
            return (mask != IGNORED).sum((1, 2))
        return torch.where(mask != IGNORED, self._weights[mask.long()], 0).sum((1, 2))

    def measure(self, outputs: _Outputs, batch: Batch) -> dict[str, Tensor]:
        """Pixels by class. They add up over samples, so the scores are those of all pixels together."""
        assert outputs.predicted is not None
        true, predicted = batch.targets["mask"].flatten(1).long(), outputs.predicted.flatten(1).long()

        def pixels(classes: Tensor, counted: Tensor) -> Tensor:
            return true.new_zeros(len(true), len(self._names)).scatter_add_(1, classes, counted.long())

        labelled = true != IGNORED
        return {
            "both": pixels(predicted, predicted == true),
            "predicted": pixels(predicted, labelled),
            "true": pixels(true.clamp(min=0), labelled),
        }

    def scores(self, rows: Rows) -> dict[str, float]:
        if not (table := self.by_class(rows)):
            return {}
        miou, dice = (float(np.mean([line[name] for line in table])) for name in ("iou", "dice"))
        return {"miou": miou, "dice": dice, "pixel_accuracy": 100 * float(rows["both"].sum() / rows["true"].sum())}

    def by_class(self, rows: Rows) -> list[dict[str, Any]]:
        totals = (rows[name].sum(0).tolist() for name in ("both", "predicted", "true"))
        return [
            {
                "name": name,
                "iou": 100 * both / (predicted + true - both),
                "dice": 200 * both / (predicted + true),
                "pixels": true,
            }
            for name, both, predicted, true in zip(self._names, *totals, strict=True)
            if predicted or true
        ]

    def predict(self, outputs: _Outputs, batch: Batch) -> list[dict[str, Any]]:
        assert outputs.predicted is not None
        return [{"mask": mask} for mask in outputs.predicted.to(torch.int16).cpu().numpy()]

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        colours = np.concatenate([self._colours, [figures.IGNORED_COLOUR]]).astype(np.uint8)
        shown = {
            "image": [example.image for example in examples],
            "true": [colours[example.targets["mask"]] for example in examples],
            "predicted": [colours[example.prediction["mask"]] for example in examples],
        }
        scored = {line["name"]: line["iou"] for line in self.by_class(rows)}
        legend = dict(zip(self._names, self._colours, strict=True))
        return {"predictions": figures.compared(shown), "iou_by_class": figures.bars(scored, "IoU", legend)}

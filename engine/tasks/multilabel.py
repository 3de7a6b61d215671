"""Any number of tags for each image."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.layers import at_least_fp32
from ..config import Config, Fraction, Section
from ..data import Batch
from . import figures
from .class_weights import ClassWeights, class_weight_tensor
from .classification import CLASSIFICATION_KEYS
from .recipe import TaskRecipe
from .task import Example, Rows, Setup, Task

_TABLE_COLUMNS = {"map": "ap", "auc": "auc", "precision": "precision", "recall": "recall", "f1": "f1"}  # by score


class Keys(Section):
    class_weights: ClassWeights = None
    threshold: Fraction = 0.5  # the probability from which a tag is predicted


class Multilabel(Task):
    """Binary cross-entropy on each tag. One that is NaN is unknown, and adds nothing to the loss or the scores."""

    labels = "tags"
    best = "val_map"
    score_names = ("map", "auc", "precision", "recall", "f1")
    mixes = True
    predicts_images = False
    unused_keys = CLASSIFICATION_KEYS
    keys_free_on_resume = ("task.threshold",)

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        """Returns a recipe without augmentation, since a crop can cut off a tagged thing."""
        return TaskRecipe(uses_drop_path=True, shrinks_new_head=True)

    def build(self, setup: Setup) -> nn.Module:
        keys = setup.task_keys(Keys)
        self._names = setup.names
        self._smoothing = setup.config.train.label_smoothing
        self._threshold = keys.threshold
        self._pos_weight = class_weight_tensor(keys.class_weights, setup, _negatives_per_positive)
        return setup.backbone(num_classes=len(setup.names))

    def state(self) -> dict[str, Any]:
        return {"threshold": self._threshold}

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        logits = at_least_fp32(outputs)
        targets, known = _known_tags(batch.targets["label"].to(logits.dtype))
        if "own_weight" in batch.targets:
            partner_targets, partner_known = _known_tags(batch.targets["partner_label"].to(logits.dtype))
            own_weight = batch.targets["own_weight"].to(logits.dtype)[:, None]
            # The loss is linear in its target, so this mixes the known tags' losses of both images.
            known = torch.lerp(partner_known, known, own_weight)
            targets = torch.lerp(partner_targets, targets, own_weight) / known.clamp(min=1e-12)
        pos_weight = None
        if batch.training:
            targets = targets * (1 - self._smoothing) + self._smoothing / 2
            if self._pos_weight is not None:
                pos_weight = self._pos_weight.to(logits.dtype)
        losses = F.binary_cross_entropy_with_logits(logits, targets, pos_weight=pos_weight, reduction="none")
        return (losses * known).mean(1)

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits = at_least_fp32(outputs)
        return {
            "tags": batch.targets["label"] >= 0.5,
            "known": ~batch.targets["label"].isnan(),
            "logits": logits,
            "predicted": logits.sigmoid() >= self._threshold,
        }

    def scores(self, rows: Rows) -> dict[str, float]:
        """Returns each score's mean over the tags for which it is defined."""
        table = self.by_class(rows)
        scores = {}
        for name, column in _TABLE_COLUMNS.items():
            values = [line[column] for line in table if line[column] is not None]
            if values:
                scores[name] = float(np.mean(values))
        return scores

    def by_class(self, rows: Rows) -> list[dict[str, Any]]:
        table = []
        columns = (rows["known"].T, rows["tags"].T, np.nan_to_num(rows["logits"]).T, rows["predicted"].T)
        for name, known, *of_all in zip(self._names, *columns, strict=True):
            true, logits, predicted = (column[known] for column in of_all)
            if not true.any() and not predicted.any():
                continue
            hits = np.count_nonzero(true & predicted)
            fractions = {
                **_ranking_scores(true, logits),
                "precision": hits / max(1, predicted.sum()),
                "recall": hits / max(1, true.sum()),
                "f1": 2 * hits / (predicted.sum() + true.sum()),
            }
            percent = {score: None if value is None else 100 * float(value) for score, value in fractions.items()}
            table.append({"name": name, **percent, "samples": int(true.sum())})
        return table

    def predict(self, outputs: Tensor, batch: Batch) -> list[dict[str, Any]]:
        predictions = []
        for row in at_least_fp32(outputs).sigmoid().tolist():
            probabilities = dict(zip(self._names, row, strict=True))
            tags = [name for name, probability in probabilities.items() if probability >= self._threshold]
            tags.sort(key=probabilities.__getitem__, reverse=True)
            predictions.append({"tags": tags, "probabilities": probabilities})
        return predictions

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        cells = []
        for example in examples:
            true = [name for name, flag in zip(self._names, example.targets["label"], strict=True) if flag >= 0.5]
            unknown = [name for name, flag in zip(self._names, example.targets["label"], strict=True) if np.isnan(flag)]
            predicted = [tag for tag in example.prediction["tags"] if tag not in unknown]
            lines = [(f"not {tag}", figures.WRONG) for tag in predicted if tag not in true]
            lines += [(f"missed {tag}", figures.WRONG) for tag in true if tag not in predicted]
            lines += [(tag, figures.RIGHT) for tag in predicted if tag in true]
            cells.append((example.image, lines or [("no tags", figures.RIGHT)]))
        scored = {line["name"]: line["ap"] for line in self.by_class(rows) if line["ap"] is not None}
        return {"predictions": figures.captioned(cells), "ap_by_tag": figures.bars(scored, "average precision")}


def _known_tags(tags: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the tags with 0 for those that are unknown, and a 1 for each that is known."""
    return tags.nan_to_num(), (~tags.isnan()).to(tags.dtype)


def _ranking_scores(true: np.ndarray, logits: np.ndarray) -> dict[str, float | None]:
    """Returns scikit-learn's average precision and AUC from one curve, since each of its calls is slow."""
    from sklearn.metrics import roc_curve  # slow to import, and only rank 0 needs it

    if true.all() or not true.any():
        return {"ap": 1.0 if true.any() else None, "auc": None}
    false_rates, true_rates, _ = roc_curve(true, logits, drop_intermediate=False)
    hits = true_rates[1:] * true.sum()
    precisions = hits / (hits + false_rates[1:] * (~true).sum())
    return {"ap": np.diff(true_rates) @ precisions, "auc": np.trapezoid(true_rates, false_rates)}


def _negatives_per_positive(tags: np.ndarray) -> np.ndarray:
    """Returns the `balanced` weight of each tag, from flags [samples, tags]. A tag that never varies gets 1."""
    positives = np.nansum(tags, 0, dtype=np.float64)
    negatives = np.count_nonzero(~np.isnan(tags), axis=0) - positives
    return np.where((positives > 0) & (negatives > 0), negatives / np.maximum(positives, 1e-9), 1.0)

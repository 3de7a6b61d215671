"""One class for each image."""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import ValidationInfo, model_validator
from timm.loss import BinaryCrossEntropy
from torch import Tensor, nn

from ...models.layers import at_least_fp32
from ..config import Config, Section
from ..data import Batch
from . import figures
from .class_weights import ClassWeights, class_weight_tensor, inverse_frequencies
from .recipe import TaskRecipe
from .task import Example, Rows, Setup, Task

# AUC needs every sample's probability of every class on rank 0, and sorts them class by class.
_MAX_CLASSES_FOR_AUC = 256
# The `unused_keys` of a task with another loss.
CLASSIFICATION_KEYS = dict.fromkeys(("train.loss", "train.bce_threshold"), "it is for classification")
# Those of a task with a value for each pixel.
WHOLE_IMAGE_KEYS = dict.fromkeys(("model.patch_drop_rate", "train.image_sizes"), "it is for tasks on whole images")


class Keys(Section):
    class_weights: ClassWeights = None

    @model_validator(mode="after")
    def _balance_once(self, info: ValidationInfo) -> "Keys":
        section = info.context
        if self.class_weights == "balanced" and section is not None and section.balanced_sampling:
            raise ValueError("task.balanced_sampling and balanced task.class_weights would correct twice: choose one")
        return self


class Classification(Task):
    """Cross-entropy, or timm's binary cross-entropy, on smoothed and mixed labels."""

    best = "val_top1"
    score_names = ("top1", "top5", "balanced_accuracy", "precision", "recall", "f1", "auc")
    mixes = True
    top = 3  # how many classes a prediction names
    predicts_images = False

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        """Returns smoothing and a mild crop. There is no flip, which would change a label that names a side."""
        values: dict[str, Any] = {}
        if config.train.loss == "ce":
            values["train.label_smoothing"] = 0.1
        if not config.is_set("augment.crop"):
            values |= {"augment.crop": "resized", "augment.scale": [0.7, 1.0]}
        return TaskRecipe(values, uses_drop_path=True, shrinks_new_head=True)

    def build(self, setup: Setup) -> nn.Module:
        model = setup.backbone()
        self.set_up_classes(setup, model.num_classes)
        return model

    def set_up_classes(self, setup: Setup, num_outputs: int) -> None:
        """Names and weights the model's outputs. Those beyond the data's classes are named by their index."""
        section = setup.config.task
        keys = setup.task_keys(Keys)

        def balance(labels: np.ndarray) -> np.ndarray:
            return inverse_frequencies(np.bincount(labels, minlength=len(setup.names)))

        self.names = setup.names + [str(index) for index in range(len(setup.names), num_outputs)]
        self._train_config = setup.config.train
        self._class_weights = class_weight_tensor(keys.class_weights, setup, balance, num_outputs)
        self._scores_auc = num_outputs <= _MAX_CLASSES_FOR_AUC or (section.best or "").endswith("_auc")
        if keys.class_weights is not None or section.balanced_sampling:
            self.best = "val_balanced_accuracy"

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        logits = at_least_fp32(outputs)
        if not batch.training:
            return F.cross_entropy(logits, batch.targets["label"], reduction="none")
        targets = self._soft_targets(batch, logits)
        if self._train_config.loss == "ce":
            class_weights = None if self._class_weights is None else self._class_weights.to(logits.dtype)
            return F.cross_entropy(logits, targets, class_weights, reduction="none")
        criterion = BinaryCrossEntropy(0.0, self._train_config.bce_threshold, reduction="none")
        losses: Tensor = criterion(logits, targets).mean(1)
        sample_weights = self.weight(batch)
        return losses if sample_weights is None else losses * sample_weights.to(losses.dtype)

    def weight(self, batch: Batch) -> Tensor | None:
        if self._class_weights is None or not batch.training:
            return None
        weights = self._class_weights[batch.targets["label"]]
        if "own_weight" in batch.targets:
            partner_weights = self._class_weights[batch.targets["partner_label"]]
            weights = torch.lerp(partner_weights, weights, batch.targets["own_weight"])
        return weights

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits = at_least_fp32(outputs)
        labels = batch.targets["label"]
        top5 = logits.topk(min(5, logits.shape[1])).indices
        rows = {"label": labels, "predicted": logits.argmax(1), "in_top5": (top5 == labels[:, None]).any(1)}
        if self._scores_auc:
            rows["probabilities"] = logits.double().softmax(1)  # in fp32, confident answers would tie at 1
        return rows

    def scores(self, rows: Rows) -> dict[str, float]:
        from sklearn import metrics  # slow to import, and only rank 0 needs it

        labels = rows["label"]
        predicted = rows["predicted"]
        present = np.unique(labels)
        with warnings.catch_warnings(action="ignore"):  # that many classes with few samples each look like regression
            precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, predicted, average="macro")
            balanced = metrics.recall_score(labels, predicted, labels=present, average="macro")
        fractions = {"balanced_accuracy": balanced, "precision": precision, "recall": recall, "f1": f1}
        if "probabilities" in rows and len(present) > 1 and np.isfinite(rows["probabilities"]).all():
            per_class = [metrics.roc_auc_score(labels == index, rows["probabilities"][:, index]) for index in present]
            fractions["auc"] = np.mean(per_class)
        return {
            "top1": 100 * int((labels == predicted).sum()) / len(labels),
            "top5": 100 * int(rows["in_top5"].sum()) / len(labels),
            **{name: 100 * float(fraction) for name, fraction in fractions.items()},
        }

    def by_class(self, rows: Rows) -> list[dict[str, Any]]:
        from sklearn import metrics

        present = np.unique(rows["label"])
        with warnings.catch_warnings(action="ignore"):
            table = metrics.precision_recall_fscore_support(rows["label"], rows["predicted"], labels=present)
        return [
            {
                "name": self.names[index],
                "top1": 100 * recall,
                "precision": 100 * precision,
                "f1": 100 * f1,
                "samples": int(count),
            }
            for index, precision, recall, f1, count in zip(present, *(column.tolist() for column in table), strict=True)
        ]

    def predict(self, outputs: Tensor, batch: Batch) -> list[dict[str, Any]]:
        return top_classes(at_least_fp32(outputs), self.names, self.top)

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        cells = []
        for example in examples:
            predicted = example.prediction["label"]
            true = self.names[example.targets["label"]]
            if predicted == true:
                lines = [(predicted, figures.RIGHT)]
            else:
                lines = [(predicted, figures.WRONG), (f"is {true}", figures.PLAIN)]
            cells.append((example.image, lines))
        return {
            "predictions": figures.captioned(cells),
            "confusion_matrix": figures.confusion_matrix(rows["label"], rows["predicted"], self.names),
        }

    def _soft_targets(self, batch: Batch, logits: Tensor) -> Tensor:
        """Returns the labels as distributions [samples, classes], after mixup and smoothing."""
        smoothing = self._train_config.label_smoothing
        floor = smoothing / logits.shape[1]
        labels = batch.targets["label"][:, None]
        targets = torch.full_like(logits, floor)
        if "own_weight" not in batch.targets:
            return targets.scatter_(1, labels, 1 - smoothing + floor)
        own_weight = batch.targets["own_weight"].to(logits.dtype)[:, None]
        targets.scatter_add_(1, labels, (1 - smoothing) * own_weight)
        targets.scatter_add_(1, batch.targets["partner_label"][:, None], (1 - smoothing) * (1 - own_weight))
        return targets


def top_classes(logits: Tensor, names: list[str], count: int) -> list[dict[str, Any]]:
    """Returns each sample's likeliest class, with the `count` likeliest as `top`."""
    distribution = logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
    best = distribution.topk(min(count, len(names)))
    predictions = []
    for classes, probabilities in zip(best.indices.tolist(), best.values.tolist(), strict=True):
        top = [{"label": names[c], "probability": p} for c, p in zip(classes, probabilities, strict=True)]
        predictions.append({**top[0], "top": top})
    return predictions

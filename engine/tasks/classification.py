"""One class for each image."""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.loss import BinaryCrossEntropy
from torch import Tensor, nn

from ..config import Config
from ..data import Batch
from . import figures
from .class_weights import class_weights, inverse_shares
from .recipe import TaskRecipe
from .task import Example, Rows, Setup, Task, precise

# AUC needs every sample's probability of every class on rank 0, and sorts them class by class.
_MOST_CLASSES_FOR_AUC = 256
# The `unused_keys` of a task with another loss.
CLASSIFICATION_KEYS = dict.fromkeys(("train.loss", "train.bce_threshold"), "it is for classification")


class Classification(Task):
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
        self.describe_classes(setup, model.num_classes)
        return model

    def describe_classes(self, setup: Setup, outputs: int) -> None:
        settings, self._train = setup.config.task, setup.config.train
        self.names = setup.names + [str(index) for index in range(len(setup.names), outputs)]
        self._weights = class_weights(
            setup, lambda labels: inverse_shares(np.bincount(labels, minlength=len(setup.names))), outputs
        )
        self._wants_auc = outputs <= _MOST_CLASSES_FOR_AUC or (settings.best or "").endswith("_auc")
        if settings.class_weights is not None or settings.balanced_sampling:
            self.best = "val_balanced_accuracy"

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        logits = precise(outputs)
        if not batch.training:
            return F.cross_entropy(logits, batch.targets["label"], reduction="none")
        wanted = self._soft_targets(batch, logits)
        if self._train.loss == "ce":
            weights = None if self._weights is None else self._weights.to(logits.dtype)
            return F.cross_entropy(logits, wanted, weights, reduction="none")
        losses = BinaryCrossEntropy(0.0, self._train.bce_threshold, reduction="none")(logits, wanted).mean(1)
        return losses if (weight := self.weight(batch)) is None else losses * weight.to(losses.dtype)

    def weight(self, batch: Batch) -> Tensor | None:
        if self._weights is None or not batch.training:
            return None
        weights = self._weights[batch.targets["label"]]
        if "own_weight" in batch.targets:
            weights = torch.lerp(self._weights[batch.targets["partner_label"]], weights, batch.targets["own_weight"])
        return weights

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits, labels = precise(outputs), batch.targets["label"]
        top5 = logits.topk(min(5, logits.shape[1])).indices
        rows = {"label": labels, "predicted": logits.argmax(1), "in_top5": (top5 == labels[:, None]).any(1)}
        if self._wants_auc:
            rows["probabilities"] = logits.double().softmax(1)  # in fp32, confident answers would tie at 1
        return rows

    def scores(self, rows: Rows) -> dict[str, float]:
        from sklearn import metrics  # slow to import, and only rank 0 needs it

        labels, predicted, present = rows["label"], rows["predicted"], np.unique(rows["label"])
        with warnings.catch_warnings(action="ignore"):  # that many classes with few samples each look like regression
            precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, predicted, average="macro")
            balanced = metrics.recall_score(labels, predicted, labels=present, average="macro")
        scores = {"top1": 100 * int((labels == predicted).sum()) / len(labels)}
        scores["top5"] = 100 * int(rows["in_top5"].sum()) / len(labels)
        shares = {"balanced_accuracy": balanced, "precision": precision, "recall": recall, "f1": f1}
        if "probabilities" in rows and len(present) > 1 and np.isfinite(rows["probabilities"]).all():
            shares["auc"] = np.mean([metrics.roc_auc_score(labels == c, rows["probabilities"][:, c]) for c in present])
        return scores | {name: 100 * float(share) for name, share in shares.items()}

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
        logits = precise(outputs)
        best = (logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)).topk(min(self.top, len(self.names)))
        predictions = []
        for classes, probabilities in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            top = [{"label": self.names[c], "probability": p} for c, p in zip(classes, probabilities, strict=True)]
            predictions.append({**top[0], "top": top})
        return predictions

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        cells = []
        for example in examples:
            predicted, true = example.prediction["label"], self.names[example.targets["label"]]
            lines = (
                [(predicted, figures.RIGHT)]
                if predicted == true
                else [(predicted, figures.WRONG), (f"is {true}", figures.PLAIN)]
            )
            cells.append((example.image, lines))
        return {
            "predictions": figures.captioned(cells),
            "confusion_matrix": figures.confusion_matrix(rows["label"], rows["predicted"], self.names),
        }

    def _soft_targets(self, batch: Batch, like: Tensor) -> Tensor:
        smoothing, targets = self._train.label_smoothing, batch.targets
        wanted = torch.full_like(like, smoothing / like.shape[1])
        if "own_weight" not in targets:
            return wanted.scatter_(1, targets["label"][:, None], 1 - smoothing + smoothing / like.shape[1])
        own = targets["own_weight"].to(like.dtype)
        for labels, share in ((targets["label"], own), (targets["partner_label"], 1 - own)):
            wanted.scatter_add_(1, labels[:, None], (1 - smoothing) * share[:, None])
        return wanted

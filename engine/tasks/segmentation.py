"""A class for each pixel."""

import math
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ...models import InputError
from ...models.decoders import DPT_LEVELS, Segmenter
from ..config import Config, NonNegativeFloat, OneOrMany, PositiveInt, Section
from ..data import IGNORED, Batch, Targets
from . import figures
from .class_weights import ClassWeights, class_weight_tensor, inverse_frequencies
from .classification import CLASSIFICATION_KEYS, WHOLE_IMAGE_KEYS
from .recipe import TaskRecipe
from .task import Example, Rows, Setup, Task, require_whole_patches

_DEFAULT_LAYER_COUNT = 4
_DICE_SMOOTHING = 1e-5  # as in MONAI
_WIDEST_DEFAULT_DPT = 256
_IGNORED_COLOUR = (255, 255, 255)


class Keys(Section):
    class_weights: ClassWeights = None
    # The blocks that the head reads. By default, they are evenly spaced.
    layers: Annotated[list[int], OneOrMany] = Field(default_factory=list)
    detail: PositiveInt = 4  # the cells that a token predicts along each side of its patch
    decoder: Literal["linear", "dpt"] = "linear"
    dpt_width: Annotated[PositiveInt, Field(ge=2)] | None = None
    dice_weight: NonNegativeFloat = 0.0


class _Outputs(NamedTuple):
    """Sums over each sample's pixels. Dice needs the whole batch's outputs at once, and logits would be too many."""

    cross_entropy: Tensor | None  # [samples]; None without masks
    overlaps: Tensor | None  # [samples, 2, classes]: Dice's numerators and denominators
    predicted: Tensor | None  # [samples, height, width]; None in training


class Segmentation(Task):
    """Cross-entropy, and optionally Dice, over the labelled pixels, with a decoder on several blocks' outputs."""

    labels = "mask"
    best = "val_miou"
    score_names = ("miou", "dice", "pixel_accuracy")
    predicts_images = True
    plans_whole_model = True
    unused_keys = CLASSIFICATION_KEYS | WHOLE_IMAGE_KEYS

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        """Returns a recipe with a small batch and a fast decoder, since each image gives thousands of labels."""
        values: dict[str, Any] = {}
        is_cheap = config.train.freeze_backbone or config.model.overrides.get("lora")
        if config.model.weights is not None and not is_cheap:
            # The body's gradient grows with the new decoder. Clipping would scale the decoder's down with it, and Adam,
            # which remembers the first steps, would then hardly move the decoder.
            values["train.clip_grad_norm"] = None
        if config.task.given_keys.get("decoder") == "dpt":  # with the linear head's recipe it learns nothing
            return TaskRecipe(values, largest_batch_size=16, uses_drop_path=True)
        return TaskRecipe(values, head_lr_factor=8, largest_batch_size=16, uses_drop_path=True, shrinks_new_head=True)

    def build(self, setup: Setup) -> nn.Module:
        assert setup.masks is not None
        keys = setup.task_keys(Keys)
        backbone = setup.backbone(num_classes=0)
        architecture = backbone.architecture
        require_whole_patches(architecture, "segmentation")
        self._layers = _block_indices(keys.layers, architecture.depth)
        self._dpt_width = None
        if keys.decoder == "dpt":
            if len(self._layers) != DPT_LEVELS:
                raise InputError(
                    f"task.decoder dpt reads {DPT_LEVELS} different blocks, and task.layers is {self._layers}"
                )
            self._dpt_width = keys.dpt_width or min(_WIDEST_DEFAULT_DPT, 16 * math.ceil(architecture.embed_dim / 96))
        unread = "detail" if keys.decoder == "dpt" else "dpt_width"
        if unread in setup.config.task.given_keys:
            raise InputError(f"task.{unread} would have no effect with task.decoder {keys.decoder}. Leave it out.")
        self._dice_weight = keys.dice_weight
        self._grid = setup.grid
        self._detail = min(keys.detail, architecture.patch_size)
        self._names = setup.names
        self._colours = setup.masks.shown_colours()
        self._smoothing = setup.config.train.label_smoothing
        self._class_weights = class_weight_tensor(keys.class_weights, setup, _balanced_by_pixels)
        self._model = Segmenter(backbone, len(setup.names), self._layers, self._detail, self._dpt_width)
        return self._model

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"layers": self._layers, "detail": self._detail}
        return state if self._dpt_width is None else state | {"decoder": "dpt", "dpt_width": self._dpt_width}

    def targets(self, label: Tensor) -> Targets:
        return {"mask": label}

    def forward(self, model: nn.Module, batch: Batch) -> _Outputs:
        logits = model(batch.inputs)
        cross_entropy = self._cross_entropy(logits, batch) if "mask" in batch.targets else None
        if batch.training:
            return _Outputs(cross_entropy, self._overlaps(logits, batch) if self._dice_weight else None, None)
        return _Outputs(cross_entropy, None, self._model.all_gather_bands(logits.argmax(1).int()))

    def loss(self, outputs: _Outputs, batch: Batch) -> Tensor | dict[str, Tensor]:
        assert outputs.cross_entropy is not None
        if outputs.overlaps is None:
            return outputs.cross_entropy
        numerators, denominators = self._grid.sum(outputs.overlaps) + _DICE_SMOOTHING
        dice = 1 - (numerators / denominators).mean()
        # The step divides by the sum of the weights, which leaves the batch's one value.
        return {"cross_entropy": outputs.cross_entropy, "dice": self._dice_weight * dice * self.weight(batch)}

    def _cross_entropy(self, logits: Tensor, batch: Batch) -> Tensor:
        class_weights = None
        if batch.training and self._class_weights is not None:
            class_weights = self._class_weights.to(logits.dtype)
        losses = F.cross_entropy(
            logits.flatten(2),
            self._own_pixels(batch),
            class_weights,
            ignore_index=IGNORED,
            reduction="none",
            label_smoothing=self._smoothing if batch.training else 0.0,
        )
        return self._model.all_reduce_bands(losses.sum(1))

    def _overlaps(self, logits: Tensor, batch: Batch) -> Tensor:
        true = self._own_pixels(batch)
        is_labelled = (true != IGNORED).to(logits.dtype)
        true = true.clamp(min=0)
        probabilities = logits.flatten(2).softmax(1)
        of_true_class = probabilities.gather(1, true[:, None])[:, 0] * is_labelled
        blank = logits.new_zeros(logits.shape[:2])
        numerators = 2 * blank.scatter_add(1, true, of_true_class)
        denominators = (probabilities @ is_labelled[..., None])[..., 0] + blank.scatter_add(1, true, is_labelled)
        return self._model.all_reduce_bands(torch.stack([numerators, denominators], dim=1))

    def _own_pixels(self, batch: Batch) -> Tensor:
        """Returns the classes of this rank's band, [samples, pixels]."""
        return batch.targets["mask"][:, self._model.band].flatten(1).long()

    def weight(self, batch: Batch) -> Tensor:
        mask = batch.targets["mask"]
        if self._class_weights is None or not batch.training:
            return (mask != IGNORED).sum((1, 2))
        return torch.where(mask != IGNORED, self._class_weights[mask.long()], 0).sum((1, 2))

    def measure(self, outputs: _Outputs, batch: Batch) -> dict[str, Tensor]:
        """Returns counts of pixels, [samples, classes]. They add up, so the scores are those of all pixels together."""
        assert outputs.predicted is not None
        true = batch.targets["mask"].flatten(1).long()
        predicted = outputs.predicted.flatten(1).long()

        def count_by_class(classes: Tensor, is_counted: Tensor) -> Tensor:
            return true.new_zeros(len(true), len(self._names)).scatter_add_(1, classes, is_counted.long())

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
        totals = (rows[name].sum(0).tolist() for name in ("intersection", "predicted", "true"))
        return [
            {
                "name": name,
                "iou": 100 * intersection / (predicted + true - intersection),
                "dice": 200 * intersection / (predicted + true),
                "pixels": true,
            }
            for name, intersection, predicted, true in zip(self._names, *totals, strict=True)
            if predicted or true
        ]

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
        legend = dict(zip(self._names, self._colours, strict=True))
        return {"predictions": figures.compared(shown), "iou_by_class": figures.bars(scored, "IoU", legend)}


def _block_indices(layers: list[int], depth: int) -> list[int]:
    """Returns `task.layers` in order and counted from 0, or else evenly spaced blocks up to the last."""
    if not layers:
        parts = range(1, _DEFAULT_LAYER_COUNT + 1)
        layers = [math.ceil(depth * part / _DEFAULT_LAYER_COUNT) - 1 for part in parts]
    if not all(-depth <= layer < depth for layer in layers):
        raise InputError(f"task.layers is {layers}, and the model's blocks are 0 to {depth - 1}")
    return sorted({layer % depth for layer in layers})


def _balanced_by_pixels(pixel_counts: np.ndarray) -> np.ndarray:
    """Returns the `balanced` weight of each class, from counts [samples, classes]."""
    return inverse_frequencies(pixel_counts.sum(0))

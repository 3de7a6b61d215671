"""Distillation without labels: a student learns a frozen teacher's features, and its logits if it has a head."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import InputError, VisionTransformer2D
from ...models.architecture import Architecture
from ...models.decoders import Distiller, ViTFeatures, features_of
from ...models.preprocessing import Preprocessing
from ..config import Config, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Section, Text
from ..data import Batch
from .classification import CLASSIFICATION_KEYS, WHOLE_IMAGE_KEYS, top_classes
from .feature_learning import FeatureLearning
from .optional_classes import KNN_SAMPLES
from .recipe import TaskRecipe
from .task import Example, Rows, Setup, require_whole_patches

# The student's own features, its prediction of the teacher's, and the teacher's if it is there.
Outputs = tuple[ViTFeatures, ViTFeatures, ViTFeatures | None]
_TASKS_WITH_SOFTMAX = (None, "classification", "distill")


class Keys(Section):
    teacher: Text | None = None
    teacher_size: PositiveInt | None = None
    teacher_quantization: Text | None = None
    knn_samples: NonNegativeInt = KNN_SAMPLES
    patch_weight: NonNegativeFloat = 1.0
    logit_weight: NonNegativeFloat = 1.0
    temperature: PositiveFloat = 2.0


class Distill(FeatureLearning):
    """The cosine distances to the teacher's class and patch features, and the divergence from its classes."""

    score_names = ("knn", "effective_rank", "top1", "agreement")
    mixes = True
    predicts_images = None  # classes if the teacher has any, and else the patches as colours
    top = 3  # how many classes a prediction names
    unused_keys = CLASSIFICATION_KEYS | WHOLE_IMAGE_KEYS | {"train.label_smoothing": "distill has no labels to smooth"}

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        """Returns DINO's global crop. The teacher sees the same one, so even a flip cannot make its answer wrong."""
        values: dict[str, Any] = {"augment.hflip": 0.5}
        if not config.is_set("augment.crop"):
            values |= {"augment.crop": "resized", "augment.scale": [0.32, 1.0]}
        return TaskRecipe(values, validations=10)

    def build(self, setup: Setup) -> nn.Module:
        """Returns the student. Outside training no teacher is loaded, and the weights tell what is needed of it."""
        keys = setup.task_keys(Keys)
        self._keys = keys
        self._teacher: VisionTransformer2D | None = None
        self._fingerprint: str | None = setup.saved.get("teacher_fingerprint")
        if setup.trains:
            self._load_teacher(setup)
        elif setup.saved:
            self._teacher_width = setup.saved["teacher_width"]
            self._classes = setup.saved["classes"]
        else:
            raise InputError("these weights are not from distill")
        backbone = setup.backbone(num_classes=len(self._classes))
        require_whole_patches(backbone.architecture, "distill")
        self.set_up_scores(setup, backbone)

        self._rows_of_classes = None  # the head's row for each class of the data
        if setup.names and set(setup.names) <= set(self._classes):
            rows = [self._classes.index(name) for name in setup.names]
            self._rows_of_classes = torch.tensor(rows, device=setup.grid.device)
            self.best = "val_top1"
        elif self.labels == "class":
            self.best = "val_knn"
        self._grid = setup.grid
        self._step_means: list[Tensor] = []  # of each micro-batch: [samples, 2, the teacher's width and a 1 if valid]
        self._model = Distiller(backbone, self._teacher_width, self._teacher)
        return self._model

    def state(self) -> dict[str, Any]:
        of_teacher = {"teacher_width": self._teacher_width, "teacher_fingerprint": self._fingerprint}
        return dict(self._keys) | of_teacher | {"classes": self._classes}

    def head_names(self) -> list[str]:
        return self._classes

    def forward(self, model: nn.Module, batch: Batch) -> Outputs:
        taught = None if self._teacher is None else self._taught(self._teacher, batch.inputs)
        own, predicted = model(batch.inputs)
        return own, predicted, taught

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        _, predicted, taught = outputs
        if taught is None:
            return {}
        keys = self._keys
        if batch.training:
            means = torch.stack([taught.summaries, taught.patches.mean(1)], dim=1)
            self._step_means.append(F.pad(means, (0, 1), value=1) * batch.valid[:, None, None])
        # Within one domain a teacher's features have much in common. A student would first learn just that, by making
        # its own features all alike.
        of_summaries, of_patches = self._model.centre.to(taught.patches.dtype)
        terms = {"summary": 1 - F.cosine_similarity(predicted.summaries, taught.summaries - of_summaries, dim=1)}
        cosines = F.cosine_similarity(predicted.patches, taught.patches - of_patches, dim=2)
        terms["patches"] = keys.patch_weight * (1 - cosines.mean(1))
        if predicted.logits is not None and taught.logits is not None:
            own = (predicted.logits / keys.temperature).log_softmax(1)
            wanted = (taught.logits / keys.temperature).log_softmax(1)
            divergences = F.kl_div(own, wanted, reduction="none", log_target=True).sum(1)
            terms["logits"] = keys.logit_weight * keys.temperature**2 * divergences
        return terms

    def after_step(self, model: nn.Module, step: int) -> None:
        """Takes the batch into the mean of the teacher's features."""
        sums, counts = self._grid.sum(torch.cat(self._step_means)).double().split([self._teacher_width, 1], dim=1)
        self._step_means.clear()
        centre = self._model.centre
        centre.lerp_(torch.where(counts > 0, sums / counts, centre), 1 / step)

    def measure(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        own, _, taught = outputs
        rows = self.measure_features(own, batch)
        if own.logits is not None and taught is not None and taught.logits is not None:
            rows["agreement"] = own.logits.argmax(1) == taught.logits.argmax(1)
        if own.logits is not None and self._rows_of_classes is not None:
            rows["top1"] = own.logits.argmax(1) == self._rows_of_classes[batch.targets["label"]]
        return rows

    def scores(self, rows: Rows) -> dict[str, float]:
        shares = {name: 100 * float(rows[name].mean()) for name in ("top1", "agreement") if name in rows}
        return shares | super().scores(rows)

    def predict(self, outputs: Outputs, batch: Batch) -> list[dict[str, Any]]:
        own = outputs[0]
        return self.predict_patches(own) if own.logits is None else top_classes(own.logits, self._classes, self.top)

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        return {} if self._classes else super().pictures(examples, rows)

    def _load_teacher(self, setup: Setup) -> None:
        keys = self._keys
        if keys.teacher is None:
            raise InputError("distill needs task.teacher: a file, a folder, a run, a Hugging Face id or a timm name")
        student = setup.outline()
        source = setup.describe(keys.teacher)
        own = source.architecture
        if own.num_frames:
            raise InputError(f"task.teacher {keys.teacher} is a video model, and distill works on images")
        if source.preprocessing is None:
            raise InputError(
                f"task.teacher {keys.teacher} does not record the mean and deviation of its pixels. Name a "
                "folder with its config files, or its id on the hub."
            )
        has_logits = bool(own.num_classes and keys.logit_weight) and source.task_name in _TASKS_WITH_SOFTMAX
        if has_logits and own.num_classes == 1:
            raise InputError(
                f"task.teacher {keys.teacher} has one logit. For its features alone, set task.logit_weight=0."
            )
        if setup.grid.device.type != "meta":
            self._note_fingerprint(source.fingerprint(), setup)
        overrides: dict[str, Any] = {"img_size": _teacher_shape(own, student, keys.teacher_size, has_logits)}
        overrides |= {"quantization": keys.teacher_quantization, "recompute": False}
        if not has_logits:
            overrides["num_classes"] = 0
        if student.in_chans not in (1, own.in_chans):
            overrides["in_chans"] = student.in_chans
        self._teacher = setup.backbone(weights=keys.teacher, **overrides).requires_grad_(False).eval()
        self._teacher_width = own.embed_dim
        self._classes = (source.class_names or list(map(str, range(own.num_classes)))) if has_logits else []
        theirs = source.preprocessing.for_channels(self._teacher.architecture.in_chans)
        both = _renormalisation(setup.preprocessing, theirs)
        dtype = self._teacher.options["dtype"]
        self._scale, self._shift = torch.tensor(both, dtype=dtype, device=setup.grid.device)[..., None, None]
        self._patch_grid = student.tokens.patch_grid[1:]

    def _note_fingerprint(self, fingerprint: str, setup: Setup) -> None:
        may_change = "task.teacher" in setup.config.checkpoint.allow_changes
        if setup.resumes and fingerprint != self._fingerprint and not may_change:
            raise InputError(
                f"task.teacher {self._keys.teacher} has other weights than when the run began. Restore them, or go on "
                "with these with --set checkpoint.allow_changes=task.teacher."
            )
        self._fingerprint = fingerprint

    @torch.no_grad()
    def _taught(self, teacher: VisionTransformer2D, inputs: Tensor) -> ViTFeatures:
        """Returns the teacher's features for the same pixels, with its patches on the student's grid."""
        images = _resized(inputs.to(self._scale.dtype), teacher.architecture.image_shape) * self._scale + self._shift
        features = features_of(teacher, images)
        planes = features.patches.mT.unflatten(2, teacher.architecture.tokens.patch_grid[1:])
        return ViTFeatures(features.summaries, _resized(planes, self._patch_grid).flatten(2).mT, features.logits)


def _teacher_shape(
    teacher: Architecture, student: Architecture, height: int | None, has_logits: bool
) -> tuple[int, ...]:
    """Returns the teacher's input size. By default a classifier keeps its own, and others get the student's grid."""
    patch = teacher.patch_size
    _, rows, columns = student.tokens.patch_grid
    if height is None:
        return teacher.image_shape if has_logits else (rows * patch, columns * patch)
    if height % patch:
        raise InputError(f"task.teacher_size {height} is no multiple of the teacher's patch size, {patch}")
    return height, patch * max(1, round(height / patch * columns / rows))


def _renormalisation(own: Preprocessing, theirs: Preprocessing) -> np.ndarray:
    """Returns the scale and the shift from the student's inputs to the teacher's, as [2, channels]."""
    scale = np.array(own.std)
    shift = np.array(own.mean)
    if own.value_range is not None and theirs.value_range is not None:  # through the files' own units
        low, high = own.value_range
        their_low, their_high = theirs.value_range
        scale = scale * (high - low) / (their_high - their_low)
        shift = (shift * (high - low) + low - their_low) / (their_high - their_low)
    return np.stack([scale / theirs.std, (shift - theirs.mean) / theirs.std])


def _resized(planes: Tensor, shape: tuple[int, ...]) -> Tensor:
    if planes.shape[2:] == shape:
        return planes
    return F.interpolate(planes, shape, mode="bicubic", antialias=True)

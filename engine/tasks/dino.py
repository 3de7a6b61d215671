"""Self-distillation without labels, with the objective of DINOv2 and DINOv3. See docs/self_supervised.md."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
import torchvision.transforms.v2.functional as vision
from PIL import Image
from pydantic import Field, model_validator
from torch import Tensor, nn

from ...models import InputError, VisionTransformer2D
from ...models.architecture import Architecture
from ...models.decoders import (
    Crops,
    Encoded,
    HeadSize,
    Projected,
    SelfDistiller,
    ViTFeatures,
    features_of,
    masked_first,
)
from ...models.parallel import RngKey, host_generators_restored, reseed_host
from ..config import (
    BelowOne,
    Config,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Probability,
    Section,
)
from ..data import Batch, Sample, Targets
from . import figures
from .classification import CLASSIFICATION_KEYS
from .collapse import CollapseWatch
from .feature_learning import FeatureLearning
from .multi_crop import Distortion, MultiCrop
from .optional_classes import KNN_SAMPLES
from .prototype_losses import Teaching, balanced, centred, cross_entropies, koleo, mean_logits
from .recipe import Hyperparameters, TaskRecipe, cosine_schedule
from .task import Example, Rows, Setup, require_whole_patches

_PROTOTYPES = 65_536
_PROTOTYPES_WITH_WEIGHTS = 4096  # a new head must be fitted in few steps
_CENTRE_MOMENTUM = 0.9
_LOCAL_SHARE = 96 / 224  # of a global crop's side
_PATCH_EMBEDDING_RATE = 0.2
# These three are shares of the run, as in DINOv2's short recipe.
_TEMPERATURE_WARMUP = 0.3
_FROZEN_PROTOTYPES = 0.01
_BODY_WARMUP = 0.1
_CROPS = 0  # the two kinds of token, as rows of a head's centre
_PATCHES = 1
_AtLeast64 = Annotated[PositiveInt, Field(ge=64)]


class Keys(Section):
    """The defaults are those of DINOv2's short recipe. The recipe for a run with weights changes some."""

    knn_samples: NonNegativeInt = KNN_SAMPLES
    local_crops: NonNegativeInt = 8
    local_size: PositiveInt | None = None
    local_scale: tuple[PositiveFloat, Probability] = (0.05, 0.32)
    jitter: BelowOne = 0.4
    grayscale: Probability = 0.2
    solarize: Probability = 0.2
    blur: bool = True
    mask_share: tuple[Fraction, Fraction] = (0.1, 0.5)
    head_dim: PositiveInt = 2048
    bottleneck_dim: PositiveInt = 256
    prototypes: _AtLeast64 | None = None
    patch_prototypes: _AtLeast64 | None = None
    weight_norm: bool = True
    centring: Literal["mean", "sinkhorn"] = "mean"
    teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.04, 0.07)
    teacher_momentum: tuple[Probability, Probability] | None = None
    ibot_weight: NonNegativeFloat = 1.0
    koleo_weight: NonNegativeFloat = 0.1
    gram_weight: NonNegativeFloat = 0.0
    head_warmup: BelowOne = 0.0
    trained_share: Annotated[float, Field(gt=0, le=1)] = 1.0

    @model_validator(mode="after")
    def _check_ranges(self) -> "Keys":
        for name in ("local_scale", "mask_share"):
            low, high = getattr(self, name)
            if low > high:
                raise ValueError(f"task.{name} should give the smaller number first")
        return self


class Dino(FeatureLearning):
    """The student's crops predict the prototypes that its own moving average assigns to the global crops."""

    score_names = ("knn", "effective_rank", "prototypes_used")
    predicts_images = True
    has_teacher = True
    unused_keys = CLASSIFICATION_KEYS | {
        "train.label_smoothing": "dino has no labels to smooth",
        "train.ema_decay": "dino's result is its teacher, which is a moving average: see task.teacher_momentum",
        "train.freeze_backbone": "dino would train nothing that is kept",
        "model.patch_drop_rate": "dino masks patches instead",
        "augment.crop": "dino makes its own crops: see augment.scale and task.local_scale",
        "augment.color_jitter": "dino's is task.jitter",
        "augment.auto_augment": "dino has its own distortions",
        "augment.random_erasing": "dino masks patches instead",
    }

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        """Returns DINOv2's short recipe, or with weights one that adapts them gently."""
        values: dict[str, Any] = {"augment.scale": [0.32, 1.0], "augment.hflip": 0.5, "train.clip_grad_norm": 3.0}
        if config.model.weights is None:
            values |= {"model.init_values": 1e-5, "model.drop_path_rate": 0.3}
            values |= {"optimizer.final_weight_decay": 0.4, "schedule.min_lr": 1e-6}
            job = Hyperparameters(
                "from scratch",
                "DINOv2",
                batch_size=1024,
                lr=4e-3,
                epochs=100,
                layer_decay=0.9,
                weight_decay=0.04,
                warmup_share=0.1,
                follows_model=False,
            )
            return TaskRecipe(values, job, validations=10)
        values |= {"task.centring": "sinkhorn", "task.teacher_temperature": [0.04, 0.04]}
        values |= {"task.head_warmup": 0.1, "task.grayscale": 0.0, "task.solarize": 0.0, "task.jitter": 0.2}
        has_adapters = bool(config.model.overrides.get("lora"))
        if not has_adapters:
            values["task.trained_share"] = 0.33
        job = Hyperparameters(
            "continuation",
            "DINOv2",
            batch_size=32,
            lr=5e-4 if has_adapters else 1.5e-4,
            epochs=10,
            head_lr=1e-3,
            weight_decay=0.04,
            follows_model=not has_adapters,
        )
        return TaskRecipe(values, job, validations=10)

    def build(self, setup: Setup) -> nn.Module:
        keys = setup.task_keys(Keys)
        self._starts_from_weights = setup.config.model.weights is not None
        prototypes = keys.prototypes or (_PROTOTYPES_WITH_WEIGHTS if self._starts_from_weights else _PROTOTYPES)
        backbone = setup.backbone(num_classes=0, mask_token=True)
        architecture = backbone.architecture
        require_whole_patches(architecture, "dino")
        _choose_trained_layers(backbone, keys.trained_share)
        anchor = None
        if keys.gram_weight:
            if not self._starts_from_weights:
                raise InputError("task.gram_weight anchors the patches to the first weights: set model.weights")
            anchor = setup.backbone(num_classes=0, mask_token=True, drop_path_rate=0.0).requires_grad_(False)

        most_masked = max(1, int(architecture.tokens.patches * keys.mask_share[1]))
        crops = Crops(keys.local_crops, _local_shape(architecture, keys.local_size), most_masked)
        head = HeadSize(keys.head_dim, keys.bottleneck_dim, prototypes, keys.weight_norm)
        patch_head = None
        if keys.patch_prototypes is not None:
            patch_head = HeadSize(keys.head_dim, keys.bottleneck_dim, keys.patch_prototypes, keys.weight_norm)
        self._model = SelfDistiller(backbone, crops, head, patch_head, anchor)
        self._keys = keys.model_copy(update={"prototypes": prototypes})
        self._grid = setup.grid
        self._steps = setup.steps
        self._watch = CollapseWatch(setup.saved.get("health", {}), len(setup.names), not self._starts_from_weights)
        self.set_up_scores(setup, backbone)
        self.best = "val_knn" if self.labels == "class" else "val_effective_rank"
        return self._model

    def state(self) -> dict[str, Any]:
        return dict(self._keys) | {"health": self._watch.record}

    def transform(self, setup: Setup, training: bool) -> Callable[[Sample], Sample]:
        keys = self._keys
        distortion = Distortion(keys.jitter, keys.grayscale, keys.solarize, keys.blur)
        reader = setup.image_transform(False)
        crops = self._model.crops
        self._multi_crop = MultiCrop(reader, crops, setup.config.augment, keys.local_scale, distortion, keys.mask_share)
        return self._multi_crop if training else super().transform(setup, training)

    def teacher_momentum(self, step: int) -> float:
        """Returns a value on a cosine. A short run starts below 0.992 by default, or its teacher would hardly move."""
        first, last = self._keys.teacher_momentum or (min(0.992, max(0.5, 1 - 20 / self._steps)), 1.0)
        return cosine_schedule(first, last, step, self._steps)

    def rate_factors(self, step: int) -> Mapping[str, float]:
        """Returns factors by which the body waits for the heads, or from scratch the prototypes for the rest."""
        body = 1.0
        if self._keys.head_warmup:
            since = step - self._keys.head_warmup * self._steps
            body = min(1.0, max(0.0, since / (_BODY_WARMUP * self._steps)))
        prototypes = float(self._starts_from_weights or step > _FROZEN_PROTOTYPES * self._steps)
        factors = {"backbone": body, "backbone.patch_embed": _PATCH_EMBEDDING_RATE}
        return factors | {"*.prototypes": prototypes, "*.gain": prototypes}

    def teach(self, model: nn.Module, batch: Batch) -> Targets:
        place = RngKey(batch.step, batch.first_sample)
        # Its prototypes are the same for every micro-batch.
        self._taught: Encoded = model(batch.inputs, batch.targets["masked"], None, place, as_teacher=True)
        return {"taught_crops": self._taught.of_crops.vectors, "taught_patches": self._taught.of_masked.vectors}

    def forward(self, model: nn.Module, batch: Batch) -> Encoded | tuple[ViTFeatures, Tensor]:
        """Returns the encoded crops. Outside training it returns the image's features, and its nearest prototype."""
        if not batch.training:
            features = features_of(self._model.backbone, batch.inputs)
            return features, self._nearest_prototypes(features.summaries)
        trains_body = self.rate_factors(batch.step)["backbone"] > 0
        place = RngKey(batch.step, batch.first_sample)
        encoded: Encoded = model(
            batch.inputs, batch.targets["masked"], batch.targets.get("local_crops"), place, trains_body=trains_body
        )
        if not trains_body and torch.is_grad_enabled():  # accumulation needs the same outputs to have a gradient
            encoded.summaries.requires_grad_()
            if encoded.gram_losses is not None:
                encoded.gram_losses.requires_grad_()
        return encoded

    def loss(self, outputs: Encoded, batch: Batch) -> dict[str, Tensor]:
        if not batch.training:
            return {}
        keys = self._keys
        self._batch_centres: dict[int, Tensor] = {}
        terms = {"dino": self._crop_losses(outputs.of_crops, batch)}
        if keys.ibot_weight:
            terms["ibot"] = keys.ibot_weight * self._patch_losses(outputs.of_masked, batch)
        if keys.koleo_weight:
            terms["koleo"] = keys.koleo_weight * koleo(outputs.summaries, batch.valid, batch.first_sample, self._grid)
        if outputs.gram_losses is not None:
            terms["gram"] = keys.gram_weight * outputs.gram_losses
        return terms

    def after_step(self, model: nn.Module, step: int) -> None:
        for kind, of_batch in self._batch_centres.items():
            centre = self._centre(kind)
            centre.lerp_(torch.where(of_batch.isfinite(), of_batch.to(centre.dtype), centre), 1 - _CENTRE_MOMENTUM)

    def measure(self, outputs: tuple[ViTFeatures, Tensor], batch: Batch) -> dict[str, Tensor]:
        features, nearest = outputs
        return self.measure_features(features, batch) | {"prototype": nearest}

    def scores(self, rows: Rows) -> dict[str, float]:
        return super().scores(rows) | {"prototypes_used": len(np.unique(rows["prototype"]))}

    def diagnose(self, step: int, scores: Mapping[str, float]) -> str | None:
        return self._watch.check(step, scores)

    def predict(self, outputs: tuple[ViTFeatures, Tensor], batch: Batch) -> list[dict[str, Any]]:
        return self.predict_patches(outputs[0])

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        with host_generators_restored():
            reseed_host("shown views")
            each = [self._shown_views(example.image) for example in examples]
        titles = ["global 1", "global 2", "local"][: len(each[0])]
        views = {title: [views[number] for views in each] for number, title in enumerate(titles)}
        return super().pictures(examples, rows) | {"views": figures.compared(views)}

    def _shown_views(self, image: np.ndarray) -> list[np.ndarray]:
        reader = self._multi_crop.reader
        if reader.architecture.in_chans in (1, 3) and not reader.preprocessing.takes_deep_pixels:
            return [np.asarray(view) for view in self._multi_crop.views(Image.fromarray(image))]
        views = self._multi_crop.views(vision.to_image(image) / 255)
        return [(255 * cast(Tensor, view).clamp(0, 1)).byte().permute(1, 2, 0).numpy() for view in views]

    def _crop_losses(self, student: Projected, batch: Batch) -> Tensor:
        """Returns the mean cross-entropy over all pairs of different crops."""
        teacher = self._taught.of_crops.of(batch.targets["taught_crops"])
        teaching = self._teaching(teacher, batch.valid[:, None].expand(-1, 2), _CROPS, batch.step)
        crops = student.vectors.shape[1]
        pairs = 1 - torch.eye(crops, 2, dtype=student.vectors.dtype, device=student.vectors.device)
        return cross_entropies(student, teaching, pairs / (2 * crops - 2), self._grid)

    def _patch_losses(self, student: Projected, batch: Batch) -> Tensor:
        """Returns the mean cross-entropy of the masked patches, halved, since the other global crop has none."""
        masked = batch.targets["masked"]
        samples, slots, _ = student.vectors.shape
        counts = masked.flatten(1).gather(1, masked_first(masked, slots)) & batch.valid[:, None]
        teacher = self._taught.of_masked.of(batch.targets["taught_patches"].flatten(0, 1)[:, None])
        teaching = self._teaching(teacher, counts.flatten()[:, None], _PATCHES, batch.step)
        student = student.of(student.vectors.flatten(0, 1)[:, None])
        losses = cross_entropies(student, teaching, student.vectors.new_ones(1, 1), self._grid).view(samples, slots)
        return (losses * counts).sum(1) / (2 * counts.sum(1).clamp(min=1))

    def _teaching(self, teacher: Projected, counts: Tensor, kind: int, step: int) -> Teaching:
        """Returns the teacher's distributions, and notes the batch's centre."""
        first, last = self._keys.teacher_temperature
        temperature = first + (last - first) * min(1.0, (step - 1) / (_TEMPERATURE_WARMUP * self._steps))
        self._batch_centres[kind] = mean_logits(teacher, counts, self._grid)
        if self._keys.centring == "sinkhorn":
            return balanced(teacher, temperature, counts, self._grid)
        return centred(teacher, temperature, self._grid.column_axis.part(self._centre(kind)))

    def _centre(self, kind: int) -> Tensor:
        model = self._model
        return (model.patch_head if kind == _PATCHES and model.patch_head is not None else model.head).centre[kind]

    def _nearest_prototypes(self, summaries: Tensor) -> Tensor:
        columns = self._grid.column_axis
        vectors, prototypes, total = self._model.head(summaries[:, None])
        logits = vectors[:, 0] @ prototypes.T - columns.part(self._centre(_CROPS)).to(vectors.dtype)
        values, indices = logits.max(1, keepdim=True)
        best_column = columns.all_gather(values, columns.size).argmax(1, keepdim=True)
        return columns.all_gather(indices + columns.span(total).start, columns.size).gather(1, best_column)[:, 0]


def _choose_trained_layers(backbone: VisionTransformer2D, share: float) -> None:
    """Freezes all but the last `share` of the blocks. The mask token trains along with the other embeddings."""
    depth = len(backbone.blocks)
    frozen = depth - max(1, round(share * depth))
    if frozen:
        for layer in (backbone.patch_embed, backbone.token_fuser, backbone.norm_pre, *backbone.blocks[:frozen]):
            layer.requires_grad_(False)
    backbone.token_fuser.get_parameter("mask_token").requires_grad_(backbone.patch_embed.trains)


def _local_shape(architecture: Architecture, side: int | None) -> tuple[int, int]:
    patch = architecture.patch_size
    if side is None:
        side = patch * max(1, round(_LOCAL_SHARE * min(architecture.image_shape) / patch))
    if side % patch or side > max(architecture.image_shape):
        raise InputError(f"task.local_size {side} should be a multiple of {patch}, and at most model.img_size")
    return side, side

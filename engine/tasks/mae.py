"""Masked autoencoding: restoring the hidden patches of images that have no labels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models import InputError
from ...models.decoders import DecoderSize, MaskedAutoencoder
from ...models.layers import at_least_fp32
from ...models.tokens import select_tokens
from ..config import Config, Fraction, PositiveFloat, PositiveInt, Section
from ..data import Batch, Targets
from . import figures
from .classification import CLASSIFICATION_KEYS, WHOLE_IMAGE_KEYS
from .recipe import Hyperparameters, TaskRecipe
from .task import Example, Rows, Setup, Task, require_whole_patches

_VARIANCE_EPS = 1e-6
_HIDDEN_GREY = 128


class Keys(Section):
    """The defaults are those of facebook/vit-mae-base."""

    mask_ratio: Fraction = 0.75
    normalize_patches: bool = False
    decoder_dim: PositiveInt = 512
    decoder_depth: PositiveInt = 8
    decoder_heads: PositiveInt = 16
    decoder_mlp_ratio: PositiveFloat = 4.0


class MaskedAutoencoding(Task):
    """The mean squared error of the hidden patches, which a small decoder restores from the visible ones."""

    labels = "none"
    score_names = ("loss",)
    predicts_images = True
    plans_whole_model = True
    unused_keys = CLASSIFICATION_KEYS | WHOLE_IMAGE_KEYS | {"train.label_smoothing": "mae has no labels to smooth"}

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        """Returns the MAE paper's optimizer and augmentation."""
        values: dict[str, Any] = {"optimizer.betas": [0.9, 0.95]}
        if not config.is_set("augment.crop"):
            values |= {"augment.crop": "resized", "augment.scale": [0.2, 1.0]}
        values["augment.hflip"] = 0.5
        from_scratch = Hyperparameters("from scratch", "MAE", batch_size=4096, lr=2.4e-3, epochs=100)
        return TaskRecipe(values, from_scratch if config.model.weights is None else None)

    def build(self, setup: Setup) -> nn.Module:
        keys = setup.task_keys(Keys)
        backbone = setup.backbone(num_classes=0)
        architecture = backbone.architecture
        require_whole_patches(architecture, "mae")
        num_patches = architecture.tokens.patches
        num_visible = int(num_patches * (1 - keys.mask_ratio))
        if not 0 < num_visible < num_patches:
            raise InputError(f"task.mask_ratio {keys.mask_ratio} leaves {num_visible} of {num_patches} patches visible")
        if keys.decoder_dim % keys.decoder_heads:
            raise InputError(
                f"task.decoder_dim {keys.decoder_dim} is not a multiple of task.decoder_heads {keys.decoder_heads}"
            )
        if min(keys.decoder_dim, architecture.embed_dim) < 4:
            raise InputError("mae's fixed positions need widths of at least 4")

        size = DecoderSize(keys.decoder_dim, keys.decoder_depth, keys.decoder_heads, keys.decoder_mlp_ratio)
        model = setup.shard(MaskedAutoencoder(backbone, size, num_visible))
        model.fix_positions()
        self._keys = keys
        self._architecture = architecture
        self._preprocessing = setup.preprocessing
        self._num_visible = num_visible
        self._num_hidden = num_patches - num_visible
        self._hidden_shards = model.hidden  # how sequence parallelism shares out the hidden patches
        return model

    def state(self) -> dict[str, Any]:
        return dict(self._keys)

    def targets(self, label: None) -> Targets:
        """Returns a random order of the patches, of which the first are visible."""
        return {"order": torch.randperm(self._architecture.tokens.patches)}

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Returns the hidden patches as restored, [samples, patches, values]. In training it has only this rank's."""
        restored = at_least_fp32(model(batch.inputs, batch.targets["order"]))
        if batch.training:
            return restored
        return self._hidden_shards.axis.all_gather(restored, self._num_hidden, dim=1)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Returns each sample's mean squared error. All hide as many patches, so their mean is that over patches."""
        span = self._hidden_shards.own if batch.training else range(self._num_hidden)
        targets = self._hidden_patches(batch, span).to(outputs.dtype)
        if self._keys.normalize_patches:
            mean, std = _mean_and_std(targets)
            targets = (targets - mean) / std
        losses = (outputs - targets).square().sum((1, 2)) / (self._num_hidden * outputs.shape[2])
        return self._hidden_shards.axis.all_reduce(losses) if batch.training else losses

    def predict(self, outputs: Tensor, batch: Batch) -> list[dict[str, Any]]:
        """Returns images with the visible patches as they were, and the hidden ones as restored."""
        if self._keys.normalize_patches:  # the model does not learn a patch's brightness and contrast
            mean, std = _mean_and_std(self._hidden_patches(batch, range(self._num_hidden)))
            outputs = outputs * std + mean
        hidden = batch.targets["order"][:, self._num_visible :, None].expand_as(outputs)
        patches = self._patchify(batch.inputs).scatter(1, hidden, outputs.to(batch.inputs.dtype))
        return [{"picture": self._preprocessing.to_rgb_bytes(image)} for image in self._unpatchify(patches).cpu()]

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        shown = {
            "image": [example.image for example in examples],
            "seen": [self._masked(example) for example in examples],
            "restored": [example.prediction["picture"] for example in examples],
        }
        return {"predictions": figures.compared(shown)}

    def _masked(self, example: Example) -> np.ndarray:
        """Returns the example's image with its hidden patches in grey."""
        size = self._architecture.patch_size
        _, rows, columns = self._architecture.tokens.patch_grid
        is_visible = np.argsort(example.targets["order"]).reshape(rows, columns) < self._num_visible
        is_visible = is_visible.repeat(size, 0).repeat(size, 1)
        return np.where(is_visible[..., None], example.image, _HIDDEN_GREY).astype(np.uint8)

    def _hidden_patches(self, batch: Batch, span: range) -> Tensor:
        """Returns the true pixels of this `span` of each sample's hidden patches."""
        indices = batch.targets["order"][:, self._num_visible + span.start : self._num_visible + span.stop]
        return select_tokens(self._patchify(batch.inputs), indices)

    def _patchify(self, images: Tensor) -> Tensor:
        """Returns images as [samples, patches, height x width x channels of a patch]."""
        size = self._architecture.patch_size
        return images.unfold(2, size, size).unfold(3, size, size).movedim(1, -1).flatten(3).flatten(1, 2)

    def _unpatchify(self, patches: Tensor) -> Tensor:
        """Returns the images [samples, channels, height, width] that `_patchify` cut into these patches."""
        size = self._architecture.patch_size
        _, rows, columns = self._architecture.tokens.patch_grid
        patches = patches.view(len(patches), rows, columns, size, size, self._architecture.in_chans)
        return patches.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


def _mean_and_std(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each patch's mean and unbiased standard deviation."""
    mean = patches.mean(-1, keepdim=True)
    variance = (patches - mean).square().sum(-1, keepdim=True) / max(1, patches.shape[-1] - 1)
    return mean, (variance + _VARIANCE_EPS).sqrt()

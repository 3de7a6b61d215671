"""Masked autoencoding: restoring the hidden patches of images that have no labels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models import InputError
from ...models.decoders import DecoderSize, MaskedAutoencoder
from ...models.tokens import select_tokens
from ..config import Config
from ..data import Batch, Targets
from . import figures
from .classification import CLASSIFICATION_KEYS
from .dense import whole_patches
from .recipe import Hyperparameters, TaskRecipe
from .task import Example, Rows, Setup, Task, chosen, precise

# As in facebook/vit-mae-base.
_USUAL = {
    "mask_ratio": 0.75,
    "normalize_patches": False,
    "decoder_dim": 512,
    "decoder_depth": 8,
    "decoder_heads": 16,
    "decoder_mlp_ratio": 4.0,
}
_VARIANCE_EPS = 1e-6
_HIDDEN_GREY = 128


class MaskedAutoencoding(Task):
    labels = "none"
    score_names = ("loss",)
    predicts_images = True
    plans_whole_model = True
    unused_keys = CLASSIFICATION_KEYS | {"train.label_smoothing": "mae has no labels to smooth"}

    @classmethod
    def default_recipe(cls, config: Config) -> TaskRecipe:
        """Returns the MAE paper's optimizer and augmentation."""
        values: dict[str, Any] = {"optimizer.betas": [0.9, 0.95]}
        if not config.is_set("augment.crop"):
            values |= {"augment.crop": "resized", "augment.scale": [0.2, 1.0]}
        values["augment.hflip"] = 0.5
        from_scratch = Hyperparameters("from scratch", "MAE", batch_size=4096, lr=2.4e-3, epochs=100)
        return TaskRecipe(values, from_scratch)

    def build(self, setup: Setup) -> nn.Module:
        backbone = setup.backbone(num_classes=0)
        self._spec, self._preprocessing = whole_patches(backbone, "mae"), setup.preprocessing
        self._settings = settings = {key: chosen(setup, key, usual) for key, usual in _USUAL.items()}
        patches = self._spec.tokens.patches
        self._visible = int(patches * (1 - settings["mask_ratio"]))
        if not 0 < self._visible < patches:
            raise InputError(
                f"task.mask_ratio {settings['mask_ratio']} leaves {self._visible} of {patches} patches visible"
            )
        size = DecoderSize(*(settings[f"decoder_{name}"] for name in ("dim", "depth", "heads", "mlp_ratio")))
        if size.width % size.heads:
            raise InputError(f"task.decoder_dim {size.width} is not a multiple of task.decoder_heads {size.heads}")
        if min(size.width, self._spec.embed_dim) < 4:
            raise InputError("mae's fixed positions need widths of at least 4")
        model = setup.shard(MaskedAutoencoder(backbone, size, self._visible))
        model.fix_positions()
        self._hidden = model.hidden
        return model

    def state(self) -> dict[str, Any]:
        return self._settings

    def targets(self, label: None) -> Targets:
        return {"order": torch.randperm(self._spec.tokens.patches)}

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """In training, only this row's hidden patches."""
        pixels = precise(model(batch.inputs, batch.targets["order"]))
        return pixels if batch.training else self._hidden.axis.all_gather(pixels, sum(self._hidden.counts), dim=1)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Every sample hides as many patches, so the mean over samples is the mean over patches."""
        every = range(sum(self._hidden.counts))
        wanted = self._hidden_patches(batch, self._hidden.own if batch.training else every).to(outputs.dtype)
        if self._settings["normalize_patches"]:
            mean, deviation = _mean_and_deviation(wanted)
            wanted = (wanted - mean) / deviation
        losses = (outputs - wanted).square().sum((1, 2)) / (len(every) * outputs.shape[2])
        return self._hidden.axis.all_reduce(losses) if batch.training else losses

    def predict(self, outputs: Tensor, batch: Batch) -> list[dict[str, Any]]:
        """The visible patches as they were, and the hidden ones as restored."""
        if self._settings["normalize_patches"]:  # the model does not learn a patch's brightness and contrast
            mean, deviation = _mean_and_deviation(self._hidden_patches(batch, range(outputs.shape[1])))
            outputs = outputs * deviation + mean
        hidden = batch.targets["order"][:, self._visible :, None].expand_as(outputs)
        patches = self._patches(batch.inputs).scatter(1, hidden, outputs.to(batch.inputs.dtype))
        size, (_, rows, columns) = self._spec.patch_size, self._spec.tokens.patch_grid
        images = patches.view(len(patches), rows, columns, size, size, self._spec.in_chans).permute(0, 5, 1, 3, 2, 4)
        return [{"picture": self._preprocessing.as_picture(image)} for image in images.flatten(4).flatten(2, 3).cpu()]

    def pictures(self, examples: list[Example], rows: Rows) -> dict[str, np.ndarray]:
        shown = {
            "image": [example.image for example in examples],
            "seen": [self._masked(example) for example in examples],
            "restored": [example.prediction["picture"] for example in examples],
        }
        return {"predictions": figures.compared(shown)}

    def _masked(self, example: Example) -> np.ndarray:
        is_seen = np.argsort(example.targets["order"]).reshape(self._spec.tokens.patch_grid[1:]) < self._visible
        is_seen = is_seen.repeat(self._spec.patch_size, 0).repeat(self._spec.patch_size, 1)
        return np.where(is_seen[..., None], example.image, _HIDDEN_GREY).astype(np.uint8)

    def _hidden_patches(self, batch: Batch, span: range) -> Tensor:
        chosen = batch.targets["order"][:, self._visible + span.start : self._visible + span.stop]
        return select_tokens(self._patches(batch.inputs), chosen)

    def _patches(self, images: Tensor) -> Tensor:
        """[samples, patches, height x width x channels of a patch]"""
        size = self._spec.patch_size
        return images.unfold(2, size, size).unfold(3, size, size).movedim(1, -1).flatten(3).flatten(1, 2)


def _mean_and_deviation(patches: Tensor) -> tuple[Tensor, Tensor]:
    mean = patches.mean(-1, keepdim=True)
    variance = (patches - mean).square().sum(-1, keepdim=True) / max(1, patches.shape[-1] - 1)
    return mean, (variance + _VARIANCE_EPS).sqrt()

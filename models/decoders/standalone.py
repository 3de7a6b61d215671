"""The decoders as `load_model` gives them: they take images alone, and every rank gets whole outputs."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..parallel import generator_for
from ..tokens import select_tokens
from ..vit import VisionTransformer2D
from .autoencoder import DecoderSize, MaskedAutoencoder
from .segmenter import Segmenter

_VARIANCE_EPS = 1e-6


class StandaloneSegmenter(Segmenter):
    """Returns [samples, outputs, (frames,) height, width] for this row's samples: logits, or numbers in their units."""

    units: tuple[list[float], list[float]] | None = None  # each number's mean and deviation

    def forward(self, images: Tensor) -> Tensor:
        _require_own_size(self.backbone, images)
        values = self.bands.all_gather(super().forward(images), 2)
        if self.units is None:
            return values
        mean, std = values.new_tensor(self.units).view(2, -1, *[1] * len(self.kernel))
        return values * std + mean


class StandaloneAutoencoder(MaskedAutoencoder):
    """Returns the encoder's features [samples, width], with no patch hidden. `reconstruct` runs the decoder too."""

    def __init__(self, backbone: VisionTransformer2D, size: DecoderSize, visible: int, normalize_patches: bool) -> None:
        super().__init__(backbone, size, visible)
        self.normalize_patches = normalize_patches

    def forward(self, images: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.backbone(images, *args, **kwargs)

    def forward_features(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.backbone.forward_features(*args, **kwargs)

    def forward_intermediates(self, *args: Any, **kwargs: Any) -> Any:
        return self.backbone.forward_intermediates(*args, **kwargs)

    def reconstruct(self, images: Tensor, order: Tensor | None = None) -> Tensor:
        """Returns `images` with the hidden patches as the decoder restores them.

        `order` [samples, patches] lists each image's patches, the `visible` ones first. By default all images share
        one fixed, shuffled order.
        """
        _require_own_size(self.backbone, images)
        spec = self.backbone.architecture
        count = spec.tokens.patches
        if order is None:
            order = torch.from_numpy(generator_for("patch order").permutation(count)).expand(len(images), -1)
        if order.shape != (len(images), count):
            raise InputError(f"order should have the shape {[len(images), count]}, not {list(order.shape)}")
        order = order.to(images.device)
        hidden = order[:, self.visible :]
        restored = self.own_fsdp_group().run(super().forward, images, order)
        restored = self.hidden.axis.all_gather(restored, hidden.shape[1], dim=1).to(images.dtype)

        size = spec.patch_size
        tiles = images.unfold(2, size, size).unfold(3, size, size).movedim(1, -1)
        patches = tiles.flatten(3).flatten(1, 2)  # [samples, patches, height x width x channels of a patch]
        if self.normalize_patches:  # the model does not learn a patch's brightness and contrast
            true = select_tokens(patches, hidden)
            restored = restored * (true.var(-1, keepdim=True) + _VARIANCE_EPS).sqrt() + true.mean(-1, keepdim=True)
        patches = patches.scatter(1, hidden[..., None].expand_as(restored), restored)
        return patches.view(tiles.shape).permute(0, 5, 1, 3, 2, 4).reshape(images.shape)


def _require_own_size(backbone: VisionTransformer2D, images: Tensor) -> None:
    spec = backbone.architecture
    if any(side % spec.patch_size for side in spec.image_shape):
        raise InputError(f"a decoder needs whole patches: img_size {spec.img_size} is no multiple of {spec.patch_size}")
    if tuple(images.shape[1:]) != spec.sample_shape:
        raise InputError(
            f"this model's decoder takes samples of shape {spec.sample_shape}, not {tuple(images.shape[1:])}. "
            "For another size, pass img_size to load_model."
        )

"""What a ViT computes inside: its features and its attention. Nothing is trained, and no head is read."""

from typing import Any, cast

import torch
from timm.layers import apply_rot_embed_cat
from torch import Tensor, nn

from ...models import VisionTransformer2D, ViTBlock2D
from ...models.layers import at_least_fp32
from ..data import Batch
from .task import Setup, Task


class Features(Task):
    """Gives what the head would read, or with `patches` each patch's token after the last norm."""

    labels = "none"

    def __init__(self, patches: bool = False) -> None:
        self._patches = patches

    def build(self, setup: Setup) -> nn.Module:
        return setup.backbone(num_classes=0)

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        vit = cast(VisionTransformer2D, model)
        if self._patches:
            return vit.architecture.tokens.patches_of(vit.forward_features(batch.inputs))
        return _pre_logits(vit, batch.inputs) if vit.num_classes else vit(batch.inputs)

    def predict(self, outputs: Tensor, batch: Batch) -> list[dict[str, Any]]:
        return [{"features": features} for features in at_least_fp32(outputs).cpu().numpy()]


class Attention(Task):
    """Gives one block's attention probabilities, [heads, queries, keys] for each sample."""

    labels = "none"

    def __init__(self, block: int) -> None:
        self._block = block

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        query, key = _queries_and_keys(cast(VisionTransformer2D, model), batch.inputs, self._block)
        return (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1)

    def predict(self, outputs: Tensor, batch: Batch) -> list[dict[str, Any]]:
        return [{"attention": probabilities} for probabilities in outputs.cpu().numpy()]


def _pre_logits(vit: VisionTransformer2D, images: Tensor) -> Tensor:
    """Returns what the same ViT gives when it is built without a head."""
    slices: list[Tensor] = []
    if vit.projection is None:  # the head's own input may have been scaled to unit length
        hook = vit.fc_norm.register_forward_hook(lambda _, __, output: slices.append(output))
    else:
        hook = vit.head.register_forward_pre_hook(lambda _, inputs: slices.append(inputs[0]))
    with hook:
        vit(images)
    return vit.columns.all_gather_output(slices[0], vit.head.embed_dim).flatten(1)


def _queries_and_keys(vit: VisionTransformer2D, images: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Returns a block's queries and keys as attention multiplies them, each [samples, heads, tokens, head width]."""
    architecture = vit.architecture
    attention = cast(ViTBlock2D, vit.blocks[block]).attn
    own_tokens = len(vit.sequence_shards(architecture.tokens.count).own)
    parts: list[Tensor] = []
    local: list[Tensor] = []

    def normalise(*_: Any) -> None:
        """Keeps this rank's queries and keys after their norms, which have weights only while the block runs."""
        is_cut_by_samples = parts[0].shape[1] == own_tokens
        qkv = torch.cat(parts, dim=0 if is_cut_by_samples else 1)
        query, key, _value = qkv.unflatten(-1, (attention.local_heads, 3, attention.head_dim)).transpose(1, 2).unbind(3)
        if attention.q_norm is not None and attention.k_norm is not None:
            query = attention.q_norm(query)
            key = attention.k_norm(key)
        local.extend([query, key])

    with (
        attention.qkv.register_forward_hook(lambda _, __, output: parts.append(output)),
        attention.register_forward_hook(normalise),
    ):
        vit.block_slices(images, [block])

    def gathered(heads: Tensor) -> Tensor:
        """Returns all heads and tokens, with the rotary positions applied."""
        heads = vit.columns.all_gather(at_least_fp32(heads), architecture.num_heads, dim=1)
        heads = vit.grid.token_axis.all_gather(heads, architecture.tokens.count, dim=2)
        if vit.rope is None or not len(heads):
            return heads
        return apply_rot_embed_cat(heads, vit.rope.table(architecture.tokens, heads)[:, None], attention.rotates_half)

    return gathered(local[0]), gathered(local[1])

"""The masked autoencoder of He et al., 2021."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from timm.layers import build_sincos2d_pos_embed
from torch import Tensor, nn

from ..architecture import Architecture, block_flops
from ..errors import InputError
from ..layer_settings import MAX_BLOCKS
from ..layers import AttentionContext, LayerNorm2D, RowParallelLinear, ViTBlock2D, ViTHead2D, at_least_fp32
from ..parallel import (
    Declaration,
    Grid,
    Init,
    Layout,
    PartitionedLayer,
    SequenceShards,
    compute_dtype,
    run_in_order,
    slots,
)
from ..tokens import Selection
from ..vit import VisionTransformer2D


@dataclass(frozen=True)
class DecoderSize:
    width: int
    depth: int
    heads: int
    mlp_ratio: float


class MaskedAutoencoder(PartitionedLayer):
    """The encoder sees `visible` patches of each image, and the decoder predicts the pixels of the others."""

    gathered_as_one = False

    def __init__(self, backbone: VisionTransformer2D, size: DecoderSize, visible: int) -> None:
        super().__init__(backbone.grid)
        if size.depth > MAX_BLOCKS:
            raise InputError(f"decoder_depth {size.depth:,} is past the limit of {MAX_BLOCKS:,} blocks")
        spec = backbone.architecture
        self.backbone = backbone
        self.visible = visible
        self.hidden = backbone.sequence_shards(spec.tokens.patches - visible)
        backbone.freeze_pooling()
        self.decoder = _Decoder(backbone.grid, spec, size)
        self.training_flops = (
            spec.depth * block_flops(spec.tokens.prefix + visible, spec.embed_dim, spec.hidden_dim, spec.mlp_matrices)
            + size.depth * block_flops(spec.tokens.count, size.width, int(size.width * size.mlp_ratio))
            + 4 * spec.tokens.patches * spec.patch_volume * spec.embed_dim
        )

    def fix_positions(self) -> None:
        """Gives the encoder and the decoder frozen sine-cosine positions. The model must be on its grid."""
        layout = self.backbone.architecture.tokens
        for slot in slots(self):
            if slot.attribute == "pos_embed":
                _, positions, width = slot.layout.shape
                waves = build_sincos2d_pos_embed(list(layout.patch_grid[1:]), width // 4 * 4, interleave_sin_cos=True)
                waves = waves.roll(width // 4 * 2, 1)  # the published weights have the horizontal waves first
                slot.write(F.pad(waves, (0, width % 4, positions - layout.patches, 0))[None])
                slot.parameter.requires_grad_(False)

    def forward(self, images: Tensor, order: Tensor) -> Tensor:
        """`order` [samples, patches] lists each image's patches, the visible ones first.

        Returns [samples, this row's hidden patches, height x width x channels of a patch], in that order.
        """
        layout = self.backbone.architecture.tokens
        visible = order[:, : self.visible]
        hidden = order[:, self.visible :][:, self.hidden.own.start : self.hidden.own.stop]
        encoder_shards = self.backbone.sequence_shards(layout.prefix + self.visible)
        # The tokens' order does not matter to the blocks, so each row appends its hidden patches to its encoded tokens.
        counts = zip(encoder_shards.counts, self.hidden.counts, strict=True)
        decoder_shards = SequenceShards(encoder_shards.axis, tuple(map(sum, counts)))
        return self.decoder(
            self.backbone.encode_patches(images, visible),
            Selection.within(layout, encoder_shards.own, visible),
            Selection(layout, range(0), hidden),
            decoder_shards,
        )


class _Decoder(PartitionedLayer):
    gathered_as_one = False

    def __init__(self, grid: Grid, spec: Architecture, size: DecoderSize) -> None:
        super().__init__(grid)
        self.embed = RowParallelLinear(spec.embed_dim, size.width, grid=grid)
        self.declare("mask_token", Declaration(Layout.along_width(1, 1, size.width), Init("normal", 0.02)))
        self.declare("pos_embed", Declaration(Layout.along_width(1, spec.tokens.count, size.width)))
        self.blocks = nn.ModuleList(
            ViTBlock2D(
                size.width,
                size.heads,
                size.mlp_ratio,
                grid=grid,
                qkv_bias=spec.qkv_bias,
                act_layer=spec.act_layer,
                norm_eps=spec.norm_eps,
            )
            for _ in range(size.depth)
        )
        self.norm = LayerNorm2D(size.width, spec.norm_eps, grid=grid)
        self.pred = ViTHead2D(size.width, spec.patch_volume, grid=grid)

    def layers_in_order(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def forward(self, encoded: Tensor, visible: Selection, hidden: Selection, shards: SequenceShards) -> Tensor:
        """Returns the pixels of this row's `hidden` patches, from its `encoded` tokens."""
        x = self.columns.reduce_scatter(self.embed(encoded.to(compute_dtype(encoded))))
        visible_count = x.shape[1]
        positions = self.local("pos_embed")[None]
        mask_tokens = self.local("mask_token").expand(len(x), len(shards.own) - visible_count, -1)
        x = at_least_fp32(torch.cat([x, mask_tokens], dim=1))  # the residual stream stays in fp32 under autocast
        x = x + torch.cat([visible.of(positions), hidden.of(positions)], dim=1)
        place = self.locate(x)
        context = AttentionContext(shards=shards if shards.axis.size > 1 else None)
        x = run_in_order(self.blocks, lambda block, x: block(x, place, False, context), x)
        return self.pred(self.norm(x[:, visible_count:]))

"""The masked autoencoder of He et al., 2021."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from timm.layers import build_sincos2d_pos_embed
from torch import Tensor, nn

from ..architecture import MOST_BLOCKS, Architecture, block_flops
from ..errors import InputError
from ..layers import AttentionContext, LayerNorm2D, RowParallelLinear, ViTBlock2D, ViTHead2D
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
    """The encoder sees `visible` patches of each image, and the decoder gives the pixels of the others."""

    gathered_as_one = False

    def __init__(self, backbone: VisionTransformer2D, size: DecoderSize, visible: int) -> None:
        super().__init__(backbone.grid)
        if size.depth > MOST_BLOCKS:
            raise InputError(f"decoder_depth {size.depth:,} is past the limit of {MOST_BLOCKS:,} blocks")
        spec = backbone.architecture
        self.backbone, self.visible = backbone, visible
        self.hidden = backbone.spread(spec.tokens.patches - visible)
        for unread in (backbone.attn_pool, backbone.fc_norm, backbone.projection):
            if unread is not None:
                unread.requires_grad_(False)
        self.decoder = _Decoder(backbone.grid, spec, size)
        self.training_flops = (
            spec.depth * block_flops(spec.tokens.prefix + visible, spec.embed_dim, spec.hidden_dim, spec.mlp_matrices)
            + size.depth * block_flops(spec.tokens.count, size.width, int(size.width * size.mlp_ratio))
            + 4 * spec.tokens.patches * spec.patch_volume * spec.embed_dim
        )

    def fix_positions(self) -> None:
        """Gives both halves frozen sines and cosines for positions. The model must be on its grid."""
        layout = self.backbone.architecture.tokens
        for slot in slots(self):
            if slot.attribute == "pos_embed":
                _, positions, width = slot.layout.shape
                waves = build_sincos2d_pos_embed(list(layout.patch_grid[1:]), width // 4 * 4, interleave_sin_cos=True)
                waves = waves.roll(width // 4 * 2, 1)  # the published weights have the width's waves first
                slot.write(F.pad(waves, (0, width % 4, positions - layout.patches, 0))[None])
                slot.parameter.requires_grad_(False)

    def forward(self, images: Tensor, order: Tensor) -> Tensor:
        """`order` [samples, patches] lists each image's patches, the visible ones first.

        Gives [samples, this row's hidden patches, height x width x channels of a patch], in that order.
        """
        layout = self.backbone.architecture.tokens
        encoded, shown = self.backbone.spread(layout.prefix + self.visible), order[:, : self.visible]
        own = order[:, self.visible :][:, self.hidden.own.start : self.hidden.own.stop]
        # The blocks do not mind the tokens' order, so each row adds its hidden patches to the tokens that it has.
        spread = SequenceShards(encoded.axis, tuple(map(sum, zip(encoded.counts, self.hidden.counts, strict=True))))
        seen, unseen = Selection.within(layout, encoded.own, shown), Selection(layout, range(0), own)
        return self.decoder(self.backbone.encode_patches(images, shown), seen, unseen, spread)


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

    def forward(self, encoded: Tensor, seen: Selection, unseen: Selection, spread: SequenceShards) -> Tensor:
        x = self.columns.reduce_scatter(self.embed(encoded.to(compute_dtype(encoded))))
        count, positions = x.shape[1], self.local("pos_embed")[None]
        hidden = self.local("mask_token").expand(len(x), len(spread.own) - count, -1)
        x = torch.cat([x, hidden], dim=1)
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # the residual stream, under autocast
        x = x + torch.cat([seen.of(positions), unseen.of(positions)], dim=1)
        place, where = self.locate(x), AttentionContext(spread=spread) if spread.axis.size > 1 else None
        x = run_in_order(self.blocks, lambda block, x: block(x, place, False, where), x)
        return self.pred(self.norm(x[:, count:]))

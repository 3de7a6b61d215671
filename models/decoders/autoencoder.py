"""The masked autoencoder of He et al., 2021."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from timm.layers import build_sincos2d_pos_embed
from torch import Tensor, nn

from ..architecture import Architecture, block_flops
from ..layers import InputSplitLinear, LayerNorm2D, ViTBlock2D, ViTHead2D
from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, compute_dtype, run_in_order, slots
from ..tokens import select_tokens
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
        spec = backbone.architecture
        self.backbone, self.visible = backbone, visible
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

        Gives [samples, hidden patches, height x width x channels of a patch], in that order.
        """
        return self.decoder(self.backbone.encode_patches(images, order[:, : self.visible]), order)


class _Decoder(PartitionedLayer):
    gathered_as_one = False

    def __init__(self, grid: Grid, spec: Architecture, size: DecoderSize) -> None:
        super().__init__(grid)
        self.tokens = spec.tokens
        self.embed = InputSplitLinear(spec.embed_dim, size.width, grid=grid)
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

    def forward(self, encoded: Tensor, order: Tensor) -> Tensor:
        """The blocks do not mind the tokens' order, so the positions are shuffled and the tokens stay as they are."""
        x = self.columns.sum_part(self.embed(encoded.to(compute_dtype(encoded))))
        seen = x.shape[1]  # the prefix and the visible patches
        x = torch.cat([x, self.local("mask_token").expand(len(x), self.tokens.count - seen, -1)], dim=1)
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # the residual stream, under autocast
        positions = self.local("pos_embed").expand(len(x), -1, -1)
        x = x + torch.cat(
            [self.tokens.prefix_of(positions), select_tokens(self.tokens.patches_of(positions), order)], 1
        )
        place = self.locate(x)
        x = run_in_order(self.blocks, lambda block, x: block(x, place), x)
        return self.pred(self.norm(x[:, seen:]))

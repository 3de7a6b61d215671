"""The student of DINOv2 and DINOv3: a ViT with heads that compare its tokens with learnt prototypes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers import ColumnParallelLinear, RowParallelLinear, at_least_fp32
from ..parallel import Declaration, Grid, Init, Layout, PartitionedLayer, RngKey, compute_dtype, seed_for
from ..tokens import select_tokens
from ..vit import VisionTransformer2D

LOGITS_PER_CHUNK = 2**25  # that a rank's loss holds at once


@dataclass(frozen=True)
class HeadSize:
    hidden: int
    bottleneck: int
    prototypes: int
    weight_norm: bool


@dataclass(frozen=True)
class Crops:
    """What the student sees of each sample, beside two global crops of the ViT's own size."""

    local_count: int
    local_shape: tuple[int, int]
    most_masked: int  # patches, in both global crops together


class Projected(NamedTuple):
    """Logits before they are multiplied out: `vectors @ prototypes.T` gives this column's share of them."""

    vectors: Tensor  # [samples, tokens, bottleneck], of unit length
    prototypes: Tensor  # [this column's prototypes, bottleneck]
    total: int  # of the prototypes in all columns

    def of(self, vectors: Tensor) -> "Projected":
        """Returns other vectors with the same prototypes."""
        return Projected(vectors, self.prototypes, self.total)


class Encoded(NamedTuple):
    """What a pass over a batch's crops gives."""

    of_crops: Projected  # one token for each crop, the two global ones first
    of_masked: Projected  # `most_masked` tokens, in the order of `masked_first`
    summaries: Tensor  # [samples, 2, width]: the global crops' class tokens
    gram_losses: Tensor | None  # [samples]


class SelfDistiller(PartitionedLayer):
    """Encodes global and local crops. With the weights' moving average in their place, it is the teacher too.

    Without a `patch_head`, one head serves both kinds of token. The frozen `anchor` is for Gram anchoring.
    """

    gathered_as_one = False

    def __init__(
        self,
        backbone: VisionTransformer2D,
        crops: Crops,
        head: HeadSize,
        patch_head: HeadSize | None = None,
        anchor: VisionTransformer2D | None = None,
    ) -> None:
        super().__init__(backbone.grid)
        self.backbone = backbone
        self.crops = crops
        self.head = PrototypeHead(backbone.grid, backbone.embed_dim, head)
        self.patch_head = None if patch_head is None else PrototypeHead(backbone.grid, backbone.embed_dim, patch_head)
        self.anchor = anchor
        backbone.takes_other_sizes = True
        backbone.freeze_pooling()

    def forward(
        self,
        global_crops: Tensor,
        masked: Tensor,
        local_crops: Tensor | None,
        place: RngKey,
        as_teacher: bool = False,
        trains_body: bool = True,
    ) -> Encoded:
        """Takes crops as [samples, crops, channels, height, width], and `masked` as [samples, 2, patches].

        The teacher sees the patches that are masked for the student.
        """
        samples = len(global_crops)
        layout = self.backbone.architecture.tokens
        # A sample's crops run as neighbours in one batch, so each has a position in the global batch for drop-path.
        images = global_crops.flatten(0, 1)
        with torch.set_grad_enabled(trains_body and torch.is_grad_enabled()):
            hidden = None if as_teacher else masked.flatten(0, 1)
            tokens = self.backbone.forward_features(images, place.step, 2 * place.first_sample, masked=hidden)
            summaries = self.backbone.summary_of(tokens).unflatten(0, (samples, 2))
            all_summaries = summaries
            if local_crops is not None:
                count = local_crops.shape[1]
                step = seed_for("local crops", place.step)
                of_local = self.backbone.summary(local_crops.flatten(0, 1), step, count * place.first_sample)
                all_summaries = torch.cat([summaries, of_local.unflatten(0, (samples, count))], dim=1)

        patches = layout.patches_of(tokens)
        of_both = patches.unflatten(0, (samples, 2)).flatten(1, 2)
        chosen = select_tokens(of_both, masked_first(masked, self.crops.most_masked))
        if self.patch_head is None:
            both = self.head(torch.cat([all_summaries, chosen], dim=1))
            count = all_summaries.shape[1]
            of_crops = both.of(both.vectors[:, :count].clone())
            of_masked = both.of(both.vectors[:, count:].clone())
        else:
            of_crops = self.head(all_summaries)
            of_masked = self.patch_head(chosen)

        gram_losses = None
        if self.anchor is not None and not as_teacher:
            with torch.no_grad():
                anchored = layout.patches_of(self.anchor.forward_features(images))
            with torch.autocast(images.device.type, enabled=False):
                differences = _cosines(patches) - _cosines(anchored)
            gram_losses = differences.square().mean((1, 2)).view(samples, 2).mean(1)
        return Encoded(of_crops, of_masked, at_least_fp32(summaries).clone(), gram_losses)


def masked_first(masked: Tensor, count: int) -> Tensor:
    """Returns `count` indices into each sample's patches of both crops, the masked ones first.

    A fixed number keeps the shapes known to the host, which would otherwise wait for the device.
    """
    return masked.flatten(1).byte().argsort(dim=1, descending=True, stable=True)[:, :count]


class PrototypeHead(PartitionedLayer):
    """Three linear layers that end in a unit vector, and prototypes, which the columns share out.

    `centre` is the running mean of the teacher's logits: for class tokens, and for patches.
    """

    centre: Tensor

    def __init__(self, grid: Grid, width: int, size: HeadSize) -> None:
        super().__init__(grid)
        self.width = width
        self.size = size
        self.fc1 = ColumnParallelLinear((width,), size.hidden, grid=grid)
        self.fc2 = RowParallelLinear(size.hidden, size.hidden, grid=grid)
        self.fc3 = RowParallelLinear(size.hidden, size.bottleneck, grid=grid)
        init = Init("uniform", size.bottleneck**-0.5)
        self.prototypes = ColumnParallelLinear((size.bottleneck,), size.prototypes, grid=grid, bias=False, init=init)
        if size.weight_norm:
            self.declare("gain", Declaration(Layout.along_width(size.prototypes), Init("constant", 1.0)))
        self.register_buffer("centre", torch.zeros(2, size.prototypes, dtype=torch.float64))

    def forward(self, tokens: Tensor) -> Projected:
        """Takes [samples, tokens, whole width]."""
        columns = self.columns
        x = columns.all_reduce_gradient(tokens.to(compute_dtype(tokens)))
        x = columns.reduce_scatter(self.fc2(F.gelu(self.fc1(x))))
        x = columns.all_reduce_output(self.fc3(F.gelu(x)))
        # Each column multiplies the vectors by other prototypes.
        vectors = columns.all_reduce_gradient(F.normalize(at_least_fp32(x), dim=-1))
        prototypes = at_least_fp32(self.prototypes.matrix())
        if self.size.weight_norm:
            prototypes = F.normalize(prototypes, dim=1) * self.local("gain").T
        else:
            prototypes = prototypes.clone()  # FSDP frees the gathered matrix itself
        return Projected(vectors, prototypes, self.size.prototypes)


def _cosines(patches: Tensor) -> Tensor:
    units = F.normalize(at_least_fp32(patches), dim=-1)
    return units @ units.mT

"""DINOv2's model and loss from lightly's pieces around timm's ViT: the reference for tests and for the benchmark."""

import torch
import torch.nn.functional as F
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
from lightly.loss.swav_loss import sinkhorn
from lightly.models.modules import DINOv2ProjectionHead, MaskedVisionTransformerTIMM
from torch import nn

_HEAD_NAMES = {
    **{f"fc{layer + 1}.{kind}": f"layers.{2 * layer}.{kind}" for layer in range(3) for kind in ("weight", "bias")},
    "prototypes.weight": "last_layer.weight_v",
    "gain": "last_layer.weight_g",
}


class LightlyDino(nn.Module):
    """A student or a teacher. `vit` needs `dynamic_img_size`."""

    def __init__(self, vit, hidden, bottleneck, prototypes, patch_prototypes=None):
        super().__init__()
        self.backbone = MaskedVisionTransformerTIMM(vit, weight_initialization="skip", pos_embed_initialization="skip")
        self.head = DINOv2ProjectionHead(vit.embed_dim, hidden, bottleneck, prototypes)
        self.patch_head = self.head
        if patch_prototypes:
            self.patch_head = DINOv2ProjectionHead(vit.embed_dim, hidden, bottleneck, patch_prototypes)

    def by_our_name(self, name):
        """Returns the parameter that vit2d calls `name`."""
        module, _, rest = name.partition(".")
        if name == "backbone.mask_token":
            return self.backbone.mask_token
        if module == "backbone":
            return self.backbone.vit.get_parameter(rest)
        return getattr(self, module).get_parameter(_HEAD_NAMES[rest])


class LightlyLoss(nn.Module):
    def __init__(self, prototypes, patch_prototypes=None, with_sinkhorn=False):
        super().__init__()
        self.dino = DINOLoss(prototypes)
        self.ibot = IBOTPatchLoss(patch_prototypes or prototypes)
        self.koleo = KoLeoLoss()
        self.with_sinkhorn = with_sinkhorn

    def forward(self, student, teacher, global_crops, local_crops, masked, temperature):
        """Takes vit2d's batch, and returns the terms and the student's tokens. lightly's batches go crop by crop."""
        images = global_crops.transpose(0, 1).flatten(0, 1)
        masked = masked.transpose(0, 1).flatten(0, 1)
        with_prefix = F.pad(masked, (student.backbone.vit.num_prefix_tokens, 0))
        with torch.no_grad():
            taught = teacher.backbone.encode(images)
            of_crops = self._assigned(teacher.head(taught[:, 0]), temperature)
            of_patches = self._assigned(teacher.patch_head(taught[with_prefix]), temperature)
        tokens = student.backbone.encode(images, mask=with_prefix)
        of_local = student.backbone.encode(local_crops.transpose(0, 1).flatten(0, 1))[:, 0]
        logits = student.head(torch.cat([tokens[:, 0], of_local])).split(len(global_crops))
        terms = {
            "dino": self.dino(of_crops.chunk(2), logits, temperature),
            "ibot": self.ibot(of_patches, student.patch_head(tokens[with_prefix]), masked[:, None], temperature),
            "koleo": 0.1 * sum(map(self.koleo, tokens[:, 0].chunk(2))),
        }
        return terms, tokens

    def _assigned(self, logits, temperature):
        """With Sinkhorn, returns logits whose softmax in lightly's losses, with no centre, is its assignment."""
        if not self.with_sinkhorn:
            return logits
        self.dino.center.zero_()
        self.ibot.center.center.zero_()
        return sinkhorn(logits, 3, temperature).clamp(min=torch.finfo(logits.dtype).tiny).log() * temperature

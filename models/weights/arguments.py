"""What published ViTs have in the settings that leave no key in a state dict."""

from collections.abc import Mapping
from typing import Any

# By width, from timm's, open_clip's and torchvision's pretrained models.
_HEADS = {
    **{width: width // 64 for width in (192, 256, 320, 384, 512, 640, 768, 832, 896, 1024, 1536)},
    **dict.fromkeys((1152, 1280, 1408, 1664, 1792), 16),
    **dict.fromkeys((2432, 4096), 32),
}
# The mean and deviation that a file's pixels were normalised with, and by whom.
NORMALISATIONS = {
    "DeiT, DINO and MAE": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    "Google's ViT and SigLIP": ([0.5], [0.5]),
    "most of CLIP": ([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]),
}


def published_heads(facts: Mapping[str, Any]) -> list[int]:
    """Returns the numbers of heads that published ViTs with these Architecture fields have."""
    width = facts["embed_dim"]
    if facts["embed_norm_layer"] == "rmsnorm" and width % 128 == 0:  # AIMv2
        return [width // 128]
    has_layer_scale = facts["init_values"] is not None
    if width == 384 and not has_layer_scale and not facts["pre_norm"]:  # MoCo v3 has 12
        return [6, 12]
    if width == 768 and facts["depth"] == 8:  # timm's first vit_small has 8
        return [8, 12]
    if width == 1280 and facts["pos_embed"] == "none":  # DINOv3 has 20
        return [16, 20]
    if width == 1536 and (not has_layer_scale or facts["pre_norm"]):  # SigLIP 2 and the Perception Encoder have 16
        return [16, 24]
    return [_HEADS[width]] if width in _HEADS else []

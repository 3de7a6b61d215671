"""CLIP's vision tower, whose names SigLIP shares in part."""

from ....preprocessing import Preprocessing
from ...contents import Source, Weights
from ..keys import rename_keys
from .family import in_blocks
from .settings import fields_from_config, with_settings
from .vit import MLP

_BLOCK = {f"self_attn.{part}_proj": f"attn.{part}" for part in "qkv"} | MLP
_BLOCK |= {"self_attn.out_proj": "attn.proj", "layer_norm1": "norm1", "layer_norm2": "norm2"}
TOWER = in_blocks("encoder.layers", _BLOCK) | {
    "embeddings.position_embedding.weight": "pos_embed",
    "embeddings.patch_embedding": "patch_embed.proj",
    "post_layernorm": "norm",
}
UNUSED_KEYS = r"^logit_(scale|bias)$|position_ids$"
_TABLE = TOWER | {
    "embeddings.class_embedding": "cls_token",
    "pre_layrnorm": "norm_pre",  # transformers' spelling
    "visual_projection": "projection",
}


def from_clip(source: Source) -> Weights | None:
    if "embeddings.class_embedding" not in source.tensors:
        return None
    tensors, unused = rename_keys(source.tensors, _TABLE, unused=UNUSED_KEYS)
    tensors["cls_token"] = tensors["cls_token"].reshape(1, 1, *tensors["cls_token"].shape)
    tensors["pos_embed"] = tensors["pos_embed"].reshape(1, *tensors["pos_embed"].shape)
    config = {"hidden_act": "quick_gelu", **source.config.get("vision_config", source.config)}
    known = fields_from_config(config, 1e-5) | {"global_pool": "token", "interpolate_antialias": False}
    weights = Weights("Hugging Face CLIP", tensors, known, unused=unused)
    weights.has_text_tower = "logit_scale" in source.tensors
    if "classifier.weight" in tensors:
        # CLIPForImageClassification averages the patches, and leaves the last norm to the class token.
        tensors |= {f"head.{part}": tensors.pop(f"classifier.{part}") for part in ("weight", "bias")}
        unused += [name for name in ("norm.weight", "norm.bias") if tensors.pop(name, None)]
        known["global_pool"] = "avg"
    mean = (0.48145466, 0.4578275, 0.40821073)
    std = (0.26862954, 0.26130258, 0.27577711)
    return with_settings(weights, source, Preprocessing(mean, std, 1.0, style="transformers"))

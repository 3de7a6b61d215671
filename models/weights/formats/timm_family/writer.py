"""Builds timm's model for an architecture, and writes the folder from which timm builds it.

timm's config.json holds a model's name and plain arguments, and a name brings defaults that no argument can state. So
the writer tries a few names: it builds each on the meta device, reads it back as if it were a file, and takes the first
whose architecture equals the one to export. A field that timm would drop therefore is noticed and refused.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import timm
from torch import nn

from ....architecture import Architecture, ratio_for
from ....checkpoint import Description
from ....errors import InputError
from ....preprocessing import Preprocessing
from ...contents import Export, LazyTensor, Weights
from ...detection import detect_architecture
from .introspection import fields_without_keys, timm_meta_model
from .names import EVA_FIELDS, from_timm_names, is_eva, timm_layer_names, timm_names

Call = tuple[str, dict[str, Any]]  # the name and the arguments for `create_model`
# A config.json can hold no class, so a model's name brings its MLP's and its norms'. model_args replaces all else.
_VITS = {
    "mlp": ("vit_base_patch16_224", "vit_base_patch16_clip_224"),
    "swiglu_packed": ("vit_giant_patch14_dinov2",),
    "swiglu": ("aimv2_large_patch14_224",),
}
_EVAS = ("eva_giant_patch14_224", "vit_small_patch16_dinov3", "vit_pe_spatial_tiny_patch16_512")
_EVA_WITH_RMSNORM = "vit_base_patch16_sapiens2"


def timm_model(spec: Architecture) -> nn.Module:
    """Returns timm's model for the architecture, with random weights and without dropout."""
    name, arguments, _ = _call_for(spec)
    model = timm.create_model(name, **arguments)
    for layer in model.modules():
        if hasattr(layer, "eps"):
            layer.eps = spec.norm_eps
    return model.eval()


def to_timm(description: Description) -> Export:
    spec = description.architecture
    preprocessing = description.preprocessing
    assert preprocessing is not None
    name, arguments, eps = _call_for(spec)
    if spec.norm_eps != eps:
        raise InputError(
            f"timm's config cannot state the norms' eps of {spec.norm_eps:g}, so its outputs would differ a little. "
            f"To accept that, add --set model.norm_eps={eps:g}. --format transformers and vit2d keep the eps."
        )
    config = {
        "architecture": name,
        "num_classes": spec.num_classes,
        "num_features": spec.embed_dim,
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": list(spec.sample_shape),
            "fixed_input_size": True,
            "interpolation": preprocessing.interpolation,
            "crop_pct": preprocessing.crop_pct,
            "crop_mode": _crop_mode(preprocessing),
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "num_classes": spec.num_classes,
            "classifier": "head",
        },
    }
    if description.class_names:
        config["label_names"] = description.class_names
    # timm's loader passes over a mask token for its ViT. For its Eva it takes one as a sign to move the last norm.
    keeps_mask_token = spec.mask_token and not is_eva(spec)
    notes = []
    if spec.mask_token and not keeps_mask_token:
        notes.append("timm's Eva has no mask token, on which no output depends. --format vit2d keeps it.")
    return Export({"config.json": config}, notes, partial(timm_names, spec, mask_token=keeps_mask_token))


def _crop_mode(preprocessing: Preprocessing) -> str:
    if preprocessing.squash:
        return "squash"
    return "border" if preprocessing.border else "center"


def _call_for(spec: Architecture) -> tuple[str, dict[str, Any], float]:
    """Returns the name and arguments that give this model, with its eps if any do, and the eps that they give."""
    with_other_eps = []
    differences = []
    candidates = _eva_calls(spec) if is_eva(spec) else _vit_calls(spec)
    for name, arguments in candidates:
        built = _read_back(name, arguments)
        if built is None:
            continue
        different = spec.differs_from(built.supposing({"depth": spec.depth, "norm_eps": spec.norm_eps}))
        if different:
            differences.append(different)
        elif built.norm_eps == spec.norm_eps:
            return name, arguments, built.norm_eps
        else:
            with_other_eps.append((name, arguments, built.norm_eps))
    if not with_other_eps:
        fewest = min(differences, key=len, default=["act_layer"])
        values = " or ".join(f"{field}={getattr(spec, field)}" for field in fewest)
        raise InputError(f"timm has no such model: its {'Eva' if is_eva(spec) else 'ViT'} cannot have {values}")
    return with_other_eps[0]


def _read_back(name: str, arguments: dict[str, Any]) -> Architecture | None:
    """Returns the architecture that timm builds from this call, with one block. None if vit2d has no such model."""
    pool = "token" if arguments["global_pool"] == "token_avg" else arguments["global_pool"]
    model = timm_meta_model(name, arguments | {"depth": 1, "global_pool": pool})
    tensors, known = from_timm_names({key: LazyTensor.of(tensor) for key, tensor in model.state_dict().items()})
    try:
        built = Weights("timm", tensors, known | fields_without_keys(name, model))
    except InputError:  # such as an eps that only some of its norms take
        return None
    detect_architecture(built, name)
    return Architecture().supposing(built.known_fields)


def _vit_calls(spec: Architecture) -> Iterator[Call]:
    """Yields calls of timm's ViT. timm ignores an argument that is None, so others must undo a name's defaults."""
    arguments = {key: value for key, value in spec.timm_arguments().items() if key != "mlp_layer"}
    if spec.mlp_layer != "mlp":
        arguments |= {key: getattr(spec, key) for key in ("class_token", "proj_bias", "norm_layer")}
        arguments |= {"init_values": spec.init_values or 0, "fc_norm": spec.normalises_after_pooling}
        arguments["embed_norm_layer"] = "" if spec.embed_norm_layer == "none" else spec.embed_norm_layer
    without_norm_layers = {key: value for key, value in arguments.items() if value not in ("layernorm", "rmsnorm")}
    for name in _VITS[spec.mlp_layer]:
        yield name, arguments
        yield name, without_norm_layers


def _eva_calls(spec: Architecture) -> Iterator[Call]:
    """Yields calls of timm's Eva."""
    arguments = {key: getattr(spec, key) for key in EVA_FIELDS} | {
        "mlp_ratio": ratio_for(spec.hidden_dim, spec.embed_dim),
        "swiglu_mlp": spec.mlp_layer != "mlp",
        "swiglu_align_to": 1 if len(timm_layer_names(spec, "fc1")) > 1 else 0,  # any alignment gives two matrices
        "scale_mlp": spec.scale_mlp_norm,
        "scale_attn_inner": spec.scale_attn_norm,
        "attn_type": "rope" if spec.qkv_bias and spec.key_bias else "eva",
        "num_reg_tokens": spec.reg_tokens,
        "use_abs_pos_emb": spec.pos_embed == "learn",
        "use_rot_pos_emb": spec.rope_type != "none",
        "rope_type": "dinov3" if spec.rope_type == "dinov3" else "cat",
        "dynamic_img_size": spec.dynamic_img_size or spec.rope_type == "dinov3",
        "use_pre_transformer_norm": spec.pre_norm,
        "use_post_transformer_norm": spec.final_norm and not spec.normalises_after_pooling,
        "use_fc_norm": spec.final_norm and spec.normalises_after_pooling,
        "attn_pool_num_heads": spec.pool_heads,
        "attn_pool_mlp_ratio": spec.pool_mlp_ratio,
    }
    if spec.norm_layer == "rmsnorm":
        yield _EVA_WITH_RMSNORM, arguments | {"num_kv_heads": spec.num_heads, "rope_rescale_coords": 1.0}
    else:
        yield from ((name, arguments) for name in _EVAS)

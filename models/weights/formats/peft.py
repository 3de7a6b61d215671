"""Writes LoRA's adapters and the head alone, as PEFT saves them for timm's model."""

import shlex
from functools import partial

from torch import Tensor

from ...architecture import Architecture
from ...checkpoint import Base, Description
from ...errors import InputError
from ..adapt import lora_layers
from ..contents import Export, Weights
from .timm_family import is_eva, timm_layer_names, to_timm

_BRANCHES = {"qkv": "attn", "proj": "attn", "fc1": "mlp", "fc2": "mlp"}


def to_peft(description: Description) -> Export:
    spec = description.architecture
    base = description.base
    if spec.lora is None:
        raise InputError("these weights have no adapters for PEFT: they were not trained with model.lora")
    to_timm(description)  # refuses a model that timm cannot build
    if is_eva(spec) and spec.qkv_fused and spec.qkv_bias and not spec.key_bias and "qkv" in spec.lora.targets:
        raise InputError(
            "timm's Eva reads qkv's weight without calling that layer, so PEFT's adapter would have no effect there. "
            "Export the merged model with --format timm, or train with model.lora.targets=[proj,fc1,fc2]."
        )
    layers = [
        rf"{_BRANCHES[target]}\.{part}" for target in spec.lora.targets for part in timm_layer_names(spec, target)
    ]
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base.location if base else None,
        "r": spec.lora.rank,
        "lora_alpha": spec.lora.alpha,
        "target_modules": rf"blocks\.\d+\.({'|'.join(layers)})",
        "modules_to_save": ["head"] if spec.num_classes else None,
        "inference_mode": True,
    }
    return Export(
        {"adapter_config.json": config},
        [],
        partial(_peft_names, spec),
        has_description=False,
        file_name="adapter_model.safetensors",
        key_pattern=r"\.lora\.|^head\.",
    )


def base_of_adapters(weights: Weights, spec: Architecture) -> tuple[Base | None, list[str]]:
    """Returns the weights to which the adapters belong, and notes on how to make timm's model of them."""
    while weights.opened_base is not None and weights.opened_base.known_fields.get("lora") == spec.lora:
        weights = weights.opened_base  # its adapters were continued
    if weights.base is None or weights.opened_base is None:
        return None, ["these weights name no base, so the adapters fit only the body that they were saved with"]
    if weights.base.bf16_weights or weights.quantized_in_training:
        raise InputError(
            "the adapters were trained on a quantized or bf16 body, and PEFT would put them on the exact one, which "
            "gives other outputs. Export the merged model with --format timm."
        )
    opened = weights.opened_base
    base_spec = Architecture().supposing({"num_heads": spec.num_heads} | opened.assumed | opened.known_fields)
    changed = [name for name in spec.differs_from(base_spec) if name not in ("num_classes", "fc_norm")]
    values = {name: getattr(spec, name) for name in changed} | {"num_classes": 0}
    if "global_pool" in changed or spec.normalises_after_pooling != base_spec.normalises_after_pooling:
        values["fc_norm"] = spec.normalises_after_pooling
    if "num_heads" not in opened.known_fields:
        values["num_heads"] = spec.num_heads
    values |= {name: getattr(spec, name) for name in opened.unsettled}
    command = ["vit2d", "export", weights.base.location, "FOLDER"]
    for name, value in values.items():
        command += ["--set", f"model.{name}={list(value) if isinstance(value, tuple) else value}"]
    if opened.preprocessing is None and weights.preprocessing is not None:
        command += ["--set", f"data.mean={list(weights.preprocessing.mean)}"]
        command += ["--set", f"data.std={list(weights.preprocessing.std)}"]
    return weights.base, [
        f"the adapters fit timm's model, with num_classes={spec.num_classes}, of: {shlex.join(command)}"
    ]


def _peft_names(spec: Architecture, state: dict[str, Tensor]) -> dict[str, Tensor]:
    named = {name: tensor for name, tensor in state.items() if name.startswith("head.")}
    for layer in lora_layers(state):
        branch, _, target = layer.rpartition(".")
        parts = timm_layer_names(spec, target)
        b = state[f"{layer}.lora.B"]
        a_factors = state[f"{layer}.lora.A"].split(b.shape[1])  # one per part, or one that all parts share
        for index, (part, b_factor) in enumerate(zip(parts, b.chunk(len(parts)), strict=True)):
            named[f"{branch}.{part}.lora_A.weight"] = a_factors[index % len(a_factors)].clone()
            named[f"{branch}.{part}.lora_B.weight"] = b_factor.clone()
    return {f"base_model.model.{name}": tensor for name, tensor in named.items()}

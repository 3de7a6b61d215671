"""LoRA's adapters and the head alone, as PEFT saves them for timm's model."""

from functools import partial

from torch import Tensor

from ...architecture import Architecture
from ...errors import InputError
from ..adapters import adapted_layers
from ..contents import Description, Export
from .timm_family import is_eva, matrices_of

_BRANCHES = {"qkv": "attn", "proj": "attn", "fc1": "mlp", "fc2": "mlp"}


def to_peft(description: Description) -> Export:
    spec, base = description.architecture, description.base
    if spec.lora is None:
        raise InputError("these weights have no adapters for PEFT: they were not trained with model.lora")
    layers = [rf"{_BRANCHES[target]}\.{part}" for target in spec.lora.targets for part in matrices_of(spec, target)]
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base.location if base else None,
        "r": spec.lora.rank,
        "lora_alpha": spec.lora.alpha,
        "target_modules": rf"blocks\.\d+\.({'|'.join(layers)})",
        "modules_to_save": ["head"] if spec.num_classes else None,
        "inference_mode": True,
    }
    notes = [
        f"the adapters fit timm's model of {base.location if base else 'their base'} with img_size={spec.img_size} and "
        f"num_classes={spec.num_classes}. `vit2d export` writes that from a base in another format"
    ]
    if is_eva(spec) and spec.qkv_fused and spec.qkv_bias and not spec.key_bias and "qkv" in spec.lora.targets:
        notes.append(
            "timm's Eva reads qkv's weight without calling that layer, so call PEFT's merge_and_unload() first"
        )
    return Export(
        {"adapter_config.json": config},
        notes,
        partial(_peft_names, spec),
        is_described=False,
        file_name="adapter_model.safetensors",
        takes=r"\.lora\.|^head\.",
    )


def _peft_names(spec: Architecture, state: dict[str, Tensor]) -> dict[str, Tensor]:
    named = {name: tensor for name, tensor in state.items() if name.startswith("head.")}
    for layer in adapted_layers(state):
        branch, _, target = layer.rpartition(".")
        parts, a, b = matrices_of(spec, target), state[f"{layer}.lora.A"], state[f"{layer}.lora.B"]
        each_a = a.split(b.shape[1])
        for number, (part, own_b) in enumerate(zip(parts, b.chunk(len(parts)), strict=True)):
            named[f"{branch}.{part}.lora_A.weight"] = each_a[number % len(each_a)].clone()
            named[f"{branch}.{part}.lora_B.weight"] = own_b.clone()
    return {f"base_model.model.{name}": tensor for name, tensor in named.items()}

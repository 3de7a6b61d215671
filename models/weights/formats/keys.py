"""Renames keys between a format and timm, and fuses or splits the layers that they store differently."""

import re
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from ..contents import LazyTensor


def rename_key(name: str, table: Iterable[tuple[str, str]]) -> str:
    """Replaces the start of `name` by the first row that matches. `#` stands for a block's number."""
    for old, new in table:
        match = re.match(re.escape(old).replace(r"\#", r"(\d+)") + r"(?=\.|$)", name)
        if match:
            start = new.replace("#", match[1]) if "#" in old else new
            return start + name[match.end() :]
    return name


def rename_keys(
    tensors: Mapping[str, LazyTensor], table: Mapping[str, str], unused: str = "$^"
) -> tuple[dict[str, LazyTensor], list[str]]:
    """Returns the tensors under timm's names with their layers fused, and the keys that match `unused`."""
    skipped = [name for name in tensors if re.search(unused, name)]
    renamed = {rename_key(name, table.items()): tensor for name, tensor in tensors.items() if name not in skipped}
    fuse_layers(renamed)
    return renamed, skipped


def fuse_layers(tensors: dict[str, LazyTensor]) -> None:
    """Makes one matrix of attention's q, k and v, and one of an MLP's fc1_g and fc1_x."""
    for layer in [name.removesuffix("q.weight") for name in tensors if name.endswith(".attn.q.weight")]:
        weights = [f"{layer}{part}.weight" for part in "qkv"]
        if not all(name in tensors and tensors[name].shape == tensors[weights[0]].shape for name in weights):
            continue
        zeros = LazyTensor.zeros(tensors[weights[0]].shape[0])
        tensors[f"{layer}qkv.weight"] = LazyTensor.cat([tensors.pop(name) for name in weights])
        q_bias, k_bias, v_bias = (tensors.pop(f"{layer}{part}.bias", None) for part in "qkv")
        if k_bias is not None:
            tensors[f"{layer}qkv.bias"] = LazyTensor.cat([q_bias or zeros, k_bias, v_bias or zeros])
        elif q_bias or v_bias:
            tensors |= {f"{layer}q_bias": q_bias or zeros, f"{layer}v_bias": v_bias or zeros}
    for gate in [name for name in tensors if ".mlp.fc1_g." in name]:
        values = gate.replace("fc1_g", "fc1_x")
        if values in tensors:
            tensors[gate.replace("fc1_g", "fc1")] = LazyTensor.cat([tensors.pop(gate), tensors.pop(values)])


def split_layer(state: dict[str, Tensor], fused: str, parts: Sequence[str]) -> None:
    """Splits each block's layer named `fused` into `parts`. They are copies, as safetensors refuses shared memory."""
    for name in [name for name in state if re.search(rf"^blocks\.\d+\.\w+\.{fused}\.(weight|bias)$", name)]:
        for part, tensor in zip(parts, state.pop(name).chunk(len(parts)), strict=True):
            state[name.replace(f".{fused}.", f".{part}.")] = tensor.clone()

"""Tables that rename keys between a format and timm."""

import re
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ..contents import LazyTensor


def rename(name: str, table: Iterable[tuple[str, str]]) -> str:
    """Replaces the start of `name` by the first row that fits. `#` stands for a block's number."""
    for old, new in table:
        if found := re.match(re.escape(old).replace(r"\#", r"(\d+)") + r"(?=\.|$)", name):
            return (new.replace("#", found[1]) if "#" in old else new) + name[found.end() :]
    return name


def renamed(
    tensors: Mapping[str, LazyTensor], table: Mapping[str, str], unused: str = "$^"
) -> tuple[dict[str, LazyTensor], list[str]]:
    """The tensors under timm's names, and the keys that match `unused`. Parts named q, k and v are joined."""
    skipped = [name for name in tensors if re.search(unused, name)]
    result = {rename(name, table.items()): tensor for name, tensor in tensors.items() if name not in skipped}
    join_parts(result)
    return result, skipped


def join_parts(tensors: dict[str, LazyTensor]) -> None:
    """Makes one matrix of attention's q, k and v, and one of an MLP's fc1_g and fc1_x."""
    for layer in [name.removesuffix("q.weight") for name in tensors if name.endswith(".attn.q.weight")]:
        weights = [f"{layer}{part}.weight" for part in "qkv"]
        if not all(name in tensors and tensors[name].shape == tensors[weights[0]].shape for name in weights):
            continue
        zeros = LazyTensor.zeros(tensors[weights[0]].shape[0])
        tensors[f"{layer}qkv.weight"] = joined([tensors.pop(name) for name in weights])
        query, key, value = (tensors.pop(f"{layer}{part}.bias", None) for part in "qkv")
        if key is not None:
            tensors[f"{layer}qkv.bias"] = joined([query or zeros, key, value or zeros])
        elif query or value:
            tensors |= {f"{layer}q_bias": query or zeros, f"{layer}v_bias": value or zeros}
    for gate in [name for name in tensors if ".mlp.fc1_g." in name]:
        if (values := gate.replace("fc1_g", "fc1_x")) in tensors:
            tensors[gate.replace("fc1_g", "fc1")] = joined([tensors.pop(gate), tensors.pop(values)])


def split_parts(state: dict[str, Tensor], whole: str, parts: Sequence[str]) -> None:
    """The opposite, for each layer named `whole`. The parts are copies, since safetensors refuses shared memory."""
    for name in [name for name in state if re.search(rf"^blocks\.\d+\.\w+\.{whole}\.(weight|bias)$", name)]:
        for part, tensor in zip(parts, state.pop(name).chunk(len(parts)), strict=True):
            state[name.replace(f".{whole}.", f".{part}.")] = tensor.clone()


def joined(parts: list[LazyTensor]) -> LazyTensor:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])

    def load() -> Tensor:
        whole = torch.empty(shape, dtype=parts[0].dtype)
        for part, place in zip(parts, whole.split([part.shape[0] for part in parts]), strict=True):
            place.copy_(part.load())
        return whole

    return LazyTensor(shape, parts[0].dtype, load)

"""Tables that rename keys between a format and timm."""

import re
from collections.abc import Iterable, Mapping

import torch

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
    for name in [name for name in result if ".attn.q." in name]:
        siblings = [name.replace(".q.", f".{part}.") for part in "qkv"]
        if all(sibling in result for sibling in siblings):
            result[name.replace(".q.", ".qkv.")] = _joined([result.pop(sibling) for sibling in siblings])
    return result, skipped


def _joined(parts: list[LazyTensor]) -> LazyTensor:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])

    def load() -> torch.Tensor:
        whole = torch.empty(shape, dtype=parts[0].dtype)
        for part, place in zip(parts, whole.split([part.shape[0] for part in parts]), strict=True):
            place.copy_(part.load())
        return whole

    return LazyTensor(shape, parts[0].dtype, load)

"""Finds the backbone among a source's tensors by its keys, under whatever prefix its authors gave it."""

import re
from collections.abc import Collection

from ...errors import InputError, some_of
from ..contents import Source
from .files import EMA_KEY

_TRAINING_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# A key that every ViT has once, as timm, torchvision and transformers spell it. The second serves for part of a model,
# and for open_clip.
_LANDMARKS = (
    re.compile(r"(|.*\.)(patch_embed\.proj|conv_proj|embeddings\.patch_embeddings?(\.projection)?)\.weight"),
    re.compile(r"(|.*\.)(blocks\.0\.attn\.qkv\.weight|patch_embed\.backbone\..*|class_embedding)"),
)
# The layers that transformers keeps outside its backbone, and that its readers know.
_TRANSFORMERS_EXTRAS = re.compile(
    r"(classifier|visual_projection)\.|decoder\.(decoder_|mask_token)|logit_(scale|bias)$"
)


def find_backbone(source: Source, chosen: str | None) -> tuple[list[str], list[str]]:
    """Leaves the backbone in `source.tensors`, and the rest of the module that holds it in `source.wrapper_tensors`.

    Both lose their prefix. Returns the keys that are in neither, and notes.
    """
    tensors = {_TRAINING_WRAPPERS.sub("", name): tensor for name, tensor in source.tensors.items()}
    prefixes = _backbone_prefixes(tensors)
    if not prefixes:
        source.tensors = tensors
        return [], []
    prefix = _choose_prefix(prefixes, chosen, source.origin)
    other_backbones = tuple(other for other in prefixes if not prefix.startswith(other))
    unused = [name for name in tensors if name.startswith(other_backbones)]
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(other_backbones)}
    source.tensors = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}

    if _has_transformers_keys(source) and not any("attention" in name for name in source.tensors):
        # transformers 5 saves the blocks of ViTMSN's classifier without the ViT's prefix.
        source.tensors |= {name: tensors.pop(name) for name in list(tensors) if name.startswith("encoder.layer.")}

    # The wrapper is the innermost module around the backbone that has tensors of its own.
    wrapper = prefix
    while wrapper and not any(name.startswith(wrapper) for name in tensors):
        wrapper = re.sub(r"[^.]*\.$", "", wrapper)
    for name, tensor in tensors.items():
        short = name.removeprefix(wrapper)
        # At the top level of a file with several backbones, a tensor may belong to any of them.
        if not name.startswith(wrapper) or (other_backbones and not wrapper):
            unused.append(name)
        elif _TRANSFORMERS_EXTRAS.match(short) and short not in source.tensors and _has_transformers_keys(source):
            source.tensors[short] = tensor
        else:
            source.wrapper_tensors[short] = tensor
    if len(prefixes) == 1:
        return unused, []
    return unused, [f"of {len(prefixes)} ViTs in it, this is {_quoted(prefix)} (model.prefix)"]


def _backbone_prefixes(names: Collection[str]) -> list[str]:
    for landmark in _LANDMARKS:
        prefixes = {match[1] for match in map(landmark.fullmatch, names) if match}
        if prefixes:
            return sorted(prefixes)
    return []


def _choose_prefix(prefixes: list[str], chosen: str | None, origin: str) -> str:
    """Returns the prefix that the user chose, or else the one that is plainly meant."""
    listing = some_of([_quoted(prefix) for prefix in prefixes])
    if chosen is not None:
        start = chosen.removesuffix(".") + "." if chosen else ""
        if start in prefixes:
            return start
        candidates = [prefix for prefix in prefixes if prefix.startswith(start)]
        if len(candidates) != 1:
            raise InputError(f"model.prefix is '{chosen}', and {origin} has its ViTs under {listing}")
        return candidates[0]
    # Self-distillation publishes its teacher. An average is taken only when it is asked for.
    teachers = [prefix for prefix in prefixes if "teacher" in prefix]
    not_averaged = [prefix for prefix in prefixes if not EMA_KEY.search(prefix)]
    for candidates in (teachers, not_averaged, prefixes):
        if len(candidates) == 1:
            return candidates[0]
    raise InputError(f"{origin} holds several ViTs, under {listing}. Name one with model.prefix.")


def _has_transformers_keys(source: Source) -> bool:
    return any(name.startswith("embeddings.") for name in source.tensors)


def _quoted(prefix: str) -> str:
    return f"'{prefix.removesuffix('.')}'"

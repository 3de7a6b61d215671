"""Finding the ViT among a source's tensors, by its keys, under whatever names its authors wrapped it in."""

import re

from ...errors import InputError, some_of
from ..contents import Source
from .files import AVERAGED

_TRAINING_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# A key that every ViT has once, as timm, torchvision and transformers spell it. The second serves for part of a model,
# and for open_clip.
_LANDMARKS = (
    re.compile(r"(|.*\.)(patch_embed\.proj|conv_proj|embeddings\.patch_embeddings?(\.projection)?)\.weight"),
    re.compile(r"(|.*\.)(blocks\.0\.attn\.qkv\.weight|patch_embed\.backbone\..*|class_embedding)"),
)
# What transformers keeps beside its ViT.
_BELONGING = re.compile(r"(classifier|visual_projection)\.|decoder\.(decoder_|mask_token)|logit_(scale|bias)$")


def find_vit(source: Source, chosen: str | None) -> tuple[list[str], list[str]]:
    """Leaves the ViT in `source.tensors` and its holder's other tensors in `source.around`, both without the prefix.

    Returns the keys that are in neither, and notes.
    """
    tensors = {_TRAINING_WRAPPERS.sub("", name): tensor for name, tensor in source.tensors.items()}
    prefixes: list[str] = []
    for landmark in _LANDMARKS:
        prefixes = prefixes or sorted({found[1] for name in tensors if (found := landmark.fullmatch(name))})
    if not prefixes:
        source.tensors = tensors
        return [], []
    prefix = _choose(prefixes, chosen, source.origin)
    rivals = tuple(other for other in prefixes if not prefix.startswith(other))
    unused = [name for name in tensors if name.startswith(rivals)]
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(rivals)}
    source.tensors = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}

    if _is_of_transformers(source) and not any("attention" in name for name in source.tensors):
        # transformers 5 saves the blocks of ViTMSN's classifier without the ViT's prefix.
        source.tensors |= {name: tensors.pop(name) for name in list(tensors) if name.startswith("encoder.layer.")}

    holder = prefix
    while holder and not any(name.startswith(holder) for name in tensors):
        holder = re.sub(r"[^.]*\.$", "", holder)
    for name, tensor in tensors.items():
        short = name.removeprefix(holder)
        if not name.startswith(holder) or (rivals and not holder):  # beside several ViTs, it may be any one's
            unused.append(name)
        elif _BELONGING.match(short) and short not in source.tensors and _is_of_transformers(source):
            source.tensors[short] = tensor
        else:
            source.around[short] = tensor
    notes = [f"of {len(prefixes)} ViTs in it, this is {_title(prefix)} (model.prefix)"] if len(prefixes) > 1 else []
    return unused, notes


def _choose(prefixes: list[str], chosen: str | None, origin: str) -> str:
    listing = some_of([_title(prefix) for prefix in prefixes])
    if chosen is not None:
        start = chosen.removesuffix(".") + "." if chosen else ""
        fitting = [prefix for prefix in prefixes if prefix == start] or [p for p in prefixes if p.startswith(start)]
        if len(fitting) != 1:
            raise InputError(f"model.prefix is '{chosen}', and {origin} has its ViTs under {listing}")
        return fitting[0]
    # Self-distillation publishes its teacher. An average is taken only when it is asked for.
    for fitting in ([p for p in prefixes if "teacher" in p], [p for p in prefixes if not AVERAGED.search(p)], prefixes):
        if len(fitting) == 1:
            return fitting[0]
    raise InputError(f"{origin} holds several ViTs, under {listing}. Name one with model.prefix.")


def _is_of_transformers(source: Source) -> bool:
    return any(name.startswith("embeddings.") for name in source.tensors)


def _title(prefix: str) -> str:
    return f"'{prefix.removesuffix('.')}'"

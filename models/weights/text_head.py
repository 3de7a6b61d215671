"""Builds a zero-shot classifier from class names, with CLIP's or SigLIP's text tower."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..parallel import slots
from ..vit import VisionTransformer2D
from .contents import Source
from .sources import WeightsSource, open_source

DEFAULT_TEMPLATES = ("a photo of a {}.",)
_NEEDS_EXTRA = "heads from text need transformers and sentencepiece: install vit2d with its 'text' extra"
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
Tower = Callable[[list[str]], Tensor]  # from prompts to their embeddings


def load_text_head(
    model: VisionTransformer2D,
    source: WeightsSource,
    class_names: Sequence[str],
    templates: Sequence[str] = DEFAULT_TEMPLATES,
) -> None:
    """Sets the head so that the logits are the source's, for each class's prompts averaged. Every rank calls this."""
    spec = model.architecture
    if spec.projection_dim is None and spec.global_pool != "map":
        raise InputError("a head can be built from text only on CLIP or SigLIP weights")
    if len(class_names) != model.num_classes:
        raise InputError(f"the model has {model.num_classes} classes, and {len(class_names)} names were given")
    for template in templates or [""]:
        if "{}" not in template:
            raise InputError(f"the prompt template '{template}' has no {{}} for the class name")
    head = model.grid.world.on_first_rank(lambda: _head_from_prompts(open_source(source), class_names, templates))
    if head["weight"].shape[1] != spec.head_inputs:
        raise InputError(f"the text tower gives {head['weight'].shape[1]} features, and the model {spec.head_inputs}")
    for slot in slots(model.head):
        slot.write(head[slot.attribute])
    model.architecture = replace(spec, cosine_head=spec.projection_dim is None)


@torch.no_grad()
def _head_from_prompts(source: Source, class_names: Sequence[str], templates: Sequence[str]) -> dict[str, Tensor]:
    if source.folder is None or "logit_scale" not in source.tensors or "text_config" not in source.config:
        raise InputError(
            f"{source.origin} is not a whole Hugging Face CLIP or SigLIP folder, with its text tower and tokenizer"
        )
    if not any((source.folder / name).exists() for name in _TOKENIZER_FILES):
        raise InputError(f"{source.folder} has no tokenizer files")
    try:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    except ImportError:
        raise InputError(_NEEDS_EXTRA) from None
    build_tower = _siglip_tower if "logit_bias" in source.tensors else _clip_tower
    tower = build_tower(transformers, source, tokenizer)
    rows = []
    for name in class_names:
        prompts = [template.replace("{}", name.replace("_", " ")) for template in templates]
        rows.append(F.normalize(tower(prompts), dim=-1).mean(0))
    bias = source.tensors["logit_bias"].load() if "logit_bias" in source.tensors else 0
    return {
        "weight": F.normalize(torch.stack(rows), dim=-1) * source.tensors["logit_scale"].load().float().exp(),
        "bias": torch.zeros(len(rows)) + bias,
    }


def _clip_tower(transformers: Any, source: Source, tokenizer: Any) -> Tower:
    settings = transformers.CLIPConfig.from_dict(source.config)
    settings.text_config.projection_dim = settings.projection_dim
    model = _load_tower(transformers.CLIPTextModelWithProjection(settings.text_config), source)
    max_length = settings.text_config.max_position_embeddings

    def embed(prompts: list[str]) -> Tensor:
        tokens = tokenizer(prompts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        return model(tokens["input_ids"], tokens["attention_mask"]).text_embeds

    return embed


def _siglip_tower(transformers: Any, source: Source, tokenizer: Any) -> Tower:
    settings = transformers.SiglipConfig.from_dict(source.config).text_config
    model = _load_tower(transformers.SiglipTextModel(settings), source)
    max_length = settings.max_position_embeddings

    def embed(prompts: list[str]) -> Tensor:
        # SigLIP pools its last position, and was trained on prompts that were padded to there and not masked.
        tokens = tokenizer(prompts, padding="max_length", truncation=True, max_length=max_length, return_tensors="pt")
        return model(tokens["input_ids"]).pooler_output

    return embed


def _load_tower(model: Any, source: Source) -> Any:
    """Loads a text model. Its keys start with `text_model` in some releases of transformers, and not in others."""
    stored = {name.removeprefix("text_model."): tensor for name, tensor in source.tensors.items()}
    model.load_state_dict({name: stored[name.removeprefix("text_model.")].load() for name in model.state_dict()})
    return model.eval()

"""A classifier made from class names by CLIP's text tower."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..parallel import slots
from ..vit import VisionTransformer2D
from .sources import WeightsSource, locate

DEFAULT_TEMPLATES = ("a photo of a {}.",)


def load_text_head(
    model: VisionTransformer2D,
    source: WeightsSource,
    class_names: Sequence[str],
    templates: Sequence[str] = DEFAULT_TEMPLATES,
) -> None:
    """Sets the head so that the logits are CLIP's, for each class's prompts averaged. Every rank calls this."""
    if model.architecture.projection_dim is None:
        raise InputError("a head can be built from text only on CLIP weights")
    if len(class_names) != model.num_classes:
        raise InputError(f"the model has {model.num_classes} classes, and {len(class_names)} names were given")
    for template in templates or [""]:
        if "{}" not in template:
            raise InputError(f"the prompt template '{template}' has no {{}} for the class name")
    weight = model.grid.world.on_first_rank(lambda: _embed(source, class_names, templates))
    for slot in slots(model.head):
        slot.write(weight if slot.attribute == "weight" else torch.zeros(len(class_names)))


@torch.no_grad()
def _embed(source: WeightsSource, class_names: Sequence[str], templates: Sequence[str]) -> Tensor:
    try:
        import transformers
    except ImportError:
        raise InputError("heads from text need transformers: install vit2d with its 'text' extra") from None
    found = locate(source)
    if found.folder is None or "logit_scale" not in found.tensors or "text_config" not in found.config:
        raise InputError(f"{found.origin} is not a whole Hugging Face CLIP folder, with its text tower and tokenizer")
    if not any((found.folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
        raise InputError(f"{found.folder} has no tokenizer files")
    settings = transformers.CLIPConfig.from_dict(found.config)
    settings.text_config.projection_dim = settings.projection_dim
    tower = transformers.CLIPTextModelWithProjection(settings.text_config).eval()
    tower.load_state_dict({name: found.tensors[name].load() for name in tower.state_dict()})
    tokenizer = transformers.AutoTokenizer.from_pretrained(found.folder, trust_remote_code=False)
    longest = settings.text_config.max_position_embeddings
    rows = []
    for name in class_names:
        prompts = [template.replace("{}", name.replace("_", " ")) for template in templates]
        tokens = tokenizer(prompts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        embeddings = tower(tokens["input_ids"], tokens["attention_mask"]).text_embeds
        rows.append(F.normalize(embeddings, dim=-1).mean(0))
    return F.normalize(torch.stack(rows), dim=-1) * found.tensors["logit_scale"].load().float().exp()

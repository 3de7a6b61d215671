"""Fine-tuning CLIP on captioned shards: each sample of the tar files in $DATA has an image and a .txt member.

The image tower is vit2d's ViT, and the text tower is transformers', which the extra `text` installs. The loss compares
every image with every caption of the global batch, on any grid and with any train.accumulation.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vit2d.engine import Batch, Setup, Task


class Towers(nn.Module):
    def __init__(self, vit: nn.Module, clip: Any) -> None:
        super().__init__()
        self.vit = vit
        self.text_model = clip.text_model.train()
        self.text_projection = clip.text_projection
        self.logit_scale = nn.Parameter(clip.logit_scale.detach().reshape(1))

    def forward(self, images: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # A rank may get no samples, which transformers cannot take, so it always gets one more.
        texts = self.text_model(F.pad(tokens, (0, 0, 0, 1))).pooler_output[:-1]
        scale = self.logit_scale.exp()
        image_embeddings = F.normalize(self.vit(images).to(scale.dtype), dim=1)
        text_embeddings = F.normalize(self.text_projection(texts).to(scale.dtype), dim=1)
        return image_embeddings, text_embeddings, scale


class ImageText(Task):
    labels = "text"

    def build(self, setup: Setup) -> nn.Module:
        import transformers

        self.grid = setup.grid
        # In eval, model.weights is the trained run, which records the CLIP that it started from.
        self.clip_name = setup.saved.get("clip_name", setup.config.model.weights)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.clip_name)
        clip = transformers.CLIPModel.from_pretrained(self.clip_name)
        self.context_length = clip.config.text_config.max_position_embeddings
        return Towers(setup.backbone(num_classes=0), clip)

    def state(self) -> dict[str, Any]:
        return {"clip_name": self.clip_name}

    def targets(self, text: str) -> dict[str, Tensor]:
        encoded = self.tokenizer(text, padding="max_length", truncation=True, max_length=self.context_length)
        return {"tokens": torch.tensor(encoded["input_ids"])}

    def forward(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        return model(batch.inputs, batch.targets["tokens"])

    def loss(self, outputs: tuple[Tensor, Tensor, Tensor], batch: Batch) -> dict[str, Tensor]:
        images, texts, scale = outputs
        partners = batch.first_sample + torch.arange(len(images), device=images.device)
        to_text = F.cross_entropy(scale * images @ self.grid.gather(texts).T, partners, reduction="none")
        to_image = F.cross_entropy(scale * texts @ self.grid.gather(images).T, partners, reduction="none")
        return {"image_to_text": to_text / 2, "text_to_image": to_image / 2}


task = ImageText()
model = {"weights": "openai/clip-vit-base-patch32"}
data = {"source": "shards", "root": os.environ.get("DATA", "data")}
train = {"batch_size": 256, "epochs": 5}
optimizer = {"lr": 1e-5}  # the text tower is outside the ViT, and would otherwise get a new head's rate

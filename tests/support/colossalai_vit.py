"""A ViT made of ColossalAI 0.5.0's own 2D layers. Import this only in a rank started `with_colossalai`."""

from collections import OrderedDict
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from vit2d.models.architecture import Architecture

# torch 2.16 has no `jit.script`. ColossalAI decorates helpers with it, of which its 2D layers call none.
with patch.object(torch.jit, "script", lambda function: function, create=True):
    import colossalai.legacy
    from colossalai.legacy import nn as layers
    from colossalai.legacy.context import ParallelMode
    from colossalai.legacy.context import random as seeds


def launch(processes: int) -> None:
    config = {"parallel": {"tensor": {"size": processes, "mode": "2d"}}}
    on_gpu = torch.cuda.is_available()
    start = dist.init_process_group

    def from_environment(*args: object, **kwargs: object) -> None:
        start(*args, **kwargs | {"init_method": "env://"})  # type: ignore[arg-type]

    with patch.object(dist, "init_process_group", from_environment):
        colossalai.legacy.launch_from_torch(config=config, backend="nccl" if on_gpu else "gloo", verbose=False)
    if not on_gpu:
        # Its layers keep a CUDA generator for each parallel mode, even without a GPU.
        vars(torch.cuda).update(
            get_rng_state=torch.get_rng_state,
            set_rng_state=torch.set_rng_state,
            manual_seed=torch.default_generator.manual_seed,
        )
        seeds.add_seed(ParallelMode.DATA, 0, overwrite=True)
        seeds.add_seed(ParallelMode.TENSOR, 1, overwrite=True)
        seeds.set_mode(ParallelMode.DATA)


class Block(nn.Module):
    def __init__(self, spec: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        width, linear = spec.embed_dim, partial(layers.Linear2D, dtype=dtype)
        self.head_dim = width // spec.num_heads
        self.norm1 = layers.LayerNorm2D(width, eps=1e-6, dtype=dtype)
        self.attn = nn.ModuleDict({"qkv": linear(width, 3 * width), "proj": linear(width, width)})
        self.norm2 = layers.LayerNorm2D(width, eps=1e-6, dtype=dtype)
        self.mlp = nn.ModuleDict({"fc1": linear(width, spec.hidden_dim), "fc2": linear(spec.hidden_dim, width)})

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attn["qkv"](self.norm1(x)).unflatten(-1, (-1, 3, self.head_dim)).unbind(3)
        mixed = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts))
        x = x + self.attn["proj"](mixed.transpose(1, 2).flatten(2))
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))


class ColossalViT(nn.Module):
    """Takes the whole batch and gives this row's logits."""

    def __init__(self, spec: Architecture, timm_state: dict[str, Tensor]) -> None:
        super().__init__()
        dtype = timm_state["cls_token"].dtype
        self.heads = spec.num_heads
        self.patch_embed = layers.PatchEmbedding2D(spec.img_size, spec.patch_size, 3, spec.embed_dim, dtype=dtype)
        self.blocks = nn.Sequential(*(Block(spec, dtype) for _ in range(spec.depth)))
        self.norm = layers.LayerNorm2D(spec.embed_dim, eps=1e-6, dtype=dtype)
        self.head = layers.Classifier2D(spec.embed_dim, spec.num_classes, dtype=dtype)
        self.loss = layers.CrossEntropyLoss2D()
        self.load_state_dict(self.from_timm(timm_state), strict=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.patch_embed(images))[:, :1])[:, 0])

    def from_timm(self, timm_state: dict[str, Tensor]) -> dict[str, Tensor]:
        state = OrderedDict()
        for name, tensor in timm_state.items():
            if ".qkv." in name:  # a column's outputs must be whole heads
                tensor = tensor.unflatten(0, (3, self.heads, -1)).transpose(0, 1).flatten(0, 2)
            name = f"patch_embed.{name}" if name in ("cls_token", "pos_embed") else name
            state[name.replace("patch_embed.proj.", "patch_embed.")] = tensor.clone()
        return state

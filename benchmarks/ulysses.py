"""DeepSpeed-Ulysses as a contender: its `DistributedAttention` in timm's blocks, with DDP for the gradients."""

import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel

from vit2d.models.parallel import World

from .contenders import Contender, Workload

FOLDER = Path(sys.prefix, "peers", "deepspeed")
INSTALL = f"DS_BUILD_OPS=0 pip install --no-deps --target {FOLDER} deepspeed hjson msgpack ninja py-cpuinfo einops"


class _Core(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [samples, tokens, heads, head width]."""
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2)


class _Split(nn.Module):
    """For a ViT with average pooling and no prefix token, whose rows of patches divide among the ranks."""

    def __init__(self, vit: Any, attention: nn.Module) -> None:
        super().__init__()
        self.vit, self.attention = vit, attention

    def forward(self, images: Tensor) -> Tensor:
        vit, rank, ranks = self.vit, dist.get_rank(), dist.get_world_size()
        x = vit.patch_embed.proj(images.chunk(ranks, 2)[rank]).flatten(2).mT + vit.pos_embed.chunk(ranks, 1)[rank]
        for block in vit.blocks:
            heads = block.attn.qkv(block.norm1(x)).unflatten(2, (3, block.attn.num_heads, -1)).unbind(2)
            x = x + block.attn.proj(self.attention(*heads, 0).flatten(2))
            x = x + block.mlp(block.norm2(x))
        return vit.head(vit.fc_norm(all_reduce(x.mean(1)) / ranks))


def deepspeed_ulysses(workload: Workload) -> Contender:
    world = World()
    sys.path.append(str(FOLDER))
    import deepspeed
    from deepspeed.sequence.layer import DistributedAttention

    deepspeed.init_distributed(dist.get_backend() if world.device.type == "cpu" else "nccl")
    attention = DistributedAttention(_Core(), dist.new_group(), scatter_idx=2, gather_idx=1)
    split = _Split(workload.timm_model(), attention).to(world.device)
    # Small buckets, so that the gradients of later blocks travel while earlier ones are computed.
    model = DistributedDataParallel(split, gradient_as_bucket_view=True, bucket_cap_mb=3)
    return Contender(model, lambda images, labels: F.cross_entropy(model(images), labels))

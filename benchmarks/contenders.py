"""The same training step in each framework, each at its best setting."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from vit2d.models import Grid, create_model, load_weights
from vit2d.models.architecture import Architecture
from vit2d.models.parallel import PRECISIONS, World
from vit2d.models.parallel.cpu import products
from vit2d.models.registry import outline

RATE = 1e-4


@dataclass(frozen=True)
class Workload:
    title: str
    model: str
    batch: int
    overrides: dict[str, Any] = field(default_factory=dict)
    megabits: int | None = None
    precision: str = "fp32"
    together: int = 3  # how many contenders fit in 24 GB beside vit2d

    @property
    def architecture(self) -> Architecture:
        return outline(self.model, **self.overrides).architecture

    @property
    def settings(self) -> dict[str, Any]:
        """The workload as a config."""
        model = {"name": self.model, "num_classes": self.architecture.num_classes, **self.overrides}
        return {"recipe": "none", "model": model, "train": {"batch_size": self.batch, "precision": self.precision}}

    def timm_model(self) -> nn.Module:
        """With the same random weights in every process."""
        with torch.device("meta"):
            spec = self.architecture
            model = VisionTransformer(**spec.timm_arguments(), drop_path_rate=spec.drop_path_rate)
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.to_empty(device="cpu").named_parameters():
            parameter.detach().uniform_(-0.035, 0.035, generator=generator).add_(
                float("norm" in name and "weight" in name)
            )
        return model

    def samples(self) -> tuple[Tensor, Tensor]:
        spec, generator = self.architecture, torch.Generator().manual_seed(1)
        images = torch.randn(self.batch, *spec.sample_shape, generator=generator)
        return images, torch.randint(spec.num_classes, (self.batch,), generator=generator)


@dataclass(frozen=True)
class Contender:
    """`loss` maps the global batch to a loss whose mean over all ranks is the batch's."""

    model: nn.Module
    loss: Callable[[Tensor, Tensor], Tensor]


def training_step(contender: Contender, images: Tensor, labels: Tensor) -> Callable[[], Tensor]:
    """Forward, backward and fused AdamW. The step returns its loss."""
    by_mesh: dict[Any, list[Tensor]] = {}  # a fused step cannot mix meshes, and TP + FSDP2 has two
    for parameter in contender.model.parameters():
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_mesh.values()], lr=RATE, fused=True)

    def step() -> Tensor:
        loss = contender.loss(images, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def vit2d(
    workload: Workload,
    rows: int,
    cols: int,
    skip_work: bool = True,
    own_kernel: bool = True,
    transport: str = "auto",
    device: str = "auto",
    token_split: int = 1,
    **options: Any,
) -> Contender:
    """Without `own_kernel`, it multiplies matrices with the kernel that the peers get from torch."""
    if not own_kernel:
        vars(products)["onednn_is_faster"] = lambda: False
    grid = Grid(rows, cols, transport=transport, device=device, token_split=token_split)
    model: Any = create_model(workload.model, grid=grid, precision=workload.precision, **options, **workload.overrides)
    load_weights(model, workload.timm_model().state_dict(), quiet=True)
    if not skip_work:
        encode = model._encode
        model._encode = lambda x, place, class_token_only, chosen: encode(x, place, False, chosen)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        own = F.cross_entropy(model(grid.split(images)).float(), grid.split(labels), reduction="sum")
        return own * grid.batch_axis.size / len(images)  # a row may have no sample

    return Contender(model, loss)


def colossalai_2d(workload: Workload, processes: int) -> Contender:
    from tests.support import colossalai_vit

    colossalai_vit.launch(processes)
    model = colossalai_vit.ColossalViT(workload.architecture, workload.timm_model().state_dict())
    return Contender(model, _autocast(workload, lambda images, labels: model.loss(model(images), labels)))


def timm_alone(workload: Workload, device: str, compile: bool = False) -> Contender:
    """On the first samples of whatever batch it is given. Like vit2d, it compiles block by block."""
    model: Any = workload.timm_model().to(device)
    if compile:
        for block in model.blocks:
            block.compile(dynamic=False)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(images[: workload.batch]).float(), labels[: workload.batch])

    return Contender(model, _autocast(workload, loss))


def timm_ddp(workload: Workload) -> Contender:
    world = World()
    model = workload.timm_model().to(world.device)
    if world.size > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return Contender(model, _autocast(workload, _on_share(model, world.rank, world.size)))


def timm_fsdp2(
    workload: Workload, cols: int = 1, device: str = "auto", compile: bool = False, reshard: bool = False
) -> Contender:
    """With more than one column, PyTorch's tensor parallelism splits each block first."""
    world = World(device)
    mesh = init_device_mesh(world.device.type, (world.size // cols, cols), mesh_dim_names=("rows", "cols"))
    model: Any = workload.timm_model().to(world.device)
    policy = MixedPrecisionPolicy(PRECISIONS[workload.precision], torch.float32)
    shard = partial(fully_shard, mesh=mesh["rows"], reshard_after_forward=reshard, mp_policy=policy)
    for block in model.blocks:
        if cols > 1:
            for tensor in (block.attn.qkv.weight, block.attn.qkv.bias):  # give each column its own q, k and v
                tensor.data = tensor.data.unflatten(0, (3, cols, -1)).transpose(0, 1).flatten(0, 2)
            block.attn.num_heads //= cols
            block.attn.attn_dim //= cols
            plan = {"attn.qkv": ColwiseParallel(), "attn.proj": RowwiseParallel()}
            parallelize_module(block, mesh["cols"], plan | {"mlp.fc1": ColwiseParallel(), "mlp.fc2": RowwiseParallel()})
        if compile:
            block.compile(dynamic=False)
        shard(block)
    shard(model)
    return Contender(model, _on_share(model, world.rank // cols, world.size // cols))


def _on_share(model: nn.Module, index: int, shares: int) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda images, labels: F.cross_entropy(
        model(images.chunk(shares)[index]).float(), labels.chunk(shares)[index]
    )


def _autocast(workload: Workload, loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def wrapped(images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(images.device.type, PRECISIONS[workload.precision], workload.precision != "fp32"):
            return loss(images, labels)

    return wrapped

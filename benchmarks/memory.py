"""What a rank holds against one process, on 2x2, 3x3 and 4x4: python -m benchmarks.memory

It counts the bytes of tensors, so it gives the same answer on any machine.
"""

import argparse
import gc
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from tests.support.processes import on_ranks
from vit2d.models import Grid, create_model
from vit2d.models.parallel import local

from .contenders import Workload
from .measuring import live_tensor_bytes
from .report import markdown


def holdings(model: nn.Module, images: Tensor) -> tuple[int, int]:
    """Bytes of weights, gradients and AdamW's state; and all further bytes alive between forward and backward."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    gc.collect()
    before = live_tensor_bytes()
    saved: list[Tensor] = []  # autograd's own references are invisible from Python

    def remember(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor):
        loss = model(images).square().mean()
    gc.collect()
    kept = live_tensor_bytes() - before
    saved.clear()
    loss.backward()
    optimizer.step()
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return _storage_bytes([*model.parameters(), *gradients, *moments]), kept


def on_grid(workload: Workload, side: int, memory: str) -> tuple[int, int]:
    grid = Grid(side, side, device="cpu")
    model = create_model(workload.model, grid=grid, memory=memory, **workload.overrides)
    return holdings(model, grid.split(workload.samples()[0]).clone())


def in_timm(workload: Workload) -> tuple[int, int]:
    return holdings(workload.timm_model(), workload.samples()[0])


def _storage_bytes(tensors: Iterable[Tensor]) -> int:
    storages = [local(tensor.detach()).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[2, 3, 4])
    workload = Workload("ViT-B/16", "vit_base_2d_patch16_224", 12)
    sides = parser.parse_args().sides
    whole = on_ranks(1, in_timm, workload)[0]
    rows = [["ViT-B/16, batch 12", "1/p", "Weights, gradients, AdamW", "Kept for the backward pass"]]
    rows.append(["timm, one process", "100%", *(f"{size / 1e6:,.0f} MB" for size in whole)])
    for side, memory in [(sides[0], "fast"), *((side, "saving") for side in sides)]:
        largest = map(max, zip(*on_ranks(side * side, on_grid, workload, side, memory, timeout=900), strict=True))
        shares = (f"{size / of:.1%}" for size, of in zip(largest, whole, strict=True))
        rows.append([f"{side}x{side}, {memory}", f"{1 / side**2:.1%}", *shares])
    print(markdown(rows))


if __name__ == "__main__":
    main()

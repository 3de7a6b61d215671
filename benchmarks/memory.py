"""What a rank holds against one process, on grids of 4 to 16: python -m benchmarks.memory {batch,image,huge-image}

It counts the bytes of tensors, so it gives the same answer on any machine.
"""

import argparse
import gc
from collections.abc import Iterable
from typing import Any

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


def with_tokens_split(workload: Workload, rows: int, cols: int) -> tuple[int, int]:
    grid = Grid(rows, cols, device="cpu", token_split=rows)
    model = create_model(workload.model, grid=grid, memory="saving", **workload.overrides)
    return holdings(model, workload.samples()[0])


def for_a_batch(sides: list[int]) -> None:
    workload = Workload("ViT-B/16, batch 12", "vit_base_2d_patch16_224", 12)
    cases = [(sides[0], "fast"), *((side, "saving") for side in sides)]
    _compare(workload, {f"{side}x{side}, {mode}": (side * side, on_grid, side, mode) for side, mode in cases})


def _one_image(pixels: int) -> Workload:
    sizes = {"img_size": pixels, "embed_dim": 256, "depth": 4, "num_heads": 8, "global_pool": "avg"}
    return Workload(f"One image of {pixels:,} pixels", "vit_base_2d_patch16_224", 1, sizes)


def for_one_image() -> None:
    grids = [(4, 1), (2, 2), (8, 1), (16, 1), (8, 2)]
    _compare(_one_image(1024), {f"{r}x{c}, tokens split {r}": (r * c, with_tokens_split, r, c) for r, c in grids})


def for_a_huge_image() -> None:
    workload = _one_image(2048)
    state, kept = map(max, zip(*on_ranks(4, with_tokens_split, workload, 4, 1, timeout=3600), strict=True))
    print(f"{workload.title} on 4x1: a rank has {state / 1e6:.0f} MB of state, and kept {kept / 1e6:,.0f} MB.")


def _compare(workload: Workload, cases: dict[str, tuple[Any, ...]]) -> None:
    """A case is the number of ranks, their function and its arguments."""
    whole = on_ranks(1, in_timm, workload)[0]
    rows = [[workload.title, "1/p", "Weights, gradients, AdamW", "Kept for the backward pass"]]
    rows.append(["timm, one process", "100%", *(f"{size / 1e6:,.0f} MB" for size in whole)])
    for name, (ranks, function, *arguments) in cases.items():
        largest = map(max, zip(*on_ranks(ranks, function, workload, *arguments, timeout=900), strict=True))
        rows.append([name, f"{1 / ranks:.1%}", *(f"{size / of:.1%}" for size, of in zip(largest, whole, strict=True))])
    print(markdown(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=["batch", "image", "huge-image"], default="batch")
    parser.add_argument("--sides", type=int, nargs="+", default=[2, 3, 4], help="of the grids for a batch")
    options = parser.parse_args()
    if options.case == "batch":
        for_a_batch(options.sides)
    elif options.case == "image":
        for_one_image()
    else:
        for_a_huge_image()


if __name__ == "__main__":
    main()

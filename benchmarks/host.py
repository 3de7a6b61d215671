"""What a step costs a GPU's host: python -m benchmarks.host

One process plays a rank of four on the simulated GPU, where torch's real CUDA code runs and kernels take no time. It
trains ViT-B/16 in bf16 with drop-path, as train.py does on 2x2 and as timm does under FSDP2. The contenders take their
steps in turn. First, with values and a tiny model, the command checks that they compute the same losses.
"""

import argparse
import io
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, redirect_stderr
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import torch.nn.functional as F
from torch import Tensor

from tests.support.fake_cuda import Simulator, what_is_missing
from tests.support.fake_cuda.device import Device
from tests.support.processes import collect_garbage_seldom

from . import contenders
from .contenders import Workload
from .measuring import trainers_step
from .report import markdown

Step = Callable[[], Tensor]
VIT_B = Workload("ViT-B/16", "vit_base_2d_patch16_224", 512, {"drop_path_rate": 0.1}, precision="bf16")
TINY = replace(
    VIT_B, batch=8, overrides={"embed_dim": 16, "num_heads": 2, "depth": 2, "img_size": 32, "num_classes": 10}
)
PEER = "timm + FSDP2"
# By name, their settings.
OURS = {
    "vit2d 2x2": "",
    "vit2d 2x2, selective recomputation": "train.recompute=selective",
    "vit2d 2x2, Muon": "optimizer.name=muon",
    "vit2d 2x2, CUDA graph": "train.cuda_graph=true",
    "vit2d 2x2, compiled": "train.compile=true",
    "vit2d 2x2, compiled, CUDA graph": "train.compile=true train.cuda_graph=true",
}
_WARM_STEPS = 3


def peers_step(workload: Workload, compiled: bool = False) -> Step:
    images, labels = (tensor.cuda() for tensor in workload.samples())
    peer = contenders.timm_fsdp2(workload, compile=compiled)
    convolution = peer.model.get_submodule("patch_embed.proj")
    vars(convolution)["forward"] = partial(_as_one_product, convolution)
    return contenders.training_step(peer, images, labels)


def _as_one_product(convolution: Any, images: Tensor) -> Tensor:
    """The simulator has no cuDNN, and torch's own convolution would launch kernels for each sample."""
    size = convolution.kernel_size[0]
    patches = images.unfold(2, size, size).unfold(3, size, size).movedim(1, 3).flatten(3)
    return F.linear(patches, convolution.weight.flatten(1), convolution.bias).movedim(3, 1)


def first_losses(workload: Workload) -> dict[str, list[float]]:
    """Of the contenders that use AdamW and are not compiled: Triton's kernels give no values here."""
    with ExitStack() as stack, patch.object(contenders, "RATE", 0.01), patch("benchmarks.measuring.RATE", 0.01):
        steps = {PEER: peers_step(workload)}
        for name, settings in OURS.items():
            if "compiled" not in name and "muon" not in settings:
                steps[name] = trainers_step(stack, workload, settings)
        return {name: [step().item() for _ in range(3)] for name, step in steps.items()}


def measure(workload: Workload, rounds: int, compiles: bool) -> dict[str, tuple[list[float], int]]:
    """Returns each contender's seconds, round by round, and its kernel launches."""
    device = Device()
    with ExitStack() as stack, redirect_stderr(io.StringIO()):
        steps = {PEER: peers_step(workload)}
        if compiles:
            steps[f"{PEER}, compiled"] = peers_step(workload, compiled=True)
        for name, settings in OURS.items():
            if compiles or "compiled" not in name:
                steps[name] = trainers_step(stack, workload, settings)
        for step in list(steps.values()) * _WARM_STEPS:
            step()
        collect_garbage_seldom()
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        launches = {}
        for name, step in list(steps.items()) * rounds:
            step()  # the others have emptied the processor's caches
            before = device.launches
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
            launches[name] = device.launches - before
    return {name: (seconds[name], launches[name]) for name in steps}


def require_same_losses(simulator: Simulator) -> None:
    losses = simulator(first_losses, TINY)
    for name, own in losses.items():
        if not all(math.isclose(one, other, abs_tol=0.01) for one, other in zip(own, losses[PEER], strict=True)):
            raise SystemExit(f"{name} computes the losses {own}, and {PEER} {losses[PEER]}")


def table(results: dict[str, tuple[list[float], int]]) -> str:
    rows = [["A step", "Host ms", f"Against {PEER}", "Launches"]]
    for name, (seconds, launches) in results.items():
        peers_seconds, _ = results[f"{PEER}, compiled" if "compiled" in name else PEER]
        ratio = median(own / other for own, other in zip(seconds, peers_seconds, strict=True))
        rows.append([name, f"{1e3 * median(seconds):.1f}", f"{ratio:.2f}", f"{launches:,}"])
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--eager", action="store_true", help="leave out what is compiled, which takes minutes at first")
    options = parser.parse_args()
    if missing := what_is_missing():
        raise SystemExit(f"error: {missing}")
    with closing(Simulator()) as simulator:
        require_same_losses(simulator)
        # All contenders stay on the device, which therefore has the memory of several.
        device = {"values": False, "world": 4, "memory_gb": 400, "timeout": 1800}
        print(table(simulator(measure, VIT_B, options.rounds, not options.eager, **device)))


if __name__ == "__main__":
    main()

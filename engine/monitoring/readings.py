"""Bringing losses and norms off the device without making a step wait for them."""

import math
import resource
import sys
import time
import warnings
from typing import Any

import torch
from torch import Tensor

from ...models import InputError, VisionTransformer2D
from ...models.parallel.totals import sum_over_ranks
from ..data.batches import Batch
from ..data.order import Order
from ..optimization import Optimization


class Readings:
    """`note` each step, `start` a copy to the host at a step to be logged, and `finish` it when it has arrived."""

    def __init__(self, model: VisionTransformer2D, optimization: Optimization, order: Order, skipped: int) -> None:
        self._grid, self._flops = model.grid, model.architecture.training_flops
        self._optimization, self._order = optimization, order
        self.skipped_samples = skipped
        self._noted: list[Tensor] = []
        self._step = self._samples = self._damaged = 0
        self._under_way: tuple[dict[str, Any], Tensor, torch.cuda.Event | None] | None = None
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.perf_counter()

    def note(self, batch: Batch, loss: Tensor, norm: Tensor) -> None:
        self._noted.append(torch.stack([loss.double() / self._grid.cols, norm / self._grid.world.size]))
        self._step, self._samples = batch.step, self._samples + batch.global_size
        self._damaged += len(batch.damaged)
        for damage in batch.damaged:
            warnings.warn(f"skipped: {damage}", stacklevel=1)

    def start(self) -> None:
        device, now = self._grid.device, time.perf_counter()
        speed = self._samples / (now - self._since)
        record = {"step": self._step, "epoch": self._order.epoch(self._step), "lr": self._optimization.rate}
        record |= {
            "images_per_second": speed,
            "tflops": speed * self._flops / 1e12,
            "peak_memory_mb": _peak(device) / 1e6,
        }
        record |= {"loss_scale": self._optimization.loss_scale} if self._optimization.scales_loss else {}
        damaged = torch.full((2,), self._damaged, dtype=torch.float64, device=device)
        table = sum_over_ranks(self._grid, torch.stack([*self._noted, damaged])).to("cpu", non_blocking=True)
        self._under_way = (record, table, torch.cuda.current_stream().record_event() if device.type == "cuda" else None)
        self._noted, self._samples, self._damaged, self._since = [], 0, 0, now

    def finish(self) -> dict[str, Any] | None:
        """The record that was started, if any. Raises if a step since the last one was not finite."""
        if self._under_way is None:
            return None
        (record, table, arrived), self._under_way = self._under_way, None
        if arrived is not None:
            arrived.synchronize()
        *steps, (damaged, _) = table.tolist()
        for step, (loss, norm) in enumerate(steps, start=record["step"] - len(steps) + 1):
            if not math.isfinite(loss) or not (math.isfinite(norm) or self._optimization.scales_loss):
                raise InputError(
                    f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step {step}, so the run "
                    "stops. Its last checkpoint is kept. Try a lower optimizer.lr or train.clip_grad_norm."
                )
        self.skipped_samples += round(damaged)
        loss, norm = steps[-1]
        skipped = {"skipped_samples": self.skipped_samples} if self.skipped_samples else {}
        return {"step": record["step"], "loss": loss, "grad_norm": norm} | record | skipped


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

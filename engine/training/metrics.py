"""Bringing losses and norms off the device without making a step wait for them."""

import math
import resource
import sys
import time
import warnings
from typing import Any

import torch
from torch import Tensor

from ...models import Grid, InputError
from ...models.parallel import sum_over_ranks
from ..data import Batch, Order
from .loader_watch import LoaderWatch
from .optimization import Optimization

# From the default scale, this many halvings lead below 1, where no ordinary gradient overflows.
_OVERFLOWS_WORTH_A_WARNING = 20


class Diverged(InputError):
    """The weights can no longer be trusted."""


class MetricsBuffer:
    """`note` each step, `start` a copy to the host at a step to be logged, and `finish` it when it has arrived."""

    def __init__(self, grid: Grid, flops: int | None, optimization: Optimization, order: Order, skipped: int) -> None:
        self._grid, self._flops = grid, flops
        self._optimization, self._order = optimization, order
        self.skipped_samples = skipped
        self._noted: list[Tensor] = []
        self._waited = self._seconds = 0.0
        self._loader = LoaderWatch()
        self._step = self._samples = self._damaged = self._overflows_in_a_row = 0
        self._under_way: tuple[dict[str, Any], Tensor, torch.cuda.Event | None] | None = None
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.perf_counter()

    def note(self, batch: Batch, loss: Tensor, norm: Tensor) -> None:
        self._noted.append(
            torch.stack([loss.double() / self._grid.ranks_per_batch_shard, norm / self._grid.world.size])
        )
        self._step, self._samples = batch.step, self._samples + batch.global_size
        self._waited += batch.waited
        self._damaged += len(batch.damaged)
        for damage in batch.damaged:
            warnings.warn(f"skipped: {damage}", stacklevel=1)

    def start(self) -> None:
        device, now = self._grid.device, time.perf_counter()
        speed = self._samples / (now - self._since)
        record = {"step": self._step, "epoch": self._order.epoch(self._step), "lr": self._optimization.rate}
        record["images_per_second"] = speed
        if self._flops is not None:
            record["tflops"] = speed * self._flops / 1e12
        record["peak_memory_mb"] = _peak(device) / 1e6
        of_host = (self._damaged, self._waited / (now - self._since) / self._grid.world.size)
        # Filled on the device: a copy from the host would wait for it.
        last_row = torch.stack([torch.full((), value, dtype=torch.float64, device=device) for value in of_host])
        table = sum_over_ranks(self._grid, torch.stack([*self._noted, last_row]))
        self._seconds = now - self._since
        if (scale := self._optimization.loss_scale) is not None:
            table = torch.cat([table, torch.stack([scale.scale, scale.skipped_steps])[None]])
        table = table.to("cpu", non_blocking=True)
        self._under_way = (record, table, torch.cuda.current_stream().record_event() if device.type == "cuda" else None)
        self._noted, self._samples, self._damaged, self._waited, self._since = [], 0, 0, 0, now

    def finish(self) -> dict[str, Any] | None:
        """The record that was started, if any. Raises if a step since the last one was not finite."""
        if self._under_way is None:
            return None
        (record, table, arrived), self._under_way = self._under_way, None
        if arrived is not None:
            arrived.synchronize()
        rows, scales_loss = table.tolist(), self._optimization.loss_scale is not None
        if scales_loss:
            scale, skipped_steps = rows.pop()
            record |= {"loss_scale": scale, "skipped_steps": round(skipped_steps)}
        *steps, (damaged, record["data_wait"]) = rows
        self._loader.note(len(steps), self._seconds, record["data_wait"])
        for step, (loss, norm) in enumerate(steps, start=record["step"] - len(steps) + 1):
            if not math.isfinite(loss) or not (math.isfinite(norm) or scales_loss):
                raise Diverged(
                    f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step {step}, so the run "
                    "stops. Try a lower optimizer.lr or train.clip_grad_norm."
                )
            self._note_overflow(step, not math.isfinite(norm))
        self.skipped_samples += round(damaged)
        loss, norm = steps[-1]
        skipped = {"skipped_samples": self.skipped_samples} if self.skipped_samples else {}
        return {"step": record["step"], "loss": loss, "grad_norm": norm} | record | skipped

    def warn_if_nothing_was_learnt(self) -> None:
        """For the end of a run."""
        scale = self._optimization.loss_scale
        if scale is not None and self._step and int(scale.skipped_steps) == self._step:
            self._warn(f"fp16 overflowed in all {self._step} steps, so the weights have not changed.")

    def _note_overflow(self, step: int, overflowed: bool) -> None:
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if overflowed else 0
        if self._overflows_in_a_row == _OVERFLOWS_WORTH_A_WARNING:
            self._warn(f"fp16 has skipped every one of the {_OVERFLOWS_WORTH_A_WARNING} steps up to step {step}.")

    def _warn(self, problem: str) -> None:
        if self._grid.rank == 0:
            warnings.warn(f"{problem} Lower train.initial_scale, or set train.precision=bf16.", stacklevel=1)


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

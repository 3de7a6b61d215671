"""Bringing losses and norms off the device without making a step wait for them."""

import math
import resource
import sys
import time
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from ...models import Grid, InputError
from ...models.parallel import sum_over_ranks
from ..data import Batch, Order
from ..monitoring import Record
from .loader_watch import LoaderWatch
from .optimization import Optimization
from .step import Losses

# From the default scale, this many halvings lead below 1, where no ordinary gradient overflows.
_OVERFLOWS_WORTH_A_WARNING = 20


class Diverged(InputError):
    """The weights can no longer be trusted."""


class Collapsed(Diverged):
    """The weights are finite, and their Task finds them useless."""


@dataclass(frozen=True)
class _PendingRecord:
    """A record whose numbers are on their way to the host."""

    record: Record  # what the host knew already
    names: list[str]  # of the first values
    values: Tensor  # those, and then each step's loss and gradient norm
    arrived: torch.cuda.Event | None
    seconds: float


class MetricsBuffer:
    """Keeps each step's loss and gradient norm on the device until a step is logged.

    Call `add` after each step, `start_record` at a step that is to be logged, and `finish_record` any time later.
    """

    def __init__(self, grid: Grid, flops: int | None, optimization: Optimization, order: Order, skipped: int) -> None:
        self.skipped_samples = skipped
        self._grid = grid
        self._flops = flops
        self._optimization = optimization
        self._order = order
        self._loader_watch = LoaderWatch()
        self._step = 0
        self._overflows_in_a_row = 0
        self._latest_losses: Losses = {}
        self._pending: _PendingRecord | None = None
        self._start_interval()

    def restart_clock(self) -> None:
        """Leaves the time until now, such as a validation's, out of the speed."""
        self._since = time.perf_counter()

    def add(self, batch: Batch, losses: Losses, norm: Tensor) -> None:
        """Keeps a step's numbers, scaled so that their sums over all ranks are the global values."""
        grid = self._grid
        self._steps.append(torch.stack([losses["loss"].double() / grid.ranks_per_batch_shard, norm / grid.world.size]))
        self._latest_losses = losses
        self._step = batch.step
        self._samples += batch.global_size
        self._waited += batch.waited
        self._damaged += len(batch.damaged)
        for damage in batch.damaged:
            warnings.warn(f"skipped: {damage}", stacklevel=1)

    def start_record(self) -> None:
        """All-reduces the numbers since the last record, and starts their copy to the host."""
        grid = self._grid
        seconds = time.perf_counter() - self._since
        speed = self._samples / seconds
        record = {"step": self._step, "epoch": self._order.epoch(self._step), "lr": self._optimization.rate}
        record["images_per_second"] = speed
        if self._flops is not None:
            record["tflops"] = speed * self._flops / 1e12
        record["peak_memory_mb"] = _peak_bytes(grid.device) / 1e6

        # torch.full fills on the device, where a copy from the host would wait for it.
        host_values = {"damaged": self._damaged, "data_wait": self._waited / seconds / grid.world.size}
        summed = {
            name: torch.full((), value, dtype=torch.float64, device=grid.device) for name, value in host_values.items()
        }
        for name, loss in self._latest_losses.items():
            if name != "loss":
                summed[name] = loss.double() / grid.ranks_per_batch_shard
        values = sum_over_ranks(grid, torch.cat([torch.stack(list(summed.values())), *self._steps]))
        names = list(summed)
        scale = self._optimization.loss_scale
        if scale is not None:
            values = torch.cat([torch.stack([scale.scale, scale.skipped_steps]), values])
            names = ["loss_scale", "skipped_steps", *names]

        values = values.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if grid.device.type == "cuda" else None
        self._pending = _PendingRecord(record, names, values, arrived, seconds)
        self._start_interval()

    def finish_record(self) -> Record | None:
        """Returns the record that was started, if any. Raises `Diverged` if one of its steps was not finite."""
        pending = self._pending
        if pending is None:
            return None
        self._pending = None
        if pending.arrived is not None:
            pending.arrived.synchronize()
        count = len(pending.names)
        named = dict(zip(pending.names, pending.values[:count].tolist(), strict=True))
        steps = pending.values[count:].view(-1, 2).tolist()
        self._loader_watch.note(len(steps), pending.seconds, named["data_wait"])
        last_step = pending.record["step"]
        for step, (loss, norm) in enumerate(steps, start=last_step - len(steps) + 1):
            self._check_step(step, loss, norm)

        self.skipped_samples += round(named.pop("damaged"))
        loss, norm = steps[-1]
        record = {"step": last_step, "loss": loss, "grad_norm": norm} | pending.record | named
        if "skipped_steps" in record:
            record["skipped_steps"] = round(record["skipped_steps"])
        if self.skipped_samples:
            record["skipped_samples"] = self.skipped_samples
        return record

    def warn_if_nothing_was_learnt(self) -> None:
        """Warns, at the end of a run, if fp16 skipped every step."""
        scale = self._optimization.loss_scale
        if scale is not None and self._step and int(scale.skipped_steps) == self._step:
            self._warn(f"fp16 overflowed in all {self._step} steps, so the weights have not changed.")

    def _start_interval(self) -> None:
        self._steps: list[Tensor] = []
        self._samples = 0
        self._damaged = 0
        self._waited = 0.0
        self.restart_clock()

    def _check_step(self, step: int, loss: float, norm: float) -> None:
        """Raises `Diverged` for a step that was not finite. In fp16 an overflow of the gradient only skips the step."""
        overflowed = not math.isfinite(norm)
        if not math.isfinite(loss) or (overflowed and self._optimization.loss_scale is None):
            raise Diverged(
                f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step {step}, so the run "
                "stops. Try a lower optimizer.lr or train.clip_grad_norm."
            )
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if overflowed else 0
        if self._overflows_in_a_row == _OVERFLOWS_WORTH_A_WARNING:
            self._warn(f"fp16 has skipped every one of the {_OVERFLOWS_WORTH_A_WARNING} steps up to step {step}.")

    def _warn(self, problem: str) -> None:
        if self._grid.rank == 0:
            warnings.warn(f"{problem} Lower train.initial_scale, or set train.precision=bf16.", stacklevel=1)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

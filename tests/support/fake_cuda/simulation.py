"""Turns the simulator on in a process that has the library preloaded."""

import os
from contextlib import ExitStack, contextmanager

import torch

from .device import Device
from .peers import one_rank_of
from .values import Values


@contextmanager
def simulated_gpu(settings):
    """Yields the `Device`. CUDA must not have been used yet."""
    os.environ.update(settings.environment())
    device = Device()
    torch.backends.cuda.enable_cudnn_sdp(False)  # its plans need a real cuDNN, so an H100 takes flash attention here
    if settings.log:
        settings.log.mkdir(parents=True, exist_ok=True)
        device.log_nccl_to(settings.log / f"nccl-{settings.rank}.log")
    with ExitStack() as stack:
        if settings.world > 1:
            stack.enter_context(one_rank_of(settings.world, settings.rank, device))
        if settings.values:
            stack.enter_context(Values(device, settings.check_finite))
        yield device
    device.collect_races()

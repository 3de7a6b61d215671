"""Turns the simulator on in a process that has the library preloaded."""

import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from .convolutions import without_cudnn
from .cpu_kernels import on_host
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
            stack.enter_context(one_rank_of(settings, device))
        stack.enter_context(_printing_from_the_host())
        stack.enter_context(without_cudnn())
        if not settings.triton:
            stack.enter_context(_without_triton())
        if settings.values:
            stack.enter_context(Values(device, settings.check_finite))
        yield device
    device.collect_races()


@contextmanager
def _without_triton():
    """Compiling and tuning kernels that will not be run takes most of a compiled job's time."""
    from torch._inductor.async_compile import AsyncCompile

    kernel = SimpleNamespace(run=lambda *_, **__: None)
    with patch.object(AsyncCompile, "triton", lambda *_, **__: kernel):
        yield


def _printing_from_the_host():
    """torch turns dispatch modes off to format a tensor, and would then read what no kernel has written."""
    format_values = torch._tensor_str._tensor_str

    def from_the_host(tensor, indent):
        return format_values(on_host(tensor), indent)

    return patch.object(torch._tensor_str, "_tensor_str", from_the_host)

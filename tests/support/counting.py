"""Counting what a rank does: collectives, the order of work, waits for the device, memory and graphs."""

from contextlib import contextmanager

import torch
import torch._inductor.config
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

_MESSAGES = ("c10d::send", "c10d::recv_")
_LETTERS = {
    "_c10d_functional::all_gather_into_tensor": "S",
    "_c10d_functional::reduce_scatter_tensor": "S",
    "_c10d_functional::all_to_all_single": "S",
    "_c10d_functional::wait_tensor": "W",
    "aten::mm": "x",
    "aten::addmm": "x",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "x",
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": "x",
}


def traced(**options):
    return profile(activities=[ProfilerActivity.CPU], **options)


def _events(trace):
    return sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())


def collective_calls(trace):
    """An exchange of direct messages counts as one."""
    names = [event.name() for event in _events(trace)]
    functional = [name for name in names if name.startswith("_c10d_functional::") and "wait" not in name]
    along_rows = [name for name in names if name.startswith("c10d::") and name not in _MESSAGES]
    exchanges = names.count("vit2d::exchange")
    return len(along_rows) + (
        exchanges + functional.count("_c10d_functional::all_reduce") if exchanges else len(functional)
    )


def order_of_work(trace):
    """S where a collective on activations starts, W where one is waited for, and x for a matrix product."""
    letters, busy_until = "", 0
    for event in _events(trace):
        if event.name() in _LETTERS and event.start_ns() >= busy_until:  # an operator is recorded again inside itself
            letters, busy_until = letters + _LETTERS[event.name()], event.end_ns()
    return letters


def hidden_collectives(letters):
    """How many of the waits had a matrix product computed while the collective travelled, and how many there are."""
    under_way, hidden, waits = [], 0, 0
    for letter in letters:
        if letter == "S":
            under_way.append(False)
        elif letter == "x":
            under_way = [True] * len(under_way)
        elif under_way:
            hidden, waits = hidden + under_way.pop(0), waits + 1
    return hidden, waits


def peak_allocated(trace):
    """The most bytes that were allocated since the trace began, for a trace with `profile_memory`."""
    peak = held = 0
    for event in _events(trace):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak


@contextmanager
def graphs(expected, kernels=False):
    """Without `kernels` the graphs are traced and partitioned as usual, and then interpreted."""
    torch.compiler.reset()
    counters.clear()
    # Scalar kernels compile far sooner, and how torch vectorises a loop is nothing that vit2d decides.
    scalar = torch._inductor.config.patch({"cpp.simdlen": 1, "cpp.vec_isa_ok": True})
    with scalar, torch.compiler.set_stance(force_backend=None if kernels else "aot_eager"):
        yield
    assert not counters["graph_break"], dict(counters)
    assert not counters["unimplemented"], dict(counters)
    assert counters["stats"]["unique_graphs"] == expected, dict(counters["stats"])
    torch.compiler.reset()


class ProductCounter(TorchDispatchMode):
    """Counts the matrix products that are carried out. A trace also shows those that an early stop cuts short."""

    products = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.products += operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        return operator(*args, **kwargs or {})

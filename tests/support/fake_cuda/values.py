"""The dispatch mode that gives each CUDA operator its values, and tells the device what it reads and writes."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .cpu_kernels import by_name, compute, leaves, mapped, on_host
from .device import HOST

_PASSED_THROUGH = {"c10d", "_c10d_functional", "profiler"}  # namespaces; NCCL's stand-in moves its own values
_WITHOUT_VALUES = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_", "_unsafe_view"),
    *("record_stream", "is_pinned", "is_same_size", "_has_compatible_shallow_copy_type"),
}
# Their host code reads what a kernel wrote.
_READING_BACK = {"nonzero", "masked_select", "_unique2", "unique_dim", "equal", "_local_scalar_dense", "bincount"}


class Values(TorchDispatchMode):
    def __init__(self, device, check_finite=False):
        super().__init__()
        self._device = device
        self._check_finite = check_finite

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            is_fake = any(kind.__name__ == "FakeTensor" for kind in types)  # DTensor works out shapes with them
            return operator(*args, **kwargs) if is_fake else NotImplemented
        try:
            return self._dispatch(operator, operator._schema.name.partition("::")[2], args, kwargs)
        finally:
            self._device.collect_races()

    def _dispatch(self, operator, name, args, kwargs):
        if _moves_no_values(operator, name):
            return operator(*args, **kwargs)
        arguments = by_name(operator, args, kwargs)
        given = _tensors((args, kwargs))
        written = _tensors([arguments.get(one.name) for one in operator._schema.arguments if _is_written(one)])
        if name == "all_gather_copy_in":  # FSDP2's own, whose schema does not say that it writes
            written = [args[1].narrow(0, args[3] * args[4], args[3])]
            given = [*args[0], *written]
        if not any(tensor.is_cuda for tensor in given) and getattr(kwargs.get("device"), "type", None) != "cuda":
            plain = [one for one in given if type(one) is torch.Tensor and one.is_cpu and one.layout == torch.strided]
            self._touch(HOST, plain, written, name)
            return operator(*args, **kwargs)

        stream = torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
        self._device.tick(stream)
        self._touch(stream, given, written, name)
        is_captured = self._device.is_capturing(stream)
        seed = None if is_captured else _seed(operator)
        by_mask = name.startswith("index") and any(t.dtype == torch.bool for t in _tensors(arguments.get("indices")))
        if name in _READING_BACK or (by_mask and not written):
            return _read_back(operator, name, args, kwargs, given[0])
        with self._device.dry_run():
            outputs = operator(*args, **kwargs)  # all of the host's checks, and no values
        if name.startswith("_scaled_dot_product") and "backward" not in name:
            self._device.attention_kernels[name] += 1
        if not written:
            self._touch(stream, _tensors(outputs), _tensors(outputs), name)
        if is_captured:
            by_address = mapped(_as_captured, (args, kwargs, outputs))
            self._device.record(partial(_replay, operator, name, *by_address, not written))
            return outputs
        _run(operator, name, args, kwargs, outputs, not written, seed)
        if self._check_finite:
            _require_finite(name, written or _tensors(outputs)[:1])
        return outputs

    def _touch(self, stream, tensors, written, name):
        for tensor in tensors:
            self._device.touch(stream, tensor, any(tensor is one for one in written), name)


def _run(operator, name, args, kwargs, outputs, fills_outputs, seed=None):
    results = compute(operator, name, args, kwargs, outputs, seed)
    if not fills_outputs:
        return
    for output, result in zip(leaves(outputs), leaves(results), strict=False):
        if isinstance(output, torch.Tensor) and isinstance(result, torch.Tensor):
            on_host(output).copy_(result.reshape(output.shape))


def _replay(*arguments):
    with _disable_current_modes(), torch.no_grad():
        _run(*arguments)


def _as_captured(value):
    """A graph keeps a tensor's address and not the tensor. A scalar on the host becomes a kernel's argument."""
    is_host_scalar = isinstance(value, torch.Tensor) and value.is_cpu and not value.is_pinned()
    return value.clone() if is_host_scalar else on_host(value)


def _moves_no_values(operator, name):
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return (
        operator.namespace in _PASSED_THROUGH
        or name in _WITHOUT_VALUES
        or (is_view and operator.namespace == "aten")
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def _is_written(argument):
    return argument.alias_info is not None and argument.alias_info.is_write


def _tensors(tree):
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def _seed(operator):
    """Returns a seed that follows the state of CUDA's generator, for an operator that draws from it."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return None
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    return (generator.initial_seed() + 7919 * generator.get_offset()) % 2**63


def _read_back(operator, name, args, kwargs, first):
    torch.cuda.current_stream().synchronize()
    results = compute(operator, name, args, kwargs)
    dtype = first.dtype if name in ("index", "masked_select") else None
    return mapped(lambda one: one.to(first.device, dtype) if isinstance(one, torch.Tensor) else one, results)


def _require_finite(name, tensors):
    if not all(on_host(tensor).float().isfinite().all() for tensor in tensors if tensor.is_floating_point()):
        raise RuntimeError(f"simulated GPU: {name} gave values that are not finite")

"""Computes a CUDA operator's values with the CPU's kernel, in the simulated device's own memory."""

import torch
from torch._decomp import decomposition_table

from .device import bytes_spanned


def leaves(tree):
    """Flattens tuples, lists and dicts. torch's own pytree functions would take most of a run's time."""
    if type(tree) is dict:
        tree = list(tree.values())
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def mapped(change, tree):
    if type(tree) is dict:
        return {key: mapped(change, branch) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        kind = list if isinstance(tree, list) else tuple
        return kind([mapped(change, branch) for branch in tree])
    return change(tree)


def by_name(operator, args, kwargs):
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def on_host(value):
    """Returns a CPU tensor over a CUDA tensor's bytes, and the CPU for a CUDA device."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    if not value.numel():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
    size = bytes_spanned(value)
    if value.storage_offset() * value.element_size() + size > value.untyped_storage().nbytes():
        raise RuntimeError(f"simulated GPU: a tensor {list(value.shape)} is used after its storage was freed")
    storage = torch._C._construct_storage_from_data_pointer(value.data_ptr(), torch.device("cpu"), size)
    return torch.empty(0, dtype=value.dtype).set_(storage, 0, value.shape, value.stride())


def compute(operator, name, args, kwargs, outputs=None, seed=None):
    """Returns the operator's results, or writes them in place. `outputs` are those that CUDA's host code made."""
    args, kwargs = mapped(on_host, (args, kwargs))
    if "pin_memory" in kwargs:
        kwargs["pin_memory"] = None
    if not operator._schema.is_mutable and name not in ("_to_copy", "all_gather_copy_in"):
        args, kwargs = mapped(_widened, (args, kwargs))  # CUDA's kernels accumulate in fp32
    if name.startswith("_scaled_dot_product"):
        arguments = by_name(operator, args, kwargs)
        return _attention_backward(arguments) if "backward" in name else _attention(arguments, outputs, seed)
    if name in ("_softmax", "_log_softmax"):
        args = (*args[:2], False)
    elif name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        args = (*args[:3], args[0].dtype)
    elif name.startswith("_fused_rms_norm"):
        operator = decomposition_table[operator]
    if seed is None:
        return operator(*args, **kwargs)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return operator(*args, **kwargs)


def _widened(value):
    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def _attention(arguments, outputs, seed):
    seed = (seed or 0) % 2**24
    weights, kept, _ = _attention_weights(arguments, seed)
    on_host(outputs[1]).fill_(seed)  # it travels to the backward pass in the place of the log-sum-exp
    return [(weights * kept) @ arguments["value"]]


def _attention_backward(arguments):
    weights, kept, scale = _attention_weights(arguments, int(arguments["logsumexp"].flatten()[0]))
    gradient = arguments.get("grad_out", arguments.get("grad_out_"))
    of_weights = gradient @ arguments["value"].mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
    return [of_scores @ arguments["key"], of_scores.mT @ arguments["query"], (weights * kept).mT @ gradient]


def _attention_weights(arguments, seed):
    """Returns the softmax, dropout's factors and the scale."""
    if arguments.get("attn_bias") is not None or arguments.get("is_causal"):
        raise NotImplementedError("the simulated GPU has no masked attention")
    query = arguments["query"]
    scale = arguments.get("scale") or query.shape[-1] ** -0.5
    weights = (query @ arguments["key"].mT * scale).softmax(-1)
    rate = arguments.get("dropout_p")
    if not rate:
        return weights, 1, scale
    drawn = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed))
    return weights, (drawn >= rate) / (1 - rate), scale

"""LoRA on the partitioned layers, against PEFT on timm."""

import peft
import pytest
import torch
import torch.nn.functional as F

from tests.support.counting import collective_calls, graphs, traced
from tests.support.pool import on_grids
from tests.support.reference import AWKWARD, assert_equal, backward, batch, gradients, pair, randomised, timm_model
from tests.support.variants import variant_pair
from vit2d.models import VisionTransformer2D, full_state_dict, load_weights, quantize
from vit2d.models.parallel import slots

LORA = {"rank": 3, "alpha": 5}
PARTS = {
    "qkv": ("qkv", "q_proj", "k_proj", "v_proj"),
    "fc1": ("fc1", "fc1_g", "fc1_x"),
    "proj": ("proj",),
    "fc2": ("fc2",),
}


def with_peft(reference):
    targets = rf"blocks\.\d\.(attn|mlp)\.({'|'.join(name for names in PARTS.values() for name in names)})"
    peft.inject_adapter_in_model(peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets), reference)
    for number, (name, layer) in enumerate(reference.named_modules()):
        if name.endswith(("lora_A", "lora_B")):
            randomised(layer, number, 0.2)
    reference.head.requires_grad_(True)
    return reference


def trained_part(reference, of=lambda parameter: parameter):
    """PEFT's tensors, or their gradients, under our names."""
    theirs = {name: of(parameter) for name, parameter in reference.named_parameters() if parameter.requires_grad}
    found = {name: theirs.pop(name) for name in ("head.weight", "head.bias")}
    for name in list(theirs):
        branch, part, factor, *_ = name.rsplit(".", 4)
        layer = next(layer for layer, parts in PARTS.items() if part in parts)
        ours = f"{branch}.{layer}.lora.{factor[-1]}"
        found[ours] = torch.cat([found[ours], theirs[name]]) if ours in found else theirs[name]
    return {name: tensor.detach() for name, tensor in found.items()}


def assert_equals_peft(grid, reference, model, size=7, tolerance=1e-9):
    reference = with_peft(reference)
    trained = trained_part(reference)
    for slot in slots(model):
        if slot.name in trained:
            slot.write(trained[slot.name])
    images, labels = batch(size)
    wanted = reference(images)
    F.cross_entropy(wanted, labels).backward()
    assert_equal(backward(grid, model, images, labels), grid.split(wanted.detach()), tolerance)
    assert_equal(gradients(model), trained_part(reference, lambda parameter: parameter.grad), tolerance)
    return images, wanted.detach()


@on_grids("1x1", "2x2", slow=["2x3", "1x4 native"])
def test_lora_equals_peft(grid):
    images, wanted = assert_equals_peft(grid, *(both := pair(grid, {"lora": LORA})))
    if state := full_state_dict(both[1]):
        merged = timm_model()
        merged.load_state_dict(state)
        assert_equal(merged(images), wanted)
    for name in ("eva02", "packed gates"):
        assert_equals_peft(grid, *variant_pair(grid, name, lora=LORA))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"), [(1, {"recompute": True}), (7, {"memory": "saving", "overlap": 2, "recompute": "selective"})]
)
@on_grids("2x2", "2x2 native")
def test_lora_over_quantized_and_bf16_bodies(grid, size, options):
    for body in ({"quantization": "int8"}, {"quantization": "int4-g4"}, {"bf16_weights": ["*"]}):
        reference, model = pair(grid, {"lora": LORA} | body | options)
        reference.load_state_dict(grid.world.collect(full_state_dict(model))[0])  # the body, as it was rounded
        # Scales are fp32, so a state dict has the decoded weights to that precision.
        assert_equals_peft(grid, reference, model, size, 1e-5 if "quantization" in body else 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("body", [{}, {"bf16_weights": ["*"]}], ids=str)
@on_grids("1x2")
def test_a_block_with_adapters_is_one_graph(grid, body):
    reference, model = variant_pair(grid, "eva02", lora=LORA, compile=True, **body)
    reference.load_state_dict(grid.world.collect(full_state_dict(model))[0])
    with graphs(2):  # the first block's input needs no gradient
        assert_equals_peft(grid, reference, model)


@on_grids("1x2")
def test_adapters_add_no_collective_for_each_layer(grid):
    calls = []
    for options in ({}, {"lora": LORA}):
        model = VisionTransformer2D(grid=grid, global_pool="avg", **AWKWARD | options)
        with traced() as trace:
            model(batch(2)[0].float()).sum().backward()
        calls.append(collective_calls(trace))
    assert calls[1] <= calls[0] + 2 * AWKWARD["depth"], calls


def kept_bytes(model):
    """For the backward pass, beside the weights themselves."""
    kept, weights = {}, {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def keep(tensor):
        if tensor.untyped_storage().data_ptr() not in weights:
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(batch(2)[0].float())
    return sum(tensor.nbytes for tensor in kept.values())


def test_a_frozen_body_keeps_no_activations_and_no_wider_copies():
    assert kept_bytes(VisionTransformer2D(**AWKWARD, freeze_backbone=True)) == 2 * 15 * 4  # the head's input
    plain, halved = (
        VisionTransformer2D(**AWKWARD, lora=LORA, bf16_weights=names) for names in ([], ["*.fc?", "*.qkv"])
    )
    assert kept_bytes(halved) == kept_bytes(plain)


def test_adapters_start_as_no_change_and_can_be_kept_apart():
    reference, model = pair(None, {"lora": LORA | {"targets": ["qkv"]}})
    images = batch(2)[0]
    assert_equal(model(images), reference(images))
    assert {slot.name for slot in slots(model) if slot.parameter.requires_grad} == {
        *(f"blocks.{block}.attn.qkv.lora.{factor}" for block in range(2) for factor in "AB"),
        *("head.weight", "head.bias"),
    }
    apart = full_state_dict(randomised(model), merge=False)
    _, other = pair(None, {"lora": LORA | {"targets": ["qkv"]}})
    load_weights(other, apart)
    assert_equal(full_state_dict(other, merge=False), apart, 0)
    assert_equal(
        full_state_dict(quantize(model, "int8"), merge=False)["blocks.1.attn.qkv.lora.B"],
        apart["blocks.1.attn.qkv.lora.B"],
    )

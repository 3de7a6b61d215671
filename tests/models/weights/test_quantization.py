"""Quantized and bf16 weights."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support.reference import AWKWARD, assert_equal, backward, batch, gradients, timm_model
from tests.support.runs import SAMPLES, cli, last_checkpoint, losses, train, train_each
from vit2d.models import (
    Grid,
    InputError,
    VisionTransformer2D,
    dequantize,
    full_state_dict,
    load_model,
    load_weights,
    quantize,
)
from vit2d.models.parallel import local, slots

SCHEMES = ["int8", "fp8", "int4-g4"]


def is_quantized(name):
    return name.endswith(("proj.weight", "qkv.weight", "fc1.weight", "fc2.weight"))


def rounded(weight, scheme):
    """Written apart from the library, with torch's own quantizer where it has one."""
    matrix = weight.flatten(1)
    peak = matrix.abs().amax(1)
    if scheme == "int8":
        zeros = torch.zeros(len(matrix), dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(matrix, peak / 127, zeros, 0, -127, 127).view(weight.shape)
    if scheme == "fp8":
        scale = peak[:, None] / 448
        return ((matrix / scale).to(torch.float8_e4m3fn).float() * scale).view(weight.shape)
    groups = []
    for group in matrix.split(4, dim=1):
        levels = torch.lerp(group.amin(1, keepdim=True), group.amax(1, keepdim=True), torch.linspace(0, 1, 16))
        groups.append(levels.gather(1, (group[:, :, None] - levels[:, None]).abs().argmin(2)))
    return torch.cat(groups, dim=1).view(weight.shape)


def check_schemes(rows, cols):
    grid = Grid(rows, cols)
    images, labels = batch(5)
    for scheme, memory in zip(SCHEMES, ("fast", "saving", "saving"), strict=True):
        reference = timm_model().float()
        plain = VisionTransformer2D(grid=grid, memory=memory, **AWKWARD)
        load_weights(plain, reference.state_dict(), quiet=True)
        model = quantize(plain, scheme)
        state = {k: rounded(v, scheme) if is_quantized(k) else v for k, v in reference.state_dict().items()}
        reference.load_state_dict(state)
        expected = reference(images.float())
        F.cross_entropy(expected, labels).backward()
        assert_equal(backward(grid, model, images, labels), grid.split(expected.detach()), 1e-5)
        assert_equal(
            gradients(model), {k: p.grad for k, p in reference.named_parameters() if not is_quantized(k)}, 1e-5
        )
        codes = local(model.blocks[0].mlp.fc1.weight)
        assert codes.element_size() == 1
        assert codes.numel() <= local(plain.blocks[0].mlp.fc1.weight).numel()
        again = dequantize(model)
        assert all(parameter.requires_grad for parameter in again.parameters())
        assert_equal({slot.name: slot.read() for slot in slots(again)}, state, 1e-6)
        halved = VisionTransformer2D(grid=grid, precision="bf16", quantization=scheme, **AWKWARD)
        load_weights(halved, state, quiet=True)
        assert_equal(backward(grid, halved, images, labels).float(), grid.split(expected.detach()), 0.15)

    with pytest.raises(InputError, match="not a Subclass: pass its body"):
        quantize(type("Subclass", (VisionTransformer2D,), {})(grid=grid, **AWKWARD), "int8")

    state = timm_model().float().state_dict()
    for patterns in (["blocks.0", "*.mlp"], ["*"]):
        model = VisionTransformer2D(grid=grid, bf16_weights=patterns, **AWKWARD)
        load_weights(model, state, quiet=True)
        stored = {slot.name: slot.read() for slot in slots(model)}
        frozen = {name for name, tensor in stored.items() if tensor.dtype == torch.bfloat16}
        assert frozen == {name for name in state if patterns == ["*"] or "blocks.0" in name or ".mlp." in name}
        reference.load_state_dict(
            {name: tensor.bfloat16() if name in frozen else tensor for name, tensor in state.items()}
        )
        reference.zero_grad()
        expected = reference(images.float())
        assert_equal(model(grid.split(images)).detach(), grid.split(expected.detach()), 1e-5)
        if patterns != ["*"]:
            F.cross_entropy(expected, labels).backward()
            backward(grid, model, images, labels)
            assert_equal(
                gradients(model), {k: p.grad for k, p in reference.named_parameters() if k not in frozen}, 1e-5
            )


@pytest.mark.parametrize(
    ("rows", "cols"), [(1, 1), pytest.param(2, 2, marks=pytest.mark.slow), pytest.param(1, 4, marks=pytest.mark.slow)]
)
@pytest.mark.core
def test_quantized_and_bf16_models_equal_timm_with_rounded_weights(ranks, rows, cols):
    ranks(rows * cols, check_schemes, rows, cols)


def check_sdnq():
    grid = Grid(2, 2)
    for name in ("int8", "uint4-svd"):
        expected = load_file(SAMPLES / f"sdnq/{name}.expected.safetensors")
        with safe_open(SAMPLES / f"sdnq/{name}.expected.safetensors", "pt") as file:
            model = VisionTransformer2D(grid=grid, **json.loads(file.metadata()["model"]))
        assert "SDNQ" in load_weights(model, SAMPLES / f"sdnq/{name}.safetensors", quiet=True).format
        assert_equal(model(grid.split(expected["images"])).detach(), grid.split(expected["logits"]), 1e-4)


def test_sdnq_files_on_2x2(ranks):
    ranks(4, check_sdnq)


def as_bytes(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def test_both_forms_of_scaled_fp8_and_what_is_refused(tmp_path):
    state = timm_model().float().state_dict()
    layer = "blocks.1.mlp.fc1"
    scale = state[f"{layer}.weight"].abs().max() / 448
    codes = (state[f"{layer}.weight"] / scale).to(torch.float8_e4m3fn)
    expected = state | {f"{layer}.weight": codes.float() * scale}
    state = state | {f"{layer}.weight": codes}
    newer = state | {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.ones(())}

    def load(tensors, declared=None):
        header = declared and {"_quantization_metadata": json.dumps({"layers": {layer: declared}})}
        save_file({f"model.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "f.safetensors", header)
        model = VisionTransformer2D(**AWKWARD)
        load_weights(model, tmp_path / "f.safetensors", strict=False)
        return full_state_dict(model)

    older = state | {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn), f"{layer}.scale_weight": scale[None]}
    assert_equal(load(older), expected, 0)
    assert_equal(load(newer | {f"{layer}.comfy_quant": as_bytes({"format": "float8_e4m3fn"})}), expected, 0)
    assert_equal(load(newer, "float8_e4m3fn"), expected, 0)
    refusals = [
        (newer, {"format": "mxfp8"}, "mxfp8"),
        (newer | {f"{layer}.comfy_quant": as_bytes({"format": "nvfp4"})}, None, "nvfp4"),
        (state | {f"{layer}.weight_scale": torch.ones(37, 2, dtype=torch.uint8)}, None, "mxfp8"),
        (state | {f"{layer}.qweight": torch.zeros(1)}, None, "GPTQ"),
        (state | {f"{layer}.weight": codes.view(torch.int8)}, None, "has no scale"),
        (state | {"blocks.5.scale": scale}, None, "belongs to no weight"),
        (
            state | {f"{layer}.weight": torch.zeros(370, dtype=torch.uint8), f"{layer}.scale": torch.ones(37, 1, 1)},
            None,
            "SDNQ scheme",
        ),
    ]
    for tensors, declared, message in refusals:
        with pytest.raises(InputError, match=message):
            load(tensors, declared)
    with pytest.raises(InputError, match="unknown quantization scheme 'int3'"):
        quantize(VisionTransformer2D(**AWKWARD), "int3")


@pytest.mark.slow
def test_quantized_exports_serve_eval_predict_and_fine_tuning(ranks, tmp_path, capsys):
    trained = train(tmp_path / "run").experiment.task_model.model.eval()
    images = torch.randn(2, 3, 8, 8)
    for scheme in SCHEMES:
        assert cli(capsys, "export", tmp_path / "run", tmp_path / scheme, "--quantize", scheme)[0] == 0
        model, _ = load_model(tmp_path / scheme)
        assert model.architecture.quantization == scheme
        assert_equal(model(images), quantize(trained, scheme)(images), 1e-6)
        assert_equal(load_model(tmp_path / scheme, quantization=None)[0](images), model(images), 1e-6)
    assert "(359 samples)" in cli(capsys, "eval", tmp_path / "int8", "--config", "quickstart.yaml")[1]

    frozen = f"model.weights={tmp_path}/int4-g4 model.quantization=int4-g4 model.bf16_weights=pos_embed"
    train(tmp_path / "one", frozen)
    ranks(4, train_each, tmp_path, {"parts": f"{frozen} train.max_steps=4"})
    train(tmp_path / "parts", frozen)
    assert losses(tmp_path / "parts") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)
    assert last_checkpoint(tmp_path / "parts")[0]["model.blocks.0.mlp.fc1.weight"].dtype == torch.uint8
    assert_equal(
        load_model(tmp_path / "parts")[0](images), load_model(tmp_path / "one/model.safetensors")[0](images), 1e-5
    )

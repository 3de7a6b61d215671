"""timm's pretrained architectures."""

import json

import pytest
import timm
import torch
from timm.layers import SwiGLUPacked

from tests.support.census import architectures, outcome, shrunk
from tests.support.reference import assert_equal, randomised
from tests.support.runs import cli
from vit2d.models import InputError, load_model

REFUSED = {
    "deit_tiny_distilled_patch16_224": "a distillation token",
    "vit_tiny_r_s16_p8_224": "a convolutional stem",
    "vit_pwee_patch16_reg1_gap_256": "parallel blocks",
    "vit_dwee_patch16_reg1_gap_256": "differential attention",
    "vit_large_patch16_sapiens2": "grouped queries",
    "vit_small_patch16_rope_mixed_224": "learnt rotary frequencies",
}


@pytest.mark.slow
def test_all_but_the_refused_give_timms_output():
    names = architectures(["vision_transformer", "eva", "deit"])  # the others' stems are large, and all refused
    refusals = [refusal for refusal in map(outcome, names) if refusal]
    assert len(names) - len(refusals) >= 206
    assert all("which vit2d's models do not" in text for text in refusals)


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_left_is_refused_by_name_also_from_bare_keys(tmp_path, capsys, name):
    assert f"has {REFUSED[name]}" in outcome(name)
    torch.save(shrunk(name)[0].state_dict(), tmp_path / "bare.pth")
    with pytest.raises(InputError, match=f"has {REFUSED[name]}"):
        load_model(tmp_path / "bare.pth")
    status, text, _ = cli(capsys, "inspect", tmp_path / "bare.pth")
    assert status == 0
    assert f"loads         no: {tmp_path}/bare.pth has {REFUSED[name]}" in text
    assert "unused keys   none" not in text


def output_of(model, side):
    return model.eval()(torch.randn(2, 3, side, side, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize(
    "name", ["vit_giant_patch14_reg4_dinov2", "vit_base_patch16_siglip_224", "vit_base_patch16_reg4_gap_256"]
)
def test_bare_keys_tell_the_architecture(name):
    reference, side = shrunk(name)
    model, report = load_model(randomised(reference).state_dict(), num_heads=4, img_size=side)
    assert_equal(output_of(model, side), output_of(reference, side), 1e-4)
    assert "norm_eps=1e-06" in str(report)


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "eva02_tiny_patch14_224", "vit_pe_core_tiny_patch16_384"])
def test_rotary_positions_are_not_guessed(name):
    reference, side = shrunk(name)
    with pytest.raises(InputError, match="does not record its rope_type"):
        load_model(randomised(reference).state_dict(), num_heads=4)
    if name.startswith("eva02"):
        model, _ = load_model(reference.state_dict(), num_heads=4, rope_type="cat", ref_feat_shape=16)
        assert_equal(output_of(model, side), output_of(reference, side), 1e-4)


@pytest.mark.parametrize("publisher", ["Virchow2", "UNI2"])
def test_a_config_that_names_only_a_near_architecture(tmp_path, publisher):
    """Their users pass the gated MLP, and for UNI2 all sizes, as arguments to timm."""
    stated = {"img_size": 28, "embed_dim": 128, "depth": 2, "num_heads": 4, "init_values": 1e-5, "num_classes": 0}
    stated |= {"reg_tokens": 4, "mlp_ratio": 5.34375, "global_pool": ""}
    name = "vit_huge_patch14_224"
    passed = {}
    if publisher == "UNI2":
        name = "vit_giant_patch14_224"
        passed = stated | {"num_heads": 2, "no_embed_class": True}
        stated = {}
    reference = randomised(timm.create_model(name, **stated, **passed, mlp_layer=SwiGLUPacked, act_layer="silu"))
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    config = {"architecture": name, "model_args": stated, "pretrained_cfg": {"input_size": [3, 28, 28]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    images = torch.randn(2, 3, 28, 28)
    model, report = load_model(tmp_path, **({"num_heads": 2} if passed else {}))  # no published model is this narrow
    assert_equal(model.forward_features(images), reference.forward_features(images), 1e-4)
    assert "act_layer=silu" in str(report)


def test_the_files_of_dinov2s_and_dinov3s_own_trainers():
    """timm's converters for them are the reference."""
    reference, side = shrunk("vit_giant_patch14_reg4_dinov2")
    names = {"reg_token": "register_tokens", "mlp.fc1": "mlp.w12", "mlp.fc2": "mlp.w3"}
    state = respelt(randomised(reference).state_dict(), names)
    state |= {"mask_token": torch.zeros(1, 48), "pos_embed": torch.randn(1, 10, 48)}
    reference.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(dict(state), reference))
    assert_equal(output_of(load_model(state, num_heads=4)[0], side), output_of(reference, side), 1e-4)

    reference, side = shrunk("vit_small_plus_patch16_dinov3_qkvb")
    names = {"reg_token": "storage_tokens", "gamma_1": "ls1.gamma", "gamma_2": "ls2.gamma"}
    state = respelt(randomised(reference).state_dict(), names | {"fc1_g": "w1", "fc1_x": "w2", "fc2": "w3"})
    state = {name: tensor for name, tensor in state.items() if not name.endswith("_bias")}
    for block in range(2):
        state |= {f"blocks.{block}.attn.qkv.{name}": torch.randn(144) for name in ("bias", "bias_mask")}
    state["rope_embed.periods"] = reference.rope.periods
    reference.load_state_dict(timm.models.eva.checkpoint_filter_fn(dict(state), reference))
    reference.global_pool = "token"
    assert_equal(output_of(load_model(state, img_size=side)[0], side), output_of(reference, side), 1e-4)


def respelt(state, names):
    for ours, theirs in names.items():
        state = {name.replace(ours, theirs): tensor.clone() for name, tensor in state.items()}
    return state

"""What a source does not record is settled or refused, and no part of it is dropped."""

import json
import re

import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file
from timm.layers import SwiGLU
from timm.models.vision_transformer import checkpoint_filter_fn

from tests.support.reference import AWKWARD, assert_equal, batch, randomised, timm_model
from tests.support.runs import as_options, cli, train, write_images
from vit2d.models import InputError, VisionTransformer2D, full_state_dict, load_model, load_weights
from vit2d.models.architecture import Architecture
from vit2d.models.checkpoint import Description
from vit2d.models.weights import export, open_weights

IMAGES = batch(3)[0].float()
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 12, "patch_size": 4}
FROM_WEIGHTS = "model.name=null model.embed_dim=null model.weights="


def saved_vit(folder, **changes):
    model = randomised(hf.ViTForImageClassification(hf.ViTConfig(**SIZES | changes, intermediate_size=37))).eval()
    model.save_pretrained(folder)
    return model


def test_an_adapter_beside_its_base_is_not_dropped(tmp_path):
    base = saved_vit(tmp_path)
    wanted = base(IMAGES).logits
    peft.get_peft_model(base, peft.LoraConfig(target_modules=r".*\.(query|q_proj)")).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="PEFT's adapter"):
        load_model(tmp_path)
    assert_equal(load_model(tmp_path / "model.safetensors")[0](IMAGES), wanted, 1e-5)


@pytest.mark.parametrize("family", ["Dinov2", "DINOv3ViT"])
def test_the_mask_token_outlasts_training_and_exporting(tmp_path, family):
    reference = randomised(getattr(hf, f"{family}Model")(getattr(hf, f"{family}Config")(**SIZES))).eval()
    reference.save_pretrained(tmp_path / "saved")
    train(tmp_path / "run", f"{FROM_WEIGHTS}{tmp_path}/saved model.img_size=8 data.mean=0.5 data.std=0.5")
    assert "mask_token" in open_weights(tmp_path / "run").tensors
    source = tmp_path / "run/model.safetensors"
    for target in ("vit2d", "timm", "transformers") if family == "Dinov2" else ("vit2d", "transformers"):
        export(open_weights(source), tmp_path / target, target, "fp32", None, {"num_classes": 0})
        source = tmp_path / target
    assert_equal(hf.AutoModel.from_pretrained(source).embeddings.mask_token, reference.embeddings.mask_token, 0)

    export(open_weights(tmp_path / "run"), tmp_path / "whole", "timm", "fp32", None, {})
    in_timm = timm.create_model(f"local-dir:{tmp_path}/whole", pretrained=True).eval()
    model = load_model(tmp_path / "run")[0].eval()
    assert_equal(in_timm(IMAGES[..., :8, :8]), model(IMAGES[..., :8, :8]), 1e-5)
    in_timm.load_state_dict(full_state_dict(model))
    with pytest.raises(InputError, match=r"model\.prefix is 'teacher'.*written by vit2d"):
        load_model(tmp_path / "run", prefix="teacher")


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        ({"embed_dim": 192, "num_heads": 3}, None),
        ({"embed_dim": 384, "num_heads": 6, "init_values": 1.0}, None),
        ({"embed_dim": 384, "num_heads": 12}, r"model\.num_heads=6 or model\.num_heads=12"),
        ({"embed_dim": 128, "num_heads": 4}, r"set model\.num_heads"),
        ({"embed_dim": 192, "num_heads": 3, "pre_norm": True}, r"model\.act_layer=quick_gelu"),
    ],
    ids=str,
)
def test_bare_keys_load_only_where_published_models_agree(arguments, refusal):
    reference = timm_model(**arguments, depth=1)
    if refusal is None:
        model, _ = load_model(reference.state_dict(), dtype=torch.float64)
        assert_equal(model(IMAGES.double()), reference(IMAGES.double()))
        return
    with pytest.raises(InputError, match=refusal):
        load_model(reference.state_dict())


def test_a_normalisation_is_not_guessed(tmp_path, capsys):
    save_file(timm_model().float().state_dict(), tmp_path / "bare.safetensors")
    saved_vit(tmp_path / "no processor", layer_norm_eps=1e-6)
    photos = write_images(tmp_path / "photos", {"a": 1})
    for source in (tmp_path / "bare.safetensors", tmp_path / "no processor"):
        for command in (("predict", source, photos), ("export", source, tmp_path / "out")):
            assert "how to normalise" in cli(capsys, *command, "--set", "model.num_heads=3")[2]
    assert cli(capsys, "export", source, tmp_path / "out", *as_options("data.mean=0.25 data.std=0.5"))[0] == 0
    assert list(timm.create_model(f"local-dir:{tmp_path}/out").pretrained_cfg["mean"]) == [0.25] * 3


def test_settings_files_count_only_for_their_own_weights(tmp_path):
    saved_vit(tmp_path)
    torch.save(saved_vit(tmp_path / "other", num_attention_heads=2).state_dict(), tmp_path / "tuned.pth")
    with pytest.raises(InputError, match="number of heads"):
        load_model(tmp_path / "tuned.pth")
    save_file(timm_model().state_dict(), tmp_path / "other/model.safetensors")
    with pytest.raises(InputError, match=r"width of 15, and the config\.json beside it describes a model of 24"):
        load_model(tmp_path / "other")

    hf.ViTImageProcessor(size=12, image_mean=[0.1] * 3).save_pretrained(tmp_path)
    nested = {"image_processor": hf.ViTImageProcessor(size=12, image_mean=[0.2] * 3).to_dict()}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    wanted = hf.ViTImageProcessor.from_pretrained(tmp_path).image_mean
    assert load_model(tmp_path)[1].preprocessing.mean == pytest.approx(wanted)


def test_open_clips_own_files(tmp_path):
    """timm's converter is the reference."""
    reference = timm_model(pre_norm=True, act_layer="quick_gelu", norm_layer=torch.nn.LayerNorm).float()
    spellings = {
        "patch_embed.proj": "conv1",
        "cls_token": "class_embedding",
        "pos_embed": "positional_embedding",
        "norm_pre": "ln_pre",
        "^norm": "ln_post",
        "blocks": "transformer.resblocks",
        r"norm(\d)": r"ln_\1",
        r"qkv\.": "in_proj_",
        r"attn\.proj": "attn.out_proj",
        "fc1": "c_fc",
        "fc2": "c_proj",
    }
    state = {"visual.proj": torch.randn(15, 7), "text_projection": torch.randn(8, 7)}
    for name, tensor in reference.state_dict().items():
        for ours, theirs in spellings.items():
            name = re.sub(ours, theirs, name)
        if not name.startswith("head."):
            state[f"visual.{name}"] = tensor.squeeze() if name.endswith("embedding") else tensor
    reference.load_state_dict(checkpoint_filter_fn(state, reference))
    torch.save(state, tmp_path / "open_clip_pytorch_model.bin")
    with pytest.raises(InputError, match="keys of CLIP"):
        load_model(tmp_path, num_heads=3)
    config = {
        "model_cfg": {"quick_gelu": True, "vision_cfg": {"width": 15, "head_width": 5, "image_size": 12}},
        "preprocess_cfg": {"mean": [0.1] * 3, "std": [0.2] * 3},
    }
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    model, report = load_model(tmp_path)
    assert_equal(model(IMAGES), F.normalize(reference(IMAGES)), 1e-5)
    assert report.preprocessing.mean == (0.1,) * 3


def test_dinov2s_own_files_are_resized_as_its_code_does():
    state = timm_model(img_size=28, init_values=1.0).float().state_dict() | {"mask_token": torch.zeros(1, 15)}
    plane = state["pos_embed"][:, 1:].unflatten(1, (7, 7)).permute(0, 3, 1, 2)
    patches = F.interpolate(plane, scale_factor=3.1 / 7, mode="bicubic").flatten(2).mT
    reference = timm_model(init_values=1.0).float()
    resized = state | {"pos_embed": torch.cat([state["pos_embed"][:, :1], patches], dim=1)}
    reference.load_state_dict(resized, strict=False)
    built = VisionTransformer2D(**AWKWARD, init_values=1.0)
    load_weights(built, state)
    loaded = [load_model(state, num_heads=3, **size)[0] for size in ({"img_size": 12}, {"dynamic_img_size": True})]
    for model in (built, *loaded):
        assert_equal(model(IMAGES), reference(IMAGES), 1e-5)


def test_any_size_of_image_gets_transformers_positions():
    reference = randomised(hf.Dinov2Model(hf.Dinov2Config(**SIZES | {"image_size": 28}))).eval()
    model, _ = load_model(reference.state_dict(), num_heads=3, dynamic_img_size=True)
    assert_equal(model(IMAGES), reference(IMAGES).pooler_output, 1e-5)


def test_timm_gets_no_model_with_an_eps_that_it_cannot_state(tmp_path):
    saved_vit(tmp_path / "saved", layer_norm_eps=1e-12)
    hf.ViTImageProcessor(size=12).save_pretrained(tmp_path / "saved")
    with pytest.raises(InputError, match=r"eps of 1e-12.*--set model\.norm_eps=1e-06"):
        export(open_weights(tmp_path / "saved"), tmp_path / "out", "timm", "fp32", None, {})
    export(open_weights(tmp_path / "saved"), tmp_path / "out", "timm", "fp32", None, {"norm_eps": 1e-6})
    assert "head.weight" in load_file(tmp_path / "out/model.safetensors")


def test_swiglu_alone_gates_with_silu_and_a_stored_geglu_stays():
    reference = timm_model(mlp_layer=SwiGLU, act_layer="silu").float()
    model = VisionTransformer2D(**AWKWARD, mlp_layer="swiglu")
    load_weights(model, reference.state_dict())
    assert_equal(model(IMAGES), reference(IMAGES), 1e-5)
    stored = {"version": 3, "architecture": {"mlp_layer": "swiglu"}, "preprocessing": None, "class_names": None}
    assert Description.from_json(stored).architecture == Architecture(mlp_layer="swiglu", act_layer="gelu")

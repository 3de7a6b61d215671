"""Other programs' files in and out, each against the program itself."""

import argparse
import json
import os

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.layers import resample_abs_pos_embed, resample_patch_embed
from torchvision.models import VisionTransformer as TorchvisionViT

from tests.support.reference import AWKWARD, assert_equal, batch, randomised, timm_model
from tests.support.runs import cli, prepared, run_to_end, train, write_images
from vit2d.engine.data import ImageTransform
from vit2d.models import (
    Grid,
    InputError,
    VisionTransformer2D,
    full_state_dict,
    load_model,
    load_text_head,
    load_weights,
)
from vit2d.models.weights.sources import locating

SIZES = {"hidden_size": 15, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 12, "patch_size": 4}
IMAGES = batch(3)[0].float()


def ours(**arguments):
    return VisionTransformer2D(**AWKWARD | arguments)


def test_files_wrappers_and_prefixes(tmp_path):
    reference = timm_model().float()
    state = reference.state_dict()
    prefixed = {f"module._orig_mod.{name}": tensor for name, tensor in state.items()}
    save_file(state, tmp_path / "a.safetensors")
    torch.save({"model": prefixed, "args": argparse.Namespace(lr=1), "epoch": 3}, tmp_path / "b.PTH")
    torch.save({"state_dict": state}, tmp_path / "c.bin", _use_new_zipfile_serialization=False)
    (tmp_path / "parts").mkdir()
    files = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: state[name] for name in state if files[name] == file}, tmp_path / "parts" / file)
    (tmp_path / "parts/model.safetensors.index.json").write_text("\ufeff" + json.dumps({"weight_map": files}))
    for source in (
        prefixed,
        *(tmp_path / name for name in ("a.safetensors", "b.PTH", "c.bin", "parts", f"parts/{file}")),
    ):
        model = ours()
        report = load_weights(model, source)
        assert_equal(model(IMAGES), reference(IMAGES), 1e-5)
        assert (report.format, report.dtypes, sorted(report.loaded)) == ("timm", ["float32"], sorted(state))
        assert report.parameters == sum(tensor.numel() for tensor in state.values())
    halved = ours(dtype=torch.bfloat16)
    load_weights(halved, state)
    assert_equal(full_state_dict(halved), {name: tensor.bfloat16() for name, tensor in state.items()}, 0)


class Payload:
    def __reduce__(self):
        return os.getpid, ()


def test_bad_files_are_named(tmp_path):
    state = timm_model().state_dict()
    save_file(state, tmp_path / "cut.safetensors")
    torch.save(state, tmp_path / "cut.pt")
    for name in ("cut.safetensors", "cut.pt"):
        os.truncate(tmp_path / name, 9000)
    torch.save({"model": state, "hook": Payload()}, tmp_path / "code.pt")
    (tmp_path / "page.bin").write_text("<html>Not found</html>")
    (tmp_path / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1")
    cases = [
        (tmp_path / "cut.safetensors", "cut short"),
        (tmp_path / "cut.pt", "cut short"),
        (tmp_path / "code.pt", r"pickled Python object \(posix.getpid\)"),
        (tmp_path / "page.bin", "neither a safetensors nor a PyTorch file"),
        (tmp_path / "pointer.bin", "Git LFS pointer"),
        (tmp_path, "several weight files"),
        (tmp_path / "none.pt", "does not exist"),
        ({"conv1.weight": torch.zeros(1)}, "not a Vision Transformer.*conv1.weight"),
        (timm_model(depth=3).state_dict(), "depth is 3 there and 2 here"),
        (timm_model(embed_dim=18).state_dict(), "embed_dim is 18 there and 15 here"),
        (timm_model(init_values=1.0).state_dict(), "init_values"),
        (state | {"dist_token": torch.zeros(1, 1, 15)}, "has a distillation token"),
        (state | {"gate": torch.zeros(1)}, "no place in the model: gate.*would not compute what its source did"),
        (state | {"norm.bias": torch.zeros(3)}, r"norm.bias has the shape \[3\] there"),
        ({name: tensor for name, tensor in state.items() if name != "norm.bias"}, "lacks norm.bias"),
    ]
    model = ours()
    before = full_state_dict(model)
    for source, message in cases:
        with pytest.raises(InputError, match=message):
            load_weights(model, source)
    assert_equal(full_state_dict(model), before, 0)
    report = load_weights(model, cases[-1][0] | {"extra": torch.zeros(1)}, strict=False)
    assert (report.missing, report.unused) == (["norm.bias"], ["extra"])


def test_torchvision():
    reference = randomised(TorchvisionViT(12, 4, 2, 3, 15, 37, num_classes=7)).eval()
    model, report = load_model(reference.state_dict(), num_heads=3)
    assert_equal(model(IMAGES), reference(IMAGES), 1e-5)
    assert report.format == "torchvision"


def test_deit3s_positions_leave_out_the_class_token():
    reference = timm_model(no_embed_class=True, init_values=0.1).float()
    model, _ = load_model(reference.state_dict(), num_heads=3)
    assert_equal(model(IMAGES), reference(IMAGES), 1e-5)
    assert_equal(full_state_dict(model), dict(reference.state_dict()), 0)


def test_transformers_on_disk_and_in_memory(tmp_path):
    settings = transformers.ViTConfig(**SIZES, intermediate_size=37, id2label=dict(enumerate("abcdefg")))
    reference = randomised(transformers.ViTForImageClassification(settings)).eval()
    reference.save_pretrained(tmp_path / "vit")
    for source in (reference.state_dict(), tmp_path / "vit"):
        model = ours()
        report = load_weights(model, source)
        assert_equal(model(IMAGES), reference(IMAGES).logits, 1e-5)
    assert (model.architecture.norm_eps, report.class_names) == (1e-12, list("abcdefg"))
    with pytest.raises(InputError, match="num_heads is 3 there and 5 here"):
        load_weights(ours(num_heads=5), tmp_path / "vit")

    reference = randomised(transformers.Dinov2Model(transformers.Dinov2Config(**SIZES | {"image_size": 28}))).eval()
    reference.save_pretrained(tmp_path / "dinov2")
    for source in (reference.state_dict(), tmp_path / "dinov2"):
        model, report = load_model(source, img_size=12, num_heads=3)
        assert_equal(model.forward_features(IMAGES), reference(IMAGES).last_hidden_state, 1e-5)
    assert report.unused == []
    assert "7x7 to 3x3" in report.adapted["pos_embed"]


def test_a_timm_name_leads_to_its_hub_repository(tmp_path, monkeypatch):
    name = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    reference = timm.create_model(name).eval()
    asked = []
    timm.models.save_for_hf(reference, str(tmp_path), safe_serialization=True)
    monkeypatch.setattr(locating, "download", lambda _, repository, __: asked.append(repository) or tmp_path)
    model, report = load_model(name)
    images = torch.randn(1, 3, 224, 224)
    assert_equal(model(images), reference(images), 1e-5)
    assert asked == [f"timm/{name}"]
    assert (report.preprocessing.mean, report.preprocessing.crop_pct) == ((0.5,) * 3, 0.9)


def test_new_size_and_classes(capsys):
    state = timm_model(img_size=224, patch_size=16, num_classes=1000).float().state_dict()
    model = ours(img_size=384, patch_size=16, num_classes=3)
    fresh = full_state_dict(model)
    report = load_weights(model, state)
    found = full_state_dict(model)
    expected = state | {name: fresh[name] for name in ("head.weight", "head.bias")}
    assert_equal(found, expected | {"pos_embed": resample_abs_pos_embed(state["pos_embed"], [24, 24])}, 0)
    assert set(report.adapted) == {"pos_embed", "head.weight", "head.bias"}
    printed = capsys.readouterr().out
    assert "14x14 to 24x24" in printed
    assert "reset for 3 classes" in printed


def test_new_patch_size_and_channels():
    reference = timm_model().float()
    state = reference.state_dict()
    grey = ours(in_chans=1)
    wide = ours(img_size=24, patch_size=8, in_chans=6)
    assert "3 to 1 channels" in str(load_weights(grey, state))
    assert_equal(grey(IMAGES[:, :1]), reference(IMAGES[:, :1].expand(-1, 3, -1, -1)), 1e-5)
    assert "patch size 4 to 8" in str(load_weights(wide, state))
    expected = resample_patch_embed(state["patch_embed.proj.weight"], [8, 8]).repeat(1, 2, 1, 1) / 2
    assert_equal(full_state_dict(wide)["patch_embed.proj.weight"], expected, 1e-5)


def test_preprocessing_follows_the_weights_into_training(tmp_path):
    randomised(transformers.ViTModel(transformers.ViTConfig(**SIZES, intermediate_size=37))).save_pretrained(
        tmp_path / "vit"
    )
    processor = transformers.ViTImageProcessor(size={"height": 12, "width": 12})
    processor.save_pretrained(tmp_path / "vit")
    settings = f"model.name=null model.embed_dim=null model.weights={tmp_path}/vit"
    experiment = prepared(tmp_path / "run", settings)
    image = Image.open(write_images(tmp_path, {"a": 1}, size=(31, 20)) / "a/0.png")
    task_model = experiment.task_model
    transform = ImageTransform(task_model.architecture, task_model.preprocessing, experiment.config.data)
    assert_equal(transform({"image": image})["image"], processor(image, return_tensors="pt")["pixel_values"][0], 1e-6)
    run_to_end(experiment)
    assert load_model(tmp_path / "run")[1].preprocessing.mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    "family", ["", "model.init_values=0.5 data.crop_pct=0.8", "model.in_chans=1 model.qkv_bias=false"]
)
def test_exports_load_in_timm_and_transformers(tmp_path, capsys, family):
    train(tmp_path / "run", f"train.ema_decay=0.9 optimizer.lr=0.5 {family}")
    path = write_images(tmp_path, {"a": 1}, size=(30, 30)) / "a/0.png"
    image = Image.open(path).convert("L" if "in_chans" in family else "RGB")
    answer = json.loads(cli(capsys, "predict", tmp_path / "run", path, "--format", "jsonl", "--top", 10)[1])
    expected = torch.tensor([entry["probability"] for entry in sorted(answer["top"], key=lambda entry: entry["label"])])

    assert cli(capsys, "export", tmp_path / "run", tmp_path / "timm")[0] == 0
    model = timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True).eval()
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
    assert_equal(model(pixels).softmax(1)[0], expected, 1e-6)
    assert model.pretrained_cfg["label_names"] == list("0123456789")

    assert cli(capsys, "export", tmp_path / "run", tmp_path / "hf", "--format", "transformers")[0] == 0
    model, info = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(info.values())
    assert model.config.id2label[3] == "3"
    assert_equal(model(pixels).logits.softmax(1)[0], expected, 1e-6)
    theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path / "hf")(image, return_tensors="pt")[
        "pixel_values"
    ]
    assert_equal(theirs, pixels, 0.025)  # torch and Pillow resize up to two grey levels apart
    assert_equal(load_model(tmp_path / "hf")[0](pixels).softmax(1)[0], expected, 1e-6)

    assert cli(capsys, "export", tmp_path / "run", tmp_path / "ema", "--ema", "--dtype", "bf16")[0] == 0
    averaged = {name: tensor.bfloat16() for name, tensor in load_file(tmp_path / "run/model_ema.safetensors").items()}
    assert_equal(load_file(tmp_path / "ema/model.safetensors"), averaged, 0)
    assert "already exists" in cli(capsys, "export", tmp_path / "run", tmp_path / "ema")[2]
    assert "bfloat16" in cli(capsys, "inspect", tmp_path / "ema/model.safetensors")[1]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A small random CLIP whose tokenizer knows single letters."""
    folder = tmp_path_factory.mktemp("clip")
    letters = "abcdefghijklmnopqrstuvwxyz.0123456789"
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])
    text = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text |= {"vocab_size": len(words), "bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    settings = transformers.CLIPConfig(
        text_config=text, vision_config=SIZES | {"intermediate_size": 37}, projection_dim=9
    )
    model = randomised(transformers.CLIPModel(settings)).eval()
    model.logit_scale.data.fill_(4.6)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    processor = transformers.CLIPProcessor(images, tokenizer)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder, model, processor


def zero_shot(folder, templates):
    grid = Grid(2, 2)
    model, _ = load_model(folder, grid=grid, num_classes=3)
    load_text_head(model, folder, ["cat", "sea_lion", "dog"], templates)
    logits = model(grid.split(IMAGES))
    logits.square().sum().mul(2).backward()
    return logits.detach(), model.projection.weight.grad.full_tensor()


def test_a_head_from_text_gives_clips_logits_on_2x2(ranks, clip):
    folder, reference, processor = clip
    tokens = processor(
        text=[f"a photo of a {name}." for name in ("cat", "sea lion", "dog")], padding=True, return_tensors="pt"
    )
    expected = reference(**tokens, pixel_values=IMAGES).logits_per_image
    expected.square().sum().backward()
    results = ranks(4, zero_shot, folder, ["a photo of a {}."])
    assert_equal(torch.cat([results[0][0], results[3][0]]), expected.detach(), 1e-4)
    torch.testing.assert_close(results[0][1], reference.visual_projection.weight.grad, rtol=1e-3, atol=0.1)


def test_zero_shot_commands_and_fine_tuning(clip, tmp_path, capsys):
    folder, reference, processor = clip
    root = write_images(tmp_path / "data", {"cat": 4, "dog": 4}, size=(20, 31))
    paths = sorted(root.rglob("*.png"))
    prompts = [template.format(name) for name in ("cat", "dog") for template in ("a {}", "the {}.")]
    output = reference(
        **processor(text=prompts, images=list(map(Image.open, paths)), padding=True, return_tensors="pt")
    )
    ensemble = F.normalize(output.text_embeds.view(2, 2, -1).mean(1), dim=-1)
    logits = (output.image_embeds @ ensemble.T * reference.logit_scale.exp()).detach()
    templates = ["--template", "a {}", "--template", "the {}."]

    lines = cli(capsys, "predict", folder, root, "--format", "jsonl", *templates, "--classes", "cat", "dog")[
        1
    ].splitlines()
    assert [json.loads(line)["probability"] for line in lines] == pytest.approx(
        logits.softmax(1).amax(1).tolist(), abs=1e-4
    )
    assert cli(capsys, "eval", folder, "--data", root, *templates, "--output", tmp_path / "scores.json")[0] == 0
    loss = F.cross_entropy(logits, torch.arange(8) // 4).item()
    assert json.loads((tmp_path / "scores.json").read_text())["loss"] == pytest.approx(loss, abs=1e-4)

    settings = f"model.name=null model.embed_dim=null model.weights={folder} data.source=folder data.root={root}"
    train(
        tmp_path / "run",
        f"{settings} data.val_fraction=0 train.label_smoothing=0",
        model={"templates": ["a {}", "the {}."]},
    )
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])["loss"] == pytest.approx(
        loss, abs=0.3
    )
    assert cli(capsys, "predict", tmp_path / "run", paths[0])[0] == 0
    assert "name some with --classes" in cli(capsys, "predict", folder, paths[0])[2]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("vit_tiny_patch16_224", {"img_size": 13, "dynamic_img_pad": True}, "has dynamic_img_pad"),
        ("vit_base_patch16_rpn_224", {}, "norms after its branches"),
        ("vit_tiny_patch16_224", {"checkpoint_path": "elsewhere.pt"}, "'checkpoint_path' here"),
    ],
)
def test_what_leaves_no_key_is_refused_by_name(tmp_path, name, arguments, message):
    save_file(timm_model(global_pool="avg").float().state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name, "model_args": AWKWARD | arguments}))
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)

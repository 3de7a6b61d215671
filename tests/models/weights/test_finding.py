"""ViTs as people save them: wrapped, twinned, with other heads, and among other objects."""

import argparse
import datetime
import os
import pickle
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from torch import nn
from torchvision.models import VisionTransformer as TorchvisionViT

from tests.support.reference import AWKWARD, assert_equal, batch, randomised, timm_model
from tests.support.runs import cli, write_images
from vit2d.models import InputError, load_model
from vit2d.models.weights.sources import locating
from vit2d.models.weights.sources.pickles import unpickle_tensors

IMAGES = batch(3)[0].float()


def under(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def output(source, **options):
    return load_model(source, num_heads=3, quiet=True, **options)[0](IMAGES)


@pytest.mark.parametrize("prefix", ["vit.", "module.encoder.trunk.", "a.0._orig_mod.b."])
def test_any_prefix(prefix):
    reference = timm_model().float()
    state = under(prefix, reference) | {"criterion.weight": torch.ones(7)}
    assert_equal(output({"state_dict": state}), reference(IMAGES), 1e-5)


def test_several_vits():
    first, second = (randomised(timm_model(num_classes=0).float(), seed) for seed in (1, 2))
    head = {"head.mlp.0.weight": torch.zeros(8, 15)}
    dino = {"student": under("module.backbone.", first), "teacher": under("backbone.", second) | head, "epoch": 1}
    assert_equal(output(dino), second(IMAGES), 1e-5)
    assert_equal(output(dino, prefix="student"), first(IMAGES), 1e-5)
    lightning = under("model.", first) | under("model_ema.module.", second)
    assert_equal(output(lightning), first(IMAGES), 1e-5)
    assert_equal(output(lightning, ema=True), second(IMAGES), 1e-5)
    with pytest.raises(InputError, match=r"several ViTs, under 'left', 'right'\. Name one with model.prefix"):
        output(under("left.", first) | under("right.", second))
    with pytest.raises(InputError, match=r"model\.prefix is 'pupil'"):
        output(dino, prefix="pupil")


def test_other_spellings_of_blocks():
    reference = timm_model(init_values=0.1, no_embed_class=True).float()
    state = {
        name.replace("ls1.gamma", "gamma_1").replace("ls2.gamma", "gamma_2").replace("blocks.1", "blocks.3.1"): tensor
        for name, tensor in reference.state_dict().items()
    }
    assert_equal(
        output({name.replace("blocks.0", "blocks.0.0"): t for name, t in state.items()}), reference(IMAGES), 1e-5
    )


@pytest.mark.parametrize("head", [nn.Linear(15, 4, bias=False), nn.Sequential(nn.Dropout(), nn.Linear(15, 4))])
def test_a_replaced_head(head):
    torchvision = TorchvisionViT(12, 4, 2, 3, 15, 37)
    in_timm = timm_model().float()
    torchvision.heads = in_timm.head = head
    for reference in (torchvision, in_timm):
        assert_equal(output(randomised(reference).eval().state_dict()), reference(IMAGES), 1e-5)


def test_wrappers_of_transformers():
    sizes = {"hidden_size": 15, "num_hidden_layers": 1, "num_attention_heads": 3, "image_size": 12, "patch_size": 4}
    settings = hf.ViTConfig(**sizes, intermediate_size=37)
    whole = randomised(hf.ViTForImageClassification(settings)).eval()
    assert_equal(output(under("net.inner.", whole)), whole(IMAGES).logits, 1e-5)
    body = randomised(hf.ViTModel(settings)).eval()
    head = nn.Linear(15, 4)
    wanted = head(body(IMAGES).last_hidden_state[:, 0])
    assert_equal(output(under("m.encoder.", body) | under("m.out.", head)), wanted, 1e-5)


def test_a_head_of_several_layers_is_said_to_be_left_out(tmp_path, capsys):
    body = timm_model(num_classes=0, embed_dim=192, num_heads=3)
    torch.save(
        under("body.", body) | under("fc.", nn.Sequential(nn.LayerNorm(192), nn.Linear(192, 4))), tmp_path / "w.pt"
    )
    assert "fc.0.bias, fc.1.weight, fc.1.bias and 1 more left out" in str(load_model(tmp_path / "w.pt")[1])
    status, _, errors = cli(capsys, "predict", tmp_path / "w.pt", write_images(tmp_path, {"a": 1}) / "a")
    assert status
    assert "one linear layer for a head, and it has fc." in errors


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.core
def test_harmless_objects_are_passed_over(tmp_path, zipped):
    reference = timm_model().float()
    others = {"best": np.mean([0.5, 1.0]), "curve": np.arange(3), "args": argparse.Namespace(out=Path("runs"))}
    others |= {"when": datetime.datetime(2020, 1, 2), "objects": np.array([1, "a"], dtype=object)}
    torch.save({"model": reference.state_dict(), **others}, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    assert_equal(output(tmp_path / "w.pth"), reference(IMAGES), 1e-5)


class Harmful:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.core
def test_the_format_before_torch_1_6_is_read_without_running_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = torch.arange(24.0).view(4, 6)
    saved = {"view": whole[1:, ::2].T, "whole": nn.Parameter(whole), "half": whole.bfloat16(), "none": whole[:0].long()}
    torch.save(saved, "old.pth", _use_new_zipfile_serialization=False)
    assert_equal(unpickle_tensors(Path("old.pth")), saved, 0)
    os.truncate("old.pth", Path("old.pth").stat().st_size - 1)
    with pytest.raises(InputError, match="cut short"):
        unpickle_tensors(Path("old.pth"))
    torch.save({"x": Harmful()}, "bad.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"posix\.mkdir.*could run code"):
        unpickle_tensors(Path("bad.pth"))
    assert not Path("ran").exists()


def test_sound_files_of_other_formats_are_not_called_damaged(tmp_path):
    np.savez(tmp_path / "jax.npz", a=np.zeros(1))
    with zipfile.ZipFile(tmp_path / "script.pt", "w") as archive:
        archive.writestr("archive/constants.pkl", "")
    with zipfile.ZipFile(tmp_path / "folder.zip", "w") as archive:
        archive.writestr("model.safetensors", "")
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps({"a": 1}, protocol=2))
    torch.save(timm_model().state_dict(), tmp_path / "later.pt", pickle_protocol=5)
    kinds = {"jax.npz": "NumPy archive", "script.pt": "TorchScript", "folder.zip": "Unpack it"}
    for name, message in (kinds | {"plain.pkl": "torch.save did not write", "later.pt": "protocol 4 or 5"}).items():
        with pytest.raises(InputError, match=message):
            load_model(tmp_path / name)


def hub_folder(folder, **settings):
    model = randomised(timm.create_model("vit_tiny_patch16_224", **AWKWARD | {"img_size": settings.pop("size", 12)}))
    model.pretrained_cfg.update(input_size=(3, *model.patch_embed.img_size), **settings)
    timm.models.save_for_hf(model, folder, model_config={"label_names": {6: "g", 0: "a"}}, safe_serialization=True)
    return timm.create_model(f"local-dir:{folder}", pretrained=True)


@pytest.mark.parametrize(
    "settings",
    [{"crop_mode": "border", "crop_pct": 1.0}, {"crop_mode": "border"}, {"crop_pct": 1.3}, {"size": (8, 20)}],
    ids=str,
)
def test_timms_ways_of_cropping(tmp_path, capsys, settings):
    reference = hub_folder(tmp_path / "hub", **settings)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    assert cli(capsys, "export", tmp_path / "hub", tmp_path / "again")[0] == 0
    for source in ("hub", "again"):
        model, report = load_model(tmp_path / source)
        assert report.class_names == ["a", *"12345", "g"]
        for size in ((13, 40), (50, 17), (31, 31)):
            image = Image.open(write_images(tmp_path, {"a": 1}, size) / "a/0.png")
            assert_equal(report.preprocessing.apply(image, model.architecture.image_shape), transform(image), 1e-6)


def test_apply_reads_a_picture_as_the_commands_do(tmp_path):
    hub_folder(tmp_path)
    apply = replace(load_model(tmp_path)[1].preprocessing, value_range=(0, 255 * 257)).apply
    assert_equal(apply(Image.new("RGBA", (9, 9)), (4, 4)), apply(Image.new("RGB", (9, 9), "white"), (4, 4)))
    deep = Image.fromarray(np.full((9, 9), 100 * 257, dtype=np.uint16))
    assert_equal(apply(deep, (4, 4)), apply(Image.new("RGB", (9, 9), (100,) * 3), (4, 4)), 1e-5)


def test_a_revision_goes_to_the_hub(tmp_path, monkeypatch):
    hub_folder(tmp_path)
    asked = []
    monkeypatch.setattr(locating, "download", lambda _, name, revision: asked.append((name, revision)) or tmp_path)
    for name in ("org/name@refs/pr/2", "hf-hub:org/name@v1.0", "org/name"):
        load_model(name)
    assert asked == [("org/name", "refs/pr/2"), ("org/name", "v1.0"), ("org/name", None)]

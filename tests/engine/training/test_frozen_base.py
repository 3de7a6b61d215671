"""Runs with a frozen body: what they save, how they find their base again, and what they export."""

import json
import shlex
import shutil

import peft
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from tests.support.reference import assert_equal, randomised
from tests.support.runs import as_options, cli, last_checkpoint, losses, metrics, without_pictures, write_images
from tests.support.tasks import TASKS, as_inputs, overrides, samples
from vit2d.engine import train
from vit2d.models import InputError, load_model

IMAGES = as_inputs(samples("classification", 5, 3)).float()
LORA = {"model.lora": {"rank": 2, "alpha": 6}}


def write_base(folder, name="eva02_base_patch14_224", img_size=8):
    """By default with rotary positions and a matrix for each of q, k, v, gate and value, for a smaller picture."""
    sizes = {"img_size": img_size, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 3, "num_classes": 0}
    timm.models.save_for_hf(randomised(timm.create_model(name, **sizes)), folder, safe_serialization=True)
    return folder


def run(folder, name, task="classification", **more):
    model = {"name": None, "embed_dim": None, "weights": str(folder / "base"), "img_size": 12, "drop_path_rate": 0.3}
    return train("quickstart.yaml", overrides(task, folder / name) | {"model": model, "optimizer.lr": 0.03} | more)


@without_pictures()
def run_each(folder, name, more):
    for task in TASKS:
        run(folder, f"{name}/{task}", task, **LORA, **more)


@pytest.mark.slow
def test_lora_over_int8_trains_each_task_and_resumes_on_other_grids(ranks, tmp_path):
    write_base(tmp_path / "base")
    body = {"model.quantization": "int8", "train.ema_decay": 0.9}
    run_each(tmp_path, "whole", body)
    ranks(4, run_each, tmp_path, "parts", body | {"train.max_steps": 2, "parallel.transport": "native"})
    ranks(3, run_each, tmp_path, "parts", body | {"parallel.grid": "1x3", "parallel.memory": "saving"})
    for task in TASKS:
        whole, parts = (tmp_path / name / task for name in ("whole", "parts"))
        assert losses(parts) == pytest.approx(losses(whole), rel=1e-4), task
        saved = load_file(parts / "model.safetensors")
        assert not [name for name in saved if "blocks" in name and "lora" not in name and "decoder" not in name]
        assert all(tensor.any() for name, tensor in saved.items() if name.endswith("blocks.0.attn.qkv.lora.B"))


@pytest.mark.parametrize(
    "body", [LORA, LORA | {"model.bf16_weights": "*"}, LORA | {"model.quantization": "int4-g4"}], ids=str
)
def test_a_run_holds_what_was_trained_and_exports_its_function(tmp_path, capsys, body):
    write_base(tmp_path / "base")
    run(tmp_path, "run", **body)
    tensors, manifest = last_checkpoint(tmp_path / "run")
    assert all(".lora." in name or ".head." in name for name in tensors)
    assert len(manifest.layouts) == 2 * 4 * 2 + 2
    pairs = samples("classification", 11, 1)
    labels = torch.tensor([label for _, label in pairs])

    assert cli(capsys, "export", tmp_path / "run", tmp_path / "merged")[0] == 0
    merged = timm.create_model(f"local-dir:{tmp_path}/merged", pretrained=True).eval()
    sources = (tmp_path / "run", tmp_path / "run/model.safetensors")
    models = [
        merged,
        *(load_model(source)[0].eval() for source in sources),
        load_model(sources[0], lora=None, quantization=None)[0].eval(),
    ]
    for model in models:
        loss = torch.nn.functional.cross_entropy(model(as_inputs(pairs).float()), labels)
        assert loss.item() == pytest.approx(metrics(tmp_path / "run")[-1]["val_loss"], rel=1e-5)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "eva02_base_patch14_224", "eva02_tiny_patch14_224"])
def test_peft_loads_the_adapters_alone(tmp_path, capsys, name):
    write_base(tmp_path / "base", name, img_size=12)
    run(tmp_path, "run", **LORA)
    status, _, errors = cli(capsys, "export", tmp_path / "run", tmp_path / "adapters", "--format", "peft")
    if "eva02_tiny" in name:  # timm reads its qkv without calling the layer
        assert "would have no effect" in errors
        shutil.rmtree(tmp_path / "run")
        run(tmp_path, "run", **{"model.lora": {"rank": 2, "targets": ["proj", "fc1", "fc2"]}})
        status = cli(capsys, "export", tmp_path / "run", tmp_path / "adapters", "--format", "peft")[0]
    base = timm.create_model(f"local-dir:{tmp_path}/base", pretrained=True, num_classes=5)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapters").eval()
    assert status == 0
    assert_equal(adapted(IMAGES), load_model(tmp_path / "run")[0].eval()(IMAGES), 1e-5)


def test_adapters_of_a_rounded_body_are_not_exported_alone(tmp_path, capsys):
    write_base(tmp_path / "base")
    run(tmp_path, "run", **LORA, **{"model.quantization": "int8", "train.max_steps": 1})
    assert "gives other outputs" in cli(capsys, "export", tmp_path / "run", tmp_path / "out", "--format", "peft")[2]


def test_the_peft_export_says_how_to_make_its_base(tmp_path, capsys):
    """Of a run that continues another's adapters, with another size and pooling than their base."""
    write_base(tmp_path / "base", "vit_tiny_patch16_224")
    settings = LORA | {"model.global_pool": "avg", "model.fc_norm": False}
    run(tmp_path, "first", **settings)
    run(tmp_path, "second", **settings, **{"model.weights": str(tmp_path / "first")})
    text = cli(capsys, "export", tmp_path / "second", tmp_path / "adapters", "--format", "peft")[1]
    words = shlex.split(text.partition("of: vit2d ")[2].splitlines()[0].replace("FOLDER", str(tmp_path / "timm")))
    assert cli(capsys, *words)[0] == 0
    base = timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True, num_classes=5)
    wanted = load_model(tmp_path / "second")[0].eval()(IMAGES)
    assert_equal(peft.PeftModel.from_pretrained(base, tmp_path / "adapters").eval()(IMAGES), wanted, 1e-5)
    moved = shutil.move(tmp_path / "base", tmp_path / "moved")
    assert_equal(load_model(tmp_path / "second", base=moved)[0].eval()(IMAGES), wanted, 0)


def test_a_missing_moved_or_changed_base(tmp_path, capsys):
    write_base(tmp_path / "base")
    run(tmp_path, "whole", **LORA)
    run(tmp_path, "run", **LORA, **{"train.max_steps": 2})
    assert "rank 2 and alpha 6" in cli(capsys, "inspect", tmp_path / "run")[1]
    moved = shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(InputError, match=r"holds only what was trained.*set model\.base.*base' does not exist"):
        load_model(tmp_path / "run")
    assert cli(capsys, "export", tmp_path / "run", tmp_path / "out", "--set", f"model.base={moved}")[0] == 0
    with pytest.raises(InputError, match=r"If it has moved, change model\.weights"):
        run(tmp_path, "run", **LORA, **{"model.base": str(moved)})
    photos = write_images(tmp_path / "photos", {"a": 1})
    for alpha, is_told in ((6, False), (7, True)):
        settings = as_options(f"model.base={moved} model.lora.rank=2 model.lora.alpha={alpha}")
        status, _, notes = cli(capsys, "predict", tmp_path / "run", photos, *settings)
        assert status == 0, notes
        assert ("model.lora is not used" in notes) == is_told, notes

    changed = shutil.copytree(moved, tmp_path / "base") / "model.safetensors"
    state = {name: tensor.clone() for name, tensor in load_file(changed).items()}
    state["blocks.1.mlp.fc2.weight"][3, 5] += 1e-6
    save_file(state, changed)
    for attempt in (lambda: load_model(tmp_path / "run"), lambda: run(tmp_path, "run", **LORA)):
        with pytest.raises(InputError, match=r"is not the base that .* was trained on"):
            attempt()
    assert "is not the base" in cli(capsys, "export", tmp_path / "run/model.safetensors", tmp_path / "other")[2]
    assert "loads         no" in cli(capsys, "inspect", tmp_path / "run")[1]

    run(tmp_path, "run", **LORA, **{"model.weights": str(moved)})
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")


def test_a_run_can_be_the_base_of_the_next(tmp_path):
    write_base(tmp_path / "base")
    run(tmp_path, "first", **LORA)
    for name, more in {"other": {"model.lora.rank": 3}, "same": LORA, "all": {}}.items():
        run(tmp_path, name, **{"model.weights": str(tmp_path / "first"), "optimizer.lr": 0} | more)
        assert_equal(*(load_model(tmp_path / one)[0].eval()(IMAGES) for one in ("first", name)), 1e-5)


def test_freezing_and_thawing_within_a_run_loses_nothing(tmp_path):
    write_base(tmp_path / "base")
    free = {"checkpoint.allow_changes": "train.freeze_backbone"}
    run(tmp_path, "run", **{"train.freeze_backbone": True, "train.max_steps": 2})
    assert set(load_file(tmp_path / "run/model.safetensors")) == {"head.weight", "head.bias"}
    base, name = load_file(tmp_path / "base/model.safetensors"), "blocks.0.attn.proj.weight"
    run(tmp_path, "run", **free, **{"train.max_steps": 4})
    trained = load_file(tmp_path / "run/model.safetensors")[name]
    assert 0 < (trained - base[name]).abs().max() < 0.2
    run(tmp_path, "run", **free, **{"train.freeze_backbone": True})
    assert torch.equal(load_file(tmp_path / "run/model.safetensors")[name], trained)


def test_without_weights_the_whole_model_is_saved(tmp_path):
    train("quickstart.yaml", overrides("classification", tmp_path) | LORA)
    description = json.loads(next(tmp_path.glob("checkpoints/*/checkpoint.json")).read_text())["description"]
    assert description["base"] is None
    assert "blocks.0.attn.qkv.weight" in load_file(tmp_path / "model.safetensors")
    assert_equal(*(load_model(source)[0].eval()(IMAGES) for source in (tmp_path, tmp_path / "model.safetensors")), 1e-5)

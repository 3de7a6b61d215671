"""ColossalAI's configs and 2021 checkpoints."""

import importlib.util
import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.support.reference import assert_equal
from tests.support.runs import SAMPLES, metrics, run_to_end, write_cifar
from vit2d.engine.config import load_config
from vit2d.engine.model_builder import ModelBuilder
from vit2d.engine.training.setup import prepare
from vit2d.models import Grid, InputError, VisionTransformer2D, load_weights

CHECKPOINT = SAMPLES / "colossalai-2021"
CONFIG = (SAMPLES / "colossalai_config.py").read_text()


def check_sample(rows, cols, source=CHECKPOINT):
    grid, expected = Grid(rows, cols), load_file(CHECKPOINT / "expected.safetensors")
    with safe_open(CHECKPOINT / "expected.safetensors", "pt") as file:
        model = VisionTransformer2D(grid=grid, dtype=torch.float64, **json.loads(file.metadata()["model"]))
    report = load_weights(model, source)
    assert_equal(model(grid.split(expected["images"])), grid.split(expected["logits"]))
    return report


@pytest.mark.slow
def test_the_2021_checkpoint_on_another_grid(ranks):
    assert ranks(3, check_sample, 1, 3)[0].format == "ColossalAI 2D"


def test_numbered_layers_drifted_rows_and_a_missing_rank(tmp_path):
    numbers = {
        "patch_embed": "layers.0",
        "token_fuser": "layers.2",
        "blocks.0": "layers.3",
        "norm": "layers.4",
        "head": "layers.5",
    }
    for rank in range(4):
        state = torch.load(CHECKPOINT / f"epoch1-tp{rank}-pp0.pt")["model"]
        state["token_fuser.cls_token"] += rank // 2
        renamed = {
            new + key.removeprefix(old): value
            for key, value in state.items()
            for old, new in numbers.items()
            if key.startswith(old)
        }
        torch.save({"model": renamed}, tmp_path / f"epoch12-tp{rank}-pp0.pt")
    shutil.copy(tmp_path / "epoch12-tp0-pp0.pt", tmp_path / "epoch9-tp0-pp0.pt")
    assert "copies of cls_token have drifted" in str(check_sample(1, 1, tmp_path))
    (tmp_path / "epoch12-tp3-pp0.pt").unlink()
    with pytest.raises(InputError, match=r"epoch12-tp3-pp0\.pt is missing"):
        check_sample(1, 1, tmp_path / "epoch12-tp1-pp0.pt")


def train_unchanged(output):
    assert importlib.util.find_spec("colossalai") is None
    experiment = prepare(load_config(str(SAMPLES / "colossalai_config.py"), [f"output={output}", "train.log_every=1"]))
    run_to_end(experiment)
    return experiment.config, str(experiment.task_model.grid)


@pytest.mark.slow
def test_its_config_trains_unchanged(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", str(write_cifar(tmp_path)))
    config, grid = ranks(4, train_unchanged, tmp_path / "run")[0]
    assert (grid, config.train.precision, config.train.recompute, config.optimizer.name) == (
        "2x2",
        "fp16",
        True,
        "adam",
    )
    assert (config.model.embed_dim, config.model.drop_rate, config.augment.crop) == (16, 0.1, "padded")
    assert [record["lr"] for record in metrics(tmp_path / "run")] == pytest.approx([0.001, 0.002, 0.003, 0.0015])


def translated(tmp_path, monkeypatch, addition, processes=4):
    monkeypatch.setenv("DATA", "data")
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    (tmp_path / "config.py").write_text(CONFIG + addition)
    return load_config(str(tmp_path / "config.py"))


def test_translation(tmp_path, monkeypatch):
    config = translated(
        tmp_path,
        monkeypatch,
        "del model['token_fusion_cfg']['drop_rate']\nmodel['block_cfg']['mlp_cfg']['dropout_prob'] = 0.3",
    )
    model = ModelBuilder.for_training(config).outline()
    dropouts = (model.token_fuser.pos_drop, model.blocks[0].attn.proj_drop, model.blocks[0].mlp.drop1)
    assert [dropout.rate for dropout in dropouts] == [0, 0.1, 0.3]
    config = translated(tmp_path, monkeypatch, "parallel['pipeline'] = 2\nschedule = dict(num_microbatches=4)", 8)
    assert "2 pipeline stages" in config.notice
    assert (config.parallel.grid, config.train.batch_size) == (None, 8)
    config = translated(tmp_path, monkeypatch, "engine = dict(gradient_accumulation=3, gradient_clipping=2.0)", 8)
    assert (config.train.batch_size, config.train.accumulation, config.train.clip_grad_norm) == (48, 3, 2.0)
    addition = """
model = dict(type="vit_tiny_2d_patch4_32", drop_rate=0.2)
optimizer = dict(type="ZeroRedundancyOptimizer", optimizer_class="SGD", lr=0.1)
hooks = [dict(type="LRSchedulerHook", by_epoch=True, lr_scheduler_cfg=dict(type="LinearWarmupLR", warmup_steps=5))]
"""
    config = translated(tmp_path, monkeypatch, addition)
    assert (config.model.name, config.optimizer.name, config.optimizer.momentum) == ("vit_tiny_2d_patch4_32", "sgd", 0)
    assert (config.schedule.by_epoch, config.schedule.warmup_epochs) == (True, 5)


@pytest.mark.parametrize(
    ("addition", "name"),
    [
        ("hooks.append(dict(type='MyHook'))", "MyHook"),
        ("optimizer['amsgrad'] = True", "optimizer.amsgrad"),
        ("zero = dict(level=3)", "zero"),
        ("train_data['dataset']['transform_pipeline'].append(dict(type='ElasticTransform'))", "ElasticTransform"),
        ("from colossalai.nn import Linear2D", "Linear2D"),
    ],
)
def test_what_has_no_counterpart_is_refused_by_name(tmp_path, monkeypatch, addition, name):
    with pytest.raises(InputError, match=name):
        translated(tmp_path, monkeypatch, addition)

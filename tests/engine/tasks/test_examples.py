"""The example Tasks in configs/: two views with a moving-average teacher, and images with captions."""

import ast
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.reference import assert_equal, gradients, randomised
from tests.support.runs import ROOT, cli, losses, metrics, prepared, train, write_images
from tests.support.shards import encoded, noise, write_tar
from vit2d.engine import Predictor
from vit2d.engine.config import load_config
from vit2d.engine.inference import evaluate
from vit2d.engine.pretrained import load_pretrained
from vit2d.engine.training import run_config
from vit2d.engine.training.setup import prepare
from vit2d.engine.training.step import accumulate_gradients
from vit2d.models import full_state_dict
from vit2d.models.parallel import fsdp_groups
from vit2d.models.weights import open_weights

WORDS = ["a", "red", "green", "small", "cat", "dog", "on", "grass"]
BATCH = 11  # on 2x2 in three micro-batches, the rows have 2, 2, 2 and 2, 2, 1 samples
VALIDATION = 5  # there, the second row's last micro-batch is empty


@pytest.mark.parametrize("name", ["two_views.py", "image_text.py"])
def test_an_example_is_short_and_imports_public_names_only(name):
    text = (ROOT / "configs" / name).read_text()
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
    assert len(text.splitlines()) < 100
    assert {node.module for node in imports if "vit2d" in node.module} == {"vit2d.engine"}


def train_two_views(output, settings=""):
    train(output, f"model.drop_path_rate=0.2 {settings}", name="two_views.py")


def test_the_teacher_is_the_students_moving_average(tmp_path):
    start = full_state_dict(prepared(tmp_path, name="two_views.py").task_model.model)
    train_two_views(tmp_path, "train.max_steps=1 optimizer.lr=5")
    after = load_file(tmp_path / "model.safetensors")
    momentum = 1 - 0.01 * (1 + math.cos(math.pi / 10)) / 2
    for name in (name.removeprefix("teacher.") for name in after if name.startswith("teacher.")):
        assert start[f"teacher.{name}"].equal(start[f"student.{name}"])
        expected = momentum * start[f"student.{name}"] + (1 - momentum) * after[f"student.{name}"]
        assert_equal(after[f"teacher.{name}"], expected, 1e-6)
    assert (after["teacher.head.weight"] - start["teacher.head.weight"]).abs().max() > 1e-4


def test_the_views_differ_and_are_both_normalised(tmp_path):
    batch = next(prepared(tmp_path, name="two_views.py").batches.between(1, 1))
    other = batch.targets["other_view"]
    assert (batch.inputs != other).flatten(1).any(1).sum() >= 6
    assert other.min() == batch.inputs.min() == pytest.approx(-0.305 / 0.376, abs=0.01)


def test_two_views_predicts_on_images_that_are_not_augmented(tmp_path):
    train_two_views(tmp_path, "train.max_steps=1")
    first, second = Predictor(tmp_path, config="two_views.py")([noise(0), noise(0)])
    assert first["embedding"] == pytest.approx(second["embedding"], abs=1e-6)


@pytest.mark.slow
def test_two_views_is_one_run_on_any_grid_and_under_any_accumulation(ranks, tmp_path, capsys):
    train_two_views(tmp_path / "whole")
    ranks(4, train_two_views, tmp_path / "parts", "train.max_steps=3 train.accumulation=3 parallel.transport=native")
    ranks(4, train_two_views, tmp_path / "parts", "train.accumulation=2 parallel.grid=4x1")
    for whole, parts in zip(metrics(tmp_path / "whole"), metrics(tmp_path / "parts"), strict=True):
        assert whole["loss"] == pytest.approx(whole["loss_first_view"] + whole["loss_second_view"], rel=1e-6)
        for name in (name for name in whole if "loss" in name or name == "grad_norm"):
            assert parts[name] == pytest.approx(whole[name], rel=1e-4, abs=1e-6), name
    assert "val_loss_first_view" in whole
    assert_equal(*(load_file(tmp_path / run / "model.safetensors") for run in ("parts", "whole")), 1e-5)
    assert "top-1" in cli(capsys, "eval", tmp_path / "parts", "--knn", "3")[1]


def caption(index):
    return " ".join(np.random.default_rng(index).choice(WORDS, 1 + index % 5))


@pytest.fixture
def clip(tmp_path):
    """Writes a tiny CLIP and captioned shards. Returns the model, and the settings that train it on them."""
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(["<pad>", *WORDS, "<end>"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 9)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(tmp_path / "clip")
    sizes = {"hidden_size": 12, "intermediate_size": 29, "num_attention_heads": 3, "num_hidden_layers": 2}
    text = {"vocab_size": 10, "max_position_embeddings": 8, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 9}
    settings = transformers.CLIPConfig(
        text_config=sizes | text, vision_config=sizes | {"image_size": 8, "patch_size": 4}, projection_dim=7
    )
    model = randomised(transformers.CLIPModel(settings))
    model.save_pretrained(tmp_path / "clip")
    for split, indices in {"train": range(BATCH), "val": range(BATCH, BATCH + VALIDATION)}.items():
        images = [(f"{index}.png", encoded(noise(index))) for index in indices]
        captions = [(f"{index}.txt", caption(index).encode()) for index in indices]
        write_tar(tmp_path / f"{split}.tar", [member for pair in zip(images, captions, strict=True) for member in pair])
    data = {"root": str(tmp_path), "train": "train.tar", "val": "val.tar", "mean": 0.5, "std": 0.25, "crop_pct": 1}
    given = {"model": {"weights": str(tmp_path / "clip")}, "data": data, "output": str(tmp_path / "run")}
    return model.double(), given | {"train": {"batch_size": BATCH, "shuffle": False, "accumulation": 3}}


def clips_loss(model, folder, indices):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer([caption(index) for index in indices], padding=True, return_tensors="pt")
    images = torch.from_numpy(np.stack([noise(index) for index in indices])).permute(0, 3, 1, 2)
    images = ((images / 255 - 0.5) / 0.25).double()
    return model(tokens["input_ids"], images, tokens["attention_mask"], return_loss=True).loss


def image_text_step(given):
    experiment = prepare(load_config("image_text.py", given=given | {"model.arguments": {"dtype": torch.float64}}))
    task_model = experiment.task_model
    grid = task_model.grid
    load_pretrained(task_model)
    found = []
    for _ in range(2):  # the first step learns that the loss needs the whole batch, and the second knows it
        task_model.model.zero_grad()
        batch = next(experiment.batches.between(1, 1))
        terms = accumulate_gradients(task_model, fsdp_groups(task_model.model), batch, 3, grid.batch_axis.size)
        found.append((grid.gather(terms["loss"][None]).sum(), gradients(task_model.model)))
    return found, evaluate(task_model, experiment.validation).scores


@pytest.mark.parametrize("transport", ["direct", pytest.param("native", marks=pytest.mark.slow)])
def test_image_text_equals_transformers_on_2x2_with_three_micro_batches(ranks, clip, tmp_path, transport):
    reference, given = clip
    steps, scores = ranks(4, image_text_step, given | {"parallel": {"grid": "2x2", "transport": transport}})[0]
    loss = clips_loss(reference, tmp_path / "clip", range(BATCH))
    validation_loss = clips_loss(reference, tmp_path / "clip", range(BATCH, BATCH + VALIDATION)).item()
    loss.backward()

    # Saved as weights, the image tower's gradients are renamed and fused as its weights are.
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    reference.load_state_dict(expected)
    reference.save_pretrained(tmp_path / "gradients")
    expected = {name: gradient for name, gradient in expected.items() if name.startswith("text_")}
    expected["logit_scale"] = reference.logit_scale.detach()[None]
    expected |= {f"vit.{name}": tensor.load() for name, tensor in open_weights(tmp_path / "gradients").tensors.items()}
    for found_loss, found_gradients in steps:
        assert_equal(found_loss, loss.detach())
        assert_equal(found_gradients, expected)
    assert scores["loss"] == pytest.approx(validation_loss, abs=1e-9)


@pytest.mark.slow
def test_image_text_trains_and_is_scored_and_embeds(clip, tmp_path, capsys):
    given = clip[1] | {"optimizer.lr": 0.003, "train.log_every": 1, "train.epochs": 30, "train.accumulation": 1}
    result = run_config(load_config("image_text.py", given=given))
    assert losses(result.folder)[-1] < losses(result.folder)[0] - 0.1
    data = [f"--set=data.{key}={value}" for key, value in given["data"].items()]
    output = cli(capsys, "eval", result.folder, "--config", "image_text.py", *data)[1]
    assert f"loss {result.scores['val_loss']:.4f}" in output
    images = write_images(tmp_path / "images", {".": 2})
    assert cli(capsys, "embed", result.folder, images, "--output", tmp_path / "features.npz")[0] == 0

"""Which row of a head belongs to which class."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from timm.data import ImageDataset, ImageNetInfo
from torchvision.datasets import ImageFolder

from tests.support.reference import AWKWARD, assert_equal, randomised
from tests.support.runs import cli, command, train, write_images
from vit2d.models.weights import Weights, open_weights
from vit2d.models.weights.head import match_classes, with_head_for
from vit2d.models.weights.sources import locating


def always(folder, row, classes, names=None):
    """A timm folder whose model answers with one row, whatever it sees."""
    model = randomised(timm.create_model("vit_tiny_patch16_224", **AWKWARD | {"num_classes": classes}))
    model.head.bias.data[row] = 50
    timm.models.save_for_hf(model, folder, model_config={"label_names": names}, safe_serialization=True)
    return folder


def right_classes(capsys, tmp_path, *options):
    scores = tmp_path / "scores.json"
    status, _, errors = cli(capsys, "eval", tmp_path / "w", "--data", tmp_path / "data", "--output", scores, *options)
    assert status == 0, errors
    return [line["name"] for line in json.loads(scores.read_text())["classes"] if line["top1"] == 100], errors


def test_an_assumed_order_is_stated_and_can_be_chosen(tmp_path, capsys):
    root = write_images(tmp_path / "data", dict.fromkeys(["B10", "B2", "B3", "a", "c"], 1))
    always(tmp_path / "w", 1, 5)
    found, notes = right_classes(capsys, tmp_path)
    assert found == ["B3"]
    assert "matched by order: B2, B3, B10, a, c" in notes
    in_timm = {index: name for name, index in ImageDataset(str(root)).reader.class_to_idx.items()}
    assert right_classes(capsys, tmp_path, "--set", "model.class_order=timm")[0] == [in_timm[1]]
    always(tmp_path / "w", 0, 5)
    assert right_classes(capsys, tmp_path, "--set", "model.class_order=torchvision")[0] == ImageFolder(root).classes[:1]
    assert right_classes(capsys, tmp_path, "--set", "data.classes=[c,a,B2,B3,B10]")[0] == ["c"]


def test_some_of_imagenets_ids(tmp_path, capsys):
    write_images(tmp_path / "data", {"n01443537": 1, "n02102040": 1})
    always(tmp_path / "w", 217, 1000)
    found, notes = right_classes(capsys, tmp_path)
    assert found == ["n02102040"]
    assert "imagenet-1k" in notes


def test_rows_of_other_names_are_matched_by_order_only_on_request(tmp_path, capsys):
    root = write_images(tmp_path / "data", {"hund": 2, "katze": 2})
    always(tmp_path / "w", 0, 2, ["cat", "dog"])
    assert "names its outputs cat, dog" in cli(capsys, "eval", tmp_path / "w", "--data", root)[2]
    listed = ["--set", "model.class_order=listed", "--set", "data.classes=[katze,hund]"]
    assert right_classes(capsys, tmp_path, *listed)[0] == ["cat"]
    weights = open_weights(tmp_path / "w")
    assert "head.weight" not in with_head_for(weights, ["hund", "katze"], 2, "data")[0].tensors
    placeholders = replace(weights, class_names=["LABEL_0", "LABEL_1"])
    assert match_classes(["hund", "katze"], placeholders, "data").rows == [[0], [1]]


def test_imagenets_ids_fit_only_a_head_with_imagenets_names():
    def rows(names):
        return match_classes(["n01443537"], Weights("timm", {}, class_names=names), "data").rows

    assert rows(ImageNetInfo().label_descriptions()) == [[1]]
    assert rows([f"plant {number}" for number in range(1000)]) == [[]]


def test_two_classes_of_one_name_are_not_guessed(tmp_path, capsys):
    write_images(tmp_path / "data", {"crane": 1, "heron": 1})
    always(tmp_path / "w", 3, 4, ["heron", "crane", "tractor", "crane"])
    assert "called crane, numbers 1, 3" in cli(capsys, "eval", tmp_path / "w", "--data", tmp_path / "data")[2]


@pytest.mark.parametrize(
    ("names", "rows"),
    [(["c", "A", "b"], [1, 2, 0]), (["x", "c", "y", "b", "a"], [4, 3, 1]), (["c", "x", "y"], [1, 2, 0])],
)
def test_rows_follow_their_names_into_training(tmp_path, names, rows):
    root = write_images(tmp_path / "data", dict.fromkeys("abc", 3))
    head = load_file(always(tmp_path / "w", 0, len(names), names) / "model.safetensors")
    settings = f"model.name=null model.embed_dim=null model.weights={tmp_path}/w data.source=folder data.root={root}"
    train(tmp_path / "run", f"{settings} optimizer.lr=0")
    trained = load_file(tmp_path / "run/model.safetensors")
    for name in ("head.weight", "head.bias"):
        assert_equal(trained[name], head[name][rows], 0)


def test_given_names_do_not_move_those_that_the_weights_have(tmp_path, capsys):
    arguments = [
        "predict",
        always(tmp_path / "w", 0, 3, list("abc")),
        write_images(tmp_path, {"d": 1}) / "d",
        "--classes",
    ]
    assert ": a 100.0%" in cli(capsys, *arguments, "c", "b", "a")[1]
    assert ": x 100.0%" in cli(capsys, *arguments, "x", "b", "y")[1]
    assert "c is already another one's" in cli(capsys, *arguments, "c", "x", "y")[2]


def test_one_logit_is_a_sigmoid(tmp_path, capsys):
    sizes = {"hidden_size": 15, "num_hidden_layers": 1, "num_attention_heads": 3, "image_size": 8, "patch_size": 4}
    model = randomised(hf.ViTForImageClassification(hf.ViTConfig(**sizes, intermediate_size=9, id2label={0: "ill"})))
    model.classifier.bias.data = torch.tensor([-6.0])
    for part in (model, hf.ViTImageProcessor(size={"height": 8, "width": 8})):
        part.save_pretrained(tmp_path / "w")
    path = write_images(tmp_path / "data", {"ill": 1, "well": 1}) / "ill/0.png"
    wanted = hf.pipeline("image-classification", model=str(tmp_path / "w"))(Image.open(path))[0]["score"]
    answer = json.loads(cli(capsys, "predict", tmp_path / "w", path, "--format", "jsonl")[1])
    assert answer["probability"] == pytest.approx(wanted, rel=1e-3)
    assert right_classes(capsys, tmp_path)[0] == ["well"]


def hub_calls_of_eval(folder):
    with patch.object(locating, "download", return_value=folder / "w") as download:
        command("eval", "someone/model", "--data", folder / "data", "--output", folder / "scores.json")
    return download.call_count


def test_only_the_first_rank_asks_the_hub(ranks, tmp_path):
    always(tmp_path / "w", 1, 2, ["a", "b"])
    write_images(tmp_path / "data", {"a": 1, "b": 3})
    first, *others = ranks(4, hub_calls_of_eval, tmp_path)
    assert first
    assert not any(others)
    assert json.loads((tmp_path / "scores.json").read_text())["top1"] == 75

"""`vit2d embed`, and scoring by nearest neighbours."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

from tests.support.reference import AWKWARD, randomised
from tests.support.runs import cli, command, write_images
from vit2d.engine.cli.embeddings import write_embeddings
from vit2d.engine.inference import Prediction


@pytest.fixture
def reference(tmp_path):
    model = randomised(timm.create_model("vit_base_patch16_siglip_224", **AWKWARD, reg_tokens=2)).eval()
    timm.models.save_for_hf(model, tmp_path / "weights", safe_serialization=True)
    return timm.create_model(f"local-dir:{tmp_path}/weights", pretrained=True).eval()


@torch.no_grad()
def tokens_and_features(reference, paths):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    tokens = reference.forward_features(torch.stack([transform(Image.open(path)) for path in paths]))
    return tokens.numpy(), reference.forward_head(tokens, pre_logits=True).numpy()


@pytest.mark.parametrize("processes", [1, 4])
def test_embed_gives_timms_features(ranks, tmp_path, reference, processes):
    root = write_images(tmp_path / "data", {"a": 3, "b/é\n": 4})
    paths = sorted(root.rglob("*.png"))
    (root / "a/broken.png").write_text("no picture")
    tokens, features = tokens_and_features(reference, paths)
    options = ["--set", "train.batch_size=3", "--set", "data.skip_damaged=true", "--output", tmp_path / "x.npz"]
    for more, wanted in (([], features), (["--patches"], tokens[:, 2:])):
        ranks(processes, command, "embed", tmp_path / "weights", root, *options, *more)
        with np.load(tmp_path / "x.npz") as written:
            assert written["paths"].tolist() == list(map(str, paths))
            np.testing.assert_allclose(written["features"], wanted, atol=1e-5)


def test_a_failed_embed_leaves_the_earlier_file(tmp_path, capsys, reference):
    root = write_images(tmp_path / "data", {"a": 2})
    (root / "a/broken.png").write_text("no picture")
    np.savez(tmp_path / "x.npz", features=[1.0], paths=["earlier"])
    status, _, errors = cli(capsys, "embed", tmp_path / "weights", root, "--output", tmp_path / "x.npz")
    assert status
    assert "broken.png" in errors
    assert np.load(tmp_path / "x.npz")["paths"].tolist() == ["earlier"]
    assert "ends in .npz" in cli(capsys, "embed", tmp_path / "weights", root, "--output", tmp_path / "x.csv")[2]


def test_features_are_not_held_in_memory(tmp_path):
    rows = (Prediction(Path(f"{n}.png"), Path(), {"features": np.full(25_000, n, "f4")}) for n in range(300))
    tracemalloc.start()
    write_embeddings(rows, tmp_path / "x.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6 < (tmp_path / "x.npz").stat().st_size / 10


@pytest.mark.parametrize(("processes", "k"), [(1, 1), (4, 5), (4, 100)])
def test_nearest_neighbours_equal_scikit_learns(ranks, tmp_path, reference, processes, k):
    counts = {f"{split}/{name}": count for split, count in (("train", 7), ("val", 9)) for name in "abc"}
    root = write_images(tmp_path / "data", counts)
    options = ["--knn", k, "--set", "train.batch_size=13", "--output", tmp_path / "scores.json"]
    ranks(processes, command, "eval", tmp_path / "weights", "--data", root, *options)
    (known, labels), (asked, true) = (
        (tokens_and_features(reference, paths)[1], np.array([path.parent.name for path in paths]))
        for paths in (sorted((root / split).rglob("*.png")) for split in ("train", "val"))
    )
    classifier = KNeighborsClassifier(min(k, 21), metric="cosine", weights=lambda far: np.exp((1 - far) / 0.07))
    classifier.fit(known, labels)
    scores = json.loads((tmp_path / "scores.json").read_text())
    right = classifier.predict(asked) == true
    assert [line["top1"] for line in scores["classes"]] == pytest.approx([100 * right[true == c].mean() for c in "abc"])
    auc = roc_auc_score(true, classifier.predict_proba(asked), multi_class="ovr")
    assert scores["samples"] == 27
    assert scores["auc"] == pytest.approx(100 * auc, abs=0.3)

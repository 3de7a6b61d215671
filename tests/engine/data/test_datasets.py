"""What Datasets naturally give, Hugging Face's among them."""

import datasets
import numpy as np
import pytest

from tests.support.runs import cli, losses, train, write_images
from vit2d.models import InputError, load_model

EVERYTHING = {"val_fraction": 0, "source": "custom"}


@pytest.fixture
def folder(tmp_path):
    root = write_images(tmp_path / "data", {"owl": 6, "tit": 6})
    train(tmp_path / "files", f"data.source=folder data.root={root} data.val_fraction=0")
    return root


def test_a_hugging_face_data_set_trains_as_its_folder_does(tmp_path, folder):
    rows = datasets.load_dataset("imagefolder", data_dir=str(folder), cache_dir=str(tmp_path / "hub"))
    train(tmp_path / "rows", data=EVERYTHING | {"train": rows["train"]})
    assert losses(tmp_path / "rows") == losses(tmp_path / "files")
    assert load_model(tmp_path / "rows")[1].class_names == ["owl", "tit"]
    with pytest.raises(InputError, match=r"is a dict of 'train'. Give one of its Datasets"):
        train(tmp_path / "all", data=EVERYTHING | {"train": rows})


@pytest.mark.parametrize(
    "sample",
    [
        lambda path, label: (path.read_bytes(), label),
        lambda path, label: (str(path), np.int64(label)),
        lambda path, label: {"jpg": path.read_bytes(), "cls": label, "id": 5},
        lambda path, label: {"image": {"bytes": None, "path": str(path)}, "label": path.parent.name},
    ],
)
def test_bytes_paths_and_dicts_train_as_their_files_do(tmp_path, capsys, folder, sample):
    samples = [sample(path, int(path.parent.name == "tit")) for path in sorted(folder.glob("*/*"))]
    train(tmp_path / "own", data=EVERYTHING | {"train": samples, "classes": ["owl", "tit"]})
    assert losses(tmp_path / "own") == losses(tmp_path / "files")
    status, _, errors = cli(capsys, "eval", tmp_path / "own")
    assert status == 1
    assert "from the Python config that --config names" in errors


def test_arrays_of_many_channels_get_one_range(tmp_path):
    samples = [(np.full((8, 8, 6), 100 * n, np.int16), n % 2) for n in range(9)]
    settings = "model.in_chans=6"
    train(tmp_path / "run", settings, data=EVERYTHING | {"train": samples, "classes": ["a", "b"]})
    assert load_model(tmp_path / "run")[1].preprocessing.value_range == (0, 800)

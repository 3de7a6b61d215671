"""Parquet files, as Hugging Face and pandas write them."""

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support.images import open_image
from tests.support.opening import images_of, offered, opened
from tests.support.runs import losses, train, write_images
from tests.support.shards import encoded, noise
from vit2d.models import InputError

NAMES = ["owl", "blue tit", "crane, bird"]


def publish(root):
    features = datasets.Features(
        image=datasets.Image(),
        species=datasets.ClassLabel(names=NAMES),
        seen=datasets.Sequence(datasets.ClassLabel(names=NAMES)),
    )
    (root / "data").mkdir(parents=True)
    for part, name in enumerate(["train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"]):
        numbers = range(12 * part, 12 * part + 12)
        columns = {
            "image": [{"bytes": encoded(noise(n)), "path": None} for n in numbers],
            "species": [n % 3 for n in numbers],
            "seen": [list(range(n % 4)) for n in numbers],
        }
        datasets.Dataset.from_dict(columns, features).to_parquet(root / f"data/{name}.parquet", batch_size=5)
    return root


def test_images_and_names_inside_are_what_hugging_face_wrote(tmp_path):
    settings = {"source": "list", "root": publish(tmp_path / "set")}
    splits = opened(**settings, columns={"label": "species"})
    tagged = opened("tags", **settings, columns={"label": "seen"})
    assert splits.classes == tagged.classes == NAMES
    assert (len(splits.train), len(splits.val)) == (24, 12)
    assert splits.train[0]["image"].shard.parent.stat().st_mode & 0o077 == 0
    for number in range(24):
        sample = splits.train[number]
        assert (np.asarray(open_image(sample["image"], 100)) == noise(number)).all()
        assert sample["label"] == number % 3
        assert tagged.train[number]["tags"].tolist() == [index < number % 4 for index in range(3)]


def train_on(output, data):
    train(output, "train.max_steps=2 train.batch_size=8", data=data)


def test_four_ranks_train_as_one_does(ranks, tmp_path):
    data = {"source": "list", "root": publish(tmp_path / "set"), "columns": {"label": "species"}}
    ranks(4, train_on, tmp_path / "four", data)
    train_on(tmp_path / "one", data)
    assert losses(tmp_path / "four") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)


def test_paths_and_numbers_and_a_damaged_file(tmp_path):
    write_images(tmp_path, {"pets": 3})
    table = pa.table({"file": [f"pets/{n}.png" for n in range(3)], "kg": [1.5, 1e-7, 30.0], "age": [1, 2, 3]})
    pq.write_table(table, tmp_path / "all.parquet")
    settings = {"source": "list", "train": tmp_path / "all.parquet", "val_fraction": 0}
    splits = opened("numbers", **settings, **offered("numbers", **settings)[0])
    assert [splits.train[n]["numbers"].tolist() for n in range(3)] == [[1.5, 1], [1e-7, 2], [30, 3]]
    assert Image.open(images_of(splits.train)[2]).size
    (tmp_path / "all.parquet").write_bytes((tmp_path / "all.parquet").read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        opened("numbers", **settings)

"""Shards as WebDataset writes and reads them."""

import json
import os
from functools import partial

import numpy as np
import pytest
import webdataset

from tests.support import opening
from tests.support.images import open_image
from tests.support.runs import cli, losses, prepared, train
from tests.support.shards import encoded, noise, write_tar
from vit2d.engine.config import DataConfig
from vit2d.engine.data import Fields, Order, open_data
from vit2d.engine.data.decode.masks import as_mask
from vit2d.engine.data.sources import shard_index
from vit2d.models import InputError
from vit2d.models.parallel import World

PATTERN = "train-{000..003}.tar"


def write_shards(folder, label=lambda n: n % 3):
    with webdataset.ShardWriter(f"{folder}/train-%03d.tar", maxcount=10, verbose=0) as shards:
        for n in range(37):
            facts = {"tags": ["even"] * (1 - n % 2) + ["late"] * (n > 20), "age": n / 2}
            mask = encoded((noise(n)[..., 0] > 99).astype(np.uint8))
            shards.write({"__key__": f"a/{n:03}", "png": noise(n), "cls": label(n), "json": facts, "mask.png": mask})
    return folder


def opened(folder, kind="class", **settings):
    settings = {"source": "shards", "root": folder, "train": PATTERN, "val_fraction": 0} | settings
    return open_data(DataConfig(**settings), World(), Fields.of(kind))


def test_every_kind_of_label_is_what_webdataset_reads(tmp_path):
    theirs = list(webdataset.WebDataset(f"{write_shards(tmp_path)}/{PATTERN}", shardshuffle=False).decode("rgb8"))
    ours = {kind: opened(tmp_path, kind) for kind in ("class", "tags", "mask", "none")}
    ages = opened(tmp_path, "numbers", columns={"label": "age"}).train
    assert {len(splits.train) for splits in ours.values()} == {len(theirs)} == {37}
    for index, sample in enumerate(theirs):
        assert np.array_equal(open_image(ours["class"].train[index]["image"], 100), sample["png"])
        assert ours["class"].train[index]["label"] == sample["cls"]
        assert ours["tags"].train[index]["tags"].tolist() == [tag in sample["json"]["tags"] for tag in ("even", "late")]
        assert np.array_equal(as_mask(ours["mask"].train[index]["mask"], 2, index), sample["mask.png"][..., 0])
        assert ages[index]["numbers"].tolist() == [sample["json"]["age"]]


def test_a_run_resumes_mid_epoch_on_another_grid_and_sees_each_sample_once(ranks, tmp_path, capsys):
    settings = f"data.source=shards data.root={write_shards(tmp_path)} data.train={PATTERN} augment.crop=resized"
    train(tmp_path / "whole", settings)
    train(tmp_path / "stopped", f"{settings} train.max_steps=3")
    ranks(4, resume, tmp_path / "stopped", settings)
    assert losses(tmp_path / "stopped") == pytest.approx(losses(tmp_path / "whole"), rel=1e-5)
    order = prepared(tmp_path / "whole", settings).batches.order
    first, second = (
        [index for step in steps for index, _ in order.batch(step)] for steps in (range(1, 6), range(6, 11))
    )
    assert sorted(first) == sorted(second) == list(range(33))
    assert first != second
    assert order.shards is not None
    status, output, said = cli(capsys, "eval", tmp_path / "whole", "--data", f"{tmp_path}/train-{{002..003}}.tar")
    assert status == 0
    assert "(17 samples)" in output
    assert "Scoring 17 samples: all of 2 shards" in said


def resume(output, settings):
    train(output, f"{settings} data.workers=1")


def test_a_batch_comes_from_few_shards_and_an_epoch_takes_them_in_a_new_order():
    shards = np.arange(200_000) // 500
    order = Order(len(shards), 256, seed=1, shuffle=True, shards=shards)
    touched = [{shards[index] for index, _ in order.batch(step)} for step in (100, 100 + order.steps_per_epoch)]
    assert all(3 <= len(some) <= 6 for some in touched)
    assert touched[0] != touched[1]


def test_shards_that_are_sorted_by_class_are_shuffled_as_a_whole(tmp_path):
    write_shards(tmp_path, label=lambda n: n // 13)
    run = train(tmp_path / "run", f"data.source=shards data.root={tmp_path} train.max_steps=1")
    assert run.experiment.batches.order.shards is None
    assert "sorted by class" in (tmp_path / "run/train.log").read_text()


@pytest.mark.parametrize(
    ("task", "kind"), [("multilabel", "tags"), ("regression", "numbers"), ("segmentation", "mask"), ("mae", "none")]
)
def test_every_task_learns_from_shards_what_it_does_from_the_same_samples_in_memory(tmp_path, task, kind):
    pictures = [noise(n) for n in range(37)]
    labels = {
        "tags": [np.array([n % 2 == 0, n > 20]) for n in range(37)],
        "numbers": [np.array([n / 2]) for n in range(37)],
        "mask": [(picture[..., 0] > 99).astype(np.uint8) for picture in pictures],
    }
    names = {"tags": ["even", "late"], "numbers": ["age"], "mask": ["0", "1"], "none": []}[kind]
    samples = pictures if kind == "none" else list(zip(pictures, labels[kind], strict=True))
    settings = f"task.name={task} train.label_smoothing=0 train.epochs=1 train.shuffle=false data.val_fraction=0"
    settings += " data.max_train_samples=null data.mean=0.5 data.std=0.25"
    column = "data.columns.label=age" if kind == "numbers" else ""
    train(tmp_path / "shards", f"{settings} data.source=shards data.root={write_shards(tmp_path)} {column}")
    train(tmp_path / "memory", settings, data={"source": "custom", "train": samples, "classes": names})
    assert losses(tmp_path / "shards") == pytest.approx(losses(tmp_path / "memory"), rel=1e-6)


def test_the_index_is_kept_until_a_shard_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_index, "_WORTH_CACHING", 0)
    opened(write_shards(tmp_path))
    with monkeypatch.context() as patch:
        patch.delattr(shard_index, "_index")
        assert len(opened(tmp_path).train) == 37
    write_tar(tmp_path / "train-003.tar", [("x.png", encoded(noise(0))), ("x.cls", b"1")])
    assert len(opened(tmp_path).train) == 31


PNG = encoded(noise(0))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (partial(os.truncate, length=5000), "train-001.tar is cut short.*Copy it again"),
        (partial(os.truncate, length=6144), "train-001.tar is cut short"),
        (partial(os.truncate, length=0), "train-001.tar is empty"),
        (os.unlink, "train-001.tar does not exist"),
        (partial(write_tar, members=[("x.png", PNG)], mode="w:gz"), "train-001.tar is compressed.*gunzip"),
        (partial(write_tar, members=[("x.cls", b"0"), ("y.png", PNG), ("x.png", PNG)]), "--sort=name"),
        (partial(write_tar, members=[("x.png", PNG)]), "x.png in .*train-001.tar: this row has no label"),
        (partial(write_tar, members=[("x.png", PNG), ("x.json", json.dumps([1])[:-1].encode())]), "is not JSON"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, spoil, message):
    spoil(write_shards(tmp_path) / "train-001.tar")
    with pytest.raises(InputError, match=message):
        opened(tmp_path)


def with_facts(path, facts):
    pairs = ([(f"{n}.png", encoded(noise(n))), (f"{n}.json", json.dumps(facts(n)).encode())] for n in range(30))
    return write_tar(path, [member for pair in pairs for member in pair])


@pytest.mark.parametrize(
    ("kind", "facts", "message"),
    [
        ("tags", lambda n: {"cat": n % 2} | ({"fox": 1} if n else {}), "fox is '', and should be 0 or 1"),
        ("class", lambda n: {"label": n % 2, "split": "val" if n > 20 else "train"}, "not divided by a field"),
    ],
)
def test_no_field_is_dropped_without_a_word(tmp_path, kind, facts, message):
    with_facts(tmp_path / "a.tar", facts)
    with pytest.raises(InputError, match=message):
        opened(tmp_path, kind, train="a.tar")


def test_a_tail_of_zeros_and_a_second_archive_are_named(tmp_path):
    whole = with_facts(tmp_path / "a.tar", lambda n: {"label": n % 2}).read_bytes()
    for content, message in (
        (whole[: 10 * 2048].ljust(len(whole), b"\0"), "cut short"),
        (whole * 2, "another archive"),
    ):
        (tmp_path / "a.tar").write_bytes(content)
        with pytest.raises(InputError, match=message):
            opened(tmp_path, train="a.tar")


def write_named(root, names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(exist_ok=True)
        members = [(f"{n}.png", encoded(noise(10 * number + n))) for n in range(number + 1)]
        write_tar(root / name, members)
    return {"source": "shards", "root": root, "val_fraction": 0}


@pytest.mark.parametrize(
    ("names", "counts"),
    [
        (["trainval-0.tar", "trainval-1.tar", "test-0.tar"], (3, 0)),
        (["pets-0.tar", "pets-1.tar", "pets-val-0.tar"], (3, 3)),
        (["0.tar", "0-test.tar", "0-val.tar"], (1, 3)),
    ],
)
def test_shards_that_are_named_as_held_back_are_never_trained_on(tmp_path, names, counts):
    settings = write_named(tmp_path, names)
    (choice,) = opening.offered("none", **settings)
    splits = opening.opened("none", **settings, **choice)
    assert (len(splits.train), len(splits.val)) == counts


def test_split_folders_empty_shards_and_metadata_are_read_as_webdataset_does(tmp_path):
    settings = write_named(tmp_path, ["train/0.tar", "train/1.tar", "val/0.tar"])
    write_tar(tmp_path / "train/2.tar", [])
    write_tar(tmp_path / "train/3.tar", [("a.png", PNG), ("__meta__/cover.png", PNG)])
    splits = opening.opened("none", **settings)
    reference = webdataset.WebDataset(f"{tmp_path}/train/{{0..3}}.tar", shardshuffle=False)
    assert [image.open("rb").read() for image in opening.images_of(splits.train)] == [one["png"] for one in reference]
    assert len(splits.val) == 3
    write_tar(tmp_path / "train/3.tar", [("a.png", PNG), ("a.PNG", PNG)])
    with pytest.raises(InputError, match=r"has a\.PNG twice"):
        opening.opened("none", **settings)
    with pytest.raises(InputError, match="past the limit"):
        opening.opened("none", **settings, train="{0..99999999999}.tar")

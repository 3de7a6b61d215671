"""Captions from shards, lists and Datasets, alone or beside a class."""

import csv
import json

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import webdataset
from PIL import Image

from tests.support.runs import config, losses, metrics, prepared, train
from tests.support.shards import encoded, noise, write_tar
from vit2d.engine import Task
from vit2d.engine.config import DataConfig
from vit2d.engine.data import Fields, open_data
from vit2d.engine.training import Preview
from vit2d.models import InputError
from vit2d.models.parallel import World

COUNT = 12
CAPTIONS = [f'photo {n}: a "caf\u00e9", by the sea; \u732b' + "!" * n for n in range(COUNT)]
SETTINGS = "data.val_fraction=0 train.shuffle=false train.label_smoothing=0 data.mean=0.5 data.std=0.25 data.crop_pct=1"
PNG = encoded(noise(0))


def tokens_of(text):
    return torch.tensor(list(text.encode().ljust(64, b"\0")))


class Captioned(Task):
    labels = "text"

    def build(self, setup):
        return setup.backbone(num_classes=2)

    def targets(self, label):
        return {"tokens": tokens_of(label)}

    def loss(self, outputs, batch):
        return (outputs[:, 0] - batch.targets["tokens"].float().mean(1) / 100) ** 2


class CaptionedClasses(Captioned):
    labels = ("class", "text")

    def targets(self, label):
        return {"label": label["label"], "tokens": tokens_of(label["text"])}

    def loss(self, outputs, batch):
        return super().loss(outputs, batch) + F.cross_entropy(outputs, batch.targets["label"], reduction="none")


def in_shards(folder, caption=lambda text: {"txt": text}):
    with webdataset.ShardWriter(f"{folder}/train-%03d.tar", maxcount=5, verbose=0) as shards:
        for n, text in enumerate(CAPTIONS):
            shards.write({"__key__": f"{n:03}", "png": noise(n), "cls": n % 2, **caption(text)})
    return {"source": "shards", "root": folder}


def in_json(folder):
    return in_shards(folder, lambda text: {"json": {"caption": text, "url": "none"}})


def in_a_list(folder):
    rows = [("file", "caption", "label")]
    for n, text in enumerate(CAPTIONS):
        Image.fromarray(noise(n)).save(folder / f"{n}.png")
        rows.append((f"{n}.png", text, n % 2))
    with (folder / "train.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return {"source": "list", "root": folder}


def in_dicts(folder):
    rows = [{"image": noise(n), "caption": text, "label": n % 2} for n, text in enumerate(CAPTIONS)]
    return {"source": "custom", "train": rows, "classes": ["0", "1"]}


def in_a_hugging_face_data_set(folder):
    images = [Image.fromarray(noise(n)) for n in range(COUNT)]
    columns = {"image": images, "text": CAPTIONS, "label": [n % 2 for n in range(COUNT)]}
    return {"source": "custom", "train": datasets.Dataset.from_dict(columns)}


def opened(labels, **settings):
    return open_data(DataConfig(**{"val_fraction": 0} | settings), World(), Fields.of(labels))


def column(samples, key):
    return [samples[index][key] for index in range(len(samples))]


@pytest.mark.parametrize("task", [Captioned, CaptionedClasses])
@pytest.mark.parametrize("write", [in_shards, in_json, in_a_list, in_dicts, in_a_hugging_face_data_set])
def test_each_image_reaches_the_task_with_its_own_caption(tmp_path, write, task):
    loader = prepared(tmp_path / "run", f"{SETTINGS} model.in_chans=3", task=task(), data=write(tmp_path)).batches
    batches = list(loader.one_epoch())
    pixels = torch.cat([batch.inputs for batch in batches]).permute(0, 2, 3, 1) * 0.25 + 0.5
    assert np.array_equal((255 * pixels).round(), [noise(n) for n in range(COUNT)])
    tokens = torch.cat([batch.targets["tokens"] for batch in batches])
    assert torch.equal(tokens, torch.stack([tokens_of(text) for text in CAPTIONS]))
    if task is CaptionedClasses:
        assert torch.cat([batch.targets["label"] for batch in batches]).tolist() == [n % 2 for n in range(COUNT)]


def test_captions_are_what_webdataset_reads_and_stay_with_held_out_images(tmp_path):
    data = in_shards(tmp_path, lambda text: {"txt": f" {text}\n"})
    shards = sorted(map(str, tmp_path.glob("*.tar")))
    theirs = {one["__key__"]: one["txt"] for one in webdataset.WebDataset(shards, shardshuffle=False).decode()}
    splits = opened("text", **data, val_fraction=0.25)
    assert len(splits.val) == 3
    ours = {}
    for samples in (splits.train, splits.val):
        ours |= zip([image.name[:3] for image in column(samples, "image")], column(samples, "text"), strict=True)
    assert ours == theirs
    assert "text from .txt" in splits.notes


def train_on_captions(output, data, settings=""):
    train(output, f"{SETTINGS} train.shuffle=true {settings}", task=CaptionedClasses(), data=data)


def test_a_run_on_captions_resumes_on_another_grid(ranks, tmp_path):
    data = in_shards(tmp_path)
    train_on_captions(tmp_path / "whole", data)
    train_on_captions(tmp_path / "stopped", data, "train.max_steps=1")
    ranks(4, train_on_captions, tmp_path / "stopped", data, "data.workers=1")
    assert losses(tmp_path / "stopped") == pytest.approx(losses(tmp_path / "whole"), rel=1e-5)


def test_other_captions_are_other_data(tmp_path):
    data = in_a_list(tmp_path)
    before = opened("text", **data).fingerprint
    (tmp_path / "train.csv").write_bytes((tmp_path / "train.csv").read_bytes().replace(b"photo 3", b"Photo 3"))
    assert opened("text", **data).fingerprint != before
    before = opened("text", **in_shards(tmp_path)).fingerprint
    assert opened("text", **in_shards(tmp_path, lambda text: {"txt": text + "."})).fingerprint != before


def test_a_damaged_caption_is_named_or_skipped(tmp_path):
    texts = [b"caf\xe9", b"a", b"b", b"c"]
    members = [member for n, text in enumerate(texts) for member in ((f"{n}.png", PNG), (f"{n}.txt", text))]
    data = {"source": "shards", "train": write_tar(tmp_path / "a.tar", members)}
    with pytest.raises(InputError, match=r"0\.txt in .* is not UTF-8 text.*data\.skip_damaged"):
        train(tmp_path / "strict", SETTINGS, task=Captioned(), data=data)
    train(tmp_path / "run", f"{SETTINGS} data.skip_damaged=true train.epochs=1", task=Captioned(), data=data)
    assert metrics(tmp_path / "run")[-1]["skipped_samples"] == 1


@pytest.fixture
def listed(tmp_path):
    def listed(text, labels="text", **settings):
        for name in "abcd":
            (tmp_path / f"{name}.jpg").touch()
        (tmp_path / "train.csv").write_text(text)
        return opened(labels, source="list", root=tmp_path, **settings)

    return listed


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ('a.jpg,"an owl, asleep"\nb.jpg,3.0\n', {}),
        ("filepath\ttitle\na.jpg\tan owl, asleep\nb.jpg\t3.0\n", {}),
        ("Caption;width;image\nan owl, asleep;8;a.jpg\n3.0;8;b.jpg\n", {}),
        ('file,caption,alt\na.jpg,x,"an owl, asleep"\nb.jpg,y,3.0\n', {"columns": {"label": "alt"}}),
    ],
)
def test_a_lists_text_column_is_found_and_kept_as_written(listed, text, settings):
    assert column(listed(text, **settings).train, "text") == ["an owl, asleep", "3.0"]


def test_columns_are_named_in_the_order_of_the_tasks_fields(listed):
    text = "file,alt,kind\na.jpg,asleep,owl\nb.jpg,awake,tit\n"
    for labels, names in ((("class", "text"), ["kind", "alt"]), (("text", "class"), ["alt", "kind"])):
        splits = listed(text, labels, columns={"label": names})
        assert splits.classes == ["owl", "tit"]
        assert column(splits.train, "label") == [0, 1]
        assert column(splits.train, "text") == ["asleep", "awake"]
    with pytest.raises(InputError, match=r"needs one class and text, so data\.columns\.label should have 2 names"):
        listed(text, ("class", "text"), columns={"label": "kind"})


def test_all_captions_of_an_image_are_in_one_split(listed):
    splits = listed("".join(f"{name}.jpg,caption {n}\n" for name in "abcd" for n in range(3)), val_fraction=0.5)
    assert len(splits.val) == 6
    assert not set(column(splits.train, "image")) & set(column(splits.val, "image"))


@pytest.mark.parametrize(
    ("labels", "text", "message"),
    [
        ("text", "file,text\na.jpg,an owl\nb.jpg,a tit, awake\n", "train.csv:3: this row has more than 2 cells"),
        ("text", "file,text\na.jpg,an owl\nb.jpg,\n", "train.csv:3: this row has no text"),
        ("text", "file,alt,title\na.jpg,an owl,Owl\n", r"several columns could hold the text \(alt.*title\)"),
        (("class", "text"), "a.jpg,owl,an owl\n", "needs a header"),
        (("class", "text"), "file,label,alt\na.jpg,owl,an owl\n", "no column called caption or text"),
    ],
)
def test_doubts_about_a_lists_text_are_named(listed, labels, text, message):
    with pytest.raises(InputError, match=message):
        listed(text, labels)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("0.cls", b"1")], "the sample 0 in .* no text"),
        ([("0.json", json.dumps({"caption": ["one", "two"]}).encode())], "no text.*holds one string"),
        ([("0.en.txt", b"owl"), ("0.de.txt", b"Eule")], r"several texts \(\.en\.txt.*\.de\.txt\)"),
    ],
)
def test_doubts_about_a_shards_text_are_named(tmp_path, members, message):
    with pytest.raises(InputError, match=message):
        opened("text", source="shards", train=write_tar(tmp_path / "a.tar", [("0.png", PNG), *members]))


def test_a_shards_text_is_chosen_by_name_and_goes_with_a_mask(tmp_path):
    mask = encoded(np.eye(8, dtype=np.uint8))
    members = [("0.png", PNG), ("0.mask.png", mask), ("0.en.txt", b"owl"), ("0.de.txt", b"Eule")]
    shard = write_tar(tmp_path / "a.tar", [*members, ("0.json", b'{"alt": "hibou"}')])
    for name, text in (("de.txt", "Eule"), ("alt", "hibou")):
        assert opened("text", source="shards", train=shard, columns={"label": name}).train[0]["text"] == text
    splits = opened(("mask", "text"), source="shards", train=shard, columns={"label": ["mask.png", "en.txt"]})
    sample = Fields.of(("mask", "text")).checked(splits.train[0], splits.classes, 0)
    assert sample["text"] == "owl"
    assert np.array_equal(sample["mask"], np.eye(8))


def test_a_dataset_may_give_tuples_and_must_give_strings():
    fields = Fields.of(("class", "text"))
    rows = [(noise(0), 1, "an owl"), (noise(1), 0, ["one", "two"])]
    samples = opened(("class", "text"), source="custom", train=rows, classes=["a", "b"]).train
    assert fields.checked(samples[0], ["a", "b"], 0)["text"] == "an owl"
    with pytest.raises(InputError, match=r"sample 1 should have text, and has \['one', 'two'\]"):
        fields.checked(samples[1], ["a", "b"], 1)
    with pytest.raises(InputError, match=r"Name the text in data\.columns\.label"):
        opened("text", source="custom", train=[{"image": noise(0), "alt": "an owl"}])


def test_a_source_without_text_names_those_that_have_it(tmp_path):
    with pytest.raises(InputError, match=r"needs text for each image, which folder lacks.*list or shards or custom"):
        opened("text", source="folder", root=tmp_path)


def test_the_preview_checks_and_draws_captions(tmp_path):
    preview = Preview.of(config(tmp_path / "run", SETTINGS, task=CaptionedClasses(), data=in_a_list(tmp_path)))
    assert "text from caption" in preview.summary()
    assert preview.unreadable_samples() == []
    preview.write_sheet(tmp_path / "sheet.png")
    assert (tmp_path / "sheet.png").read_bytes().startswith(b"\x89PNG")

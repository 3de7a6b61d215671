"""Folders, lists, torchvision's files, Datasets, and images as people have them."""

import io
import os
import tarfile
from contextlib import redirect_stdout

import pytest
import torch
from PIL import Image
from torchvision import datasets

from tests.support.images import open_image
from tests.support.runs import cli, losses, metrics, train, write_cifar, write_idx, write_images
from vit2d.engine.config.schema import DataConfig
from vit2d.engine.data import Fields, open_data
from vit2d.engine.data.sources import folder as folder_source
from vit2d.models import InputError, load_model
from vit2d.models.parallel import World
from vit2d.models.preprocessing import with_channels


def opened(**settings):
    return open_data(DataConfig(**settings), World(), Fields.of("class"))


def listing(samples):
    return [(samples[index]["image"].name, samples[index]["label"]) for index in range(len(samples))]


def test_all_splits_share_one_class_list_which_the_weights_keep(tmp_path):
    root = write_images(
        tmp_path / "data", {"Train/1": 2, "Train/2/deep/er": 2, "Train/10": 2, "valid/1": 1, "valid/10": 1}
    )
    splits = opened(source="folder", root=root)
    assert splits.classes == ["1", "2", "10"]
    assert len(splits.train) == 6
    assert listing(splits.val) == [("0.png", 0), ("0.png", 2)]
    train(tmp_path / "run", f"data.source=folder data.root={root}")
    assert load_model(tmp_path / "run/model.safetensors")[1].class_names == ["1", "2", "10"]
    write_images(root, {"Train/2": 1})
    with pytest.raises(InputError, match="train_samples was 6 and is 7"):
        train(tmp_path / "run", f"data.source=folder data.root={root}")
    write_images(root, {"valid/3": 1})
    with pytest.raises(InputError, match="not in the class list: 3"):
        opened(source="folder", root=root)


def test_litter_is_ignored_and_an_empty_class_is_named(tmp_path):
    write_images(tmp_path, {"a": 10, "b": 20, ".ipynb_checkpoints": 1, "__MACOSX/a": 1, "a/.ipynb_checkpoints": 1})
    for name in (".DS_Store", "a/._0.jpg", "a/Thumbs.db", "notes.txt"):
        (tmp_path / name).write_bytes(b"litter")
    (tmp_path / "a/loop").symlink_to(tmp_path / "a")
    splits = opened(source="folder", root=tmp_path)
    assert splits.classes == ["a", "b"]
    assert [label for _, label in listing(splits.val)] == [0, 1, 1]
    assert len(set(listing(splits.train)) | set(listing(splits.val))) == len(splits.train) + 3 == 30
    (tmp_path / "c").mkdir()
    with pytest.raises(InputError, match="no usable file is in the class c"):
        opened(source="folder", root=tmp_path)


def test_a_large_folder_is_scanned_again_only_when_it_changes(tmp_path, monkeypatch):
    root = write_images(tmp_path / "data", {"a/x": 3, "b": 3})
    monkeypatch.setattr(folder_source, "_WORTH_CACHING", 5)
    first = opened(source="folder", root=root, val_fraction=0)
    with monkeypatch.context() as patch:
        patch.delattr(folder_source, "files_under")
        assert listing(opened(source="folder", root=root, val_fraction=0).train) == listing(first.train)
    (root / "a/x/0.png").unlink()
    assert len(opened(source="folder", root=root, val_fraction=0).train) == 5


def test_unusual_images_look_as_in_a_viewer(tmp_path):
    def corner(image, name, **options):
        image.save(tmp_path / name, **options)
        return with_channels(open_image(tmp_path / name, 10**6), 3).getpixel((0, 0))

    size = (16, 8)
    assert corner(Image.new("CMYK", size, (0, 255, 255, 0)), "cmyk.jpg") == pytest.approx((255, 0, 0), abs=3)
    assert corner(Image.new("RGB", size, (0, 0, 255)).quantize(), "palette.png") == (0, 0, 255)
    assert corner(Image.new("RGB", size, (0, 0, 255)).quantize(), "clear.gif", transparency=0) == (255, 255, 255)
    assert corner(Image.new("RGBA", size, (0, 0, 0, 128)), "half.png") == (127, 127, 127)
    assert corner(Image.new("RGB", size, (1, 2, 3)), "really_png.JPEG", format="PNG") == (1, 2, 3)
    sideways, exif = Image.new("RGB", size), Image.Exif()
    sideways.paste((255, 255, 255), (0, 4, 8, 8))
    exif[0x0112] = 6
    assert corner(sideways, "rotated.jpg", exif=exif, quality=100) == pytest.approx((255, 255, 255), abs=5)
    with pytest.raises(InputError, match=r"16x8 pixels is past the limit data\.max_pixels=100"):
        open_image(tmp_path / "rotated.jpg", 100)


def skip_damaged(output, settings):
    train(output, f"{settings} data.skip_damaged=true data.workers=1")


@pytest.mark.slow
def test_damaged_images_are_named_or_skipped_and_counted(ranks, tmp_path):
    root = write_images(tmp_path / "data", {"train/a": 9, "train/b": 9, "val/a": 2}, size=(64, 64))
    Image.open(root / "train/a/0.png").save(root / "train/a/cut.jpg")
    os.truncate(root / "train/a/cut.jpg", 1000)
    (root / "train/b/empty.jpg").touch()
    (root / "val/a/empty.jpg").touch()
    settings = f"data.source=folder data.root={root} train.epochs=1 augment.mixup=1"
    with pytest.raises(InputError, match=r"(cut.jpg cannot be read|empty.jpg is empty).*data.skip_damaged"):
        train(tmp_path / "strict", settings)
    skip_damaged(tmp_path / "one", settings)
    assert (tmp_path / "one/train.log").read_text().count("WARNING skipped: ") == 3
    ranks(4, skip_damaged, tmp_path / "four", settings)
    last = metrics(tmp_path / "four")[-1]
    assert (last["skipped_samples"], last["val_samples"], last["val_skipped"]) == (2, 2, 1)
    assert losses(tmp_path / "four") == pytest.approx(losses(tmp_path / "one"), rel=1e-5)


@pytest.mark.parametrize(
    "content",
    [
        b"a/0.png,cat\na/1.png,big dog\n",
        b"\xef\xbb\xbfPath,Label\r\na/0.png,cat\r\n\r\na/1.png,big dog\r\n,\r\n",
        "label\tfile\ncat\ta/0.png\nbig dog\ta/1.png".encode("utf-16"),
        b'sep=;\nMy pets;\n"path";"class"\n"a\\0.png" ; cat \n"a\\1.png";"big dog"\n',
        b"# made by pandas\n,image,width,label\n0,a/0.png,8,cat\n1,a/1.png,8,big dog\n",
    ],
)
def test_lists_as_people_save_them(tmp_path, content):
    write_images(tmp_path, {"a": 2})
    (tmp_path / "train.csv").write_bytes(content)
    splits = opened(source="list", root=tmp_path, val_fraction=0)
    assert (splits.classes, listing(splits.train)) == (["big dog", "cat"], [("0.png", 1), ("1.png", 0)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a/0.png,cat\na/9.png,dog\n", r"train.csv:2: .*9.png does not exist"),
        ("a/0.png,cat\na/1.png\n", r"train.csv:2: this row has no label"),
        ("a/0.png,\na/1.png,cat\n", r"train.csv:1: this row has no label"),
        ("a/0.png,cat,3\n", r"several columns could hold the label"),
        ("a/0.png,cat\na/1.png,Cat\n", r"the labels 'Cat' and 'cat'"),
        ("path,label\n", r"does not start with rows"),
    ],
)
def test_mistakes_in_a_list(tmp_path, content, message):
    write_images(tmp_path, {"a": 2})
    (tmp_path / "train.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        opened(source="list", train=tmp_path / "train.csv")


def assert_same_samples(ours, theirs):
    assert len(ours) == len(theirs)
    for index in range(len(ours)):
        image, label = theirs[index]
        assert ours[index]["image"].tobytes() == image.tobytes()
        assert ours[index]["label"] == label


def test_torchvisions_data_sets_in_its_layout_and_in_a_plain_folder(tmp_path, monkeypatch):
    for source, dataset in (("mnist", datasets.MNIST), ("fashion_mnist", datasets.FashionMNIST)):
        write_idx(tmp_path / dataset.__name__ / "raw", compress=False)
        write_idx(tmp_path / source, compress=True)
        for root in (tmp_path, tmp_path / source):
            assert_same_samples(opened(source=source, root=root).val, dataset(tmp_path, train=False))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    for source, dataset, classes in (("cifar10", datasets.CIFAR10, 10), ("cifar100", datasets.CIFAR100, 100)):
        folder = write_cifar(tmp_path, dataset, classes)
        with tarfile.open(tmp_path / "mnist" / dataset.filename, "w:gz") as archive:
            archive.add(folder, folder.name)
        for root in (tmp_path, folder, tmp_path / "mnist"):
            splits = opened(source=source, root=root)
            assert_same_samples(splits.train, dataset(tmp_path))
            assert splits.classes == dataset(tmp_path).classes
    with pytest.raises(InputError, match="holds no cifar10 files"):
        opened(source="cifar10", root=tmp_path / "nothing", download=False)


OWN_DATASET = """
import random, torch

class Noisy(torch.utils.data.Dataset):
    classes = ["low", "high"]
    def __len__(self):
        return 20
    def __getitem__(self, index):
        return torch.randn(3, 8, 8) * random.random() + index % 2, torch.tensor(index % 2)

base = "quickstart.yaml"
data = dict(source="custom", train=Noisy())
"""


def test_a_users_dataset_is_seeded_for_each_sample(tmp_path):
    (tmp_path / "own.py").write_text(OWN_DATASET)
    for name, settings in (("a", ""), ("b", "data.workers=2")):
        train(tmp_path / name, settings, name=str(tmp_path / "own.py"))
    assert losses(tmp_path / "a") == losses(tmp_path / "b")
    assert metrics(tmp_path / "a")[-1]["val_samples"] == 2
    bad = {"source": "custom", "train": [(torch.zeros(3, 8, 8), 5)], "classes": ["a", "b"]}
    with pytest.raises(InputError, match="has the label 5"):
        train(tmp_path / "c", data=bad)


def test_eval_and_predict_on_a_run(tmp_path, capsys):
    root = write_images(tmp_path / "data", {"=cmd()": 10, "b,c": 10})
    train(tmp_path / "run", f"data.source=folder data.root={root} data.val_fraction=0.3 train.ema_decay=0.5")
    last = metrics(tmp_path / "run")[-1]
    for flags, key in (([], "val_loss"), (["--ema"], "val_ema_loss")):
        status, output, _ = cli(capsys, "eval", tmp_path / "run", *flags)
        assert status == 0
        assert f"loss {last[key]:.4f}  (6 samples)" in output
        assert "b,c" in output
    assert "(20 samples)" in cli(capsys, "eval", tmp_path / "run", "--best", "--data", root)[1]

    assert cli(capsys, "predict", tmp_path / "run", root, "--output", tmp_path / "labels.csv")[0] == 0
    header, *rows = (tmp_path / "labels.csv").read_text().splitlines()
    assert header == "path,label,probability,label_2,probability_2"
    assert len(rows) == 20
    assert all(",'=cmd()," in row and ',"b,c",' in row for row in rows)
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as terminal:
        cli(capsys, "predict", tmp_path / "run", (root / "b,c/1.png").rename(root / "b,c/café.png"))
    assert b"caf\\xe9.png" in terminal.buffer.getvalue()
    (root / "b,c/0.png").write_bytes(b"text")
    status, _, errors = cli(capsys, "predict", tmp_path / "run", root, "--output", tmp_path / "labels.csv")
    assert status == 1
    assert "0.png is not an image" in errors
    assert len((tmp_path / "labels.csv").read_text().splitlines()) == 21


def test_a_class_called_train_and_an_unlabelled_test_folder(tmp_path):
    assert opened(source="folder", root=write_images(tmp_path / "a", {"bus": 2, "train": 2})).classes == [
        "bus",
        "train",
    ]
    splits = opened(source="folder", root=write_images(tmp_path / "b", {"train/x": 5, "train/y": 5, "test": 3}))
    assert (splits.classes, len(splits.train), len(splits.val)) == (["x", "y"], 8, 2)
    with pytest.raises(InputError, match="have no class folders"):
        opened(source="folder", root=write_images(tmp_path / "c", {"train": 2, "val": 2}))

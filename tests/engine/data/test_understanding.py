"""Folders and lists that could be misread: each is read rightly, or gets a message."""

import csv
import random

import pytest

from tests.support.opening import opened
from tests.support.runs import cli, config, write_images
from vit2d.engine.training import Preview
from vit2d.models import InputError


def table_of(splits, samples):
    return [(samples[n]["image"].name, splits.classes[samples[n]["label"]]) for n in range(len(samples))]


@pytest.fixture
def listed(tmp_path):
    for name in "abcd":
        (tmp_path / f"{name}.jpg").touch()

    def listed(text, **settings):
        (tmp_path / "train.csv").write_text(text)
        return opened(source="list", root=tmp_path, **{"val_fraction": 0} | settings)

    return listed


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("#ff0000,a.jpg\n#00ff00,b.jpg\n", ["#ff0000", "#00ff00"]),
        ("filename,x,y,w,h,class\na.jpg,1,2,3,4,owl\nb.jpg,5,6,7,8,tit\n", ["owl", "tit"]),
        ('file, label\na.jpg, "owl"\nb.jpg, "tit, blue"\n', ["owl", "tit, blue"]),
        ('"file","kind"\n"1","a.jpg","owl"\n"2","b.jpg","tit"\n', ["owl", "tit"]),
        ("image,A,X,Y\na.jpg,0,0,1\nb.jpg,1,0,0\n", ["Y", "A"]),
        ("id,breed\na,owl\nb,tit\n", ["owl", "tit"]),
        ("image_id,dx\na,nv\nb,mel\n", ["nv", "mel"]),
        ('a.jpg "golden retriever"\nb.jpg pug\n', ["golden retriever", "pug"]),
    ],
)
def test_the_columns_are_found(listed, text, labels):
    splits = listed(text)
    assert table_of(splits, splits.train) == list(zip(["a.jpg", "b.jpg"], labels, strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg pug\nb.jpg golden retriever\n", "train.csv:2: this row has more than 2 cells"),
        ("a.jpg,owl\nb.jpg,crane, bird\n", "train.csv:2: this row has more than 2 cells"),
        ('a.jpg,owl\nb.jpg,"tit\nc.jpg,owl\nd.jpg,tit\n', "train.csv:2: a quote opens here"),
        ("a.heic,owl\nb.jpg,tit\n", "train.csv:1: .*a.heic does not exist"),
        ("filename,x,y,w,h,species\na.jpg,1,2,3,4,owl\n", "several columns could hold the label"),
        ("mask,image,label\nc.jpg,a.jpg,owl\nd.jpg,b.jpg,tit\n", "several columns could name the images"),
        ("image,owl,tit\na.jpg,1,0\nb.jpg,1,1\n", "train.csv:3: exactly one .* task.name=multilabel"),
        ("file,label,split\na.jpg,owl,train\nb.jpg,tit,holdout2\n", "train.csv:3: split is 'holdout2'"),
    ],
)
def test_doubts_are_named(listed, text, message):
    with pytest.raises(InputError, match=message):
        listed(text)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("owl owl owl owl", "only the class 'owl'"),
        ("p q r s", "about as many classes as samples"),
        ("cat cat;outdoor cat dog", "task.name=multilabel"),
        ("12.5 3 3 4", "task.name=regression"),
        ("owl NA owl tit", "the label 'NA'"),
    ],
)
def test_labels_that_cannot_be_meant_are_refused_unless_they_are_listed(listed, tmp_path, labels, message):
    listed(
        "file,label\n" + "".join(f"{name}.jpg,{label}\n" for name, label in zip("abcd", labels.split(), strict=True))
    )
    settings = {"source": "list", "root": tmp_path, "val_fraction": 0, "max_train_samples": None}
    with pytest.raises(InputError, match=message):
        Preview.of(config(tmp_path / "run", "data.max_train_samples=null", data=settings))
    with pytest.raises(InputError, match="is empty"):  # the labels have passed, and the files are read
        Preview.of(config(tmp_path / "run", data=settings | {"classes": sorted(set(labels.split()))}))


def test_no_file_is_in_two_splits(listed, tmp_path):
    splits = listed(
        "".join(f"{name}.jpg,owl\n" for name in ["a", "b", "c", "d", "./a", "b", "c", "d"]), val_fraction=0.5
    )
    train, val = (set(table_of(splits, samples)) for samples in (splits.train, splits.val))
    assert len(train) == len(val) == 2
    assert not train & val

    text = "file,label,split\na.jpg,owl,train\nb.jpg,tit,Train\nc.jpg,owl,test\nd.jpg,tit,val\na.jpg,owl,val\n"
    splits = listed(text)
    assert (len(splits.train), table_of(splits, splits.val)) == (2, [("d.jpg", "tit")])
    assert "not used: 1 rows whose split is test" in splits.notes
    assert len(listed(text, columns={"split": "none"}).train) == 5


@pytest.mark.parametrize(("train", "val"), [("seg_train/seg_train", "seg_test/seg_test"), ("Training", "Testing")])
def test_splits_are_known_by_longer_names(tmp_path, train, val):
    write_images(tmp_path, {f"{train}/a": 3, f"{train}/b": 3, f"{val}/a": 1, f"{val}/b": 1})
    splits = opened(source="folder", root=tmp_path, scored="test")
    assert (splits.classes, len(splits.train), splits.origins[1]) == (["a", "b"], 6, str(tmp_path / val))


def test_what_is_passed_over_is_counted_and_no_sample_gets_another_class(tmp_path):
    write_images(tmp_path, {"a": 2, "b": 3, "runs/first/pictures": 1})
    for name in ("runs/first/.lock", "a/1.heic", "a/2.HEIC"):
        (tmp_path / name).touch()
    (tmp_path / "a/up").symlink_to("..")
    (tmp_path / "a/gone.png").symlink_to("nowhere.png")
    splits = opened(source="folder", root=tmp_path, val_fraction=0)
    assert [label for _, label in table_of(splits, splits.train)] == list("aabbb")
    assert all(count in splits.notes[0] for count in ("2 .heic", "1 broken links", "1 links that lead back"))


LABELS = ["owl", "blue tit", "crane, bird", 'the "big" one', "caf\u00e9", "a;b c", "7", "#1", "it's", "x|y", "no"]


@pytest.mark.parametrize("seed", range(20))
def test_a_list_in_any_ordinary_dialect_gives_its_table(tmp_path, seed):
    draw, names = random.Random(seed), ["a.jpg", "b c.jpg", "d,e.png", "\u00e9.JPG", "0.png", "f;g.jpg", "h.jpeg"]
    for name in names:
        (tmp_path / name).touch()
    for _ in range(25):
        table = [(name, draw.choice(LABELS)) for name in draw.sample(names, draw.randint(2, len(names)))]
        header = [(draw.choice(["path", "File Name", "image"]), draw.choice(["label", "Class", "species"]))]
        has_header, is_reversed = draw.random() < 0.6, draw.random() < 0.3
        rows = [list(row[::-1] if is_reversed else row) for row in header * has_header + table]
        if has_header and draw.random() < 0.3:  # pandas' index
            rows = [[str(number) if number >= 0 else "", *row] for number, row in enumerate(rows, start=-1)]
        encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
        with (tmp_path / "train.csv").open("w", newline="", encoding=encoding) as file:
            quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            csv.writer(
                file, delimiter=draw.choice(",;\t| "), lineterminator=draw.choice(["\n", "\r\n", "\r"]), quoting=quoting
            ).writerows(rows)
            file.write(draw.choice(["", "\n", "\n\n"]))
        splits = opened(source="list", root=tmp_path, val_fraction=0)
        if quoting == csv.QUOTE_MINIMAL and any(row[0] == "#1" for row in rows):  # those lines are comments
            table = [row for row in table if row[1] != "#1"]
            assert "passed over as comments: line" in "".join(splits.notes)
        assert table_of(splits, splits.train) == table, (tmp_path / "train.csv").read_bytes()


def test_the_data_command_says_what_was_understood_names_damage_and_draws(tmp_path, capsys):
    root = write_images(tmp_path / "data", {"train/owl": 20, "train/$t_i^t$": 18, "val/owl": 2})
    (root / "train/owl/notes.txt").touch()
    options = [
        "data",
        "--config",
        "vit_base_2d.py",
        "--set",
        "data.source=folder",
        "--set",
        f"data.root={root}",
        "--check",
    ]
    status, output, _ = cli(capsys, *options, "--sheet", tmp_path / "sheet.png")
    assert status == 0
    assert "$t_i^t$ (18), owl (20)" in output
    assert "1 .txt" in output
    assert f"validation: {root}/val" in output
    assert "0 of 40 samples" in output
    assert (tmp_path / "sheet.png").read_bytes().startswith(b"\x89PNG")
    for name in ("train/owl/19.png", "val/owl/0.png"):
        (root / name).write_bytes((root / name).read_bytes()[:100])
    status, output, _ = cli(capsys, *options)
    assert status == 1
    assert "19.png cannot be read" in output
    assert "2 of 40 samples" in output


@pytest.mark.parametrize(
    ("kind", "text", "names"),
    [
        ("tags", "file,tags\na.jpg,\"['Paris, France', 'cat']\"\nb.jpg,[]\n", ["Paris, France", "cat"]),
        ("tags", "file,cat,dog,is_valid\na.jpg,0,1,True\nb.jpg,1,1,False\n", ["cat", "dog"]),
        ("numbers", "X,file,age,sex\n1,a.jpg,30,f\n2,b.jpg,41,m\n", ["age"]),
    ],
)
def test_only_labels_become_labels(listed, tmp_path, kind, text, names):
    (tmp_path / "train.csv").write_text(text)
    assert sorted(opened(kind, source="list", root=tmp_path, val_fraction=0).classes) == names


def test_splits_with_unlike_names_do_not_become_classes(tmp_path):
    write_images(tmp_path, {f"{split}/{name}": 2 for split in ("TRAIN_SET", "TEST_SIMPLE") for name in "ab"})
    with pytest.raises(InputError, match="look like splits"):
        opened(source="folder", root=tmp_path)

"""No sample and no group is on both sides, or ever changes its side."""

import json
import random
import shutil
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np
import pytest

from tests.support.opening import images_of, offered, opened, record_of
from tests.support.runs import cli, train, write_images
from tests.support.shards import write_tar
from vit2d.engine.config import DataConfig
from vit2d.engine.data import Fields, Unsettled, open_data
from vit2d.engine.data.splits import Named, found_splits
from vit2d.engine.data.validation import choose_validation
from vit2d.models import InputError
from vit2d.models.parallel import World


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode())


def contents(samples):
    return [image.open("rb").read().decode().strip() for image in images_of(samples)]


class Collection:
    """Files whose bytes are `PATIENT NUMBER`, in one of four layouts."""

    def __init__(self, root, draw):
        self.root = root
        self.draw = draw
        self.layout = draw.choice(["folders", "split folders", "list", "shards"])
        self.is_grouped = self.layout != "split folders" and draw.random() < 0.6
        self.numbers = count()
        self.files = {}  # by name: the split's folder, the class, and the bytes
        for _ in range(draw.randint(60, 90)):
            self.add()

    def add(self, content=None):
        number = next(self.numbers)
        patient = self.draw.randrange(12)
        # Some files are longer than a block, and alike in their middle.
        content = content or f"p{patient} {number:04}" + " " * self.draw.choice([0, 0, 9000])
        folder = self.draw.choice(["train/", "train/", "val/"]) if self.layout == "split folders" else ""
        self.files[f"{number:04}"] = (folder, "ab"[number % 2], content)

    def change(self):
        name, other = self.draw.sample(sorted(self.files), 2)
        action = self.draw.choice(["add", "remove", "move", "copy", "swap"])
        if action == "swap":
            self.files[name], self.files[other] = self.files[other], self.files[name]
        elif action == "remove":
            del self.files[name]
        elif action == "move":
            self.add(self.files.pop(name)[2])
        else:
            self.add(self.files[name][2] if action == "copy" else None)

    def settings(self):
        """Writes the files afresh."""
        shutil.rmtree(self.root, ignore_errors=True)
        rows = [(name, *entry, entry[2].split()[0]) for name, entry in sorted(self.files.items())]
        settings = {"root": self.root, "val_fraction": 0.3, "group": "patient" if self.is_grouped else "none"}
        if self.layout == "shards":
            self.root.mkdir()
            members = []
            for name, _, label, content, patient in rows:
                facts = json.dumps({"label": label, "patient": patient})
                members += [(f"{name}.png", content.encode()), (f"{name}.json", facts.encode())]
            write_tar(self.root / "0.tar", members)
            return settings | {"source": "shards"}
        if self.layout == "list":
            for name, _, _, content, _ in rows:
                write(self.root / f"{name}.png", content)
            lines = [f"{name}.png,{label},{patient}\n" for name, _, label, _, patient in rows]
            write(self.root / "train.csv", "file,label,patient\n" + "".join(lines))
            return settings | {"source": "list"}
        for name, folder, label, content, patient in rows:
            write(self.root / f"{folder}{label}/{patient}/{name}.png", content)
        return settings | {"source": "folder", "group": "*/{group}/*" if self.is_grouped else "none"}


@pytest.mark.parametrize("seed", range(40))
def test_no_sample_or_group_ever_changes_side(tmp_path, seed):
    collection = Collection(tmp_path / "data", random.Random(seed))
    collection.add(collection.files["0000"][2])
    first = opened(**collection.settings())
    trained = set(contents(first.train))
    scored = set(contents(first.val))
    assert scored
    assert not trained & scored
    held_groups = {content.split()[0] for content in scored} if collection.is_grouped else set()

    splits = opened(record=record_of(first), **collection.settings())
    assert (contents(splits.train), contents(splits.val)) == (contents(first.train), contents(first.val))
    for _ in range(5):
        for _ in range(4):
            collection.change()
        settings = collection.settings()
        changed = opened(record=record_of(splits), **settings)
        splits = opened(record=record_of(changed), **settings)  # as the resume after that one
        assert (contents(splits.train), contents(splits.val)) == (contents(changed.train), contents(changed.val))
        present = {content.strip() for _, _, content in collection.files.values()}
        assert set(contents(splits.val)) == scored & present
        assert not set(contents(splits.train)) & scored
        assert not {content.split()[0] for content in contents(splits.train)} & held_groups
        assert set(contents(splits.train)) >= trained & present or collection.layout == "split folders"


def test_a_repaired_validation_file_stays_and_lost_ones_are_named(tmp_path):
    settings = {"source": "folder", "root": write_images(tmp_path, {"train/a": 3, "train/b": 3, "val/a": 2})}
    first = opened(**settings)
    (tmp_path / "val/a/0.png").write_bytes(b"mended")
    assert images_of(opened(record=record_of(first), **settings).val) == images_of(first.val)
    shutil.rmtree(tmp_path / "val/a")
    write(tmp_path / "val/a/other.png", "new")
    with pytest.raises(InputError, match="none of the run's 2 validation files"):
        opened(record=record_of(first), **settings)


def test_links_and_copies_of_training_files_are_not_scored(tmp_path):
    for name in ("train/a/0", "train/a/1", "train/b/0", "val/a/own"):
        write(tmp_path / f"{name}.png", name.ljust(12))
    (tmp_path / "val/a/link.png").symlink_to("../../train/a/0.png")
    shutil.copy(tmp_path / "train/b/0.png", tmp_path / "val/a/copy.png")
    splits = opened(source="folder", root=tmp_path)
    assert contents(splits.val) == ["val/a/own"]
    assert "not scored, since the same images are in another split: 2" in splits.notes


@pytest.fixture
def patients(tmp_path):
    lines = ["file,label,age,Patient ID,spacing\n"]
    for number in range(60):
        name = f"{'ab'[number // 30]}/p{number // 3}/{number}.png"
        write(tmp_path / "scans" / name, f"p{number // 3} {number}")
        write(tmp_path / f"{number}.png", f"p{number // 3} {number}")
        lines.append(f"{number}.png,{name[0]},{40 + number // 30},{number // 3},0.{number % 5 + 1}\n")
    write(tmp_path / "train.csv", "".join(lines))
    return {"folder": {"source": "folder", "root": tmp_path / "scans"}, "list": {"source": "list", "root": tmp_path}}


@pytest.mark.parametrize(("source", "group"), [("folder", "*/{group}/*"), ("list", "Patient ID")])
def test_data_that_shows_groups_asks_and_folds_keep_them_whole(patients, source, group):
    assert offered(**patients[source]) == [{"group": group}, {"group": "none"}]
    assert len(opened(**patients[source], val_fraction=0).train) == 60
    scored = []
    for fold in range(5):
        splits = opened(**patients[source], group=group, fold=f"{fold}/5")
        sides = [{content.split()[0] for content in contents(samples)} for samples in (splits.train, splits.val)]
        assert not sides[0] & sides[1]
        assert sorted(splits.val[index]["label"] for index in range(len(splits.val))) == [0] * 6 + [1] * 6
        scored += contents(splits.val)
    assert len(scored) == len(set(scored)) == 60


@pytest.mark.parametrize("source", ["folder", "list", "shards"])
def test_the_test_split_is_scored_only_on_request(tmp_path, source):
    rows = [(split, "ab"[n % 2], f"{split} {n}") for split in ("train", "test") for n in range(20)]
    rows.append(("test", "a", "train 0"))
    for number, (split, label, content) in enumerate(rows):
        write(tmp_path / f"{split}/{label}/{number}.png", content)
    lines = [f"{split}/{label}/{number}.png,{label},{split}\n" for number, (split, label, _) in enumerate(rows)]
    write(tmp_path / "train.csv", "file,kind,set\n" + "".join(lines))
    for wanted in ("train", "test"):
        own = [(number, label, content) for number, (split, label, content) in enumerate(rows) if split == wanted]
        members = [
            (f"{n}.{end}", text.encode()) for n, *texts in own for end, text in zip(("cls", "png"), texts, strict=True)
        ]
        write_tar(tmp_path / f"{wanted}-0.tar", members)
    open_it = partial(opened, source=source, root=tmp_path)
    splits = open_it()
    assert (len(splits.train), len(splits.val)) == (18, 2)
    assert all(content.startswith("train") for content in contents(splits.train) + contents(splits.val))
    tested = open_it(record=record_of(splits), scored="test")
    assert sorted(contents(tested.val)) == sorted(f"test {n}" for n in range(20))


def test_eval_scores_the_test_split_of_a_run(tmp_path, capsys):
    counts = {"train/a": 9, "train/b": 9, "val/a": 1, "val/b": 1, "test/a": 4, "test/b": 3}
    root = write_images(tmp_path / "data", counts)
    train(tmp_path / "run", "train.max_steps=1", data={"source": "folder", "root": root})
    assert "(2 samples)" in cli(capsys, "eval", tmp_path / "run")[1]
    assert "(7 samples)" in cli(capsys, "eval", tmp_path / "run", "--split", "test")[1]
    shutil.rmtree(root / "test")
    status, _, errors = cli(capsys, "eval", tmp_path / "run", "--split", "test")
    assert status == 1
    assert "has no test split" in errors


def test_a_split_among_the_classes_is_refused(tmp_path):
    write_images(tmp_path, {"cat": 2, "dog": 2, "test": 2})
    for kind in ("class", "none"):
        with pytest.raises(InputError, match="test is named like a split"):
            opened(kind, source="folder", root=tmp_path)


def test_a_run_that_recorded_no_reading_is_known_by_its_fingerprint(patients, tmp_path):
    text = (tmp_path / "train.csv").read_text().replace("label", "category")
    (tmp_path / "train.csv").write_text(text)
    then = opened(**patients["list"], columns={"label": "category"}, group="none")
    record = replace(record_of(then), is_strict=False, val_files=None)
    now = opened(record=record, **patients["list"])
    assert (now.classes, now.reading) == (["a", "b"], {"columns": {"label": "category"}})
    assert images_of(now.val) == images_of(then.val)
    (tmp_path / "train.csv").write_text(text + "0.png,a,1,1,1\n")
    assert opened(record=record_of(now), **patients["list"]).classes == ["a", "b"]


@dataclass
class Arrays(Named):
    values: list

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return {"image": np.full((2, 2), self.values[index])}

    def name(self, index):
        return str(index)


def test_images_in_memory_are_known_by_their_pixels():
    found = found_splits(Arrays([1, 2, 3]), Arrays([4, 2, 5]), [], ["arrays"])
    assert [image[0, 0] for image in images_of(choose_validation(found, DataConfig(), World()).val)] == [4, 5]


def choices_on_this_rank(settings):
    with pytest.raises(Unsettled) as refusal:
        open_data(DataConfig(**settings), World(), Fields.of("numbers"))
    return refusal.value.choices


def test_every_rank_gets_the_choices(ranks, patients):
    found = ranks(2, choices_on_this_rank, patients["list"])
    assert found[0] == found[1]
    assert {"columns": {"label": "age"}} in found[1]

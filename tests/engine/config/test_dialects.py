"""Configs as other programs write them, and small ones that ask for huge work."""

import csv
import json
import random

import pytest
import yaml

from tests.support.runs import cli, train, write_images
from vit2d.engine.config import load_config, loader, yaml_reader
from vit2d.models import InputError

NAMES = ["yes", "01", "1e3", "a: b", "#1", "caf\u00e9", "it's", 'x "y"', "a, b", "[z]", "null", "-", "1.50", "C:\\d"]


def drawn_settings(draw):
    return {
        "seed": draw.randrange(10**6),
        "model": {"name": "vit_micro_2d_patch4_8", "img_size": [8, 4 * draw.randint(1, 9)]},
        "data": {"root": draw.choice(NAMES), "classes": draw.sample(NAMES, 4), "value_range": [-draw.random(), 1e4]},
        "augment": {"quarter_turns": draw.random() < 0.5},
        "optimizer": {"lr": 10.0 ** -draw.randint(1, 9)},
    }


@pytest.mark.parametrize("seed", range(10))
def test_a_config_in_any_ordinary_dialect_gives_its_settings(tmp_path, seed):
    draw = random.Random(seed)
    for _ in range(20):
        settings, indent = drawn_settings(draw), draw.choice([2, 4])
        style = {"default_flow_style": draw.choice([None, True, False]), "default_style": draw.choice([None, "'", '"'])}
        name, text = draw.choice(
            [
                (
                    "a.yaml",
                    yaml.safe_dump(
                        settings,
                        indent=indent,
                        allow_unicode=draw.random() < 0.5,
                        explicit_start=draw.random() < 0.5,
                        **style,
                    ),
                ),
                ("a.yaml", json.dumps(settings, indent=draw.choice([None, indent]))),
                ("a.py", "".join(f"{key} = {value!r}\n" for key, value in settings.items())),
            ]
        )
        text = draw.choice(["", "# r\u00e9sum\u00e9\n", "\n"]) + text
        encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
        (tmp_path / name).write_bytes(text.replace("\n", draw.choice(["\n", "\r\n"])).encode(encoding))
        found = load_config(str(tmp_path / name)).plain()
        for section, wanted in settings.items():
            assert wanted == (found[section] if section == "seed" else {key: found[section][key] for key in wanted}), (
                text
            )


LAUGHS = "a0: &a0 [x, x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("? [&a [x, x], *a, *a]\n: 1\n", "a key should be a name"),
        (LAUGHS, "more than the limit of 1,000 values"),
        (f"data: {{classes: [{'1,' * 2000}]}}", "more than the limit of 1,000 values"),
    ],
    ids=["key", "aliases", "values"],
)
def test_huge_work_is_refused(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(yaml_reader, "_MAX_VALUES", 1000)
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(str(tmp_path / "a.yaml"))


def test_a_base_that_is_named_again_is_read_once(tmp_path, monkeypatch):
    (tmp_path / "0.yaml").write_text("model: {name: vit_micro_2d_patch4_8}\nseed: 5\n")
    for number in range(1, 9):
        (tmp_path / f"{number}.yaml").write_text(f"base: [{number - 1}.yaml, {number - 1}.yaml]\n")
    read, read_yaml = [], loader.read_yaml
    monkeypatch.setattr(loader, "read_yaml", lambda *arguments: read.append(1) or read_yaml(*arguments))
    assert load_config(str(tmp_path / "8.yaml")).seed == 5
    assert len(read) == 9


def test_a_claimed_depth_is_refused_before_anything_is_built(capsys):
    status, _, errors = cli(capsys, "plan", "vit_tiny_2d_patch16_224", "--set", "model.depth=1000000")
    assert status == 1
    assert "past the limit of 1,024 blocks" in errors


def test_class_names_stay_text(tmp_path, capsys):
    names = ["${HOME}", "a\rb", "\x1b[2Jc"]
    root = write_images(tmp_path / "data", dict.fromkeys(names, 4))
    train(tmp_path / "run", "train.max_steps=1", data={"source": "folder", "root": root, "classes": names})
    assert load_config(str(tmp_path / "run/config.yaml")).data.classes == names
    assert "\x1b" not in cli(capsys, "inspect", tmp_path / "run")[1] + (tmp_path / "run/train.log").read_text()
    assert cli(capsys, "predict", tmp_path / "run", root, "--output", tmp_path / "out.csv")[0] == 0
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [sorted(row[1::2]) for row in csv.reader(file)][1:] == [sorted(names)] * 12

"""Tags that are blank or uncertain."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

from tests.support.opening import offered, opened
from tests.support.runs import losses, prepared, train, write_images


@pytest.fixture
def listed(tmp_path):
    write_images(tmp_path, {"scans": 8})
    cells = ["1.0,", ",1.0", "0.0,-1.0", "-1.0,0.0"] * 2
    (tmp_path / "train.csv").write_text("Path,Edema,Mass\n" + "".join(f"scans/{n}.png,{cells[n]}\n" for n in range(8)))
    return {"source": "list", "root": tmp_path, "val_fraction": 0}


def test_the_config_says_what_blanks_and_minus_one_mean(listed, tmp_path):
    choice = offered("tags", **listed)[0]
    splits = opened("tags", **listed, **choice)
    np.testing.assert_equal(splits.train.labels[:4], [[1, 0], [0, 1], [0, np.nan], [np.nan, 0]])
    settings = "task.name=multilabel task.class_weights=balanced augment.mixup=1 train.max_steps=2"
    train(tmp_path / "run", settings, data=listed | choice)
    assert np.isfinite(losses(tmp_path / "run")).all()

    (tmp_path / "train.csv").write_text("2\nBald Young\nscans/0.png -1  1\nscans/1.png  1 -1 \nscans/2.png  1  1")
    splits = opened("tags", **listed, **offered("tags", **listed)[0])
    assert (splits.classes, splits.train.labels.tolist()) == (["Bald", "Young"], [[0, 1], [1, 0], [1, 1]])


def test_an_unknown_tag_adds_nothing_to_the_loss_or_the_scores(listed, tmp_path):
    data = listed | {"tag_values": {"blank": "absent", -1: "unknown"}}
    task = prepared(tmp_path / "run", "task.name=multilabel", data=data).task_model.task
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(60, 2, generator=generator, dtype=torch.float64).round(decimals=1)  # with ties
    own, partner = torch.tensor([0, 1, torch.nan], dtype=torch.float64)[
        torch.randint(3, (2, 60, 2), generator=generator)
    ]

    def known_loss(tags):
        each = F.binary_cross_entropy_with_logits(logits, tags, reduction="none")
        return each.nan_to_num().mean(1)

    batch = SimpleNamespace(targets={"label": own}, training=False)
    torch.testing.assert_close(task.loss(logits, batch), known_loss(own))
    table = task.by_class({name: rows.numpy() for name, rows in task.measure(logits, batch).items()})
    for column, line in enumerate(table):
        true, scores = (values[~own[:, column].isnan(), column] for values in (own, logits))
        assert line["ap"] == pytest.approx(100 * metrics.average_precision_score(true, scores))
        assert line["auc"] == pytest.approx(100 * metrics.roc_auc_score(true, scores))
        assert line["f1"] == pytest.approx(100 * metrics.f1_score(true, scores >= 0))

    batch.targets |= {"partner_label": partner, "own_weight": torch.full((60,), 0.25)}
    torch.testing.assert_close(task.loss(logits, batch), 0.25 * known_loss(own) + 0.75 * known_loss(partner))

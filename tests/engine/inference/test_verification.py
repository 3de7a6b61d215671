"""`vit2d verify`."""

import pytest
import torch

from tests.support.runs import cli
from vit2d import models
from vit2d.engine.config import load_config
from vit2d.engine.inference import verify


def verify_on_2x2(settings):
    return verify(load_config("vit_tiny.yaml", f"parallel.grid=2x2 model.depth=2 model.img_size=32 {settings}".split()))


@pytest.mark.parametrize(("precision", "least", "most"), [("fp32", 1e-8, 1e-5), ("bf16", 1e-3, 5e-2)])
def test_it_checks_float64_and_the_configs_precision(ranks, precision, least, most):
    verdict = ranks(4, verify_on_2x2, f"train.precision={precision}")[3]
    assert verdict.passed
    assert verdict.grid == "2x2"
    assert 0 < verdict.exact.gradients < 1e-12
    assert verdict.configured.title == precision
    assert least < verdict.configured.gradients < most


@pytest.mark.parametrize(
    ("is_broken", "settings", "failing"),
    [
        (lambda: True, [], 2),
        (lambda: torch.is_autocast_enabled("cpu"), ["--set", "train.precision=bf16"], 1),
        (lambda: torch.compiler.is_compiling(), ["--set", "train.compile=true", "--set", "model.depth=1"], 1),
    ],
    ids=["always", "in bf16", "compiled"],
)
def test_it_fails_for_a_broken_layer(capsys, monkeypatch, is_broken, settings, failing):
    forward = models.ViTMLP2D.forward
    monkeypatch.setattr(models.ViTMLP2D, "forward", lambda *args: forward(*args) * (0.7 if is_broken() else 1))
    with torch.compiler.set_stance(force_backend="eager"):
        status, output, _ = cli(capsys, "verify", "--config", "quickstart.yaml", *settings)
    torch.compiler.reset()
    assert status == 1, output
    assert output.count("FAILED") == failing, output

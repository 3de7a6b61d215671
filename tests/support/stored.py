"""Weights files with random values, as training would write them, each with a plain torch reference."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from vit2d.models.architecture import Architecture
from vit2d.models.checkpoint import Description
from vit2d.models.preprocessing import Preprocessing
from vit2d.models.weights import save_weights

from .reference import AWKWARD, randomised, timm_model
from .variants import VARIANTS

PREPROCESSING = Preprocessing((0.4, 0.5, 0.6), (0.2, 0.25, 0.3), crop_pct=1)
CLASSES = ["sky", "road", "tree"]
MASK_VALUES = [0, 7, 200]


class PlainSegmenter(nn.Module):
    """timm's ViT, and the head that docs/tasks.md describes: both blocks are read, with a detail of 2."""

    def __init__(self):
        super().__init__()
        self.backbone = timm_model(num_classes=0)
        self.decoder = nn.Module()
        self.decoder.norms = nn.ModuleList(nn.LayerNorm(15, 1e-6) for _ in range(2))
        self.decoder.linears = nn.ModuleList(nn.Linear(15, 12, bias=index == 0) for index in range(2))
        randomised(self.decoder.double(), seed=1)

    def forward(self, images):
        tokens = self.backbone.forward_intermediates(images, output_fmt="NLC", intermediates_only=True)
        layers = zip(self.decoder.norms, self.decoder.linears, tokens, strict=True)
        cells = sum(linear(norm(x)) for norm, linear, x in layers).mT.unflatten(2, (3, 3))
        return F.interpolate(F.pixel_shuffle(cells, 2), (12, 12), mode="bilinear")


def write_segmenter(path, **recorded):
    """Returns the reference. Every rank writes a file of its own, so `path` must differ between them."""
    reference = PlainSegmenter().eval()
    task = {"name": "segmentation", "state": {"layers": [0, 1], "detail": 2}, "fit": "windows"}
    task["masks"] = {"reading": "numbers", "values": MASK_VALUES, "ignored": [255], "palette": None}
    spec = Architecture(**AWKWARD | {"num_classes": 0})
    task |= recorded
    preprocessing = replace(PREPROCESSING, squash=task["fit"] == "resize")
    save_weights(path, reference.state_dict(), Description(spec, preprocessing, CLASSES, task, "backbone."))
    return reference


def write_variant(path, name):
    """Returns timm's model."""
    make, arguments = VARIANTS[name]
    reference = randomised(make()).eval()
    save_weights(path, reference.state_dict(), Description(Architecture(**arguments), PREPROCESSING, list("abcdefg")))
    return reference


def normalised(pictures):
    """From bytes [samples, height, width, 3]."""
    pixels = (torch.as_tensor(pictures) / 255 - torch.tensor(PREPROCESSING.mean)) / torch.tensor(PREPROCESSING.std)
    return pixels.permute(0, 3, 1, 2)

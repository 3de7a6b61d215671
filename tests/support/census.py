"""Every pretrained ViT and EVA architecture of timm, shrunk, saved by timm and loaded here."""

import re
import tempfile
from pathlib import Path

import timm
import torch

from vit2d.models import InputError, load_model
from vit2d.models.weights import export, open_weights

from .reference import randomised

MODULES = ["vision_transformer", "eva", "deit", "vision_transformer_hybrid", "vitamin"]


def architectures(modules=MODULES):
    return sorted({name.partition(".")[0] for name in timm.list_models(module=modules, pretrained=True)})


def shrunk(name):
    """Two blocks of width 48 on a few patches. It keeps its MLP's ratio, and grouped queries if it has any."""
    sizes = {"embed_dim": 48, "depth": 2, "num_heads": 4, "num_classes": 5}
    if "sapiens" in name:  # it has a number of key heads for each block
        with torch.device("meta"):
            sizes["num_kv_heads"] = 4 // max(block.attn.num_kv_groups for block in timm.create_model(name).blocks)
    if "vitamin" in name or "mci" in name:  # their stems have widths of their own
        sizes = {"depth": 2}
    patch_size = re.search(r"patch(\d+)", name)
    side = 3 * int(patch_size[1]) if patch_size else 96
    return timm.create_model(name, **sizes, img_size=side), side


@torch.no_grad()
def outcome(name):
    """None if it gives timm's output, and its export does too. Else why it is refused. Anything else raises."""
    reference, side = shrunk(name)
    randomised(reference, scale=0.2).eval()
    images = torch.randn(2, 3, side, side, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        timm.models.save_for_hf(reference, f"{folder}/saved", safe_serialization=True)
        try:
            model, _ = load_model(f"{folder}/saved", dtype=torch.float64, quiet=True)
        except InputError as refusal:
            return str(refusal)
        export(open_weights(f"{folder}/saved"), Path(folder, "export"), "timm", "fp32", None, {})
        exported = timm.create_model(f"local-dir:{folder}/export", pretrained=True).eval().double()
    # In float64, so that even a wrong eps shows.
    wanted = reference.double()(images.double())
    for found in (model.eval()(images.double()), exported(images.double())):
        torch.testing.assert_close(found, wanted, atol=1e-9, rtol=0, msg=lambda text: f"{name}: {text}")
    return None

"""ColossalAI's 2021 checkpoints, which are one file for each rank of a q x q grid."""

import math
import re
from pathlib import Path

from ...errors import InputError
from ..contents import LazyTensor, Source
from .files import open_file

RANK_FILE = re.compile(r"epoch(\d+)-tp(\d+)-pp(\d+)\.pt")
_WRAPPERS = re.compile(r"^((module|model|backbone|net)\.)+")


def open_rank_files(one_of_them: Path, ema: bool) -> Source:
    """All ranks' tensors of one epoch, named `rank/key`."""
    epoch = one_of_them.name.partition("-")[0]
    names = [found for path in one_of_them.parent.glob(f"{epoch}-*") if (found := RANK_FILE.fullmatch(path.name))]
    if any(int(name[3]) for name in names):
        raise InputError(
            f"{one_of_them.parent} holds a ColossalAI checkpoint in pipeline stages, which vit2d cannot join"
        )
    side = math.isqrt(max(int(name[2]) for name in names)) + 1
    tensors: dict[str, LazyTensor] = {}
    for rank in range(side * side):
        shard, _ = open_file(one_of_them.with_name(f"{epoch}-tp{rank}-pp0.pt"), ema)
        tensors |= {f"{rank}/{_WRAPPERS.sub('', name)}": tensor for name, tensor in shard.items()}
    return Source(str(one_of_them.with_name(f"{epoch}-tp*-pp0.pt")), tensors)

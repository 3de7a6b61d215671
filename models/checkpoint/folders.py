"""The names of checkpoints and of their files."""

import re
from pathlib import Path

MANIFEST = "checkpoint.json"
METADATA = ".metadata"
_NAME = re.compile(r"step-(\d+)")


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def checkpoint_folders(parent: Path) -> dict[int, Path]:
    """Returns the committed checkpoints by step, newest first."""
    matches = (_NAME.fullmatch(path.name) for path in parent.glob("step-*"))
    found = {int(match[1]): parent / match[0] for match in matches if match}
    return dict(sorted(found.items(), reverse=True))

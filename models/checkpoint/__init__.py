"""What a run stores: the checkpoint's manifest, the model's description, and their older formats."""

from .checksums import file_checksums, manifest_checksum
from .description import PINNED_BASE, Base, Description
from .folders import MANIFEST, METADATA, checkpoint_folders, folder_name
from .manifest import LossScaleState, Manifest, Progress, Recipe, SplitRecord
from .reader import Checkpoint, DamagedCheckpoint, best_checkpoint, result_checkpoint, whole_checkpoints

__all__ = [
    "MANIFEST",
    "METADATA",
    "PINNED_BASE",
    "Base",
    "Checkpoint",
    "DamagedCheckpoint",
    "Description",
    "LossScaleState",
    "Manifest",
    "Progress",
    "Recipe",
    "SplitRecord",
    "best_checkpoint",
    "checkpoint_folders",
    "file_checksums",
    "folder_name",
    "manifest_checksum",
    "result_checkpoint",
    "whole_checkpoints",
]

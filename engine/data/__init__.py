"""Samples in: sources, their order, decoding and augmentation, and batches for the grid."""

from .batches import Batch, Batches, Mix, Targets
from .builtin import CLASS_COUNTS
from .labels import LABEL_KINDS, LabelKind, blank_label, checked_label, item_and_label, read_labels
from .masks import IGNORED, MaskCoding
from .order import Order
from .segmenting import MaskTransform, Window, Windows
from .sources import IMAGE_SUFFIXES, VIDEO_SUFFIXES, files_under, open_data
from .splits import Files, Relabelled, Samples, Splits, at_most, known_labels
from .transforms import Transform

__all__ = [
    "CLASS_COUNTS",
    "IGNORED",
    "IMAGE_SUFFIXES",
    "LABEL_KINDS",
    "VIDEO_SUFFIXES",
    "Batch",
    "Batches",
    "Files",
    "LabelKind",
    "MaskCoding",
    "MaskTransform",
    "Mix",
    "Order",
    "Relabelled",
    "Samples",
    "Splits",
    "Targets",
    "Transform",
    "Window",
    "Windows",
    "at_most",
    "blank_label",
    "checked_label",
    "files_under",
    "item_and_label",
    "known_labels",
    "open_data",
    "read_labels",
]

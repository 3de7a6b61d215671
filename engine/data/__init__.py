"""Samples in: sources, their order, decoding and augmentation, and batches for the grid."""

from .builtin import CLASS_COUNTS
from .class_checks import are_grouped, refuse_unlikely_classes
from .cores import cores_of_the_job
from .decode.files import DamagedSample
from .decode.masks import IGNORED, MaskCoding
from .device_transform import DeviceTransform, Targets
from .fields import LABEL_KINDS, LabelKind, blank_label, checked_label, item_and_label, read_labels
from .loader import Batch, Loader
from .open import open_data
from .order import Order
from .probes import are_other_samples, take_probes
from .reading import Read, Reading
from .sources import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Walk, files_under, suffixes_for
from .splits import Files, Relabelled, Samples, Splits, at_most, known_labels
from .survey import Survey, gives_finished_inputs, survey
from .transforms import Transform, can_travel_as_bytes
from .windows import MaskTransform, Window, Windows
from .workers import Workers

__all__ = [
    "CLASS_COUNTS",
    "IGNORED",
    "IMAGE_SUFFIXES",
    "LABEL_KINDS",
    "VIDEO_SUFFIXES",
    "Batch",
    "DamagedSample",
    "DeviceTransform",
    "Files",
    "LabelKind",
    "Loader",
    "MaskCoding",
    "MaskTransform",
    "Order",
    "Read",
    "Reading",
    "Relabelled",
    "Samples",
    "Splits",
    "Survey",
    "Targets",
    "Transform",
    "Walk",
    "Window",
    "Windows",
    "Workers",
    "are_grouped",
    "are_other_samples",
    "at_most",
    "blank_label",
    "can_travel_as_bytes",
    "checked_label",
    "cores_of_the_job",
    "files_under",
    "gives_finished_inputs",
    "item_and_label",
    "known_labels",
    "open_data",
    "read_labels",
    "refuse_unlikely_classes",
    "suffixes_for",
    "survey",
    "take_probes",
]

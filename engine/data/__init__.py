"""From files to batches: sources, splits, order, decoding, transforms and the loader."""

from .batch import Batch
from .class_checks import are_grouped
from .decode.decoder import Picture, is_finished
from .decode.files import DamagedSample
from .decode.masks import IGNORED, MaskCoding
from .device_policy import DevicePolicy
from .device_transform import DeviceTransform, Targets
from .fields import FIELDS, Field, Fields, Line, read_labels
from .loader import Loader
from .open import Scored, as_recorded, data_at, open_data, refuse_unread_root, unused_data_keys
from .order import Order
from .preview import TransformedSamples, unreadable_samples, write_sheet
from .probes import are_other_samples, take_probes
from .sources import IMAGE_SUFFIXES, SPLIT_NAMES, VIDEO_SUFFIXES, Walk, files_under, source_for, suffixes_for
from .splits import Files, Relabelled, Sample, Samples, Splits, at_most, known_labels, unwrapped
from .survey import clipped_share, cropped_share, gives_finished_inputs, survey_pixels
from .transforms import Fit, ImageTransform, fits_in_bytes
from .unsettled import Unsettled
from .windows import Windows

__all__ = [
    "FIELDS",
    "IGNORED",
    "IMAGE_SUFFIXES",
    "SPLIT_NAMES",
    "VIDEO_SUFFIXES",
    "Batch",
    "DamagedSample",
    "DevicePolicy",
    "DeviceTransform",
    "Field",
    "Fields",
    "Files",
    "Fit",
    "ImageTransform",
    "Line",
    "Loader",
    "MaskCoding",
    "Order",
    "Picture",
    "Relabelled",
    "Sample",
    "Samples",
    "Scored",
    "Splits",
    "Targets",
    "TransformedSamples",
    "Unsettled",
    "Walk",
    "Windows",
    "are_grouped",
    "are_other_samples",
    "as_recorded",
    "at_most",
    "clipped_share",
    "cropped_share",
    "data_at",
    "files_under",
    "fits_in_bytes",
    "gives_finished_inputs",
    "is_finished",
    "known_labels",
    "open_data",
    "read_labels",
    "refuse_unread_root",
    "source_for",
    "suffixes_for",
    "survey_pixels",
    "take_probes",
    "unreadable_samples",
    "unused_data_keys",
    "unwrapped",
    "write_sheet",
]

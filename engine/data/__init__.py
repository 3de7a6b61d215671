"""From files to batches: sources, splits, order, decoding, transforms and the loader."""

from .batch import Batch
from .class_checks import are_grouped
from .decode.decoder import Picture, is_finished
from .decode.extents import Extent, box, slabs, whole
from .decode.files import DamagedSample
from .decode.geotiff import gdal, gdal_tags, place_of
from .decode.image_boxes import ImageBoxes
from .decode.mask_files import IGNORED
from .decode.masks import MaskCoding
from .decode.number_masks import mean_and_std
from .decode.volumes import USUAL_ORIENTATION, VOLUME_SUFFIXES, Volume
from .dense import dense_targets, with_dense_targets
from .device_policy import DevicePolicy
from .device_transform import DeviceTransform, Targets
from .fields import FIELDS, Field, Fields, Line, read_labels
from .loader import Loader
from .open import Scored, as_recorded, data_at, open_data, refuse_unread_root, unused_data_keys
from .order import Order
from .preview import TransformedSamples, unreadable_samples, write_sheet
from .probes import are_other_samples, take_probes
from .resampling import Resize
from .scenes import Scenes, Shape
from .sources import (
    IMAGE_SUFFIXES,
    SPLIT_NAMES,
    VIDEO_SUFFIXES,
    MaskedImages,
    Walk,
    files_under,
    source_for,
    suffixes_for,
)
from .splits import Files, Relabelled, Sample, Samples, Splits, at_most, known_labels, unwrapped
from .survey import clipped_share, cropped_share, gives_finished_inputs, survey_pixels
from .tiling import Block
from .training_windows import TrainingWindows, window_counts
from .transforms import Fit, ImageTransform, fits_in_bytes
from .unsettled import Unsettled
from .windows import EveryWindow, Window, Windows, WindowsInBlocks

__all__ = [
    "FIELDS",
    "IGNORED",
    "IMAGE_SUFFIXES",
    "SPLIT_NAMES",
    "USUAL_ORIENTATION",
    "VIDEO_SUFFIXES",
    "VOLUME_SUFFIXES",
    "Batch",
    "Block",
    "DamagedSample",
    "DevicePolicy",
    "DeviceTransform",
    "EveryWindow",
    "Extent",
    "Field",
    "Fields",
    "Files",
    "Fit",
    "ImageBoxes",
    "ImageTransform",
    "Line",
    "Loader",
    "MaskCoding",
    "MaskedImages",
    "Order",
    "Picture",
    "Relabelled",
    "Resize",
    "Sample",
    "Samples",
    "Scenes",
    "Scored",
    "Shape",
    "Splits",
    "Targets",
    "TrainingWindows",
    "TransformedSamples",
    "Unsettled",
    "Volume",
    "Walk",
    "Window",
    "Windows",
    "WindowsInBlocks",
    "are_grouped",
    "are_other_samples",
    "as_recorded",
    "at_most",
    "box",
    "clipped_share",
    "cropped_share",
    "data_at",
    "dense_targets",
    "files_under",
    "fits_in_bytes",
    "gdal",
    "gdal_tags",
    "gives_finished_inputs",
    "is_finished",
    "known_labels",
    "mean_and_std",
    "open_data",
    "place_of",
    "read_labels",
    "refuse_unread_root",
    "slabs",
    "source_for",
    "suffixes_for",
    "survey_pixels",
    "take_probes",
    "unreadable_samples",
    "unused_data_keys",
    "unwrapped",
    "whole",
    "window_counts",
    "with_dense_targets",
    "write_sheet",
]

"""The sources of data. Each is a `Source` in a file of its own, and `registry.SOURCES` lists them."""

from .file_search import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Walk, files_under, suffixes_for
from .indexing_progress import share_out_counted
from .mask_pairs import MaskedImages
from .source import Request, Source, source_for
from .split_names import SCORED_NAMES, SPLIT_NAMES, TEST_NAMES, VALIDATION_NAMES

__all__ = [
    "IMAGE_SUFFIXES",
    "SCORED_NAMES",
    "SPLIT_NAMES",
    "TEST_NAMES",
    "VALIDATION_NAMES",
    "VIDEO_SUFFIXES",
    "MaskedImages",
    "Request",
    "Source",
    "Walk",
    "files_under",
    "share_out_counted",
    "source_for",
    "suffixes_for",
]

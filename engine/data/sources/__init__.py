"""One file for each source of data."""

from .folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES, files_under
from .opening import open_data

__all__ = ["IMAGE_SUFFIXES", "VIDEO_SUFFIXES", "files_under", "open_data"]

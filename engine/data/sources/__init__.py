"""The sources of data. Each is a `Source` in a file of its own, and `registry.SOURCES` lists them."""

from .file_search import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Walk, files_under, suffixes_for
from .source import Request, Source, source_for

__all__ = ["IMAGE_SUFFIXES", "VIDEO_SUFFIXES", "Request", "Source", "Walk", "files_under", "source_for", "suffixes_for"]

"""One file for each source of data, and a few that they share."""

from .walking import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Walk, files_under, suffixes_for

__all__ = ["IMAGE_SUFFIXES", "VIDEO_SUFFIXES", "Walk", "files_under", "suffixes_for"]

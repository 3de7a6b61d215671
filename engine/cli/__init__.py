"""The `vit2d` command: its options, one function per command, and their outputs."""

from .entry import main

__all__ = ["main"]

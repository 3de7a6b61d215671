"""The `vit2d` command: options, one function for each command, printing, the launcher and failure messages."""

from .entry import main

__all__ = ["main"]

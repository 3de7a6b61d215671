"""Reads tables of files and labels: CSV and TSV lists, and the small fields of shards."""

from .classes import ListLabels
from .dialect import read_table
from .files import ListedFiles
from .labels import read_labels
from .rows import Row, Rows, Table
from .text import read_texts

__all__ = ["ListLabels", "ListedFiles", "Row", "Rows", "Table", "read_labels", "read_table", "read_texts"]

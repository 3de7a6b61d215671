"""Reads tables of files and labels: CSV, TSV and Parquet files, and the small fields of shards."""

from .csv_file import read_csv
from .files import ListedFiles
from .labels import labelled_splits
from .parquet_file import embedded_column, embedded_images, is_parquet, read_parquet, unpack
from .split_column import Part, divide_by_split_column
from .table import Table, text_array
from .text import read_texts

__all__ = [
    "ListedFiles",
    "Part",
    "Table",
    "divide_by_split_column",
    "embedded_column",
    "embedded_images",
    "is_parquet",
    "labelled_splits",
    "read_csv",
    "read_parquet",
    "read_texts",
    "text_array",
    "unpack",
]

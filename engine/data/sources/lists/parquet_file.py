"""Reads Parquet files as a table, also with the images inside, as Hugging Face publishes them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .....models.atomic import replacing
from .....models.errors import InputError
from ....config import DataConfig
from ...splits import Files
from ...unsettled import Unsettled
from ..index_cache import cache_path
from ..members import Members
from .files import ListedFiles, has_ending
from .table import ITEM_SEPARATOR, Table, text_array

_ROWS_PER_BATCH = 64


def is_parquet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix == ".parquet"
    return False


def embedded_column(path: Path, named: str | None) -> str | None:
    """Returns the column that holds the images' bytes, if they are inside the file."""
    with _opened(path) as file:
        columns = [column.name for column in file.schema_arrow if _holds_files(column.type)]
        if named is not None:
            columns = [column for column in columns if column == named]
        if len(columns) > 1:
            problem = f"{path}: several columns could hold the images ({', '.join(columns)})."
            raise Unsettled(problem, [{"columns": {"path": column}} for column in columns])
        first = next(file.iter_batches(1, columns=columns), None) if columns else None
    return columns[0] if first is not None and _bytes_of(first[0])[0].is_valid else None


def unpack(path: Path, column: str) -> np.ndarray:
    """Returns each image's size, after copying them all into one file in the cache unless they are there.

    Parquet compresses whole groups of rows, so reading one image in place would cost as much as hundreds.
    """
    target = _unpacked_path(path, column)
    with _opened(path) as file:
        count = file.metadata.num_rows
        if not target.exists():
            try:
                target.parent.mkdir(0o700, parents=True, exist_ok=True)  # the images may be private
                with replacing(target) as partial, partial.open("wb") as stream:
                    sizes = []
                    for batch in file.iter_batches(_ROWS_PER_BATCH, columns=[column]):
                        sizes += [stream.write(image or b"") for image in _bytes_of(batch[0]).to_pylist()]
                    stream.write(np.array(sizes, "<i8").tobytes())
            except OSError as error:
                raise InputError(f"{path} cannot be unpacked to {target.parent}: {error}. See $VIT2D_CACHE.") from None
    return np.fromfile(target, "<i8", count, offset=target.stat().st_size - 8 * count)


def embedded_images(table: Table, paths: list[Path]) -> Members:
    """Returns the images of a table's rows, which `read_parquet` read from these files."""
    column = table.header[table.path_column]
    sizes = [unpack(path, column) for path in paths]
    spans = np.concatenate([np.stack([np.cumsum(own) - own, own], axis=1) for own in sizes])
    file_of = np.repeat(np.arange(len(paths), dtype=np.int32), [len(own) for own in sizes])
    rows = table.numbers - 1
    files = Files.of(Path(), ((name, 0) for name in table.columns[table.path_column].to_pylist()))
    unpacked = [_unpacked_path(path, column) for path in paths]
    return Members(Path(), files.names, files.ends, files.labels, unpacked, file_of[rows], spans[rows])


def read_parquet(paths: list[Path], files: ListedFiles, data: DataConfig) -> Table:
    """Returns the rows of these files, with each value as text. Columns of other things, such as boxes, stay empty."""
    embedded = embedded_column(paths[0], data.columns.path)
    with _opened(paths[0]) as file:
        schema = file.schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    header = [name for name in schema.names if not name.startswith("__index_level_")]  # pandas' own
    class_names = {column: _class_names(features.get(name)) for column, name in enumerate(header)}
    class_names = {column: names for column, names in class_names.items() if names}

    parts: list[list[pa.Array]] = [[] for _ in header]
    for path in paths:
        with _opened(path) as file:
            if file.schema_arrow.names != schema.names:
                raise InputError(f"{path} has other columns than {paths[0]}")
            for column, name in enumerate(header):
                if name == embedded:
                    cells = text_array([f"row {row + 1} of {path.name}" for row in range(file.metadata.num_rows)])
                else:
                    cells = _as_text(_read_column(file, name), class_names.get(column))
                parts[column].append(cells)
    columns = [pa.concat_arrays(own) for own in parts]
    if not len(columns[0]):
        raise InputError(f"{paths[0]} has no rows")
    lists = frozenset(column for column, name in enumerate(header) if _is_list(schema.field(name).type))
    numbers = np.arange(len(columns[0])) + 1
    table = Table(paths[0], header, columns, 0, numbers, "parquet", class_names=class_names, list_columns=lists)
    named = embedded or data.columns.path
    return replace(table, path_column=table.column(named) if named else _path_column(table, files))


def _path_column(table: Table, files: ListedFiles) -> int:
    first_row = [table.cell(0, column) for column in range(len(table.columns))]
    columns = [column for column, cell in enumerate(first_row) if has_ending(cell) or files.exists(cell)]
    if not columns:
        files.propose_place(first_row, table.path)
        raise InputError(f"no column of {table.path} holds images, or names files in {files.root}. See data.root.")
    if len(columns) > 1:
        problem = f"{table.path}: several columns could name the images ({table.names_of(columns)})."
        raise Unsettled(problem, [table.choice("path", [column]) for column in columns])
    return columns[0]


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error} If it is from git, see `git lfs pull`.") from None


def _unpacked_path(path: Path, column: str) -> Path:
    status = path.stat()
    return cache_path("parquet/1", ".images", os.fspath(path.resolve()), status.st_size, status.st_mtime_ns, column)


def _holds_files(kind: pa.DataType) -> bool:
    is_binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return is_binary or (pa.types.is_struct(kind) and {one.name for one in kind} == {"bytes", "path"})


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _bytes_of(images: pa.Array) -> pa.Array:
    return pc.struct_field(images, "bytes") if pa.types.is_struct(images.type) else images


def _read_column(file: pq.ParquetFile, name: str) -> pa.Array:
    """Returns a column, but of files only their paths."""
    kind = file.schema_arrow.field(name).type
    if not _holds_files(kind):
        return file.read([name])[0].combine_chunks()
    if pa.types.is_struct(kind):
        return pc.struct_field(file.read([f"{name}.path"])[0], "path").combine_chunks()
    return pa.nulls(file.metadata.num_rows)


def _class_names(feature: object) -> list[str]:
    """Returns the names that Hugging Face records for a column of classes, or of lists of them."""
    inner = feature[0] if isinstance(feature, list) and feature else feature
    if not isinstance(inner, dict):
        return []
    return _class_names(inner["feature"]) if "feature" in inner else [str(name) for name in inner.get("names", [])]


def _as_text(values: pa.Array, class_names: list[str] | None) -> pa.Array:
    if _is_list(values.type) and not pa.types.is_nested(values.type.value_type):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        items = _as_text(values.flatten(), class_names)
        lists = pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), items)
        return pc.binary_join(lists, pa.scalar(ITEM_SEPARATOR, pa.large_string()))
    if pa.types.is_nested(values.type):
        values = pa.nulls(len(values))
    elif class_names and pa.types.is_integer(values.type):  # -1 stands for no label
        is_named = pc.and_(pc.greater_equal(values, 0), pc.less(values, len(class_names)))
        values = text_array(class_names).take(pc.if_else(is_named, values, None))
    return values.cast(pa.large_string()).fill_null("")

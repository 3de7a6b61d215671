"""Reads any number of tags from each row of a list: from one cell, or from a column of 0 and 1 per tag."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .....models.errors import InputError, some_of
from ....config import DataConfig
from ...class_checks import MISSING_LABELS
from ...unsettled import Unsettled
from .classes import FLAGS, ListLabels, Vocabulary, same_columns
from .table import ITEM_SEPARATOR, Table, row_with, tidy_label

_MEANINGS = {"present": 1.0, "absent": 0.0, "unknown": np.nan}
_DOUBTFUL = ("blank", "-1", *MISSING_LABELS)  # in a column of 0 and 1
_SEPARATORS = ";|,"
_QUOTED_LIST = re.compile(r"""(\[|\{|c?\()\s*['"]""")
_MOST_CELLS = 2**31


def read_tags(tables: list[Table], data: DataConfig, trained: list[str]) -> ListLabels:
    """Returns each table's tags as [rows, tags] of 0 and 1, with NaN where a tag is unknown."""
    first = tables[0]
    columns = [first.column(name) for name in data.columns.label] or _find_columns(first, data, trained)
    own_columns = [same_columns(first, columns, table) for table in tables]
    if len(columns) > 1 or (first.header and _holds_flags(first, columns[0], data)):
        titles = [first.name_of(column) for column in columns]
        if len({*titles}) < len(titles):
            raise InputError(f"{first.path} has several columns called '{max(titles, key=titles.count)}'")
        vocabulary = Vocabulary([], data.classes or titles, first)
        places = [vocabulary.index(title, first, np.zeros(1), 0) for title in titles]
        meanings = _meanings(tables, own_columns, data)
        labels = [_empty_labels(table, vocabulary, np.isnan([*meanings.values()]).any()) for table in tables]
        for table, own, flags in zip(tables, own_columns, labels, strict=True):
            table.refuse_long_rows("Give each tag a column.")
            for column, place in zip(own, places, strict=True):
                codes, cells = table.coded(column)
                flags[:, place] = np.array([meanings[_flag(cell)] for cell in cells], flags.dtype)[codes]
    else:
        found = [_listed(table, own[0], data.tag_separator) for table, own in zip(tables, own_columns, strict=True)]
        given = data.classes or first.class_names.get(columns[0], [])
        vocabulary = Vocabulary((tag for tags in found[0][1] for tag in tags), given, first)
        labels = []
        for table, (codes, lists) in zip(tables, found, strict=True):
            distinct = _empty_labels(table, vocabulary)[: len(lists)]
            for code, tags in enumerate(lists):
                distinct[code, [vocabulary.index(tag, table, codes, code) for tag in tags]] = 1
            labels.append(distinct[codes])
    is_kept = [_join_rows_of_a_file(table, flags) for table, flags in zip(tables, labels, strict=True)]
    return ListLabels(labels, vocabulary.names, columns, is_kept)


def _empty_labels(table: Table, vocabulary: Vocabulary, has_unknown: bool | np.bool_ = False) -> np.ndarray:
    if not vocabulary.names:
        raise InputError(f"{table.path} holds no tags")
    if len(table) * len(vocabulary.names) > _MOST_CELLS:
        raise InputError(f"{table.path} is past the limit of {_MOST_CELLS:,} for its rows times its tags")
    return np.zeros((len(table), len(vocabulary.names)), np.float16 if has_unknown else np.uint8)


def _join_rows_of_a_file(table: Table, flags: np.ndarray) -> np.ndarray:
    """Returns the rows to keep. Where each row has one tag, as in a list of objects, a file's first row gets them all.

    Otherwise, rows that give one file different tags are refused.
    """
    files = table.columns[table.path_column].dictionary_encode().indices.to_numpy()
    earlier = np.unique(files, return_index=True)[1][files]
    is_first = earlier == np.arange(len(table))
    again = np.flatnonzero(~is_first)
    differing = again[((flags[again] == 1) != (flags[earlier[again]] == 1)).any(1)]
    if not len(differing):
        return np.ones(len(table), dtype=bool)
    if (flags.sum(1) == 1).all():
        flags[earlier, flags.argmax(1)] = 1
        return is_first
    line = table.numbers[earlier[differing[0]]]
    raise table.error(differing[0], f"this file has other tags in line {line}. Put all of a file's tags in one row.")


def _find_columns(table: Table, data: DataConfig, trained: list[str]) -> list[int]:
    """Returns the columns of 0 and 1, or else the one that lists tags."""
    named = table.all_titled(data.classes) or table.all_titled(trained)
    if named:
        return named
    candidates = table.other_columns
    if not candidates:
        raise InputError(f"{table.path} holds no tags")
    flags = [column for column in candidates if _holds_flags(table, column, data)]
    titled = [column for column in table.titled(*table.label_titles, "tags") if column not in flags]
    if len(titled) == 1:
        return titled
    if flags == candidates or len(candidates) == 1:
        return candidates
    if not table.header and candidates[0] > table.path_column:  # they run on to the right
        return candidates[:1]
    choices = [flags] * bool(flags) + [[column] for column in candidates if column not in flags]
    problem = f"{table.path}: several columns could hold the tags ({table.names_of(candidates)})."
    for column in [column for column in candidates if column not in flags][: 3 * bool(flags)]:
        odd = next((cell for cell in table.values(column) if not _is_flag(cell, data)), "")
        problem += f" {table.name_of(column)} holds '{odd[:40]}', and not only 0 and 1."
    raise Unsettled(problem, [table.choice("label", own) for own in choices])


def _flag(cell: str) -> str:
    """Returns a cell as data.tag_values names it."""
    return re.sub(r"\.0+(e\+?0+)?$", "", cell.lower()) or "blank"


def _is_flag(cell: str, data: DataConfig) -> bool:
    return _flag(cell) in {*FLAGS, *_DOUBTFUL, *data.tag_values}


def _holds_flags(table: Table, column: int, data: DataConfig) -> bool:
    return column not in table.list_columns and all(_is_flag(cell, data) for cell in table.values(column))


def _meanings(tables: list[Table], columns: list[list[int]], data: DataConfig) -> dict[str, float]:
    """Returns 1, 0 or NaN for each value in the tags' columns."""
    places: dict[str, tuple[Table, int, str]] = {}
    for table, own in zip(tables, columns, strict=True):
        for column in own:
            for cell in table.values(column):
                places.setdefault(_flag(cell), (table, column, cell))
    known = FLAGS | {_flag(cell): _MEANINGS[meaning] for cell, meaning in data.tag_values.items()}
    meanings = {flag: float(known[flag]) for flag in places if flag in known}
    others = [flag for flag in places if flag not in known]
    if others in (["blank"], ["-1"]) and 0 not in meanings.values():  # nothing else could mean absent
        return meanings | {others[0]: 0.0}
    if not others:
        return meanings
    table, column, cell = places[others[0]]
    where = table.place(table.first_row(pc.equal(table.columns[column], cell)) or 0)
    problem = f"{where}: {table.name_of(column)} is '{cell}', and should be 0 or 1."
    if not {*others} <= {*_DOUBTFUL}:
        raise InputError(f"{problem} data.tag_values can give {some_of(others)} a meaning.")
    readings = [{flag: "absent" if flag == "blank" else "unknown" for flag in others}]
    readings += [
        dict.fromkeys(others, meaning) for meaning in ("absent", "unknown") if [meaning] != [*{*readings[0].values()}]
    ]
    choices = [{"tag_values": data.tag_values | reading} for reading in readings]
    raise Unsettled(f"{problem} A tag that is unknown adds nothing to the loss or the scores.", choices)


def _listed(table: Table, column: int, separator: str | None) -> tuple[np.ndarray, list[list[str]]]:
    """Returns the distinct lists of tags, coded. If the file's own separator parts them, they run on to the right."""
    cells = [table.columns[column]]
    if column > table.path_column and (not table.header or column == len(table.columns) - 1):
        cells = [*table.columns[column:], *filter(None, [table.overflow])]
    else:
        table.refuse_long_rows("Put its tags in quotes.")
    encoded = pc.binary_join_element_wise(*cells, pa.scalar(ITEM_SEPARATOR, pa.large_string())).dictionary_encode()
    codes = encoded.indices.to_numpy()
    texts = [text.strip(ITEM_SEPARATOR) for text in encoded.dictionary.to_pylist()]
    lists = [[item for cell in text.split(ITEM_SEPARATOR) for item in _unbracketed(cell)] for text in texts]
    is_parted = all(not any(items) or _QUOTED_LIST.match(text) for text, items in zip(texts, lists, strict=True))
    if separator is None:
        separator = ITEM_SEPARATOR if is_parted or column in table.list_columns else _separator(table, lists)
    lists = [
        [tidy_label(tag.strip()) for item in items for tag in item.split(separator) if tag.strip()] for items in lists
    ]
    for code, tags in enumerate(lists):
        if len(set(tags)) < len(tags) and set(tags) <= {"0", "1"}:
            problem = "these look like a 0 or 1 for each tag. Give each tag a column, with its name."
            raise table.error(row_with(codes, code), problem)
        if len(tags) == 1 and tags[0].lower() in MISSING_LABELS:
            problem = f"'{tags[0]}' could mean no tags or unknown ones. Empty the cell, or remove the row."
            raise table.error(row_with(codes, code), problem)
    return codes, lists


def _unbracketed(cell: str) -> list[str]:
    """Returns the items of a list or set as Python, NumPy and R print it, or else the whole cell."""
    if cell in ("set()", "()", "character(0)"):
        return []
    found = re.fullmatch(r"(?s)\[(.*)\]|\{(.*)\}|c?\((['\"].*)\)", cell)
    if not found:
        return [cell]
    inner = "".join(found.groups(default=""))
    return [quoted[2] for quoted in re.finditer(r"(?<!\w)(['\"])(.*?)\1", inner)] or [inner]


def _separator(table: Table, lists: list[list[str]]) -> str:
    """Returns the one separator that occurs among the tags."""
    items = [item for own in lists for item in own]
    used = [separator for separator in _SEPARATORS if any(separator in item for item in items)]
    if len(used) > 1:
        problem = f"{table.path} has both '{used[0]}' and '{used[1]}' among its tags."
        raise Unsettled(problem, [{"tag_separator": separator} for separator in used])
    spaced = next((item for item in items if " " in item), None)
    if not used and spaced and not any(any(own[1:]) for own in lists):
        problem = f"in {table.path}, '{spaced}' could be one tag or several."
        raise Unsettled(problem, [{"tag_separator": separator} for separator in "; "])
    return used[0] if used else ITEM_SEPARATOR

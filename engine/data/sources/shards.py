"""WebDataset tar files, read in place."""

import glob
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from braceexpand import braceexpand

from ....models.errors import InputError, some_of
from ....models.parallel import World
from ...config import DataConfig
from ..class_checks import check_column_classes
from ..decode.files import Member
from ..decode.masks import MaskCoding
from ..fields import Fields
from ..splits import Files, Splits, held_out_of, places_of
from .index_cache import Index
from .indexing_progress import share_out_counted
from .lists.classes import ListLabels
from .mask_pairs import with_masks
from .parting import splits_of
from .shard_index import ShardIndex, Wanted, index_shard
from .source import Request, Source
from .split_names import TRAINING_NAMES, VALIDATION_NAMES, split_in
from .table import read_labels_in
from .lists.rows import Row, Rows, Table

_MOST_SHARDS = 1_000_000


@dataclass(frozen=True)
class Members(Files):
    shards: list[Path]
    shard_of: np.ndarray
    spans: np.ndarray  # [samples, offset and size]

    def path(self, index: int) -> Member:
        return Member(self.shards[self.shard_of[index]], self.name(index), *self.spans[index].tolist())


class Shards(Source):
    fields = ("class", "tags", "numbers", "mask")
    has_columns = True

    def open(self, request: Request) -> Splits:
        return _open_shards(request.data, request.world, request.fields, request.coding, request.names)

    def check(self, splits: Splits, data: DataConfig, fields: Fields) -> None:
        if fields.main.is_one_of_names:
            # Hugging Face marks a sample without a label by -1, and its shards keep that.
            check_column_classes(splits, data, unlabelled="-1" if "0" in splits.classes else None)

    def keys_for(self, path: str) -> dict[str, Any] | None:
        place = Path(path)
        if place.is_dir():
            holds_only_shards = any(place.glob("*.tar")) and not any(place.glob("*/"))
            return {"root": path} if holds_only_shards else None
        return {"root": None, "train": path} if {".tar", ".tgz"} & set(place.suffixes) else None


def _open_shards(
    data: DataConfig, world: World, fields: Fields, coding: MaskCoding | None, trained_on: list[str]
) -> Splits:
    kind = fields.main.name
    patterns = [pattern for pattern in (data.train or ".", data.val) if pattern is not None]
    if data.train is None and data.root is None:
        raise InputError("data.source shards needs data.train, such as 'train-{000..127}.tar'")
    paths = world.on_first_rank(partial(_shards_of_splits, patterns, data))
    mask = data.columns.label[0] if kind == "mask" and data.columns.label else None
    wanted = Wanted(data.columns.path, mask, kind == "mask", kind in ("class", "tags", "numbers"))
    indices = [
        share_out_counted(world, partial(index_shard, wanted=wanted), own, "indexing", "shards") for own in paths
    ]
    inputs = [_members(own, found, 0) for own, found in zip(paths, indices, strict=True)]
    origins = [f"{len(own):,} shard{'s' if len(own) > 1 else ''} from {own[0]}" for own in paths]
    passed_over = sum((Counter(json.loads(one.passed_over.tobytes())) for own in indices for one in own), Counter())
    listing = some_of([f"{count:,} .{field}" for field, count in passed_over.most_common()], 8)
    notes = [f"passed over in the shards: {listing}"] if passed_over else []
    if kind == "mask":
        masks = [_members(own, found, 1) for own, found in zip(paths, indices, strict=True)]
        splits = with_masks(inputs, masks, data, world, coding, notes)
        both = (origins[0], origins[1]) if origins[1:] else held_out_of(origins[0], data.val_fraction)
        splits = replace(splits, origins=both)
    else:
        found = world.on_first_rank(partial(_labels, inputs, indices, data, kind, trained_on))
        train, *val = (
            replace(members, labels=labels, key=fields.main.key)
            for members, labels in zip(inputs, found.labels, strict=True)
        )
        index = Index(train, val[0] if val else None, found.names, (origins[0], origins[-1]), found.notes + notes)
        splits = splits_of(index, data.val_fraction, world, may_repeat=False)
    return replace(splits, shards=inputs[0].shard_of[places_of(splits.train)])


def _shards_of_splits(patterns: list[Any], data: DataConfig) -> list[list[Path]]:
    root, found = Path(data.root or ".").expanduser(), []
    for given in patterns:
        each = given if isinstance(given, list | tuple) else [given]
        if not each or not all(isinstance(pattern, str | os.PathLike) for pattern in each):
            raise InputError("data.train and data.val should name shards here, such as 'train-{000..127}.tar'")
        found.append([path for pattern in each for path in _expanded(os.fspath(pattern), root)])
    if data.train is None and data.val is None:  # a folder that holds the shards of several splits
        found = _by_split(found[0])
    counts = Counter(path.resolve() for own in found for path in own)
    if repeated := [str(path) for path, count in counts.items() if count > 1]:
        raise InputError(f"data.train and data.val name {some_of(repeated, 3)} more than once")
    return found


def _by_split(paths: list[Path]) -> list[list[Path]]:
    splits = {path: split_in(path.name) for path in paths}
    train = [path for path in paths if splits[path] in TRAINING_NAMES]
    val = next((own for name in VALIDATION_NAMES if (own := [path for path in paths if splits[path] == name])), [])
    return [own for own in (train, val) if own] if train else [paths]


def _expanded(pattern: str, root: Path) -> Iterator[Path]:
    if "://" in pattern or pattern.startswith("pipe:"):
        raise InputError(f"{pattern} is no file. Shards are read in place, so copy them to a disk first.")
    try:
        names = list(islice(braceexpand(pattern, escape=False), _MOST_SHARDS + 1))
    except ValueError:
        raise InputError(f"the braces in {pattern} do not match") from None
    if len(names) > _MOST_SHARDS:
        raise InputError(f"{pattern} is past the limit of {_MOST_SHARDS:,} shards")
    for name in names:
        path = root / Path(name).expanduser()
        if path.is_dir():
            found = sorted(one for one in path.iterdir() if {".tar", ".tgz"} & {*one.suffixes} and one.name[0] != ".")
        else:
            found = [path] if path.exists() else sorted(root / one for one in glob.glob(name, root_dir=root))
        if not found:
            raise InputError(f"{path} {'holds no .tar files' if path.is_dir() else 'does not exist'}")
        yield from found


def _members(paths: list[Path], indices: list[ShardIndex], which: int) -> Members:
    files = Files.of(Path(), ((name, 0) for index in indices for name in index.member_names(which)))
    if empty := [str(path) for path, index in zip(paths, indices, strict=True) if not len(index.spans)]:
        raise InputError(f"{some_of(empty, 3)} holds no image or video. Name their field in data.columns.path.")
    shard_of = np.repeat(np.arange(len(paths), dtype=np.int32), [len(index.spans) for index in indices])
    spans = np.concatenate([index.spans[:, which] for index in indices])
    return Members(files.root, files.names, files.ends, files.labels, paths, shard_of, spans)


def _labels(
    inputs: list[Members], indices: list[list[ShardIndex]], data: DataConfig, kind: str, trained_on: list[str]
) -> ListLabels:
    """The fields make a table, which is read as a list is."""
    of_each = (json.loads(index.text_fields.tobytes()) for own in indices for index in own)
    fields = list(dict.fromkeys(field for names in of_each for field in names))
    _refuse_split_field(inputs[0], indices[0], data.columns.split, fields)
    if kind != "none" and not fields:
        raise InputError(
            f"{inputs[0].path(0)} has no label next to it, in a .cls, .json or .txt file. A sample's files must follow "
            "each other, as with tar --sort=name."
        )
    if kind == "class" and not data.columns.label and "cls" in fields:
        data = data.model_copy(update={"columns": data.columns.model_copy(update={"label": ["cls"]})})

    def table(members: Members, own: list[ShardIndex]) -> Table:
        cells = (sample for index in own for sample in index.cells())
        rows = (
            Row(0, [str(members.path(number)), *(sample.get(field, "").replace("\0", "") for field in fields)])
            for number, sample in enumerate(cells)
        )
        return Table(members.shards[0], ",", [f"the field {_field_of(members.name(0))}", *fields], 0, Rows(rows))

    return read_labels_in([table(*pair) for pair in zip(inputs, indices, strict=True)], data, kind, trained_on)


def _refuse_split_field(members: Members, indices: list[ShardIndex], named: str | None, fields: list[str]) -> None:
    field = named or "split"
    if field not in fields:
        return
    values = {cells.get(field, "") for index in indices for cells in index.cells()}
    if len(values) > 1:
        raise InputError(
            f"the samples in {members.shards[0]} and the other training shards have the {field} "
            f"{some_of(sorted(values))}. Shards are not divided by a field: pack each split into shards of its own. "
            "To ignore this field, set data.columns.split=none."
        )


def _field_of(name: str) -> str:
    return os.path.basename(name).partition(".")[2]

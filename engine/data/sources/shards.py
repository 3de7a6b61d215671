"""The source `shards`: WebDataset tar files, read in place."""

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
from ...config import DataConfig
from ..class_checks import check_column_classes
from ..decode.files import DamagedSample, Member
from ..fields import Fields
from ..splits import Files, Splits, original_indices
from .indexing_progress import share_out_counted
from .lists import ListLabels, Row, Rows, Table, read_labels
from .mask_pairs import with_masks
from .shard_index import IMAGE, MASK, ShardIndex, TextPlace, Wanted, extension_of, index_shard
from .source import Request, Source
from .split_names import TRAINING_NAMES, VALIDATION_NAMES, split_in

_MOST_SHARDS = 1_000_000
_TAR_SUFFIXES = {".tar", ".tgz"}  # a compressed shard is found too, so that it gets a message


class Shards(Source):
    fields = ("class", "tags", "numbers", "mask", "text")
    has_split_paths = True
    has_columns = True

    def open(self, request: Request) -> Splits:
        if request.data.train is None and request.data.root is None:
            raise InputError("data.source shards needs data.train, such as 'train-{000..127}.tar'")
        world = request.world
        wanted = _wanted(request)
        index = partial(index_shard, wanted=wanted)
        # Each of these lists has an entry for training, and perhaps one for validation.
        paths = world.on_first_rank(partial(_find_shards, request))
        indices = [share_out_counted(world, index, shards, "indexing", "shards") for shards in paths]
        images = [_members(*split, IMAGE) for split in zip(paths, indices, strict=True)]
        origins = [f"{len(shards):,} shard{'s' if len(shards) > 1 else ''} from {shards[0]}" for shards in paths]
        notes = _passed_over_notes(indices)
        if wanted.needs_text:
            texts = [_texts(*split) for split in zip(images, indices, strict=True)]
            images = [replace(files, columns={"text": text}) for files, text in zip(images, texts, strict=True)]
            notes.insert(0, f"text from {some_of([str(place) for place in texts[0].places])}")

        if wanted.needs_mask:
            masks = [_members(*split, MASK) for split in zip(paths, indices, strict=True)]
            splits = with_masks(request, images, masks, origins, notes)
        else:
            names: list[str] = []
            if wanted.needs_labels:
                found = world.on_first_rank(partial(_labels, request, images, indices))
                key = request.fields.main.key
                images = [replace(files, labels=own, key=key) for files, own in zip(images, found.labels, strict=True)]
                names = found.names
                notes = found.notes + notes
            splits = request.split(images[0], images[1] if len(images) > 1 else None, names, origins)
            splits = replace(splits, notes=notes)
        return replace(splits, shards=images[0].shard_of[original_indices(splits.train)])

    def check(self, splits: Splits, data: DataConfig, fields: Fields) -> None:
        if fields.main.is_one_of_names:
            # Hugging Face marks a sample without a label by -1, and its shards keep that.
            check_column_classes(splits, data, unlabelled="-1" if "0" in splits.classes else None)

    def keys_for(self, path: str) -> dict[str, Any] | None:
        place = Path(path)
        if place.is_dir():
            holds_only_shards = any(place.glob("*.tar")) and not any(place.glob("*/"))
            return {"root": path} if holds_only_shards else None
        return {"root": None, "train": path} if _TAR_SUFFIXES & set(place.suffixes) else None


@dataclass(frozen=True)
class Members(Files):
    """Files within shards."""

    shards: list[Path]
    shard_of: np.ndarray  # [samples]
    spans: np.ndarray  # [samples, offset and size]

    def path(self, index: int) -> Member:
        offset, size = self.spans[index].tolist()
        return Member(self.shards[self.shard_of[index]], self.name(index), offset, size)


@dataclass(frozen=True)
class ShardTexts:
    """The samples' captions. Each is read from its shard when it is needed, so that they take no memory."""

    images: Members
    places: list[TextPlace]
    place_of: np.ndarray  # [samples]
    spans: np.ndarray  # [samples, offset and size]

    def __getitem__(self, index: int) -> str:
        image = self.images.path(index)
        place = self.places[self.place_of[index]]
        offset, size = self.spans[index].tolist()
        name = image.name[: -len(extension_of(image.name))] + place.extension
        member = Member(image.shard, name, offset, size)
        try:
            with member.open("rb") as stream:
                content = stream.read()
            if len(content) < size:
                raise ValueError("the shard is cut short")
            text = content.decode("utf-8-sig")
            return text if place.key is None else json.loads(text)[place.key]
        except UnicodeDecodeError:
            raise DamagedSample(f"{member} is not UTF-8 text") from None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise DamagedSample(f"{member} cannot be read: {error}") from None

    def identity(self) -> bytes:
        return json.dumps(self.places).encode() + self.spans[:, 1].tobytes()


def _wanted(request: Request) -> Wanted:
    main = request.fields.main
    mask = request.find("mask")
    text = request.find("text")
    mask_columns = request.columns_of(mask) if mask else []
    return Wanted(
        image=request.data.columns.path,
        mask=mask_columns[0] if mask_columns else None,
        text=request.column_of(text) if text else None,
        needs_mask=mask is not None,
        needs_text=text is not None,
        needs_labels=main.has_names and mask is None,
    )


def _find_shards(request: Request) -> list[list[Path]]:
    """Returns the training shards, and the validation shards if there are any."""
    data = request.data
    splits = []
    for given in (data.train or ".", data.val):
        if given is None:
            continue
        patterns = given if isinstance(given, list | tuple) else [given]
        if not patterns or not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
            raise InputError("data.train and data.val should name shards here, such as 'train-{000..127}.tar'")
        splits.append([path for pattern in patterns for path in _expand(os.fspath(pattern), request.root)])
    if data.train is None and data.val is None:  # the root may hold the shards of several splits
        splits = _divide_by_name(splits[0])
    counts = Counter(path.resolve() for shards in splits for path in shards)
    repeated = [str(path) for path, count in counts.items() if count > 1]
    if repeated:
        raise InputError(f"data.train and data.val name {some_of(repeated, 3)} more than once")
    return splits


def _divide_by_name(paths: list[Path]) -> list[list[Path]]:
    split_of = {path: split_in(path.name) for path in paths}
    train = [path for path in paths if split_of[path] in TRAINING_NAMES]
    if not train:
        return [paths]
    for name in VALIDATION_NAMES:
        val = [path for path in paths if split_of[path] == name]
        if val:
            return [train, val]
    return [train]


def _expand(pattern: str, root: Path) -> Iterator[Path]:
    """Yields the shards that a brace pattern, a wildcard or a folder stands for."""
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
            visible = (file for file in path.iterdir() if not file.name.startswith("."))
            found = sorted(file for file in visible if _TAR_SUFFIXES & set(file.suffixes))
        elif path.exists():
            found = [path]
        else:
            found = sorted(root / match for match in glob.glob(name, root_dir=root))
        if not found:
            raise InputError(f"{path} {'holds no .tar files' if path.is_dir() else 'does not exist'}")
        yield from found


def _members(paths: list[Path], indices: list[ShardIndex], role: int) -> Members:
    """Returns the images or the masks of a split's shards, with labels of 0."""
    empty = [str(path) for path, index in zip(paths, indices, strict=True) if not len(index.spans)]
    if empty:
        raise InputError(f"{some_of(empty, 3)} holds no image or video. Name their field in data.columns.path.")
    files = Files.of(Path(), ((name, 0) for index in indices for name in index.member_names(role)))
    shard_of = np.repeat(np.arange(len(paths), dtype=np.int32), [len(index.spans) for index in indices])
    spans = np.concatenate([index.spans[:, role] for index in indices])
    return Members(files.root, files.names, files.ends, files.labels, paths, shard_of, spans)


def _texts(images: Members, indices: list[ShardIndex]) -> ShardTexts:
    places = list(dict.fromkeys(place for index in indices for place in index.text_places()))
    place_of = []
    for index in indices:
        renumbered = np.array([places.index(place) for place in index.text_places()], dtype=np.int32)
        place_of.append(renumbered[index.texts[:, 2]])
    spans = np.concatenate([index.texts[:, :2] for index in indices])
    return ShardTexts(images, places, np.concatenate(place_of), spans)


def _passed_over_notes(indices: list[list[ShardIndex]]) -> list[str]:
    counts: Counter[str] = Counter()
    for split in indices:
        for index in split:
            counts.update(index.passed_over())
    listing = some_of([f"{count:,} .{extension}" for extension, count in counts.most_common()], 8)
    return [f"passed over in the shards: {listing}"] if counts else []


def _labels(request: Request, images: list[Members], indices: list[list[ShardIndex]]) -> ListLabels:
    """Returns each split's labels. The samples' small members make a table, which is read as a list is."""
    columns = list(dict.fromkeys(column for split in indices for index in split for column in index.columns()))
    _refuse_split_column(images[0], indices[0], request.data.columns.split, columns)
    if not columns:
        raise InputError(
            f"{images[0].path(0)} has no label next to it, in a .cls, .json or .txt file. A sample's files must "
            "follow each other, as with tar --sort=name."
        )
    tables = [_table(*split, columns) for split in zip(images, indices, strict=True)]
    has_cls = request.fields.main.is_one_of_names and "cls" in columns
    return read_labels(tables, request, default_column="cls" if has_cls else None)


def _table(images: Members, indices: list[ShardIndex], columns: list[str]) -> Table:
    def rows() -> Iterator[Row]:
        samples = (cells for index in indices for cells in index.cells())
        for number, cells in enumerate(samples):
            values = [cells.get(column, "").replace("\0", "") for column in columns]
            yield Row(0, [str(images.path(number)), *values])

    header = [f"the field {extension_of(images.name(0))}", *columns]
    return Table(images.shards[0], ",", header, 0, Rows(rows()))


def _refuse_split_column(images: Members, indices: list[ShardIndex], named: str | None, columns: list[str]) -> None:
    column = named or "split"
    if column not in columns:
        return
    values = {cells.get(column, "") for index in indices for cells in index.cells()}
    if len(values) > 1:
        raise InputError(
            f"the samples in {images.shards[0]} and the other training shards have the {column} "
            f"{some_of(sorted(values))}. Shards are not divided by a field: pack each split into shards of its own. "
            "To ignore this field, set data.columns.split=none."
        )

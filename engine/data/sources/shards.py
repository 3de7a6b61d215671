"""The source `shards`: WebDataset tar files, read in place."""

import json
import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ....models.errors import InputError, some_of
from ...config import DataConfig
from ...printable import printable
from ..class_checks import check_column_classes
from ..decode.files import DamagedSample, Member
from ..fields import Fields
from ..splits import Files, Splits
from .indexing_progress import share_out_counted
from .lists import Table, labelled_splits, text_array
from .mask_pairs import with_masks
from .members import Members
from .shard_files import TAR_SUFFIXES, find_shards
from .shard_index import IMAGE, MASK, ShardIndex, TextPlace, Wanted, extension_of, index_shard
from .source import Request, Source


class Shards(Source):
    fields = ("class", "tags", "numbers", "mask", "pixel_numbers", "text")
    has_split_paths = True
    has_columns = True
    has_mask_files = True

    def open(self, request: Request) -> Splits:
        if request.data.train is None and request.data.root is None:
            raise InputError("data.source shards needs data.train, such as 'train-{000..127}.tar'")
        world = request.world
        wanted = _wanted(request)
        index = partial(index_shard, wanted=wanted)
        found_shards, notes = request.on_first_rank(partial(find_shards, request))
        # These lists have an entry for training, and perhaps one for validation.
        paths = []
        indices = []
        for shards in found_shards:
            all_indices = share_out_counted(world, index, shards, "indexing", "shards")
            if request.settled is None:
                _refuse_repeated_members(shards, all_indices)
            filled, filled_indices = _without_empty_shards(shards, all_indices)
            paths.append(filled)
            indices.append(filled_indices)
            if len(filled) < len(shards):
                notes.append(f"empty shards: {some_of([str(path) for path in sorted({*shards} - {*filled})], 3)}")
        images = [_members(*split, IMAGE) for split in zip(paths, indices, strict=True)]
        origins = [f"{len(shards):,} shard{'s' if len(shards) > 1 else ''} from {shards[0]}" for shards in paths]
        notes += _passed_over_notes(indices)
        if wanted.needs_text:
            texts = [_texts(*split) for split in zip(images, indices, strict=True)]
            images = [replace(files, columns={"text": text}) for files, text in zip(images, texts, strict=True)]
            notes.insert(0, f"text from {some_of([str(place) for place in texts[0].places])}")

        if wanted.needs_mask:
            masks = [_members(*split, MASK) for split in zip(paths, indices, strict=True)]
            splits = with_masks(request, images, masks, origins, notes)
        elif wanted.needs_labels:
            splits = request.on_first_rank(partial(_with_labels, request, images, indices, origins))
            splits = replace(splits, notes=splits.notes + notes)
        else:
            splits = replace(request.split(images[0], images[1] if len(images) > 1 else None, [], origins), notes=notes)
        return replace(splits, shards=images[0].shard_of)

    def check(self, splits: Splits, data: DataConfig, fields: Fields) -> None:
        if fields.main.is_one_of_names:
            # Hugging Face marks a sample without a label by -1, and its shards keep that.
            check_column_classes(splits, data, unlabelled="-1" if "0" in splits.classes else None)

    def keys_for(self, path: str) -> dict[str, Any] | None:
        place = Path(path)
        if place.is_dir():
            holds_only_shards = any(place.glob("*.tar")) and not any(place.glob("*/"))
            return {"root": path} if holds_only_shards else None
        return {"root": None, "train": path} if TAR_SUFFIXES & set(place.suffixes) else None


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
    mask = main if main.is_dense else None
    text = request.find("text")
    mask_columns = request.columns_of(mask) if mask else []
    return Wanted(
        image=request.data.columns.path,
        mask=mask_columns[0] if mask_columns else None,
        text=request.column_of(text) if text else None,
        needs_mask=mask is not None,
        needs_text=text is not None,
        needs_labels=main.has_names and mask is None,
        skips_metadata=request.settled is None or request.settled.is_strict,
    )


def _without_empty_shards(paths: list[Path], indices: list[ShardIndex]) -> tuple[list[Path], list[ShardIndex]]:
    """Returns the shards that have any files, and their indices. img2dataset leaves others where all downloads fail."""
    kept = [number for number, index in enumerate(indices) if not index.is_empty()]
    if not kept:
        raise InputError(f"there is no sample in {some_of([str(path) for path in paths], 3)}: the archives are empty")
    return [paths[number] for number in kept], [indices[number] for number in kept]


def _refuse_repeated_members(paths: list[Path], indices: list[ShardIndex]) -> None:
    for path, index in zip(paths, indices, strict=True):
        if len(index.repeated):
            raise InputError(
                f"{path} has {os.fsdecode(index.repeated.tobytes())} twice in one sample, so one of them would be "
                "lost. Give each sample a key of its own, which ends at the first dot of its files' names."
            )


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


def _with_labels(
    request: Request, images: list[Members], indices: list[list[ShardIndex]], origins: list[str]
) -> Splits:
    """Returns the splits with their labels. The samples' small members make a table, which is read as a list is."""
    columns = list(dict.fromkeys(column for split in indices for index in split for column in index.columns()))
    _refuse_split_column(images[0], indices[0], request.data.columns.split, columns)
    if not columns:
        raise InputError(
            f"{images[0].path(0)} has no label next to it, in a .cls, .json or .txt file. A sample's files must "
            "follow each other, as with tar --sort=name."
        )
    tables = [_table(*split, columns) for split in zip(images, indices, strict=True)]
    if request.fields.main.is_one_of_names and "cls" in columns:
        tables = [replace(table, label_titles=("cls",)) for table in tables]
    return labelled_splits(tables, images, request, origins)


def _table(images: Members, indices: list[ShardIndex], names: list[str]) -> Table:
    samples = [cells for index in indices for cells in index.cells()]
    places = text_array([printable(str(images.path(number))) for number in range(len(images))])
    columns = [text_array([cells.get(name, "") for cells in samples]) for name in names]
    header = [f"the field {extension_of(images.name(0))}", *names]
    return Table(images.shards[0], header, [places, *columns], 0, np.arange(len(images)) + 1, "shards")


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

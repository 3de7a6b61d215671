"""Indexes a WebDataset tar file: where each sample's members lie, and what its labels are.

As in WebDataset, a member's name is a key and an extension, parted at the first dot: a/001.mask.png has the key a/001
and the extension mask.png. Neighbouring members with one key make a sample.
"""

import json
import os
import re
import tarfile
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ....models.errors import InputError, some_of
from ...text_files import decode
from .file_search import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from .index_cache import CachedArrays, as_array, json_as_array
from .source import TEXT_COLUMNS

IMAGE = 0  # the two roles in `ShardIndex.names` and `ShardIndex.spans`
MASK = 1
_UNPACKING_TOOLS = {b"\x1f\x8b": "gunzip", b"BZh": "bunzip2", b"\xfd7zXZ": "unxz", b"\x28\xb5\x2f\xfd": "unzstd"}
_MASK_WORDS = ("mask", "seg", "label", "annot", "gt")
_TEXT_FORMATS = ("txt", "text")
_LABEL_FORMATS = ("json", *_TEXT_FORMATS, "cls", "cls2", "class", "label", "labels", "target", "tags", "index", "id")
_METADATA = re.compile(r"__[^/]*__($|/)")  # such as __meta__, which WebDataset passes over
_LARGEST_LABEL = 2**20  # bytes of a member
_WORTH_CACHING = 2**24  # bytes of a shard

SampleMembers = dict[str, tarfile.TarInfo]  # by extension, in lower case


@dataclass(frozen=True)
class Wanted:
    """What to look for in each sample. The names are those that data.columns gives, if any."""

    image: str | None
    mask: str | None
    text: str | None
    needs_mask: bool
    needs_text: bool
    needs_labels: bool  # a class, tags or numbers
    skips_metadata: bool


class TextPlace(NamedTuple):
    """Where a sample has its caption: in a whole member, or under a key of a JSON member."""

    extension: str
    key: str | None

    def __str__(self) -> str:
        return f".{self.extension}" if self.key is None else f"{self.key} in .{self.extension}"


@dataclass(frozen=True)
class ShardIndex:
    """The index of one shard. It holds only arrays, so that it is small to send and to cache."""

    names: np.ndarray  # bytes: the names of each sample's image and mask, each ended by a zero
    spans: np.ndarray  # [samples, image and mask, offset and size]
    texts: np.ndarray  # [samples or 0, offset and size and index into `text_places`]
    labels: np.ndarray  # bytes: a line of JSON per sample, with its cells by column
    repeated: np.ndarray  # bytes: the name of a member that occurs twice in a sample, if there is one
    summary: np.ndarray  # bytes: JSON, which the last three methods read

    def is_empty(self) -> bool:
        """Returns whether the archive has no files at all."""
        return not len(self.spans) and not self.passed_over()

    def member_names(self, role: int) -> list[str]:
        return self.names.tobytes().decode(errors="surrogateescape").split("\0")[role:-1:2]

    def cells(self) -> Iterator[dict[str, str]]:
        """Yields each sample's possible labels, as text."""
        return map(json.loads, self.labels.tobytes().splitlines())

    def columns(self) -> list[str]:
        """Returns the names that occur in `cells`."""
        return json.loads(self.summary.tobytes())["columns"]

    def text_places(self) -> list[TextPlace]:
        return [TextPlace(*place) for place in json.loads(self.summary.tobytes())["text_places"]]

    def passed_over(self) -> dict[str, int]:
        """Returns the number of unused members with each extension."""
        return json.loads(self.summary.tobytes())["passed_over"]


def index_shard(path: Path, wanted: Wanted) -> ShardIndex:
    """Returns a shard's index, from the cache if the shard has not changed."""
    try:
        status = path.stat()
        cache = CachedArrays(
            str(path.resolve()), status.st_size, status.st_mtime_ns, repr(wanted), *ShardIndex.__annotations__
        )
        stored = cache.load()
        if stored is not None:
            return ShardIndex(**stored)
        with path.open("rb") as file:
            index = _index(file, path, wanted)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    if status.st_size >= _WORTH_CACHING:
        cache.save({field.name: getattr(index, field.name) for field in fields(index)})
    return index


def extension_of(name: str) -> str:
    return os.path.basename(name).partition(".")[2]


def _key_of(member: tarfile.TarInfo) -> str:
    folder, name = os.path.split(member.name)
    return os.path.join(folder, name.partition(".")[0])


def _format_of(extension: str) -> str:
    return extension.rpartition(".")[2]


def _index(file: IO[bytes], path: Path, wanted: Wanted) -> ShardIndex:
    names = bytearray()
    spans = array("q")
    texts = array("q")
    labels = bytearray()
    columns: dict[str, str] = {}
    text_places: dict[TextPlace, int] = {}
    passed_over: Counter[str] = Counter()
    repeated = ""
    for key, group in groupby(_members(file, path, wanted.skips_metadata), key=_key_of):
        members: SampleMembers = {}
        for member in group:
            extension = extension_of(member.name).lower()
            if extension in members:
                repeated = member.name
            members[extension] = member
        sample = f"the sample {key} in {path}"
        used = _find_image_and_mask(members, wanted, sample)
        if used is None:
            passed_over.update(members.keys())
            continue
        for member in (members[used[0]], members[used[-1]]):  # without a mask, the image stands in
            names += member.name.encode(errors="surrogateescape") + b"\0"
            spans.extend((member.offset_data, member.size))

        place = None
        if wanted.needs_text:
            place = _find_text(file, path, members, wanted.text, sample)
            member = members[place.extension]
            texts.extend((member.offset_data, member.size, text_places.setdefault(place, len(text_places))))

        cells: dict[str, str] = {}
        for extension, member in members.items():
            if extension in used or place == (extension, None):
                continue
            own_cells = _read_cells(file, path, member, extension) if wanted.needs_labels else {}
            if not own_cells and (place is None or place.extension != extension):
                passed_over[extension] += 1
            cells |= own_cells
        if place is not None:  # neither the caption nor a copy of it is a label
            for column in [wanted.text] if wanted.text else TEXT_COLUMNS:
                cells.pop(column, None)
        labels += json.dumps(cells).encode() + b"\n"
        columns |= cells
    summary = {"columns": list(columns), "text_places": list(text_places), "passed_over": passed_over}
    return ShardIndex(
        names=as_array(names),
        spans=np.array(spans).reshape(-1, 2, 2),
        texts=np.array(texts).reshape(-1, 3),
        labels=as_array(labels),
        repeated=as_array(os.fsencode(repeated)),
        summary=json_as_array(summary),
    )


def _members(file: IO[bytes], path: Path, skips_metadata: bool) -> Iterator[tarfile.TarInfo]:
    """Yields the files of a tar archive, or raises InputError if it cannot be read in place or is not whole."""
    start = file.read(8)
    size = file.seek(0, os.SEEK_END)
    for magic, tool in _UNPACKING_TOOLS.items():
        if start.startswith(magic):
            raise InputError(
                f"{path} is compressed, and shards are read in place. Unpack it to a plain .tar with {tool}."
            )
    file.seek(0)
    try:
        archive = tarfile.open(fileobj=file, mode="r:")  # noqa: SIM115
    except tarfile.TarError:
        problem = "not a tar file" if size else "empty"
        raise InputError(f"{path} is {problem}. Copy it again, or leave it out.") from None
    position = "at its start"
    try:
        for member in iter(archive.next, None):
            archive.members.clear()  # type: ignore[attr-defined]  # or tarfile would keep every header
            if member.offset_data + member.size > size:
                raise _cut_short(path, f"within {member.name}")
            position = f"after {member.name}"
            name = os.path.basename(member.name)
            if name.startswith(".") or (skips_metadata and _METADATA.match(member.name)):
                continue
            if member.islnk() or member.issym():
                raise InputError(f"{member.name} in {path} is a link. Pack it again with tar -h --hard-dereference.")
            if member.isfile() and "." in name:
                yield member
    except tarfile.TarError:
        raise _cut_short(path, position) from None
    # tarfile takes a missing or broken header for the end. A whole file has only zeros from there on.
    file.seek(archive.offset)
    end = file.read(2**16)
    if not any(end[: 2 * tarfile.BLOCKSIZE]) and b"ustar" in end:
        raise InputError(f"{path} has another archive after its end, as `cat` leaves it. Join them with tar -A.")
    # Writers pad to whole records: of 10 KiB, or of a power of two.
    largest_power_of_two = size & -size  # that divides the size
    longest_padding = 2 * tarfile.BLOCKSIZE + max(tarfile.RECORDSIZE, min(largest_power_of_two, 2**20))
    if len(end) < tarfile.BLOCKSIZE or any(end) or size - archive.offset > longest_padding:
        raise _cut_short(path, position)


def _cut_short(path: Path, position: str) -> InputError:
    return InputError(f"{path} is cut short or damaged, {position}. Copy it again, or leave it out.")


def _find_image_and_mask(members: SampleMembers, wanted: Wanted, sample: str) -> list[str] | None:
    """Returns the image's extension, and the mask's if one is needed. Files such as a README give None."""
    media = [extension for extension in members if f".{extension}".endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)]
    if not media and wanted.image not in members:
        if "cls" in members:
            raise InputError(f"{sample} has a class and no image next to it. Pack it again with tar --sort=name.")
        return None
    if wanted.mask:
        masks = [wanted.mask]
    else:
        masks = [extension for extension in media if any(word in extension for word in _MASK_WORDS)]
    images = [wanted.image] if wanted.image else [extension for extension in media if extension not in masks]
    if wanted.needs_mask and not masks and sorted(images) in (["jpg", "png"], ["jpeg", "png"]):
        images.remove("png")  # a JPEG cannot hold classes, so the PNG is the mask
        masks = ["png"]
    images = [extension for extension in images if not extension.endswith("npy")] or images
    if wanted.needs_mask and not masks and wanted.image:
        masks = [extension for extension in media if extension != wanted.image]

    def only(found: list[str], role: str, config_key: str) -> str:
        if len(found) != 1 or found[0] not in members:
            raise InputError(
                f"{sample} has the fields {some_of(list(members), 8)}, and it is unclear which is its {role}. Name "
                f"one in data.columns.{config_key}. A sample's files must follow each other, as with tar --sort=name, "
                "and its key ends at the first dot of their names."
            )
        return found[0]

    image = only(images, "input", "path")
    return [image, only(masks, "mask", "label")] if wanted.needs_mask else [image]


def _find_text(file: IO[bytes], path: Path, members: SampleMembers, named: str | None, sample: str) -> TextPlace:
    """Returns where a sample's caption is: in a member of its own, or else under a key of a JSON member."""
    documents = [extension for extension in members if _format_of(extension) == "json"]
    if named:
        extensions = [extension for extension in members if extension == named.lower() and extension not in documents]
    else:
        extensions = [extension for extension in members if _format_of(extension) in _TEXT_FORMATS]
    found = [TextPlace(extension, None) for extension in extensions]
    keys = [named] if named else TEXT_COLUMNS
    if not found:
        for extension in documents:
            content = _read_json(file, path, members[extension])
            if isinstance(content, dict):
                found += [TextPlace(extension, key) for key in keys if isinstance(content.get(key), str)]
    if len(found) > 1:
        choices = some_of([str(place) for place in found])
        raise InputError(f"{sample} has several texts ({choices}). Name one in data.columns.label.")
    if not found:
        expected = f"a .{named} file or a key {named}" if named else "a .txt file, or a key caption or text"
        raise InputError(
            f"{sample} has the fields {some_of(list(members), 8)}, and no text: expected {expected} of its .json "
            "that holds one string. See data.columns.label. A sample's files must follow each other, as with tar "
            "--sort=name."
        )
    return found[0]


def _read_cells(file: IO[bytes], path: Path, member: tarfile.TarInfo, extension: str) -> dict[str, str]:
    """Returns what a member holds that could be a label, written as in the cells of a list."""
    if _format_of(extension) not in _LABEL_FORMATS or member.size > _LARGEST_LABEL:
        return {}
    if _format_of(extension) != "json":
        return {extension: _read_text(file, member)}
    content = _read_json(file, path, member)
    entries = content if isinstance(content, dict) else {extension: content}
    cells = {}
    for key, value in entries.items():
        if value is None:
            cells[key] = ""
        elif not isinstance(value, dict | list):
            cells[key] = str(value)
        elif isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
            cells[key] = json.dumps([str(item) for item in value], ensure_ascii=False)
    return cells


def _read_text(file: IO[bytes], member: tarfile.TarInfo) -> str:
    return decode(os.pread(file.fileno(), member.size, member.offset_data)).strip()


def _read_json(file: IO[bytes], path: Path, member: tarfile.TarInfo) -> Any:
    try:
        return json.loads(_read_text(file, member))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{member.name} in {path} is not JSON: {error}") from None

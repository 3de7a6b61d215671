"""Where each sample lies in a WebDataset tar file, and what its small fields say."""

import json
import os
import tarfile
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np

from ....models.errors import InputError, some_of
from ...text_files import decode
from .index_cache import CachedArrays, as_array
from .file_search import IMAGE_SUFFIXES, VIDEO_SUFFIXES

_COMPRESSED = {b"\x1f\x8b": "gunzip", b"BZh": "bunzip2", b"\xfd7zXZ": "unxz", b"\x28\xb5\x2f\xfd": "unzstd"}
_MASK_WORDS = ("mask", "seg", "label", "annot", "gt")
_LARGEST_TEXT = 2**20
_WORTH_CACHING = 2**24  # bytes of a shard


@dataclass(frozen=True)
class Wanted:
    """Fields are named as WebDataset names them: by what follows the first dot of a file's name."""

    input: str | None
    mask: str | None
    needs_mask: bool
    needs_text: bool


@dataclass(frozen=True)
class ShardIndex:
    """Arrays alone, so that it is small to send and to keep."""

    names: np.ndarray  # bytes: each sample's input and mask, ended by zeros
    spans: np.ndarray  # [samples, input and mask, offset and size]
    texts: np.ndarray  # bytes: a line of JSON for each sample, with the text of its fields and of its JSON's keys
    text_fields: np.ndarray  # bytes: JSON, with the names that occur in `texts`
    passed_over: np.ndarray  # bytes: JSON, with a count for each field

    def member_names(self, which: int) -> list[str]:
        return self.names.tobytes().decode(errors="surrogateescape").split("\0")[which:-1:2]

    def cells(self) -> Iterator[dict[str, str]]:
        return map(json.loads, self.texts.tobytes().splitlines())


def index_shard(path: Path, wanted: Wanted) -> ShardIndex:
    try:
        status = path.stat()
        cache = CachedArrays(
            str(path.resolve()), status.st_size, status.st_mtime_ns, repr(wanted), *ShardIndex.__annotations__
        )
        if (stored := cache.load()) is not None:
            return ShardIndex(**stored)
        with path.open("rb") as file:
            index = _index(file, path, wanted)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    if status.st_size >= _WORTH_CACHING:
        cache.save({field.name: getattr(index, field.name) for field in fields(index)})
    return index


def _index(file: IO[bytes], path: Path, wanted: Wanted) -> ShardIndex:
    names, texts, spans, passed_over = bytearray(), bytearray(), array("q"), Counter[str]()
    text_fields: dict[str, str] = {}
    for key, group in groupby(_members(file, path), key=lambda member: _key_and_field(member.name)[0]):
        members = {_key_and_field(member.name)[1]: member for member in group}
        chosen = _media(members, wanted, f"the sample {key} in {path}")
        if chosen is None:
            passed_over.update(members.keys())
            continue
        for member in (members[chosen[0]], members[chosen[-1]]):
            names += member.name.encode(errors="surrogateescape") + b"\0"
            spans.extend((member.offset_data, member.size))
        cells: dict[str, str] = {}
        for field, member in members.items():
            if field in chosen:
                continue
            if wanted.needs_text and member.size <= _LARGEST_TEXT and (read := _cells(file, member, field, path)):
                cells |= read
            else:
                passed_over[field] += 1
        texts += json.dumps(cells).encode() + b"\n"
        text_fields |= cells
    summaries = (as_array(json.dumps(summary).encode()) for summary in (list(text_fields), passed_over))
    return ShardIndex(as_array(bytes(names)), np.array(spans).reshape(-1, 2, 2), as_array(bytes(texts)), *summaries)


def _members(file: IO[bytes], path: Path) -> Iterator[tarfile.TarInfo]:
    start, size = file.read(8), file.seek(0, os.SEEK_END)
    if tool := next((tool for mark, tool in _COMPRESSED.items() if start.startswith(mark)), None):
        raise InputError(f"{path} is compressed, and shards are read in place. Unpack it to a plain .tar with {tool}.")
    cut = f"{path} is cut short or damaged, {{}}. Copy it again, or leave it out."
    file.seek(0)
    try:
        archive = tarfile.open(fileobj=file, mode="r:")  # noqa: SIM115
    except tarfile.TarError:
        raise InputError(
            f"{path} is {'not a tar file' if size else 'empty'}. Copy it again, or leave it out."
        ) from None
    last = "at its start"
    try:
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            if member.offset_data + member.size > size:
                raise InputError(cut.format(f"within {member.name}"))
            last, name = f"after {member.name}", os.path.basename(member.name)
            if (member.islnk() or member.issym()) and not name.startswith("."):
                raise InputError(f"{member.name} in {path} is a link. Pack it again with tar -h --hard-dereference.")
            if member.isfile() and "." in name and not name.startswith("."):
                yield member
    except tarfile.TarError:
        raise InputError(cut.format(last)) from None
    # tarfile takes a missing or broken header for the end. A whole file has only zeros from there on.
    file.seek(archive.offset)
    end = file.read(2**16)
    if not any(end[: 2 * tarfile.BLOCKSIZE]) and b"ustar" in end:
        raise InputError(f"{path} has another archive after its end, as `cat` leaves it. Join them with tar -A.")
    # Writers pad to whole records: of 10 KiB, or of a power of two.
    longest_padding = 2 * tarfile.BLOCKSIZE + max(tarfile.RECORDSIZE, min(size & -size, 2**20))
    if len(end) < tarfile.BLOCKSIZE or any(end) or size - archive.offset > longest_padding:
        raise InputError(cut.format(last))


def _key_and_field(name: str) -> tuple[str, str]:
    folder, own = os.path.split(name)
    stem, _, field = own.partition(".")
    return os.path.join(folder, stem), field.lower()


def _media(members: dict[str, tarfile.TarInfo], wanted: Wanted, sample: str) -> list[str] | None:
    """The input's field, and the mask's if one is needed. None for files that are no sample, such as a README."""
    media = [field for field in members if f".{field}".endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)]
    if not media and wanted.input not in members:
        if "cls" in members:
            raise InputError(f"{sample} has a class and no image next to it. Pack it again with tar --sort=name.")
        return None
    masks = [wanted.mask] if wanted.mask else [f for f in media if any(word in f for word in _MASK_WORDS)]
    inputs = [wanted.input] if wanted.input else [field for field in media if field not in masks]
    if len(inputs) > 1 and wanted.needs_mask and not masks and sorted(inputs) in (["jpg", "png"], ["jpeg", "png"]):
        inputs, masks = sorted(inputs)[:1], ["png"]  # a JPEG cannot hold classes
    inputs = [field for field in inputs if not field.endswith("npy")] or inputs
    if wanted.needs_mask and not masks and wanted.input:
        masks = [field for field in media if field != wanted.input]
    for found, what, key in ((inputs, "input", "path"), (masks, "mask", "label"))[: 1 + wanted.needs_mask]:
        if len(found) != 1 or found[0] not in members:
            raise InputError(
                f"{sample} has the fields {some_of(list(members), 8)}, and it is unclear which is its {what}. Name "
                f"one in data.columns.{key}. A sample's files must follow each other, as with tar --sort=name, "
                "and its key ends at the first dot of their names."
            )
    return [inputs[0], masks[0]] if wanted.needs_mask else inputs


def _cells(file: IO[bytes], member: tarfile.TarInfo, field: str, path: Path) -> dict[str, str]:
    kind = field.rpartition(".")[2]
    if kind not in ("json", "txt", "text", "cls", "cls2", "class", "label", "labels", "target", "tags", "index", "id"):
        return {}
    text = decode(os.pread(file.fileno(), member.size, member.offset_data)).strip()
    if kind != "json":
        return {field: text}
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{member.name} in {path} is not JSON: {error}") from None
    entries = content.items() if isinstance(content, dict) else [(field, content)]
    return {name: cell for key, value in entries for name, cell in _spelt(key, value)}


def _spelt(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """As a list's cell would have it."""
    if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        yield key, json.dumps([str(item) for item in value], ensure_ascii=False)
    elif not isinstance(value, dict | list):
        yield key, "" if value is None else str(value)

"""The source `masks`: images and their masks, in the usual folders or wherever two patterns say."""

import unicodedata
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from ....models.errors import InputError, some_of
from ..decode.volumes import VOLUME_SUFFIXES
from ..splits import Files, Splits, digest
from ..unsettled import Choice, Unsettled
from .file_search import IMAGE_SUFFIXES, MASK_SUFFIXES, Walk, files_under, split_suffix, subfolders, suffixes_for
from .indexing_progress import counted
from .mask_layouts import possible_layouts
from .mask_pairs import with_masks
from .mask_patterns import Pairs, pairs_by_patterns
from .source import Request, Source
from .split_names import TEST_NAMES, TRAINING_NAMES, folder_named, split_in

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "imagestr")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations", "labelstr")
_MASK_ENDINGS = ("", "_mask", "-mask", "_seg", "_segmentation", "_label", "_gt")


class _OtherLayout(InputError):
    """Raised for files that do not lie in the usual folders."""


class MaskFolders(Source):
    has_split_paths = True
    has_mask_files = True
    fields = ("mask", "pixel_numbers")
    patterns = ("images", "masks", "ids")

    def open(self, request: Request) -> Splits:
        request.require_paths()
        if request.data.root is None and request.data.train is None and request.data.masks is None:
            raise InputError("data.source masks needs data.root, the folder that holds the images and their masks")
        images, masks, origins, notes, reading = request.on_first_rank(partial(_index, request))
        if request.fields:
            return replace(with_masks(request, images, masks, origins, notes), reading=reading)
        splits = request.split(images[0], images[1] if len(images) > 1 else None, [], origins)
        # Runs on these images alone have recorded a fingerprint without labels.
        return replace(splits, fingerprint=digest(files.names for files in images), notes=notes, reading=reading)


def _index(request: Request) -> tuple[list[Files], list[Files], list[str], list[str], Choice]:
    """Returns each split's images, masks and origin; notes for the user; and any patterns that the files settled."""
    data = request.data
    notes: list[str] = []
    reading: Choice = {}
    if data.images and data.masks:
        splits = pairs_by_patterns(request, data.images, data.masks, notes)
    else:
        try:
            if data.images or data.masks or data.ids:
                raise _OtherLayout("no files pair up under the one pattern that is set")
            splits = [_match_by_name(*folders, notes) for folders in _usual_folders(request)]
        except _OtherLayout as problem:
            reading = _only_layout(request, str(problem))
            notes = []
            request = replace(request, data=data.model_copy(update=reading))
            splits = pairs_by_patterns(request, reading["images"], reading["masks"], notes)

    images = []
    masks = []
    for pairs in splits:
        missing = [image for image, mask in pairs.names if mask is None]
        if missing:
            others = f" Nor have {len(missing) - 1} more." if len(missing) > 1 else ""
            no_mask = f"{pairs.image_folder / missing[0]} has no mask.{others}"
            if len(missing) == len(pairs.names):
                raise InputError(f"{no_mask} See data.images and data.masks.")
            if not data.skip_damaged:
                raise Unsettled(f"{no_mask} Such images can be passed over.", [{"skip_damaged": True}])
            notes.append(f"skipped: {no_mask}")
        images.append(Files.of(pairs.image_folder, ((image, 0) for image, mask in pairs.names if mask)))
        masks.append(Files.of(pairs.mask_folder, ((mask, 0) for _, mask in pairs.names if mask)))
    return images, masks, [pairs.origin for pairs in splits], notes, reading


def _only_layout(request: Request, problem: str) -> Choice:
    """Returns the patterns if the files allow one pair of them, beside any that the config sets."""
    data = request.data
    subfolders(request.root)  # raises if the folder is missing
    layouts = possible_layouts(request.root, data.max_pixels)
    if request.fields.main.has_units:  # a mask of numbers has as many values as an image, so either could be the mask
        layouts += [layout | {"images": layout["masks"], "masks": layout["images"]} for layout in layouts]
    given = data.model_dump(include={"images", "masks", "ids"}, exclude_none=True)
    layouts = list({str(layout | given): layout | given for layout in layouts}.values())
    if request.fields.main.has_units:
        layouts = [layout for layout in layouts if layout["images"] != layout["masks"]]
    if not layouts:
        raise InputError(f"{problem}, and no names in {request.root} pair up. See data.images and data.masks.")
    if len(layouts) > 1:
        raise Unsettled(f"the files in {request.root} can be paired as images and masks in several ways.", layouts)
    return layouts[0]


def _usual_folders(request: Request) -> list[tuple[Path, Path]]:
    """Returns the folders of images and of masks, for one split or for both."""
    data = request.data
    train = _folders_of_split(request, data.train, TRAINING_NAMES)
    val = _folders_of_split(request, data.val, request.val_names)
    if train is None and (data.val or val is None):
        train = _folders_in(request.root, request)
    if train is None and val is None:
        raise _OtherLayout(f"{request.root} holds no folder called images beside one called masks")
    return [folders for folders in (train, val) if folders is not None]


def _folders_of_split(request: Request, given: str | None, names: tuple[str, ...]) -> tuple[Path, Path] | None:
    """Returns train/images and train/masks, or else images/train and masks/train, for a split with these names."""
    parent = request.root / given if given else folder_named(request.root, names)
    if parent is not None:
        folders = _folders_in(parent, request)
        may_lack_masks = not given and split_in(parent.name) in TEST_NAMES
        if folders is None and not may_lack_masks:
            raise _OtherLayout(f"{parent} should hold a folder of images and a folder of masks")
        return folders
    outer = _folders_in(request.root, request)
    inner = outer and (folder_named(outer[0], names), folder_named(outer[1], names))
    return (inner[0], inner[1]) if inner and inner[0] and inner[1] else None


def _folders_in(parent: Path, request: Request) -> tuple[Path, Path] | None:
    images = folder_named(parent, _IMAGE_FOLDERS)
    masks = [folder for name in _MASK_FOLDERS if (folder := folder_named(parent, [name]))]
    if len(masks) > 1 and request.settled is None:  # a run goes on with the earliest
        masks = [folder for folder in masks if any(files_under(folder, MASK_SUFFIXES))]
        if len(masks) > 1:
            raise _OtherLayout(f"both {masks[0]} and {masks[1]} could hold the masks")
    return (images, masks[0]) if images and masks else None


def _match_by_name(image_folder: Path, mask_folder: Path, notes: list[str]) -> Pairs:
    images = _files_by_stem(image_folder, suffixes_for(image_folder, IMAGE_SUFFIXES + VOLUME_SUFFIXES), notes)
    masks = _files_by_stem(mask_folder, MASK_SUFFIXES, notes)
    names = []
    for stem, image in images.items():
        # A name that another image has belongs to that image's mask.
        candidates = [stem + ending for ending in _MASK_ENDINGS if not ending or stem + ending not in images]
        found = next((candidate for candidate in candidates if candidate in masks), None)
        names.append((image, masks.pop(found) if found else None))
    if not any(mask for _, mask in names):
        raise _OtherLayout(f"no image in {image_folder} has a mask of the same name in {mask_folder}")
    if masks:
        unmatched = [PurePosixPath(mask).name for mask in masks.values()]
        notes.append(f"masks without an image in {mask_folder}: {some_of(unmatched, 3)}")
    return Pairs(image_folder, mask_folder, names, str(image_folder))


def _files_by_stem(folder: Path, suffixes: tuple[str, ...], notes: list[str]) -> dict[str, str]:
    """Returns the paths below a folder, keyed by the path without its suffix."""
    files: dict[str, str] = {}
    walk = Walk()
    for name in counted(files_under(folder, suffixes, walk), f"indexing {folder.name}"):
        stem = unicodedata.normalize("NFC", split_suffix(name)[0])
        if stem in files:
            raise InputError(
                f"{folder / files[stem]} and {folder / name} differ only in their ending, so neither can be matched"
            )
        files[stem] = name
    notes += walk.notes(folder)
    return files

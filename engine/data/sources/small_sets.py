"""torchvision's small data sets."""

import gzip
import pickle
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from torchvision import datasets

from ....models.errors import InputError
from ....models.parallel import World
from ....models.preprocessing import Preprocessing
from ...config import DataConfig
from ..builtin import DIGIT_NAMES, Pixels, cache_folder
from ..splits import Splits

_TORCHVISION: dict[str, tuple[Any, Preprocessing]] = {
    "mnist": (datasets.MNIST, Preprocessing((0.1307,), (0.3081,), 1.0)),
    "fashion_mnist": (datasets.FashionMNIST, Preprocessing((0.286,), (0.353,), 1.0)),
    "cifar10": (datasets.CIFAR10, Preprocessing((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616), 1.0)),
    "cifar100": (datasets.CIFAR100, Preprocessing((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762), 1.0)),
}


def open_torchvision(data: DataConfig, world: World) -> Splits:
    """Reads torchvision's folder layout or a plain folder of the files. Rank 0 downloads, and hands the data out."""
    dataset, preprocessing = _TORCHVISION[data.source]
    root = Path(data.root).expanduser() if data.root else cache_folder()
    read = _read_cifar if data.source.startswith("cifar") else _read_idx
    debian = [Path("/usr/share/datasets/fashion-mnist")] if data.source == "fashion_mnist" and not data.root else []

    def find() -> tuple[Pixels, Pixels, list[str]] | None:
        try:
            return next((found for folder in (root, *debian) if (found := read(dataset, folder))), None)
        except (EOFError, ValueError, KeyError, pickle.UnpicklingError, gzip.BadGzipFile, tarfile.TarError) as error:
            raise InputError(f"the {data.source} files in {root} are damaged: {error}") from None

    def find_or_download() -> tuple[Pixels, Pixels, list[str]]:
        found, cause = find(), "data.download is off"
        if found is None and data.download:
            try:
                dataset(root, download=True)
            except (OSError, RuntimeError) as error:
                cause = f"the download failed ({str(error).strip().splitlines()[-1]})"
            found = find()
        if found is None:
            raise InputError(f"{root} holds no {data.source} files, and {cause}. Set data.root to a folder with them.")
        return found

    return Splits(*world.on_first_rank(find_or_download), preprocessing)


def _read_idx(dataset: Any, root: Path) -> tuple[Pixels, Pixels, list[str]] | None:
    arrays = []
    for split in ("train", "t10k"):
        for kind, dimensions in (("images", 3), ("labels", 1)):
            folders = (root / dataset.__name__ / "raw", root / "raw", root)
            files = [
                path for folder in folders for path in sorted(folder.glob(f"{split}-{kind}?idx{dimensions}-ubyte*"))
            ]
            if not files:
                return None
            content = files[0].read_bytes()
            content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
            shape = np.frombuffer(content, ">u4", dimensions, offset=4)
            arrays.append(np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape))
    names = DIGIT_NAMES if dataset is datasets.MNIST else list(dataset.classes)
    return Pixels(*arrays[:2]), Pixels(*arrays[2:]), names


def _read_cifar(dataset: Any, root: Path) -> tuple[Pixels, Pixels, list[str]] | None:
    for folder in (root / dataset.base_folder, root):
        if (folder / dataset.meta["filename"]).is_file():
            return _cifar_splits(dataset, lambda name, folder=folder: (folder / name).open("rb"))  # type: ignore[misc]
    if (root / dataset.filename).is_file():
        with tarfile.open(root / dataset.filename) as archive:
            return _cifar_splits(dataset, lambda name: archive.extractfile(f"{dataset.base_folder}/{name}"))
    return None


def _cifar_splits(dataset: Any, open_member: Callable[[str], IO[bytes] | Any]) -> tuple[Pixels, Pixels, list[str]]:
    def read(name: str) -> dict[str, Any]:
        with open_member(name) as file:
            return _ArraysOnly(file, encoding="latin1").load()

    def split(listing: list[list[str]]) -> Pixels:
        batches = [read(name) for name, _ in listing]
        images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return Pixels(images, np.concatenate([batch.get("labels") or batch["fine_labels"] for batch in batches]))

    return split(dataset.train_list), split(dataset.test_list), read(dataset.meta["filename"])[dataset.meta["key"]]


class _ArraysOnly(pickle.Unpickler):
    """CIFAR's files are pickles."""

    def find_class(self, module: str, name: str) -> Any:
        from_numpy = module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if not from_numpy and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"a file refers to {module}.{name}")
        return super().find_class(module, name)

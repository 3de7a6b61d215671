"""The sources `mnist`, `fashion_mnist`, `cifar10` and `cifar100`: torchvision's small data sets, held in memory."""

import gzip
import pickle
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torchvision import datasets

from ....models.errors import InputError
from ....models.preprocessing import Preprocessing
from ...config import Config, DataConfig
from ..splits import ImageArray, Splits
from .digits import DIGIT_NAMES
from .index_cache import cache_folder
from .source import Request, Source

_DAMAGE = (EOFError, ValueError, KeyError, pickle.UnpicklingError, gzip.BadGzipFile, tarfile.TarError)


class Contents(NamedTuple):
    train: ImageArray
    test: ImageArray
    classes: list[str]


class SmallSet(Source):
    """Reads torchvision's folder layout, or a plain folder of the files."""

    may_have_deep_pixels = False
    dataset: Any  # torchvision's class, which knows the files' names and downloads them
    preprocessing: Preprocessing
    system_folders: tuple[Path, ...] = ()  # where a system package installs the files

    def open(self, request: Request) -> Splits:
        contents = self.load(request)
        return Splits(contents.train, contents.test, contents.classes, self.preprocessing)

    def load(self, request: Request) -> Contents:
        """Returns the whole data set. Rank 0 reads or downloads it, and sends it to the other ranks."""
        return request.world.on_first_rank(partial(self._find_or_download, request.data))

    def read(self, folder: Path) -> Contents | None:
        """Returns the data set in this folder, or None if its files are not there."""
        raise NotImplementedError

    def _find_or_download(self, data: DataConfig) -> Contents:
        root = Path(data.root).expanduser() if data.root else cache_folder()
        folders = [root] if data.root else [root, *self.system_folders]
        contents = self._find(folders)
        cause = "data.download is off"
        if contents is None and data.download:
            try:
                self.dataset(root, download=True)
            except (OSError, RuntimeError) as error:
                cause = f"the download failed ({str(error).strip().splitlines()[-1]})"
            contents = self._find(folders)
        if contents is None:
            raise InputError(f"{root} holds no {self.name} files, and {cause}. Set data.root to a folder with them.")
        return contents

    def _find(self, folders: list[Path]) -> Contents | None:
        for folder in folders:
            try:
                contents = self.read(folder)
            except _DAMAGE as error:
                raise InputError(f"the {self.name} files in {folders[0]} are damaged: {error}") from None
            if contents is not None:
                return contents
        return None


class Mnist(SmallSet):
    class_count = 10
    dataset = datasets.MNIST
    preprocessing = Preprocessing((0.1307,), (0.3081,), 1.0)
    classes = DIGIT_NAMES

    def read(self, folder: Path) -> Contents | None:
        places = (folder / self.dataset.__name__ / "raw", folder / "raw", folder)
        arrays = []
        for split in ("train", "t10k"):
            for kind, dimensions in (("images", 3), ("labels", 1)):
                pattern = f"{split}-{kind}?idx{dimensions}-ubyte*"
                files = [path for place in places for path in sorted(place.glob(pattern))]
                if not files:
                    return None
                arrays.append(_read_idx(files[0], dimensions))
        return Contents(ImageArray(*arrays[:2]), ImageArray(*arrays[2:]), list(self.classes))


class FashionMnist(Mnist):
    dataset = datasets.FashionMNIST
    preprocessing = Preprocessing((0.286,), (0.353,), 1.0)
    classes = datasets.FashionMNIST.classes
    system_folders = (Path("/usr/share/datasets/fashion-mnist"),)

    def ignores_paths(self, config: Config) -> bool:
        """Returns True if a shipped config chose this source, and data.root holds other files."""
        if "data.source" not in config.provenance.shipped or config.data.root is None:
            return False
        root = Path(config.data.root).expanduser()
        has_its_files = any(root.glob("*-ubyte*")) or any(root.glob("FashionMNIST/raw/*-ubyte*"))
        return any(root.glob("*")) and not has_its_files


class Cifar10(SmallSet):
    class_count = 10
    dataset = datasets.CIFAR10
    preprocessing = Preprocessing((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616), 1.0)

    def read(self, folder: Path) -> Contents | None:
        dataset = self.dataset
        for place in (folder / dataset.base_folder, folder):
            if (place / dataset.meta["filename"]).is_file():
                return self._read_batches(partial(_open_in, place))
        if (folder / dataset.filename).is_file():
            with tarfile.open(folder / dataset.filename) as archive:
                return self._read_batches(lambda name: archive.extractfile(f"{dataset.base_folder}/{name}"))
        return None

    def _read_batches(self, open_file: Callable[[str], Any]) -> Contents:
        def unpickle(name: str) -> dict[str, Any]:
            with open_file(name) as file:
                return _ArraysOnly(file, encoding="latin1").load()

        def split(names_and_checksums: list[list[str]]) -> ImageArray:
            batches = [unpickle(name) for name, _ in names_and_checksums]
            images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
            labels = np.concatenate([batch.get("labels") or batch["fine_labels"] for batch in batches])
            return ImageArray(images.transpose(0, 2, 3, 1), labels)

        train = split(self.dataset.train_list)
        test = split(self.dataset.test_list)
        meta = self.dataset.meta
        return Contents(train, test, unpickle(meta["filename"])[meta["key"]])


class Cifar100(Cifar10):
    class_count = 100
    dataset = datasets.CIFAR100
    preprocessing = Preprocessing((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762), 1.0)


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Reads an array of bytes in MNIST's IDX format, compressed or not."""
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = gzip.decompress(content)
    shape = np.frombuffer(content, ">u4", dimensions, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def _open_in(folder: Path, name: str) -> Any:
    return (folder / name).open("rb")


class _ArraysOnly(pickle.Unpickler):
    """Loads NumPy arrays and plain values. CIFAR's files are pickles, which could otherwise run code."""

    def find_class(self, module: str, name: str) -> Any:
        from_numpy = module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if not from_numpy and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"a file refers to {module}.{name}")
        return super().find_class(module, name)

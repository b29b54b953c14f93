"""The data sets that scripts know from torchvision, with its signatures and its folders. Images are Pillow's."""

import os
import shutil
import tarfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.extras import require
from minitensor.base.paths import StrPath
from minitensor.core.generator import Generator
from minitensor.core.tensor import Tensor
from minitensor.ops.draws import randint
from minitensor.serialization import plain_values, unpickling
from minitensor.serialization.atomic import replacing
from minitensor.serialization.errors import LoadError, Unreadable, interpreting
from minitensor.serialization.limits import of_type
from minitensor.vision.downloads import fetch
from minitensor.vision.idx import find_idx
from minitensor.vision.imaging.conversion import to_pillow
from minitensor.vision.labelled import FASHION_CLASSES, IDXDataset, LabelledImages, Transform

_DIGITS = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"


def _not_found(name: str, what: str) -> RuntimeError:
    return RuntimeError(f"{name}: cannot find {what}; download=True fetches it")


class MNIST(LabelledImages):
    """Handwritten digits, from `root/MNIST/raw`, gzipped or not. `data` [N, 28, 28] and `targets` are tensors."""

    mirrors: Sequence[str] = (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    )
    resources: Sequence[tuple[str, str]] = (
        ("train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        ("train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
        ("t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
        ("t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
    )
    classes = [f"{digit} - {name}" for digit, name in enumerate(_DIGITS)]  # noqa: RUF012 (a list in torchvision)

    def __init__(
        self,
        root: StrPath,
        train: bool = True,
        transform: Transform = None,
        target_transform: Transform = None,
        download: bool = False,
    ) -> None:
        self.root, self.train = os.path.expanduser(root), train
        self.raw_folder = folder = os.path.join(self.root, type(self).__name__, "raw")
        for name, md5 in self.resources:
            if not (os.path.isdir(folder) and find_idx(folder, name.startswith("train"), name.split("-")[1])):
                if download:
                    fetch([mirror + name for mirror in self.mirrors], os.path.join(folder, name), md5)
                elif name.startswith("train") == bool(train):
                    raise _not_found(type(self).__name__, os.path.join(folder, name))
        files = IDXDataset(folder, train)
        self.data = files.data
        super().__init__(list(self.classes), files.labels.long(), transform, target_transform)

    def image(self, index: int) -> Any:
        return to_pillow(type(self).__name__, self.data[index : index + 1], None)


class FashionMNIST(MNIST):
    """Ten kinds of clothing in MNIST's format, from `root/FashionMNIST/raw`."""

    mirrors = (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    )
    resources = (
        ("train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
        ("train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"),
        ("t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"),
        ("t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"),
    )
    classes = FASHION_CLASSES


class KMNIST(MNIST):
    """Ten characters of cursive Japanese in MNIST's format, from `root/KMNIST/raw`."""

    mirrors = ("http://codh.rois.ac.jp/kmnist/dataset/kmnist/",)
    resources = (
        ("train-images-idx3-ubyte.gz", "bdb82020997e1d708af4cf47b453dcf7"),
        ("train-labels-idx1-ubyte.gz", "e144d726b3acfaa3e44228e80efcd344"),
        ("t10k-images-idx3-ubyte.gz", "5c965bf0a639b31b8f53240b1b52f4d7"),
        ("t10k-labels-idx1-ubyte.gz", "7320c461ea6c1c855c0b718fb2a4b134"),
    )
    classes = ["o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"]  # noqa: RUF012


class CIFAR10(LabelledImages):
    """Small photographs, from `root/cifar-10-batches-py`. `data` is a NumPy array [N, 32, 32, 3], `targets` a list."""

    url = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
    filename, tgz_md5 = "cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"
    base_folder = "cifar-10-batches-py"
    _TRAINING, _TEST, _NAMES = tuple(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"
    _PREFIX = ""  # of the fields that hold the labels and their names

    def __init__(
        self,
        root: StrPath,
        train: bool = True,
        transform: Transform = None,
        target_transform: Transform = None,
        download: bool = False,
    ) -> None:
        self.root, self.train = os.path.expanduser(root), train
        batches = self._TRAINING if train else (self._TEST,)
        if missing := [path for path in map(self._path, (*batches, self._NAMES)) if not os.path.isfile(path)]:
            if not download:
                raise _not_found(type(self).__name__, missing[0])
            self._download()
        names = f"{self._PREFIX}label_names"
        classes = self._read(self._NAMES, lambda fields: [of_type(str, name) for name in fields[names]])
        images, labels = zip(*(self._read(name, self._batch) for name in batches), strict=True)
        self.data = np.concatenate(images)
        super().__init__(classes, [label for batch in labels for label in batch], transform, target_transform)

    def _path(self, name: str) -> str:
        return os.path.join(self.root, self.base_folder, name)

    def _download(self) -> None:
        """Only the known files are unpacked, to paths that the archive has no say in."""
        fetch([self.url], path := os.path.join(self.root, self.filename), self.tgz_md5)
        os.makedirs(self._path(""), exist_ok=True)
        wanted = {f"{self.base_folder}/{name}": name for name in (*self._TRAINING, self._TEST, self._NAMES)}
        with tarfile.open(path) as archive:
            for member in archive:
                if member.name in wanted and member.isfile() and (source := archive.extractfile(member)):
                    with replacing(self._path(wanted[member.name])) as temporary, open(temporary, "wb") as file:
                        shutil.copyfileobj(source, file)

    def _read(self, name: str, interpret: Any) -> Any:
        try:
            with open(self._path(name), "rb") as file, interpreting("it"):
                return interpret(of_type(dict, unpickling.build(unpickling.parse(file, plain_values.NAMES))))
        except Unreadable as cause:
            raise LoadError(f"{type(self).__name__}: cannot read '{self._path(name)}': {cause}") from None

    def _batch(self, fields: dict[str, Any]) -> tuple[np.ndarray, list[int]]:
        rows = of_type(np.ndarray, fields["data"])
        labels = [of_type(int, label) for label in fields[f"{self._PREFIX}labels"]]
        if rows.dtype != np.uint8 or rows.shape != (len(labels), 3 * 32 * 32):
            raise ValueError(f"it has {len(labels)} labels, and images of {rows.dtype}{list(rows.shape)}")
        return rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels

    def image(self, index: int) -> Any:
        return require("PIL.Image", type(self).__name__).fromarray(self.data[index])


class CIFAR100(CIFAR10):
    """Small photographs in a hundred classes, from `root/cifar-100-python`."""

    url = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
    filename, tgz_md5 = "cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"
    base_folder = "cifar-100-python"
    _TRAINING, _TEST, _NAMES, _PREFIX = ("train",), "test", "meta", "fine_"


class FakeData(LabelledImages):
    """Images of noise with random labels. Each pair depends only on its index plus `random_offset`."""

    def __init__(
        self,
        size: int = 1000,
        image_size: Sequence[int] = (3, 224, 224),
        num_classes: int = 10,
        transform: Transform = None,
        target_transform: Transform = None,
        random_offset: int = 0,
    ) -> None:
        if size < 0 or num_classes < 1 or len(image_size) != 3:
            raise ValueError(f"FakeData: cannot make {size} images of shape {image_size} in {num_classes} classes")
        self.size, self.image_size, self.num_classes = size, image_size, num_classes
        self.random_offset = random_offset
        super().__init__([str(label) for label in range(num_classes)], range(size), transform, target_transform)
        del self.targets  # each is drawn when it is asked for, as the set may be as long as ImageNet

    def __len__(self) -> int:
        return self.size

    def _draw(self, stream: int, index: int, limit: int, shape: Sequence[int], dtype: dtypes.dtype) -> Tensor:
        generator = Generator().manual_seed(2 * (index + self.random_offset) + stream)
        return randint(0, limit, tuple(shape), dtype=dtype, generator=generator, device=CPU)

    def image(self, index: int) -> Any:
        return to_pillow("FakeData", self._draw(0, index, 256, self.image_size, dtypes.uint8), None)

    def label(self, index: int) -> int:
        return int(self._draw(1, index, self.num_classes, (), dtypes.int64))

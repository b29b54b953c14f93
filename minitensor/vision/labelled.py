"""The base of the image data sets, and those that read a folder of the user's own or draw their images."""

import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from minitensor.base.paths import StrPath
from minitensor.core.tensor import Tensor
from minitensor.utils.data import Dataset
from minitensor.vision import patterns
from minitensor.vision.idx import find_idx, read_idx
from minitensor.vision.image_files import files_below, is_image_file, load_image, subfolders

Transform = Callable[[Any], Any] | None

_MOST_CLASSES = 100_000
# IDX files hold no names, so Fashion-MNIST is known by the checksums of its training and test labels.
_FASHION_CHECKSUMS = (0x2ED6E46A, 0x242BC73F)
FASHION_CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]


class LabelledImages(Dataset[tuple[Any, Any]]):
    """Images whose labels, `targets`, are indices into `classes`. A subclass says how to get an image."""

    def __init__(self, classes: list[str], targets: Any, transform: Transform, target_transform: Transform) -> None:
        self.classes, self.targets = classes, targets
        self.class_to_idx = {name: label for label, name in enumerate(classes)}
        self.transform, self.target_transform = transform, target_transform

    def image(self, index: int) -> Any:
        """An image before its transform."""
        raise NotImplementedError

    def label(self, index: int) -> Any:
        """A label before its transform."""
        label = self.targets[index]
        return label.tolist() if isinstance(label, Tensor) else label

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"{type(self).__name__}: index {index} is out of range for {len(self)} images")
        index = int(index) % len(self)
        image, label = self.image(index), self.label(index)
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )


class DatasetFolder(LabelledImages):
    """The files `root/<class>/**/<file>`, as `loader` reads them. Hidden files and folders are passed over."""

    def __init__(
        self,
        root: StrPath,
        loader: Callable[[str], Any],
        extensions: str | Sequence[str] | None = None,
        transform: Transform = None,
        target_transform: Transform = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        if (extensions is None) == (is_valid_file is None):
            raise ValueError("DatasetFolder: give either extensions or is_valid_file")
        endings = (extensions,) if isinstance(extensions, str) else tuple(extensions or ())
        is_wanted = is_valid_file or (lambda path: path.lower().endswith(endings))
        self.root, self.loader, self.extensions = os.path.expanduser(root), loader, extensions
        classes, labels = self.find_classes(self.root)
        if not classes:
            raise FileNotFoundError(f"{self.root} has no class folders: images belong in {self.root}/<class>/")
        self.samples: list[tuple[str, int]] = []
        self.imgs = self.samples
        for name, label in sorted(labels.items()):
            paths = list(filter(is_wanted, files_below(self.root, name)))
            if not paths and not allow_empty:
                raise FileNotFoundError(f"the class folder {os.path.join(self.root, name)} has no images")
            self.samples += [(path, label) for path in paths]
        super().__init__(classes, [label for _, label in self.samples], transform, target_transform)
        self.class_to_idx = labels

    def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
        """The names of the class folders, and each one's label. A subclass may choose others."""
        classes = subfolders(directory)
        return classes, {name: label for label, name in enumerate(classes)}

    def image(self, index: int) -> Any:
        return self.loader(self.samples[index][0])


class ImageFolder(DatasetFolder):
    """The files `root/<class>/**/<image>`, as RGB Pillow images. Hidden files and folders are passed over."""

    def __init__(
        self,
        root: StrPath,
        transform: Transform = None,
        target_transform: Transform = None,
        loader: Callable[[str], Any] = load_image,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        super().__init__(root, loader, None, transform, target_transform, is_valid_file or is_image_file, allow_empty)


def _read_split(root: str, train: bool, kind: str) -> tuple[Path, Tensor]:
    path = find_idx(root, train, kind)
    if path is None:
        example = f"{'train' if train else 't10k'}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise FileNotFoundError(f"{root} has no IDX file named like {example}")
    return path, read_idx(path)


def _class_names(path: Path, labels: Tensor) -> list[str]:
    if labels.is_floating_point():
        raise ValueError(f"{path} must hold integer labels, not {labels.dtype.name}")
    lowest, highest = int(labels.min()), int(labels.max())
    if lowest < 0 or highest >= _MOST_CLASSES:
        raise ValueError(f"{path} has labels from {lowest} to {highest}, outside 0 to {_MOST_CLASSES - 1}")
    if zlib.crc32(labels.numpy().data) in _FASHION_CHECKSUMS:
        return list(FASHION_CLASSES)
    return [str(label) for label in range(highest + 1)]


class IDXDataset(LabelledImages):
    """The training or test half of a folder like MNIST's. Images are tensors [1, H, W] of the file's element type."""

    def __init__(
        self, root: StrPath, train: bool = True, transform: Transform = None, target_transform: Transform = None
    ) -> None:
        self.root, self.train = os.path.expanduser(root), train
        images_path, self.data = _read_split(self.root, train, "images")
        labels_path, labels = _read_split(self.root, train, "labels")
        if self.data.ndim != 3 or not self.data.numel() or labels.shape != self.data.shape[:1]:
            raise ValueError(
                f"expected images [N, H, W] and labels [N], none of them empty, but {images_path} has shape "
                f"{list(self.data.shape)} and {labels_path} has shape {list(labels.shape)}"
            )
        self.labels = labels
        super().__init__(_class_names(labels_path, labels), labels.tolist(), transform, target_transform)

    def image(self, index: int) -> Tensor:
        return self.data[index : index + 1].clone()  # so that a transform may work in place


class GeneratedPatterns(LabelledImages):
    """Noisy patches of checks, rings and stripes, as float tensors [3, size, size] in [0, 1].

    An image depends only on the seed and its index, so sets with different seeds hold different images.
    """

    def __init__(
        self,
        length: int,
        size: int = 64,
        seed: int = 0,
        transform: Transform = None,
        target_transform: Transform = None,
    ) -> None:
        if length < 0 or size < 1 or not 0 <= seed < 2**32:
            raise ValueError(f"GeneratedPatterns: cannot make {length} images of size {size} with seed {seed}")
        self.size, self.seed = size, seed
        classes = list(patterns.PATTERNS)
        super().__init__(classes, [index % len(classes) for index in range(length)], transform, target_transform)

    def image(self, index: int) -> Tensor:
        return patterns.draw(self.classes[self.targets[index]], self.size, self.seed << 32 | index)

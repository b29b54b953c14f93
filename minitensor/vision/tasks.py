"""From a path to a classification task: images to train on, images held out, and the preprocessing that suits them."""

import collections
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from minitensor.base.extras import require
from minitensor.base.paths import StrPath
from minitensor.vision.datasets import GeneratedPatterns, IDXDataset, ImageFolder, LabelledImages
from minitensor.vision.idx import find_idx
from minitensor.vision.image_files import subfolders
from minitensor.vision.preprocessing import Preprocessing

__all__ = ["Task", "open_task"]

_TRAINING = "train(ing)?|trn"
_HELD_OUT = "val(id|idation|idate)?", "dev|eval(uation)?", "test(ing)?|(hold|held)[-_ ]?out"  # the first found is taken
_HOLD_OUT_ONE_IN = 5
_GENERATED_TO_TRAIN, _GENERATED_HELD_OUT = 640, 160


class _Selection(LabelledImages):
    """Some of a data set's images, labelled by a list of classes that includes theirs."""

    def __init__(self, source: LabelledImages, indices: Sequence[int], classes: list[str]) -> None:
        self.source, self.indices = source, indices
        super().__init__(classes, [], None, None)
        self.targets = [self.class_to_idx[source.classes[source.targets[index]]] for index in indices]

    def image(self, index: int) -> Any:
        return self.source.image(self.indices[index])


def _split(images: LabelledImages) -> tuple[LabelledImages, LabelledImages]:
    """Hold out one image in five of each class, counting from its second, so that small classes are in both parts."""
    seen: collections.Counter[int] = collections.Counter()
    train: list[int] = []
    held_out: list[int] = []
    for index, label in enumerate(images.targets):
        (held_out if seen[label] % _HOLD_OUT_ONE_IN == 1 else train).append(index)
        seen[label] += 1
    return _Selection(images, train, images.classes), _Selection(images, held_out, images.classes)


@dataclass(frozen=True)
class Task:
    """Images to train on and images held out, of the same classes."""

    source: str  # in words
    train: LabelledImages
    held_out: LabelledImages
    fingerprint: int  # changes when the data does, but not when it moves
    native_size: int | None = None  # of images that are already framed; None for photographs

    def __post_init__(self) -> None:
        if len(self.train) < 2 or not len(self.held_out):
            raise ValueError(f"too few images to train on two and hold one out: {self}")
        if len(self.classes) < 2:
            raise ValueError(f"there must be two classes or more to tell apart: {self}")

    def __str__(self) -> str:
        counts = f"{len(self.train)} to train on, {len(self.held_out)} held out, {len(self.classes)} classes"
        return f"{self.source} ({counts})"

    @property
    def classes(self) -> list[str]:
        return self.train.classes

    def prepare(self, preprocessing: Preprocessing, size: int | None = None) -> Preprocessing:
        """Adapt a model's preprocessing to this data, set it as both parts' transform, and return it.

        Photographs are augmented for training. Images that are already framed are used whole, by default at their size.
        """
        if self.native_size:
            preprocessing = replace(preprocessing, size=self.native_size, crop=1.0)
        preprocessing = replace(preprocessing, size=size or preprocessing.size)
        self.train.transform = preprocessing.transform(augment=not self.native_size)
        self.held_out.transform = preprocessing.transform()
        return preprocessing


def _parts(root: str, train: LabelledImages, held_out: LabelledImages | None) -> tuple[LabelledImages, LabelledImages]:
    if held_out is None:
        return _split(train)
    if unknown := {held_out.classes[label] for label in held_out.targets} - set(train.classes):
        raise ValueError(f"{root} holds out classes that it does not train on: {', '.join(sorted(unknown))}")
    return train, _Selection(held_out, range(len(held_out)), train.classes)


def _generated_task() -> Task:
    train, held_out = GeneratedPatterns(_GENERATED_TO_TRAIN, seed=0), GeneratedPatterns(_GENERATED_HELD_OUT, seed=1)
    return Task(f"generated images of {', '.join(train.classes)}", train, held_out, 0, train.size)


def _idx_task(root: str) -> Task:
    train = IDXDataset(root)
    test = IDXDataset(root, train=False) if any(find_idx(root, False, kind) for kind in ("images", "labels")) else None
    fingerprint = 0
    for part in filter(None, (train, test)):
        fingerprint = zlib.crc32(part.data.numpy().data, zlib.crc32(repr(part.targets).encode(), fingerprint))
    return Task(f"the IDX files in {root}", *_parts(root, train, test), fingerprint, min(train.data.shape[1:]))


def _folders_for(root: str, split: str) -> list[str]:
    """Such as `Train`, `seg_train` or `train2017`. Without class folders inside, `bullet_train` is itself a class."""
    within_name = rf"(?<![a-z])({split})(set|data(set)?|images|imgs)?(?![a-z])"
    if exact := [name for name in subfolders(root) if re.fullmatch(split, name, re.IGNORECASE)]:
        return exact
    return [
        name
        for name in subfolders(root)
        if re.search(within_name, re.sub("(?<=[a-z])(?=[A-Z])", " ", name), re.IGNORECASE)
        and subfolders(os.path.join(root, name))
    ]


def _split_folders(root: str) -> tuple[str, str | None]:
    """The names of the folders to train on and to hold out. With no splits, the first is empty."""
    training, held_out = _folders_for(root, _TRAINING), [x for split in _HELD_OUT for x in _folders_for(root, split)]
    # With no held-out folder beside it and no classes inside it, "train" is a class, of trains.
    if not any(held_out or subfolders(os.path.join(root, name)) for name in training):
        if held_out and all(name in held_out and subfolders(os.path.join(root, name)) for name in subfolders(root)):
            raise ValueError(f"{root} has {held_out[0]}/ but no train/; to split one folder, give its own path")
        return "", None
    if len(training) > 1:
        raise ValueError(f"{root} has several folders to train on, {', '.join(training)}; give the path of one")
    if not held_out and len(subfolders(root)) > 1:
        name = training[0]
        raise ValueError(
            f"{root} has class folders in {name}/ but no val/ or test/; to split {name}/, give its own path"
        )
    return training[0], held_out[0] if held_out else None


def _folder_task(root: str) -> Task:
    train_name, held_out_name = _split_folders(root)
    train = ImageFolder(os.path.join(root, train_name) if train_name else root)
    held_out = ImageFolder(os.path.join(root, held_out_name), allow_empty=True) if held_out_name else None
    require("PIL.Image", "reading image files")
    paths = [path for part in (train, held_out) if part for path, _ in part.samples]
    listing = [(os.path.relpath(path, root), os.path.getsize(path)) for path in paths]
    return Task(f"the images in {root}", *_parts(root, train, held_out), zlib.crc32(ascii(listing).encode()))


def open_task(path: StrPath | None = None) -> Task:
    """The task in a folder of IDX files or an image folder. With no path, its images are generated."""
    if path is None:
        return _generated_task()
    root = os.path.expanduser(path)
    if not os.path.isdir(root):
        raise NotADirectoryError(f"{root} is not a folder")
    return _idx_task(root) if find_idx(root, True, "images") else _folder_task(root)

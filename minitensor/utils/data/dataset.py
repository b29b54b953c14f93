"""Collections of samples."""

from __future__ import annotations

import bisect
import itertools
import math
import numbers
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from minitensor.base.devices import CPU
from minitensor.core.generator import Generator
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.draws import randperm

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """Samples by index. A subclass defines `__getitem__` and `__len__`, and may add `__getitems__` for a batch."""

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __add__(self, other: Any) -> Dataset[Sample]:
        return ConcatDataset([self, other])


def samples_at(dataset: Any, indices: Sequence[Any]) -> Any:
    if bulk := getattr(dataset, "__getitems__", None):
        return bulk(indices)
    return [dataset[index] for index in indices]


class IterableDataset(Dataset[Sample]):
    """A stream of samples. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__")

    def __add__(self, other: Any) -> Dataset[Sample]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample `i` is row `i` of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        shapes = [list(require_tensor("TensorDataset", x, f"argument {n}").shape) for n, x in enumerate(tensors)]
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(f"TensorDataset: expected tensors with the same number of rows, got shapes {shapes}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple([tensor[index] for tensor in self.tensors])

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Sample]):
    """The samples of a data set at the given indices."""

    def __init__(self, dataset: Dataset[Sample], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Sample:
        return self.dataset[[self.indices[i] for i in index] if isinstance(index, list) else self.indices[index]]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        is_overridden = type(self).__getitem__ is not Subset.__getitem__  # then the subclass must see each sample
        if is_overridden or not hasattr(self.dataset, "__getitems__"):
            return [self[index] for index in indices]
        return samples_at(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


class StackDataset(Dataset[Any]):
    """Sample `i` is that of each data set: a tuple if they are given by position, and a dict if by name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("StackDataset: give data sets either by position or by name")
        lengths = [len(dataset) for dataset in args or kwargs.values()]
        if len(set(lengths)) != 1:
            raise ValueError(f"StackDataset: expected data sets of one length, got lengths {lengths}")
        self.datasets: Any = args or kwargs
        self._length = lengths[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.datasets, dict):
            return {name: dataset[index] for name, dataset in self.datasets.items()}
        return tuple(dataset[index] for dataset in self.datasets)

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[Sample]):
    """The samples of several data sets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset: expected at least one data set")
        if any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise TypeError("ConcatDataset: an IterableDataset has no indices; use ChainDataset")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: Any) -> Sample:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: index {index} is out of range for {len(self)} samples")
        index = index % len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Any]):
    """The samples of several streams, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not all(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise TypeError("ChainDataset: expected only IterableDatasets; use ConcatDataset for the others")

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def _split_sizes(lengths: Sequence[Any], total: int) -> list[int]:
    if all(length >= 0 for length in lengths):
        if all(isinstance(length, numbers.Integral) for length in lengths) and sum(lengths) == total:
            return [int(length) for length in lengths]
        if math.isclose(sum(lengths), 1):
            sizes = [math.floor(total * fraction) for fraction in lengths]
            for extra in range(total - sum(sizes)):
                sizes[extra % len(sizes)] += 1
            if 0 in sizes:
                warnings.warn(f"random_split: part {sizes.index(0)} gets none of the {total} samples", stacklevel=3)
            return sizes
    raise ValueError(f"random_split: expected counts that add up to {total}, or fractions to 1, got {list(lengths)}")


def random_split(dataset: Any, lengths: Sequence[float], generator: Generator | None = None) -> list[Subset[Any]]:
    """Deal a data set at random into subsets of these lengths, which are counts or fractions."""
    bounds = [0, *itertools.accumulate(_split_sizes(lengths, len(dataset)))]
    order = randperm(len(dataset), generator=generator, device=CPU).tolist()
    return [Subset(dataset, order[start:stop]) for start, stop in itertools.pairwise(bounds)]

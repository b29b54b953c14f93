"""From a sampler's request to a batch, in whichever process loads it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minitensor.core.tensor import Tensor
from minitensor.utils.data.collate import default_collate, rows_of
from minitensor.utils.data.dataset import IterableDataset, Subset, TensorDataset, samples_at


class _Rows(NamedTuple):
    """Samples of a `TensorDataset` that only `default_collate` would see, and so are never made."""

    tensors: tuple[Tensor, ...]
    indices: list[int]


def _holds_rows(dataset: Any) -> bool:
    """Whether it is a `TensorDataset`, or a `Subset` of one, in which no subclass has a say in the samples."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_plain = getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__
    return (
        is_plain
        and not hasattr(dataset, "__getitems__")
        and all(getattr(type(x), "__getitem__", None) is Tensor.__getitem__ for x in dataset.tensors)
    )


def _rows_at(dataset: Any, request: Any) -> Any:
    indices = list(request)
    if not indices or not {int, np.int64}.issuperset(map(type, indices)):
        return samples_at(dataset, indices)
    if type(dataset) is Subset:
        return _rows_at(dataset.dataset, [dataset.indices[index] for index in indices])
    return _Rows(dataset.tensors, indices)


class Fetcher(NamedTuple):
    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool

    def samples(self, request: Any) -> Any:
        if isinstance(self.dataset, IterableDataset):
            return request  # a stream gives samples where a sampler gives indices
        if self.is_batched and self.collate_fn is default_collate and _holds_rows(self.dataset):
            return _guarded(_rows_at, self.dataset, request)
        return _guarded(samples_at if self.is_batched else operator.getitem, self.dataset, request)

    def collate(self, samples: Any) -> Any:
        if type(samples) is _Rows:
            return [rows_of(x, samples.indices) for x in samples.tensors]
        return _guarded(self.collate_fn, samples)


def _guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except StopIteration as error:  # it would pass for the end of the epoch
        raise RuntimeError("DataLoader: the data set or collate_fn raised StopIteration") from error

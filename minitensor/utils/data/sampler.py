"""The order in which a loader visits a data set."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.spec import integer
from minitensor.core.generator import Generator, generator_or_default
from minitensor.core.tensor import Tensor
from minitensor.ops.draws import randint, randperm
from minitensor.ops.multinomial import multinomial
from minitensor.ops.tensor.creation import as_tensor

Index = TypeVar("Index", covariant=True)

_DRAWS_AT_ONCE = 4096  # with replacement, where num_samples may be as good as endless


def _positive(owner: str, name: str, value: int) -> int:
    if isinstance(value, bool) or integer(owner, name, value) < 1:
        raise ValueError(f"{owner}: {name} must be a positive integer, got {value}")
    return int(value)


def _check_replacement(owner: str, replacement: bool) -> None:
    if not isinstance(replacement, bool):
        raise TypeError(f"{owner}: replacement must be True or False, not {replacement!r}")


def until_first_end(items: Iterable[Index]) -> Iterator[Index]:
    """Some iterators start again after they have ended. This one does not, but it can go on after an error."""
    return itertools.chain(items)


def draws_at_once(sampler: object) -> bool:
    """The samplers here make all their draws from a shared generator before they give their first index.

    A list makes none.
    """
    return type(sampler).__module__ == __name__ or type(sampler) in (list, tuple, range)


class Sampler(Generic[Index]):
    """An iterable of indices, which is iterated once an epoch. A subclass defines `__iter__`, and often `__len__`."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Indices in a new random order each epoch.

    It keeps no state of its own: that of `generator`, or of the default one, fixes every epoch to come.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        _check_replacement("RandomSampler", replacement)
        generator_or_default("RandomSampler", generator)
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = None if num_samples is None else _positive("RandomSampler", "num_samples", num_samples)
        self._population()

    def _population(self) -> int:
        if not (size := len(self.data_source)):
            raise ValueError("RandomSampler: cannot draw from an empty data set")
        return size

    @property
    def num_samples(self) -> int:
        return self._num_samples or len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        size, count = self._population(), self.num_samples
        round_size = _DRAWS_AT_ONCE if self.replacement else size
        generator = self.generator
        if count > round_size:  # later rounds must not depend on what else has drawn since, or no epoch could resume
            generator = Generator().manual_seed(randint(2**63 - 1, (), generator=generator, device=CPU).item())
        for start in range(0, count, round_size):
            if self.replacement:
                drawn = randint(size, (round_size,), generator=generator, device=CPU)
            else:
                drawn = randperm(size, generator=generator, device=CPU)
            yield from drawn[: count - start].tolist()

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices, in a new random order each epoch."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        generator_or_default("SubsetRandomSampler", generator)
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        for place in randperm(len(self), generator=self.generator, device=CPU).tolist():
            yield self.indices[place]

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each drawn in proportion to its weight."""

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        _check_replacement("WeightedRandomSampler", replacement)
        generator_or_default("WeightedRandomSampler", generator)
        self.weights = as_tensor(weights, dtype=dtypes.float64, device=CPU)
        if self.weights.ndim != 1:
            raise ValueError(f"WeightedRandomSampler: weights must be a vector, not {list(self.weights.shape)}")
        self.num_samples = _positive("WeightedRandomSampler", "num_samples", num_samples)
        self.replacement, self.generator = replacement, generator

    def __iter__(self) -> Iterator[int]:
        if not self.replacement and (possible := (self.weights != 0).sum().item()) < self.num_samples:
            raise ValueError(
                f"WeightedRandomSampler: cannot draw {self.num_samples} different indices when {possible} have a weight"
            )
        yield from multinomial(self.weights, self.num_samples, self.replacement, generator=self.generator).tolist()

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """Groups another sampler's indices into lists. `drop_last` leaves out a final one that is short."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        if not isinstance(drop_last, bool):
            raise ValueError(f"BatchSampler: drop_last must be True or False, not {drop_last!r}")
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = _positive("BatchSampler", "batch_size", batch_size)

    def __iter__(self) -> Iterator[list[Any]]:
        """No generator, which would end for good at a stream's first bad sample."""
        items = until_first_end(self.sampler)
        batches: Iterator[list[Any]] = iter(lambda: list(itertools.islice(items, self.batch_size)), [])
        return filter(lambda batch: len(batch) == self.batch_size or not self.drop_last, batches)

    def __len__(self) -> int:
        full, rest = divmod(len(self.sampler), self.batch_size)  # type: ignore[arg-type]
        return full + bool(rest and not self.drop_last)

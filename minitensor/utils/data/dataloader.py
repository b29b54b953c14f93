"""Batches from a data set, loaded in the calling process or ahead of it by workers."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from types import MappingProxyType
from typing import Any, Generic

from minitensor import env
from minitensor.base import mode
from minitensor.base.spec import integer
from minitensor.core.generator import Generator, generator_or_default
from minitensor.utils.data.collate import default_collate, default_convert
from minitensor.utils.data.dataset import IterableDataset, Sample
from minitensor.utils.data.epochs import IN_A_TRACE, IndexedEpoch, LocalEpoch, StreamedEpoch
from minitensor.utils.data.fetching import Fetcher
from minitensor.utils.data.pool import Pool
from minitensor.utils.data.progress import Progress
from minitensor.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler
from minitensor.utils.data.worker import Job, get_worker_info

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

_DEFAULT_PREFETCH = 2


def _refuse(reason: str, **is_given: bool) -> None:
    if names := [name for name, given in is_given.items() if given]:
        raise ValueError(f"DataLoader: {' and '.join(names)} cannot be used {reason}")


def _context(choice: Any) -> Any:
    methods = multiprocessing.get_all_start_methods()
    if choice is None or isinstance(choice, multiprocessing.context.BaseContext):
        return choice
    if choice not in methods:
        raise ValueError(f"DataLoader: multiprocessing_context must be a context or one of {methods}, not {choice!r}")
    return multiprocessing.get_context(choice)


class DataLoader(Generic[Sample]):
    """Iterating it is one epoch: samples in the sampler's order, joined into batches by `collate_fn`.

    `batch_size=None` gives the samples one by one. `shuffle` draws only from `generator`, or from the default one, so
    restoring that generator's state repeats the epochs that followed it. `pin_memory` puts each batch in page-locked
    memory if there is a GPU, and otherwise does nothing.

    `num_workers` processes each load `prefetch_factor` batches ahead, and pass them on in shared memory. A worker seeds
    `random`, NumPy and minitensor from that generator and the rank, except for those that `worker_init_fn` seeds.
    """

    # The samplers are built from these, and would not follow a change.
    _FIXED = "dataset", "batch_size", "drop_last", "sampler", "batch_sampler"
    __initialized = True  # subclasses written for PyTorch, as timm's is, clear this while they wrap the sampler

    _seeds: Mapping[str, int] = MappingProxyType({})  # by these, ranks tell whether their data sets were seeded alike

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        for name, number in ("num_workers", num_workers), ("timeout", timeout), ("prefetch_factor", prefetch_factor):
            if number is not None and number < 0:
                raise ValueError(f"DataLoader: {name} cannot be negative, as {number} is")
        generator_or_default("DataLoader", generator)
        if num_workers := integer("DataLoader", "num_workers", num_workers):
            prefetch_factor = _DEFAULT_PREFETCH if prefetch_factor is None else prefetch_factor
            if not (prefetch_factor := integer("DataLoader", "prefetch_factor", prefetch_factor)):
                raise ValueError("DataLoader: prefetch_factor must be at least 1, or no batch would be asked for")
        else:
            _refuse(
                "with num_workers=0",
                prefetch_factor=prefetch_factor is not None,
                persistent_workers=persistent_workers,
                multiprocessing_context=multiprocessing_context is not None,
            )
        order = {"shuffle": bool(shuffle), "sampler": sampler is not None}
        is_stream = isinstance(dataset, IterableDataset)
        if is_stream:
            _refuse("with an IterableDataset", **order, batch_sampler=batch_sampler is not None)
        if batch_sampler is not None:
            _refuse("with a batch_sampler", **order, batch_size=batch_size != 1, drop_last=drop_last)
            batch_size = None
        elif batch_size is None:
            _refuse("with batch_size=None", drop_last=drop_last)
        if sampler is not None:
            _refuse("with a sampler", shuffle=bool(shuffle))
        elif is_stream:
            sampler = dataset  # it gives samples where a sampler gives indices
        else:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        if batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)

        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler, self.batch_sampler, self.generator = sampler, batch_sampler, generator
        self.num_workers, self.pin_memory = num_workers, pin_memory
        self.timeout, self.worker_init_fn, self.prefetch_factor = timeout, worker_init_fn, prefetch_factor
        self.persistent_workers, self.in_order = persistent_workers, in_order
        self.multiprocessing_context, self.pin_memory_device = _context(multiprocessing_context), pin_memory_device
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self._pool: Pool | None = None  # only if the workers persist
        self._progress: Progress | None = None  # of the latest epoch, or if `_resumes` of the next
        self._resumes = False
        self._seeds = self._new_progress().seeds()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._FIXED and name in vars(self) and self.__initialized:
            raise ValueError(f"DataLoader: {name} cannot be changed; make a new loader")
        super().__setattr__(name, value)

    def _requests(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _fetcher(self) -> Fetcher:
        return Fetcher(self.dataset, self.collate_fn, self.batch_sampler is not None)

    def _workers(self, seed: int) -> Pool:
        if self._pool is not None and self._pool.is_running and self._pool.size == self.num_workers:
            return self._pool
        stream = self._requests() if isinstance(self.dataset, IterableDataset) else None
        job = Job(self._fetcher(), stream, self.worker_init_fn, self.num_workers)
        pool = Pool(job, _context(self.multiprocessing_context) or multiprocessing.get_context(), seed, self.timeout)
        self._pool = pool if self.persistent_workers else None
        return pool

    def _new_progress(self) -> Progress:
        return Progress(self.dataset, self._requests(), self.generator)

    def __iter__(self) -> Iterator[Any]:
        mode.side_effect(IN_A_TRACE)
        interceptor = mode.current().interceptor
        interceptor.on_change("going on with a loader's saved epoch", [self._progress] * self._resumes)
        interceptor.restore_later(
            self
        )  # workers that are forked in a dry run compute nothing, so they must not persist
        progress = self._progress if self._progress is not None and self._resumes else self._new_progress()
        progress.workers = self._progress.workers if self._progress else []
        self._progress, self._resumes = progress, False
        if not self.num_workers:
            return LocalEpoch(self, progress)
        kind = StreamedEpoch if isinstance(self.dataset, IterableDataset) else IndexedEpoch
        return kind(self, progress, self.prefetch_factor or _DEFAULT_PREFETCH)

    def __len__(self) -> int:
        return len(self._requests())

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no share in this loader's workers, or in its epoch."""
        return vars(self) | {"_pool": None, "_progress": None, "_resumes": False}

    def _layout(self) -> dict[str, Any]:
        layout = {"batch_size": self.batch_size, "the world size": env.get_world_size()}
        if isinstance(self.dataset, IterableDataset):
            return layout | {"a stream's num_workers": self.num_workers}
        return layout | {"len(dataset)": len(self.dataset) if isinstance(self.dataset, Sized) else None}

    def state_dict(self) -> dict[str, Any]:
        """Plain data: how far the latest iterator has come, and the states of the generators that loading draws from.

        Batches that workers have loaded ahead do not count. An epoch is over once its iterator has said so.
        """
        return (self._progress or self._new_progress()).state_dict(self._layout(), self._seeds)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iterator give the rest of the saved epoch, or the next one if that was over.

        This also sets the default generator, `random` and NumPy's global generator back to where they were.
        """
        progress = self._new_progress()
        progress.load_state_dict(state_dict, self._layout(), self._seeds)
        mode.current().interceptor.on_made(progress)
        mode.current().interceptor.restore_later(self)
        self._progress, self._resumes = progress, True

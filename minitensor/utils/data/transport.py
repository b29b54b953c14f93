"""How a batch gets from a worker to its loader: large tensors in shared segments, and all the rest as a pickle.

A worker makes each segment and sends its descriptor once. From then on both sides know it by a number. The loader's
tensor lies in the segment itself, and the delete hook of its storage queues the number, which goes back with the
worker's next task. The worker fills a segment again when neither side has a tensor on it.
"""

from __future__ import annotations

import copy
import io
import itertools
import mmap
import os
import pickle
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from minitensor.base.devices import CPU
from minitensor.base.notices import warn_once
from minitensor.base.spec import Spec
from minitensor.core import history, pickling
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor, wrap
from minitensor.utils.data.channel import Channel
from minitensor.utils.data.segments import Segment, reserved
from minitensor.vm.runtime import executor_for
from minitensor.vm.transfer import arriving
from minitensor_kernels.layout import round_up

_LEAST_SHARED_BYTES = 16 << 10  # anything smaller is quicker to copy
_MOST_IDLE_BATCHES = 16  # a free segment that so many batches have had no use for goes back to the system
_MOST_SEGMENTS = 16_384  # Linux allows a process 65,530 mappings, so past this a batch is copied out of its segment


class NewSegment(NamedTuple):
    """What goes with a descriptor."""

    number: int
    size: int


class Message(NamedTuple):
    """A batch on its way."""

    pickled: bytes
    lent: list[tuple[int, int]]  # for each storage that the pickle refers to, its segment and its size
    dropped: list[int]  # segments that the worker will never use again
    shortage: str | None  # why a large tensor is in the pickle


class Return(NamedTuple):
    number: int
    is_reusable: bool


@dataclass
class _Slot:
    number: int
    segment: Segment
    holders: int = 0
    last_used: int = 0
    is_reusable: bool = True


def _drained(queue: deque[Return]) -> Iterator[Return]:
    while queue:
        yield queue.popleft()


class Outbox:
    """A worker's segments."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._numbers = channel, itertools.count()
        self._held: dict[int, _Slot] = {}
        self._free: list[_Slot] = []  # the last freed comes first
        self._dropped: list[int] = []
        self._batches = 0
        self._shortage: str | None = None
        self.unsent: weakref.WeakKeyDictionary[Storage, _Slot] = weakref.WeakKeyDictionary()
        self.returns: deque[Return] = deque()  # from the loader, and from the hooks of this process's own storages

    def empty(self, spec: Spec) -> Tensor | None:
        """A tensor in a segment, or None if it is better off without one, or there is none to be had."""
        if spec.device is not CPU or spec.extent < _LEAST_SHARED_BYTES:
            return None
        self._collect()
        try:
            slot = self._reused(spec.extent) or self._created(spec.extent)
        except OSError as error:
            self._shortage = error.strerror
            return None
        self._held[slot.number], slot.holders = slot, 1
        storage = slot.segment.storage(spec.extent, partial(self.returns.append, Return(slot.number, True)))
        self.unsent[storage] = slot
        return wrap(spec, storage)

    def _collect(self) -> None:
        for number, is_reusable in _drained(self.returns):
            slot = self._held[number]
            slot.holders, slot.last_used = slot.holders - 1, self._batches
            slot.is_reusable &= is_reusable
            if not slot.holders:
                del self._held[number]
                if slot.is_reusable:
                    self._free.insert(0, slot)
                else:
                    self._dropped.append(number)

    def _reused(self, nbytes: int) -> _Slot | None:
        for place, slot in enumerate(self._free):
            if nbytes <= slot.segment.size <= round_up(2 * nbytes, mmap.PAGESIZE):
                return self._free.pop(place)
        return None

    def _created(self, nbytes: int) -> _Slot:
        # A few sizes to each doubling, so that batches whose sizes vary a little can take each other's segments.
        size = round_up(nbytes, max(mmap.PAGESIZE, 1 << (nbytes.bit_length() - 4)))
        with reserved(size) as descriptor:
            slot = _Slot(next(self._numbers), Segment(descriptor, size))
            self._channel.send(pickle.dumps(NewSegment(slot.number, size)), descriptor)
        return slot

    def pack(self, batch: Any) -> Message:
        pickler = _Pickler(self)
        pickled, lent = pickler.dumps(batch), []
        for storage in pickler.lent:
            slot = self.unsent.pop(storage)
            slot.holders += 1
            lent.append((slot.number, storage.nbytes()))
        self._collect()
        self._batches += 1
        while self._free and self._batches - self._free[-1].last_used > _MOST_IDLE_BATCHES:
            self._dropped.append(self._free.pop().number)
        message = Message(pickled, lent, self._dropped, self._shortage)
        self._dropped, self._shortage = [], None
        return message


class _Pickler(pickle.Pickler):
    """Sends a view without the rest of its storage, which may be the whole data set."""

    def __init__(self, outbox: Outbox | None) -> None:
        self._file, self._outbox = io.BytesIO(), outbox
        self.lent: dict[Storage, int] = {}
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def _is_shared(self, storage: Storage) -> bool:
        return self._outbox is not None and storage in self._outbox.unsent

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is Storage and self._is_shared(value):
            return self.lent.setdefault(value, len(self.lent))
        return None

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or self._is_shared(value._storage):
            return NotImplemented
        spec = arriving(value._spec, value.device)
        if self._outbox is not None and (shared := self._outbox.empty(spec)) is not None:
            storage = shared._storage
        elif spec.extent < value._storage.nbytes():
            storage = Storage(executor_for(spec.device).allocate(spec.extent))
        else:
            return NotImplemented
        compact = wrap(spec, storage, kind=type(value))
        wrap(spec, storage).copy_(history.detach(value))
        vars(compact).update(vars(value))
        return pickling.reduce(history.requires_grad_(compact, value.requires_grad))


def dumps(message: Any) -> bytes:
    """For the other direction, in which a sampler's indices may be views of one long tensor."""
    return _Pickler(None).dumps(message)


class Arrival(NamedTuple):
    """A message with its storages, so that its segments go back even if it is never opened."""

    pickled: bytes
    storages: list[Storage]

    def open(self) -> Any:
        return _Unpickler(self).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, arrival: Arrival) -> None:
        super().__init__(io.BytesIO(arrival.pickled))
        self._storages = arrival.storages

    def persistent_load(self, place: int) -> Storage:
        return self._storages[place]


_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def _give_back(returns: deque[Return], number: int, forks_at_arrival: int) -> None:
    # A child that was forked while the batch was alive may still read it, so that segment must keep its contents.
    returns.append(Return(number, _forks == forks_at_arrival))


class Inbox:
    """The loader's side of one worker's segments. A batch keeps its own segment mapped, so it outlives this."""

    def __init__(self) -> None:
        self._segments: dict[int, Segment] = {}
        self._returns: deque[Return] = deque()

    def add(self, news: NewSegment, descriptor: int) -> None:
        try:
            self._segments[news.number] = Segment(descriptor, news.size)
        finally:
            os.close(descriptor)

    def accept(self, message: Message) -> Arrival:
        storages = [
            self._segments[number].storage(nbytes, partial(_give_back, self._returns, number, _forks))
            for number, nbytes in message.lent
        ]
        for number in message.dropped:
            del self._segments[number]
        if message.shortage:
            warn_once(
                f"DataLoader: a worker could not get shared memory ({message.shortage}), so batches are copied "
                "instead, which is slower. Lower prefetch_factor or num_workers, or raise the container's "
                "--shm-size or --memory"
            )
        return Arrival(message.pickled, copy.deepcopy(storages) if len(Segment.mapped) > _MOST_SEGMENTS else storages)

    def returns(self) -> list[Return]:
        return list(_drained(self._returns))

    def clear(self) -> None:
        self._segments.clear()

"""Lets a pass over many gradients go on from where it was, after one of its calls has been refused.

A pass that fails leaves a mark on each gradient's storage. So nothing is kept alive for its sake, and a gradient that
is dropped, replaced or written to counts as a new one.
"""

import zlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np

from minitensor.core import exchange
from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor


class _Mark(NamedTuple):
    owner: ref[Any] | None
    is_shared: bool  # the gradient, with an array
    state: object
    is_done: bool
    found: Any


_marks: WeakKeyDictionary[Storage, dict[Hashable, _Mark]] = WeakKeyDictionary()


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def _state_of(target: Tensor, gradient: Tensor, is_shared: bool) -> object:
    """A write through an array changes no version, so only the bytes can tell of it."""
    contents = exchange.peek(gradient, _checksum) if is_shared else exchange.change_marks([gradient._storage])
    return target._storage.version, gradient._storage.version, contents


class Pass:
    """A `with` block that writes once to each of `targets`, which are the gradients unless others are given.

    The block skips those in `done`, and adds to it. In `found` it may leave what it has worked out from all the
    gradients, which is there again if none of them has changed. `task` and `owner` tell it from other passes.
    """

    def __init__(
        self, task: Hashable, gradients: Sequence[Tensor], targets: Sequence[Tensor] | None = None, owner: object = None
    ) -> None:
        self._task, self._targets, self._gradients = (task, id(owner)), targets or gradients, gradients
        self._owner = owner
        self.done: set[Tensor] = set()
        self.found: Any = None

    def __enter__(self) -> "Pass":
        if _marks:
            marks = dict(zip(self._targets, map(self._take_mark, self._targets, self._gradients), strict=True))
            self.done = {x for x, mark in marks.items() if mark and mark.is_done}
            findings = [mark.found for mark in marks.values() if mark]
            self.found = findings[0] if findings and len(findings) == len(marks) else None
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        for x, gradient in zip(self._targets, self._gradients, strict=True) if error else ():
            owner = None if self._owner is None else ref(self._owner)  # a later one may get its id
            is_shared = exchange.may_change_unseen([gradient._storage])
            mark = _Mark(owner, is_shared, _state_of(x, gradient, is_shared), x in self.done, self.found)
            _marks.setdefault(gradient._storage, {})[self._task, id(x)] = mark

    def _take_mark(self, target: Tensor, gradient: Tensor) -> _Mark | None:
        mark = _marks.get(gradient._storage, {}).pop((self._task, id(target)), None)
        if mark is None or (mark.owner and mark.owner()) is not self._owner:
            return None
        return mark if mark.state == _state_of(target, gradient, mark.is_shared) else None

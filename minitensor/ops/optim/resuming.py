"""Lets a pass over many gradients go on from where it was, after one of its calls has been refused.

A pass that fails leaves a mark on each gradient's storage. So nothing is kept alive for its sake, and a gradient that
is dropped, replaced or written to counts as a new one.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from minitensor.core.storage import Storage
from minitensor.core.tensor import Tensor


class _Mark(NamedTuple):
    versions: tuple[int, int]
    is_done: bool
    found: Any


_marks: WeakKeyDictionary[Storage, dict[Hashable, _Mark]] = WeakKeyDictionary()


def _versions(target: Tensor, gradient: Tensor) -> tuple[int, int]:
    return target._storage.version, gradient._storage.version


class Pass:
    """A `with` block that writes once to each of `targets`, which are the gradients unless others are given.

    The block skips those in `done`, and adds to it. In `found` it may leave what it has worked out from all the
    gradients, which is there again if none of them has changed. `task` tells it from other passes over them.
    """

    def __init__(self, task: Hashable, gradients: Sequence[Tensor], targets: Sequence[Tensor] | None = None) -> None:
        self._task, self._targets, self._gradients = task, targets or gradients, gradients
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
            mark = _Mark(_versions(x, gradient), x in self.done, self.found)
            _marks.setdefault(gradient._storage, {})[self._task, id(x)] = mark

    def _take_mark(self, target: Tensor, gradient: Tensor) -> _Mark | None:
        mark = _marks.get(gradient._storage, {}).pop((self._task, id(target)), None)
        return mark if mark and mark.versions == _versions(target, gradient) else None

"""Copies of Python state from before a trace, which can tell what it changed, undo that, and do it again."""

from __future__ import annotations

import array
import collections
import contextvars
import gc
import operator
import types
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minitensor.base.nesting import children
from minitensor.core.tensor import Tensor
from minitensor.graph.signature import PLAIN
from minitensor.graph.symbols import is_traced

ABSENT = object()
CONTAINERS = dict, list, set, bytearray, array.array, collections.deque, types.MappingProxyType


class Change(NamedTuple):
    name: str
    redo: Callable[[], object]
    undo: Callable[[], object]
    added: list[Any]  # the objects that were not there before
    matters: bool = True  # not if only a new container of the same things came
    is_mode: bool = False


class Fields(MutableMapping[str, Any]):
    """What an object holds outside any dict: slots, a cell's contents, a function's code."""

    def __init__(self, holder: object, descriptors: dict[str, Any]) -> None:
        self.holder, self._descriptors = holder, descriptors

    def __getitem__(self, name: str) -> Any:
        try:
            return self._descriptors[name].__get__(self.holder)
        except (AttributeError, ValueError):
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._descriptors[name].__set__(self.holder, value)

    def __delitem__(self, name: str) -> None:
        self._descriptors[name].__delete__(self.holder)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._descriptors if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class ContextValue:
    """The descriptor that a ContextVar lacks. None stands for no value."""

    def __get__(self, variable: contextvars.ContextVar[Any]) -> Any:
        return contextvars.copy_context().get(variable)

    def __set__(self, variable: contextvars.ContextVar[Any], value: Any) -> None:
        variable.set(value)


class Table:
    """Names and their values, of which only some may matter: attributes, globals, or a dict that is read by key."""

    def __init__(self, live: Any, owner: str, kind: type | None = None) -> None:
        """`kind` is the class, if these are its attributes."""
        self.live, self.owner, self._kind = live, owner, kind
        self.before: dict[Any, Any] = dict(live)
        self.keys: set[Any] = set()  # those that matter, whether present or not
        self.is_whole = False  # all do

    def _put(self, key: Any, value: Any) -> None:
        if self._kind:
            type.__delattr__(self._kind, key) if value is ABSENT else type.__setattr__(self._kind, key, value)
        elif value is ABSENT:
            del self.live[key]
        else:
            self.live[key] = value

    def changes(self) -> Iterator[Change]:
        now = dict(self.live)
        for key in self.before | now:
            then, value = self.before.get(key, ABSENT), now.get(key, ABSENT)
            if then is value or not (self.is_whole or key in self.keys):
                continue
            if then is ABSENT and isinstance(value, types.ModuleType):  # an import, which is for good
                self.before[key] = value
                continue
            redo, undo = partial(self._put, key, value), partial(self._put, key, then)
            yield Change(f"{self.owner}.{key}", redo, undo, [value], not _is_alike(value, then), key == "training")

    def narrow(self) -> None:
        """Let go of the values that do not matter."""
        self.before = {key: x for key, x in self.before.items() if self.is_whole or key in self.keys}

    def plain_values(self) -> Iterator[tuple[str, bytes]]:
        for key in (self.keys & self.before.keys()) - {"training"}:  # a plan holds the modes itself
            if is_plain(value := self.before[key]) or (type(value) is tuple and all(map(is_plain, value))):
                yield f"{self.owner}.{key}", repr(value).encode()


def views_of(container: Any) -> list[Collection[Any]]:
    """Live ones, which together give all that it holds."""
    is_mapping = isinstance(container, dict | types.MappingProxyType)
    return [container.keys(), container.values()] if is_mapping else [container]


def refill(container: Any, columns: list[list[Any]]) -> None:
    """From copies of its views."""
    if isinstance(container, array.array):  # which has no `clear` before Python 3.13
        del container[:]
    else:
        container.clear()
    if isinstance(container, dict):
        for key, value in zip(*columns, strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(columns[0])


class Contents:
    """All that is in a container, in order."""

    def __init__(self, live: Any, owner: str) -> None:
        self.live, self.owner = live, owner
        self.before = [list(view) for view in views_of(live)]

    def changes(self) -> Iterator[Change]:
        now = [list(view) for view in views_of(self.live)]
        if not all(map(are_identical, now, self.before)) and not isinstance(self.live, types.MappingProxyType):
            known = {id(item) for column in self.before for item in column}
            added = [item for column in now for item in column if id(item) not in known]
            redo, undo = partial(refill, self.live, now), partial(refill, self.live, self.before)
            yield Change(self.owner, redo, undo, added, not _is_alike(now, self.before))

    def plain_values(self) -> Iterator[tuple[str, bytes]]:
        if any(map(is_plain, self.before[-1])):
            texts = [repr(item) if is_plain(item) else "" for column in self.before for item in column]
            yield self.owner, repr(sorted(texts) if isinstance(self.live, set) else texts).encode()


def bits_of(x: np.ndarray) -> tuple[object, ...]:
    return x.shape, x.dtype, x.tobytes()


class Array:
    def __init__(self, live: np.ndarray, owner: str) -> None:
        self.live, self.owner, self._before = live, owner, live.copy()

    def changes(self) -> Iterator[Change]:
        if bits_of(now := self.live.copy()) != bits_of(self._before):
            fill = partial(np.copyto, self.live)
            yield Change(self.owner, partial(fill, now), partial(fill, self._before), [])

    def plain_values(self) -> Iterator[tuple[str, bytes]]:
        if not self._before.dtype.hasobject:
            yield self.owner, self._before.tobytes()


Snapshot = Table | Contents | Array


def holds_traced(values: Iterable[Any]) -> bool:
    """Whether a tensor that a trace made is among these, or within them."""
    pending, seen = list(values), set()
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, type | types.ModuleType | types.FrameType):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            if is_traced(value):
                return True
        elif isinstance(value, types.FunctionType):
            pending += (value.__closure__, value.__defaults__)
        else:
            pending += gc.get_referents(value)
    return False


def is_plain(value: object) -> bool:
    return issubclass(type(value), PLAIN) and not issubclass(type(value), type)


def are_identical(now: Collection[Any], then: Collection[Any]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


def is_same(now: Any, then: Any) -> bool:
    """Plain values compare by value, and the rest by identity."""
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(now, tuple):
        return len(now) == len(then) and all(map(is_same, now, then))
    return is_plain(now) and repr(now) == repr(then)


def _is_alike(now: Any, then: Any, depth: int = 0) -> bool:
    """The same, or a new container of the same things."""
    if now is then or type(now) is not type(then) or (items := children(now, depth)) is None:
        return is_same(now, then)
    others = children(then, depth) or []
    return len(items) == len(others) and all(
        is_same(ours[0], theirs[0]) and _is_alike(ours[1], theirs[1], depth + 1)
        for ours, theirs in zip(items, others, strict=True)
    )

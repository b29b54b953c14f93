"""Tells whether the Python state that a trace went by is still the same, and repeats the changes that it made.

It runs at each call, so each check is one loop in C over columns that were laid out when the trace ended.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from minitensor.graph.effects import Effects
from minitensor.graph.snapshots import Contents, Table, bits_of, is_same, views_of
from minitensor.graph.watch import Watch, attributes_of
from minitensor.module.module import Module

_FACTS = operator.attrgetter("_storage", "_spec", "_offset", "_edge")
_BYTES_PER_ITEM = 64  # of an array, that take as long to compare as one item


class _Check:
    """That `read` still gives what it gave at first. `names` says what each of those is."""

    def __init__(self, read: Callable[[], Iterable[Any]], names: Sequence[str]) -> None:
        self._read, self._then, self.names = read, list(read()), names

    def holds(self) -> bool:
        return list(self._read()) == self._then

    def _is_same(self, now: Any, then: Any) -> bool:
        return bool(now == then)

    def differences(self) -> Iterator[str]:
        now = iter(self._read())
        for name, then in zip(self.names, self._then, strict=True):
            try:
                if not self._is_same(next(now), then):
                    yield name
            except (KeyError, StopIteration):
                yield name


class _SameObjects(_Check):
    _is_same = staticmethod(is_same)

    def holds(self) -> bool:
        try:
            if all(map(operator.is_, self._read(), self._then)):
                return True
            now = list(self._read())
        except KeyError:
            return False
        if holds := all(map(is_same, now, self._then)):
            self._then = now  # so that the quick test passes next time
        return holds


def _facts(function: Callable[[Any], Any], named: Sequence[tuple[Any, str]]) -> _Check:
    return _Check(partial(map, function, [x for x, _ in named]), [name for _, name in named])


def _entries(entries: Sequence[tuple[Table, Any]]) -> _Check:
    read = partial(map, operator.getitem, [table.live for table, _ in entries], [key for _, key in entries])
    return _SameObjects(read, [f"{table.owner}.{key}" for table, key in entries])


def _absences(tables: Sequence[Table]) -> _Check:
    tables = [table for table in tables if table.keys - table.before.keys()]
    absent = [frozenset(table.keys - table.before.keys()) for table in tables]
    read = partial(map, frozenset.isdisjoint, absent, [table.live for table in tables])
    return _Check(read, [table.owner for table in tables])


def _items(contents: Sequence[Contents]) -> _Check:
    """For containers whose lengths have been checked."""
    views = [(view, x.owner) for x in contents for view in views_of(x.live) if view]
    read = partial(itertools.chain.from_iterable, [view for view, _ in views])
    return _SameObjects(read, [name for view, name in views for _ in view])


def _size_of(container: Any) -> object:
    return (container.shape, container.dtype) if isinstance(container, np.ndarray) else len(container)


def _hooks_of(nodes: Sequence[Any]) -> list[Any]:
    return [[[*node.hooks] for node in nodes if node.hooks]]


def _dict_of(value: object) -> int:
    return id(attributes_of(value))


class Guard:
    """A plan is for the state that its trace began in. So a `build` that counts its calls is traced at each one."""

    def __init__(self, watch: Watch, effects: Effects) -> None:
        """The effects have been taken back, so all is as the trace found it."""
        tables, objects = list(watch.tables.values()), [(x, type(x).__name__) for x in watch.objects.values()]
        contents = list(watch.contents.values())
        arrays = [(x.live, x.owner) for x in watch.arrays.values()]
        of_modules = {id(vars(x)) for x, _ in objects if isinstance(x, Module)}
        modes, entries = list[tuple[Table, Any]](), list[tuple[Table, Any]]()
        for table in tables:
            for key in table.live.keys() & (table.before if table.is_whole else table.keys):
                (modes if key == "training" and id(table.live) in of_modules else entries).append((table, key))
        self._modes = _entries(modes)
        checks = [
            _facts(len, [(x.live, x.owner) for x in contents] + [(x.live, x.owner) for x in tables if x.is_whole]),
            _entries(entries),
            _items(contents),
            _absences([table for table in tables if not table.is_whole]),
            _facts(type, objects),
            _facts(_dict_of, [(x, name) for x, name in objects if not isinstance(x, Module)]),
            _facts(_FACTS, [(x, "a tensor's data or requires_grad") for x in watch.tensors]),
            _Check(partial(_hooks_of, [x._edge[0] for x in watch.tensors if x._edge]), ["a tensor's hooks"]),
            _facts(_size_of, [(x, "a length") for x in watch.measured.values()]),
            _facts(bits_of, arrays),
        ]
        self._checks = [check for check in checks if check.names]
        self._repeats, self.changes_more_than_modes = effects.repeats, effects.are_more_than_modes
        self.fingerprints = watch.fingerprints()
        sizes = [(len(x.live), x.owner) for x in contents] + [(x.nbytes // _BYTES_PER_ITEM, name) for x, name in arrays]
        self.largest = max(sizes, default=(0, ""))  # the most items that it reads in one container, and its name

    def add(self, read: Callable[[], Iterable[Any]], names: Sequence[str]) -> None:
        """Check too that this gives what it gives now."""
        self._checks.append(_Check(read, names))

    def modes_match(self) -> bool:
        """Whether each module is training, or not, as it was. A plan for other modes is kept for their return."""
        return self._modes.holds()

    def holds(self) -> bool:
        return all(check.holds() for check in self._checks)

    def first_difference(self) -> str | None:
        return next((name for check in self._checks for name in check.differences()), None)

    def repeat_changes(self) -> None:
        for repeat in self._repeats:
            repeat()

"""Tells whether the Python state that a trace went by is still the same, and repeats the changes that it made.

It runs at each call. So most of the state is known to be untouched from its stamps alone, and each check of values is
one loop in C over columns that were laid out beforehand.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from minitensor.core.node import Node
from minitensor.core.tensor import Tensor
from minitensor.graph import stamps
from minitensor.graph.effects import Effects
from minitensor.graph.snapshots import CONTAINERS, Change, Contents, Fields, Table, bits_of, is_same, views_of
from minitensor.graph.watch import Watch, attributes_of
from minitensor.module.module import Module

_SLOTS = "_storage", "_spec", "_offset", "_edge"
_FACTS = operator.attrgetter(*_SLOTS)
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


class _Instance:
    """An object whose class must stay."""

    def __init__(self, value: object) -> None:
        self.value, self.owner = value, type(value).__name__


Subject = Table | Contents | Tensor | _Instance


def _words_of(subject: Subject) -> stamps.Words | None:
    if isinstance(subject, _Instance):
        return stamps.of_class(subject.value) if isinstance(subject.value, Module) else None
    if not isinstance(subject, Tensor):
        return stamps.of_contents(subject.live.holder if type(subject.live) is Fields else subject.live)
    if subject._edge and subject._edge[0].hooks is not None:
        return None
    hooks = stamps.of_slots(subject._edge[0], Node, ["hooks"]) if subject._edge else ()
    return [*stamps.of_slots(subject, Tensor, _SLOTS), *hooks]


class _Checks:
    """That some subjects stay as they are now. Whether a module is training is checked apart."""

    def __init__(self, subjects: Sequence[Subject], of_modules: set[int]) -> None:
        self.subjects = subjects
        tables, contents = [x for x in subjects if type(x) is Table], [x for x in subjects if type(x) is Contents]
        objects = [(x.value, x.owner) for x in subjects if type(x) is _Instance]
        tensors = [x for x in subjects if isinstance(x, Tensor)]
        modes, entries = list[tuple[Table, Any]](), list[tuple[Table, Any]]()
        for table in tables:
            for key in table.before:
                (modes if key == "training" and id(table.live) in of_modules else entries).append((table, key))
        self.modes = _entries(modes)
        checks = [
            _facts(len, [(x.live, x.owner) for x in contents] + [(x.live, x.owner) for x in tables if x.is_whole]),
            _entries(entries),
            _items(contents),
            _absences([table for table in tables if not table.is_whole]),
            _facts(type, objects),
            _facts(_dict_of, [(x, name) for x, name in objects if not isinstance(x, Module)]),
            _facts(_FACTS, [(x, "a tensor's data or requires_grad") for x in tensors]),
            _Check(partial(_hooks_of, [x._edge[0] for x in tensors if x._edge]), ["a tensor's hooks"] * bool(tensors)),
        ]
        self.others = [check for check in checks if check.names]


class Guard:
    """A plan is for the state that its trace began in. So a `build` that counts its calls is traced at each one."""

    def __init__(self, watch: Watch, effects: Effects) -> None:
        """The effects have been taken back, so all is as the trace found it."""
        self.fingerprints, self._snapshots = watch.fingerprints(), watch.snapshots()
        for table in watch.tables.values():
            table.narrow()
        contents, arrays = list(watch.contents.values()), [(x.live, x.owner) for x in watch.arrays.values()]
        # Each call leaves the very containers that the trace made, so they must still hold what they did.
        contents += (Contents(x, y.name) for y in effects.changes for x in y.added if isinstance(x, CONTAINERS))
        self._of_modules = {id(vars(x)) for x in watch.objects.values() if isinstance(x, Module)}
        tables = (table for table in watch.tables.values() if table.keys or table.is_whole)
        self._divide([*tables, *contents, *watch.tensors, *map(_Instance, watch.objects.values())], [])
        lengths, settings = [(x, "a length") for x in watch.measured.values()], list(watch.settings.items())
        checks = _facts(_size_of, lengths), _facts(bits_of, arrays), _facts(operator.call, settings)
        self._unstamped = [check for check in checks if check.names]
        self._storages = [(x, x._storage) for x in watch.tensors]
        self._pointed_at: list[Any] = []  # by stamps, and only equal to what the checks hold
        self._repeats, self.changes_more_than_modes = effects.repeats, effects.are_more_than_modes
        sizes = [(len(x.live), x.owner) for x in contents] + [(x.nbytes // _BYTES_PER_ITEM, name) for x, name in arrays]
        self.largest = max(sizes, default=(0, ""))  # the most items that it reads in one container, and its name

    def _divide(self, subjects: Sequence[Subject], restless: Sequence[Subject]) -> None:
        """Into those that are known by their stamps, and those that are compared at each call."""
        words = [(x, _words_of(x)) for x in subjects]
        self._steady = _Checks([x for x, found in words if found], self._of_modules)
        self._restless = _Checks([*restless, *(x for x, found in words if not found)], self._of_modules)
        self._stamps, self._touched = stamps.Stamps([found for _, found in words if found]), set[int]()

    def add(self, read: Callable[[], Iterable[Any]], names: Sequence[str]) -> None:
        """Check too that this gives what it gives now."""
        self._unstamped.append(_Check(read, names))

    def holds(self) -> bool:
        """Whichever modules are training. A plan for other modes is kept for their return."""
        return all(check.holds() for check in self._all_checks())

    def passes(self) -> bool:
        """Whether it holds, with each module training or not as it was."""
        for check in (self._restless.modes, *self._restless.others, *self._unstamped):
            if not check.holds():
                return False
        if self._stamps.are_same():
            self._touched.clear()
            return True
        touched = self._stamps.void()
        if not all(check.holds() for check in (self._steady.modes, *self._steady.others)):
            return False
        self._stamp_again(touched)
        return True

    def _stamp_again(self, touched: set[int]) -> None:
        """What is touched at each call, as a script's globals are, is compared from now on.

        Not so the modules, whose `train()` may be called that often.
        """
        subjects, twice = self._steady.subjects, touched & self._touched
        leaving = {at for at in twice if id(getattr(subjects[at], "live", None)) not in self._of_modules}
        if leaving or any(_words_of(subjects[at]) is None for at in touched or range(len(subjects))):
            steady = [x for at, x in enumerate(subjects) if at not in leaving]
            self._divide(steady, [*self._restless.subjects, *(subjects[at] for at in leaving)])
        else:
            self._pointed_at, self._touched = [_FACTS(x) for x, _ in self._storages], touched
            self._stamps.renew()

    def has_its_tensors(self) -> bool:
        """Whether none has been given other memory."""
        return all(x._storage is storage for x, storage in self._storages)

    def has_replaced_tensors(self) -> bool:
        """Whether a container of tensors, such as a module's parameters, has changed."""
        holders = (
            x for x in self._snapshots if type(x) is Contents and any(isinstance(y, Tensor) for y in x.before[-1])
        )
        return any(any(holder.changes()) for holder in holders)

    def _all_checks(self) -> list[_Check]:
        self._stamps.void()  # a check may let go of a value that a stamp points to
        return [*self._steady.others, *self._restless.others, *self._unstamped]

    def first_difference(self) -> str | None:
        return next((name for check in self._all_checks() for name in check.differences()), None)

    def repeat_changes(self) -> None:
        for repeat in self._repeats:
            repeat()

    def _take_back_changes(self) -> list[Change]:
        changes = [change for snapshot in self._snapshots for change in snapshot.changes()]
        for change in changes:
            change.undo()
        return changes

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """The block runs in the Python state that the trace found, and its own changes to that are taken back."""
        changes = self._take_back_changes()
        try:
            yield
        finally:
            self._take_back_changes()
            for change in changes:
                change.redo()

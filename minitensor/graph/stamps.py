"""Tells in one gather that none of thousands of objects has been touched, by the words that CPython keeps them in.

It is only a short cut: a word that has changed says nothing, and the guard then compares the values themselves.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minitensor_kernels.cpu.cpython import slot_offsets

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TYPE = object.__basicsize__ - _WORD  # the count of references before it changes all the time

Words = Sequence[int]  # their addresses


def _words_as(kind: type, value: object) -> Words:
    return range(id(value) + _TYPE, id(value) + kind.__basicsize__, _WORD)


def _read(words: Words) -> list[int]:
    return [ctypes.c_size_t.from_address(address).value for address in words]


@functools.cache
def _version_offset() -> int | None:
    """Of the word that each write to a dict changes. From Python 3.13 it misses writes to an instance's attributes."""
    words = _words_as(dict, probe := {"key": 0})
    before, probe["key"] = _read(words), 1
    changed = [at - id(probe) for at, then, now in zip(words, before, _read(words), strict=True) if then != now]
    return changed[0] if changed and sys.version_info < (3, 13) else None


def of_class(value: object) -> Words:
    return [id(value) + _TYPE]


def of_contents(holder: Any) -> Words | None:
    """Words that change with whatever a container, a function or a cell holds, if there are such."""
    kind = type(holder)
    if kind is types.MappingProxyType:
        return of_contents(gc.get_referents(holder)[0])
    if kind is dict or (kind is collections.OrderedDict and len(holder) < 2):  # whose order is kept elsewhere
        return [id(holder) + offset] if (offset := _version_offset()) else None
    if kind in (types.FunctionType, types.CellType) or (kind in (list, set) and not holder):
        return _words_as(kind, holder)
    return None


def of_slots(value: object, kind: type, slots: Iterable[str]) -> Words:
    """`kind` is the class that declares them."""
    return [id(value) + slot_offsets(kind)[slot] for slot in slots]


class Stamps:
    """The caller keeps the objects alive, and also those that their words point to, so that no address is reused."""

    def __init__(self, groups: Sequence[Words]) -> None:
        addresses = np.array([address for words in groups for address in words] or of_class(None), np.intp)
        lowest, highest = int(addresses.min()), int(addresses.max())
        span: Any = ctypes.c_size_t * ((highest - lowest) // _WORD + 1)
        self._take, self._places = (
            np.frombuffer(span.from_address(lowest), np.uintp).take,
            (addresses - lowest) // _WORD,
        )
        self._groups = np.repeat(np.arange(len(groups)), [len(words) for words in groups])
        self._then = b""
        self.renew()

    def renew(self) -> None:
        self._then = self._take(self._places).tobytes()

    def are_same(self) -> bool:
        return bool(self._take(self._places).tobytes() == self._then)

    def void(self) -> set[int]:
        """They differ from now until they are renewed. Returns the places of the groups that had changed."""
        then, self._then = np.frombuffer(self._then, np.uintp), b""
        return set(self._groups[self._take(self._places) != then].tolist()) if then.size else set()

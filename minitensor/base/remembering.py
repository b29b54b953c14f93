"""Remembers the results of functions that only check and rearrange arguments, as most of a small op's Python does.

`functools.lru_cache` cannot take a list or a slice, takes `(1.0,)` for `(1,)`, and would keep a tensor that is given
for an integer. This shortcut remembers a call only if all its arguments are plain, and otherwise just makes it.
"""

from __future__ import annotations

import types

from minitensor_kernels.cpu.cpython import Function, Shortcut, exported, shortcut, type_of
from minitensor_kernels.emit import Value

_MOST_DEPTH = 3
_MOST_ITEMS = 1 << 16  # in all of one function's keys, and in those of its results that are lists

# Integers, None, and tuples, lists and slices of what is plain, are plain. So are these, which never change.
plain_types: set[type] = {bool, str, types.EllipsisType}
sequence_types: set[type] = {tuple, list}


class _Tally:
    __slots__ = ("items",)

    def __init__(self) -> None:
        self.items = 0


def remembered(function: Function) -> Function:
    """For a function of positional arguments, whose result depends on nothing else and is never changed."""
    return shortcut(
        function, _recall, _Tally, "start", "stop", "step",
        plain_types=plain_types, sequence_types=sequence_types, results={}, tally=_Tally(), end=object(),
    )  # fmt: skip


def _flatten(code: Shortcut, value: Value, flat: Value, depth: int) -> None:
    """A container's items come between its type and an end. A bool follows its type too, as `True == 1`."""
    kind = type_of(value)
    is_single = code.variable((kind == exported(code, "PyLong_Type")) | (value == code.none))
    with code.when(~is_single.value):
        is_single.value = code.status("PySet_Contains", code.constant("plain_types"), kind) != 0
        with code.when(~is_single.value | (kind == exported(code, "PyBool_Type"))):
            code.status("PyList_Append", flat, kind)
    with code.either(is_single.value) as (single, container):
        with single:
            code.status("PyList_Append", flat, value)
        with container:
            code.require(code.value(depth < _MOST_DEPTH, "bool"))
            if depth < _MOST_DEPTH:
                with code.each(_items_of(code, value)) as (_, item):
                    _flatten(code, item, flat, depth + 1)
                code.status("PyList_Append", flat, code.constant("end"))


def _items_of(code: Shortcut, container: Value) -> Value:
    items = code.variable(0)
    with code.either(type_of(container) == exported(code, "PySlice_Type")) as (a_slice, other):
        with a_slice:
            items.value = code.tuple(*(code.attribute(container, name) for name in ("start", "stop", "step")))
        with other:
            code.require(code.status("PySet_Contains", code.constant("sequence_types"), type_of(container)) != 0)
            items.value = code.own("PySequence_Tuple", container)
    return items.value


def _recall(code: Shortcut) -> None:
    (first, count), flat, results = code.all_arguments(), code.own("PyList_New", 0), code.constant("results")
    with code.loop(0, count) as index:
        _flatten(code, code.load(first + 8 * index), flat, 0)
    key = code.own("PyList_AsTuple", flat)
    with code.when((known := code.look_up(results, key)) != 0):
        code.give(known)
    result = code.own("PyObject_Vectorcall", code.function, first, count, 0)
    items, tally = code.variable(code.length(key)), code.slots(code.constant("tally"), _Tally)
    with code.when(type_of(result) == exported(code, "PyList_Type")):
        items.value += code.length(result)
    with code.when(tally.add("items", items.value) > _MOST_ITEMS):
        tally["items"] = code.own("PyLong_FromLongLong", items.value)
        code.call("PyDict_Clear", results, result=None)
    code.status("PyDict_SetItem", results, key, result)
    code.give(result)

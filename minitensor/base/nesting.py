"""Values nested in tuples, lists, dicts and dataclasses, as the arguments and results of a function are."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any

MOST_DEPTH = 64


def children(value: Any, depth: int) -> list[tuple[Any, Any]] | None:
    """A container's keys and items, or None for a leaf."""
    if isinstance(value, dict):
        items = list(value.items())
    elif isinstance(value, tuple | list):
        items = list(enumerate(value))
    elif dataclasses.is_dataclass(type(value)):
        items = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    else:
        return None
    if depth == MOST_DEPTH:
        raise ValueError(f"containers may be nested {MOST_DEPTH} deep at most, and may not hold themselves")
    return items


def map_leaves(function: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """The same nesting, in new containers of the same types, around `function` of everything else."""
    if (items := children(value, depth)) is None:
        return function(value)
    mapped = {key: map_leaves(function, item, depth + 1) for key, item in items}
    if isinstance(value, tuple):
        return type(value)(*mapped.values()) if hasattr(value, "_fields") else type(value)(mapped.values())
    result = copy.copy(value)
    for key, item in mapped.items():
        (operator.setitem if isinstance(value, list | dict) else object.__setattr__)(result, key, item)
    return result


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def refilled(nesting: Any, values: Iterable[Any]) -> Any:
    """The same nesting, around other leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), nesting)

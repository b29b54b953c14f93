"""Repeats on a call's own dicts, lists and dataclasses what `build` did to its copies of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from minitensor.base.nesting import children
from minitensor.core.tensor import Tensor
from minitensor.graph.snapshots import are_identical, refill
from minitensor.graph.watch import attributes_of

# A container's place among the parts of the arguments, and its new keys. Each has the place of the part that it now
# holds, or None for the next of the values that `build` made.
Write = tuple[int, list[tuple[Any, int | None]]]


def parts_of(value: Any, depth: int = 0) -> list[Any]:
    """A nesting, and all that is in it at any depth."""
    return [value, *(part for _, item in children(value, depth) or () for part in parts_of(item, depth + 1))]


def _items(container: Any) -> dict[Any, Any]:
    """A dataclass may have been given attributes beside its fields."""
    return dict(children(container, 0) or ()) | ({} if isinstance(container, dict) else attributes_of(container) or {})


def _is_container(value: object) -> bool:
    return children(value, 0) is not None


class Arguments:
    """The copies that `build` is given, as they were."""

    def __init__(self, arguments: Any) -> None:
        self._parts = parts_of(arguments)
        self._before = {place: _items(x) for place, x in enumerate(self._parts) if _is_container(x)}

    def writes(self) -> tuple[list[Write], list[Any]]:
        """With the new values that they take."""
        places = {id(x): place for place, x in enumerate(self._parts) if isinstance(x, Tensor) or _is_container(x)}
        writes, made = [], []
        for place, before in self._before.items():
            after = _items(self._parts[place])
            if list(after) != list(before) or not are_identical(after.values(), before.values()):
                writes.append((place, [(key, places.get(id(x))) for key, x in after.items()]))
                made += [x for x in after.values() if id(x) not in places]
        return writes, made


def check_apart(writes: Sequence[Write], parts: list[Any]) -> None:
    """`build` had a copy for each mention of a container, so it would not see a write through another."""
    if any(sum(part is parts[place] for part in parts) > 1 for place, _ in writes):
        raise RuntimeError("this Graph writes to a dict or a list that is in its arguments twice; pass it once")


def repeat(writes: Sequence[Write], parts: list[Any], made: Iterator[Any]) -> None:
    for place, sources in writes:
        container, items = parts[place], {key: next(made) if at is None else parts[at] for key, at in sources}
        if isinstance(container, dict | list):
            refill(container, [list(items)] * isinstance(container, dict) + [list(items.values())])
            continue
        for name in _items(container).keys() - items.keys():
            object.__delattr__(container, name)
        for name, value in items.items():
            object.__setattr__(container, name, value)

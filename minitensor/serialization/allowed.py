"""The classes and functions that the program lets `load` use. A file only names them, and nothing is imported."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from minitensor.serialization.unpickling import Maker

Global = Callable[..., Any] | tuple[Callable[..., Any], str]

_allowed: list[Global] = []


def name_of(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


def _named(entry: Global) -> tuple[Any, str]:
    match entry:
        case (thing, str(name)) if callable(thing):
            return thing, name
        case thing if callable(thing) and hasattr(thing, "__qualname__"):
            return thing, name_of(thing)
    raise TypeError(f"safe_globals: expected a class, a function, or one with its name in the file, not {entry!r}")


def add_safe_globals(safe_globals: Iterable[Global]) -> None:
    """Let `load` call these classes and functions with whatever a file gives. A pair adds the name that files use."""
    entries = list(safe_globals)
    for entry in entries:
        _named(entry)
    _allowed.extend(entries)


def get_safe_globals() -> list[Global]:
    """What `add_safe_globals` and `safe_globals` have allowed."""
    return list(dict.fromkeys(_allowed))


def clear_safe_globals() -> None:
    """Take back all that has been allowed."""
    _allowed.clear()


@contextmanager
def safe_globals(safe_globals: Iterable[Global]) -> Iterator[None]:
    """As `add_safe_globals`, for a block."""
    add_safe_globals(entries := list(safe_globals))
    try:
        yield
    finally:
        for entry in entries:
            if entry in _allowed:
                _allowed.remove(entry)


def makers() -> dict[str, Maker]:
    return {
        name: Maker(thing, _with_state, new=partial(thing.__new__, thing), value=thing)
        for thing, name in map(_named, list(_allowed))
    }


def _with_state(thing: Any, state: Any) -> Any:
    if state is None:
        return thing
    if hasattr(type(thing), "__setstate__"):
        thing.__setstate__(state)
        return thing
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes:
        vars(thing).update(attributes)
    for name, value in slots.items():
        setattr(thing, name, value)
    return thing

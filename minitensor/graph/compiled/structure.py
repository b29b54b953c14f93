"""Takes arguments and results apart into tensors and a form that can be compared, and builds them again from that.

Containers and plain objects, such as a cache or a model's output, are *opened*: a trace gets copies, and each call
builds its own. All else is *held*: it is known by its identity, and left to the guard.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import types
from collections.abc import Container, Iterable, Sequence
from typing import Any

from minitensor.base.callers import is_users_class
from minitensor.base.nesting import MOST_DEPTH
from minitensor.core.tensor import Tensor
from minitensor.graph.compiled.refusals import Untraceable
from minitensor.graph.signature import PLAIN
from minitensor.graph.snapshots import are_identical

# A kind and a value; one of the marks below and a place; or a class, the forms of its items, and the names and the
# forms of its attributes.
Form = tuple[Any, ...]
TENSOR, PART, HELD, FLOAT = "tensor", "part", "held", "float"

_MOST_ITEMS = 10_000  # more take too long to describe at each call
_DICTS = dict, collections.OrderedDict, collections.defaultdict
_BASES = *_DICTS, list, set, tuple, slice, types.SimpleNamespace, object
_SIMPLEST = frozenset((type(None), bool, int, str))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


@functools.lru_cache(maxsize=1024)
def _base_of(kind: type) -> type | None:
    """The built-in type that holds its items, if instances can be made with none of their class's code."""
    native = next(x for x in kind.__mro__ if x.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE)
    has_behaviour = kind is object or hasattr(kind, "__del__") or any("__call__" in vars(x) for x in kind.__mro__)
    return native if native in _BASES and not has_behaviour and not hasattr(kind, "n_fields") else None


@functools.lru_cache(maxsize=1024)
def _is_data(kind: type) -> bool:
    """Of the library's own objects, such as generators and optimizers, a copy would not do."""
    base = _base_of(kind)
    return base is not None and (base is not object or is_users_class(kind) or dataclasses.is_dataclass(kind))


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> dict[str, Any]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base) or base is collections.defaultdict)
    members = (item for base in bases for item in vars(base).items())
    return {name: x for name, x in members if isinstance(x, types.MemberDescriptorType)}


def contents_of(value: Any) -> tuple[list[Any], dict[str, Any]]:
    """Its items, in which a dict's keys and values take turns, and its attributes."""
    kind: Any = type(value)
    base: Any = _base_of(kind)
    if base in _DICTS:
        items = [x for pair in base.items(value) for x in pair]
    elif base is slice:
        items = [value.start, value.stop, value.step]
    else:
        items = list(base.__iter__(value)) if base in (list, set, tuple) else []
    own = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    attributes = {"__dict__": value} if own is value else dict(own)  # a dict may serve as its own attributes
    for name, slot in _slots_of(kind).items():
        if hasattr(value, name):
            attributes[name] = slot.__get__(value)
    return items, attributes


def _fill(value: Any, items: list[Any], attributes: dict[str, Any]) -> None:
    kind: Any = type(value)
    base: Any = _base_of(kind)
    if base in _DICTS:
        base.clear(value)
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(value, key, item)
    elif base is list or base is set:
        base.__init__(value, items)
    for name, slot in _slots_of(kind).items():
        if name in attributes:
            slot.__set__(value, attributes.pop(name))
        elif hasattr(value, name):
            slot.__delete__(value)
    if "__dict__" in attributes:
        object.__setattr__(value, "__dict__", value)
    elif kind.__dictoffset__:
        (own := object.__getattribute__(value, "__dict__")).clear()
        own.update(attributes)


class Pieces:
    """What forms refer to by place: tensors, the opened objects that can change, and the held ones."""

    def __init__(self, tensors: Iterable[Tensor] = (), parts: Iterable[Any] = (), held: Iterable[Any] = ()) -> None:
        self.tensors, self.parts, self.held = list(tensors), list(parts), list(held)

    def build(self, form: Form) -> Any:
        kind = form[0]
        if len(form) == 2:
            if type(kind) is not str:
                return form[1]
            if kind is FLOAT:
                return float.fromhex(form[1])
            return (self.tensors if kind is TENSOR else self.parts if kind is PART else self.held)[form[1]]
        base: Any = _base_of(kind)
        if base is slice:
            return slice(*map(self.build, form[1]))
        if base is tuple:
            value = tuple.__new__(kind, map(self.build, form[1]))
            if form[2]:
                _fill(value, [], dict(zip(form[2], map(self.build, form[3]), strict=True)))
            return value
        self.parts.append(value := base.__new__(kind))
        self.refill(value, form)
        return value

    def refill(self, value: Any, form: Form) -> None:
        _, items, names, attributes = form
        _fill(value, list(map(self.build, items)), dict(zip(names, map(self.build, attributes), strict=True)))


class Description(Pieces):
    """Gathers the pieces as it gives forms. It holds the objects whose ids are `known`, whatever they are."""

    def __init__(self, known: Container[int], earlier: Pieces | None = None) -> None:
        """With `earlier`, the pieces of the arguments, it is for results, of which any new object is opened."""
        self.tensors, self.parts, self.held = [], [], []
        self._known, self._can_open, self._count = known, _is_data, 0
        self._forms: dict[int, Form] = {}
        if earlier:
            super().__init__(earlier.tensors, earlier.parts, earlier.held)
            self._can_open = _base_of  # type: ignore[assignment]
            for mark, pieces in (TENSOR, self.tensors), (PART, self.parts), (HELD, self.held):
                self._forms.update({id(x): (mark, place) for place, x in enumerate(pieces)})
        self._is_of_results = earlier is not None

    def form_of(self, value: Any, depth: int = 0) -> Form:
        kind: Any = type(value)
        if kind in _SIMPLEST:
            return kind, value
        if kind is float:
            return FLOAT, value.hex()
        if form := self._forms.get(id(value)):
            return form
        if issubclass(kind, Tensor):  # if it is known, or has attributes of its own, no other can stand in for it
            is_held = not self._is_of_results and (id(value) in self._known or bool(vars(value)))
            return self._add(HELD, self.held, value) if is_held else self._add(TENSOR, self.tensors, value)
        if issubclass(kind, (*PLAIN, complex, range)):
            return kind, value
        if kind is not tuple and (id(value) in self._known or not self._can_open(kind)):
            return self._add(HELD, self.held, value)
        if not issubclass(kind, tuple | slice):
            self._add(PART, self.parts, value)
        return self.opened(value, depth)

    def opened(self, value: Any, depth: int = 0) -> Form:
        items, attributes = (value, {}) if type(value) is tuple else contents_of(value)
        self._count += len(items) + len(attributes)
        if self._count > _MOST_ITEMS or depth > MOST_DEPTH:
            raise Untraceable("its arguments or its results are too large to take apart", is_lasting=True)
        return type(value), self._forms_of(items, depth), tuple(attributes), self._forms_of(attributes.values(), depth)

    def _forms_of(self, values: Iterable[Any], depth: int) -> Sequence[Form]:
        return tuple([self.form_of(x, depth + 1) for x in values])

    def _add(self, mark: str, pieces: list[Any], value: Any) -> Form:
        form = self._forms[id(value)] = mark, len(pieces)
        pieces.append(value)
        return form


def describe_call(args: tuple[Any, ...], kwargs: dict[str, Any], known: Container[int]) -> tuple[Form, Description]:
    described = Description(known)
    return described.opened((args, tuple(kwargs), tuple(kwargs.values()))), described


class Copies:
    """Copies of a call's arguments around other tensors, and what a function then does to them."""

    def __init__(self, form: Form, tensors: Sequence[Tensor], held: Sequence[Any]) -> None:
        self._pieces = Pieces(tensors, (), held)
        self.args, names, values = self._pieces.build(form)
        self.kwargs = dict(zip(names, values, strict=True))
        self._before = list(map(_all_in, self._pieces.parts))

    def describe(self, result: Any, known: Container[int]) -> tuple[Description, Form, list[tuple[int, Form]]]:
        """The forms of the result and of each argument that has changed."""
        described = Description(known, self._pieces)
        parts = enumerate(self._pieces.parts)
        changed = [(place, x) for place, x in parts if not are_identical(_all_in(x), self._before[place])]
        return described, described.form_of(result), [(place, described.opened(x)) for place, x in changed]


def _all_in(part: Any) -> list[Any]:
    items, attributes = contents_of(part)
    return [*items, *attributes, *attributes.values()]

"""Reads from a function's bytecode which names it mentions, and how much of each one's value it can depend on."""

from __future__ import annotations

import dis
import enum
import functools
import re
import types
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple


class Depth(enum.Enum):
    HELD = enum.auto()  # no user's code reads it by name, though the library's may
    LENGTH = enum.auto()
    CONTENTS = enum.auto()  # its items, and the attributes that some code names
    ATTRIBUTES = enum.auto()  # all of them, as under `vars`


Use = Depth | str  # a string is the one key that is looked up


class Mention(NamedTuple):
    kind: Literal["global", "cell", "attribute", "local", "import"]
    name: str
    use: Use


_KINDS: dict[str, Literal["global", "cell", "attribute", "local"]] = {
    "GLOBAL": "global",
    "NAME": "global",
    "DEREF": "cell",
    "CLASSDEREF": "cell",
    "ATTR": "attribute",
    "METHOD": "attribute",
    "SUPER": "attribute",
    "FROM": "attribute",
    "FAST": "local",
}
_CALLS = {"PRECALL", "CALL"}
_PADDING = {"EXTENDED_ARG", "PUSH_NULL", "NOP"}
_MEASURES = {"shape", "ndim", "dtype", "size"}
_BLIND_TO_CONTENTS = {"len", "from_numpy"}  # a tensor on an array's memory is read at each call
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_REFLECTIVE = {*_BY_NAME, "vars", "asdict", "astuple", "replace", "copy", "deepcopy", "str", "repr"}


@functools.lru_cache(maxsize=1024)
def mentions_in(code: types.CodeType) -> frozenset[Mention]:
    """With those of the functions and comprehensions within it, which share its cells."""
    inner = (mentions_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(_own([x for x in dis.get_instructions(code) if x.opname not in _PADDING])).union(*inner)


def _own(steps: Sequence[dis.Instruction]) -> Iterator[Mention]:
    callee = None  # what was loaded just before the dotted path that is being read
    for place, step in enumerate(steps):
        verb, noun, *_ = [*step.opname.split("_"), ""]
        if (kind := _KINDS.get(noun)) != "attribute":
            callee = steps[place - 1].argval if kind and place and steps[place - 1].opname != "LOAD_CONST" else None
        if step.opname == "IMPORT_NAME":
            yield Mention("import", step.argval, Depth.CONTENTS)
        elif step.opname == "LOAD_CONST":
            names = _spelled_names(steps[place - 1].argval, step.argval, steps[place + 1 : place + 5])
            yield from (Mention("attribute", name, Depth.CONTENTS) for name in names)
        elif kind and verb in ("STORE", "DELETE"):
            if kind != "local":
                yield Mention(kind, step.argval, Depth.HELD)
        elif kind and verb in ("LOAD", "IMPORT"):
            following = steps[place + 1 : place + 4]
            if callee in _BY_NAME and (name := _constant_argument(following)):
                yield Mention("attribute", name, Depth.CONTENTS)
                use: Use = Depth.CONTENTS
            else:
                use = _use(callee, following)
            if kind != "local" or use is Depth.ATTRIBUTES:
                # Since Python 3.13, one instruction may load two locals.
                yield Mention(kind, step.argval[0] if isinstance(step.argval, tuple) else step.argval, use)


def _spelled_names(previous: object, constant: object, following: Sequence[dis.Instruction]) -> Sequence[str]:
    """The attributes in `case Kind(name=...)`, `attrgetter("name")`, `"{0.name}".format(...)` and `"name" in args`."""
    if isinstance(constant, tuple):
        return constant if following and following[0].opname == "MATCH_CLASS" else ()
    if not (isinstance(constant, str) and following):
        return ()
    if previous == "attrgetter":
        return constant.split(".")
    if following[0].argval == "format":
        return re.findall(r"\.([A-Za-z_]\w*)(?=[^{}]*})", constant)
    after_path = next((x.opname for x in following[1:] if x.opname != "LOAD_ATTR"), None)
    return [constant] if after_path == "CONTAINS_OP" and following[0].opname != "LOAD_CONST" else ()


def _constant_argument(following: Sequence[dis.Instruction]) -> str | None:
    """The string in `"name")` or `"name", constant)`."""
    names = [step.opname for step in following]
    is_whole = names[:1] == ["LOAD_CONST"] and not _CALLS.isdisjoint(names[1 : 2 + (names[1:2] == ["LOAD_CONST"])])
    return following[0].argval if is_whole and isinstance(following[0].argval, str) else None


def _use(callee: object, following: Sequence[dis.Instruction]) -> Use:
    first, second = following[0], following[min(1, len(following) - 1)]
    if first.opname == "LOAD_ATTR":
        uses = {"__dict__": Depth.ATTRIBUTES} | dict.fromkeys(_MEASURES, Depth.LENGTH)
        return uses.get(first.argval, Depth.CONTENTS)
    if first.opname == "LOAD_CONST" and isinstance(first.argval, str) and second.opname.endswith("_SUBSCR"):
        return first.argval
    if callee in _BLIND_TO_CONTENTS and first.opname in _CALLS and first.arg == 1:
        return Depth.LENGTH
    return Depth.ATTRIBUTES if callee in _REFLECTIVE else Depth.CONTENTS

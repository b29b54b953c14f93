"""Finds the Python state that a trace can depend on, and copies each piece before the trace can touch it.

It starts from the Graph and its modules. Each function of the user's that the trace enters adds the globals and the
cells that its code names, and the attributes that it names of every object reached. What the trace itself makes is
never reached, as only the copies are followed.
"""

from __future__ import annotations

import collections
import configparser
import contextvars
import functools
import inspect
import logging
import os
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from minitensor.base.callers import OURS, is_ours, is_users, is_users_class, package_of
from minitensor.core.node import Edge
from minitensor.core.tensor import Tensor
from minitensor.graph import streams
from minitensor.graph.mentions import Depth, Mention, Use, mentions_in
from minitensor.graph.snapshots import CONTAINERS, Array, Contents, ContextValue, Fields, Snapshot, Table, is_plain
from minitensor.graph.sources import Frame
from minitensor.graph.symbols import is_traced
from minitensor.module.hooks import GLOBAL_HOOKS
from minitensor.module.module import Module
from minitensor.optim.lr_scheduler import LRScheduler

_MOST_HELD_ITEMS = 256  # a longer container that no user's code names is data, such as a vocabulary
_REGISTRIES = "_parameters", "_buffers", "_modules", "_hook_records"
_FOR_STATE_DICTS = "_non_persistent_buffers_set"  # what that holds matters only to code that names it
_ENTRY_POINTS = "build", "function", "forward", "backward", "__call__", "_hook_records"
_OF_FUNCTION = {name: vars(types.FunctionType)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")}
# The standard library's holders of state, whose methods read attributes that no user's code names.
_COLLECTIONS = (
    *(collections.UserDict, collections.UserList, collections.ChainMap, type(os.environ), threading.Event),
    *(configparser.RawConfigParser, configparser.SectionProxy),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet),
)
# The library's functions that give a setting which no signature holds.
_SETTINGS = (
    *("are_deterministic_algorithms_enabled", "get_deterministic_debug_mode", "get_float32_matmul_precision"),
    *("get_num_threads", "is_inference_mode_enabled", "is_initialized"),
)
_DISTRIBUTIONS, _VALIDATES = "minitensor.distributions.", "_validate_args"
_MEMO = type(functools.cache(len))
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]
# What the standard library's wrappers hold, and never change.
_WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
}


class Watch:
    def __init__(self, foresees: bool = False) -> None:
        """With `foresees` there will be no trace, so each function that is named counts as entered."""
        self.tables: dict[int, Table] = {}
        self.contents: dict[int, Contents] = {}
        self.arrays: dict[int, Array] = {}
        self.objects: dict[int, object] = {}  # whose classes and dicts must stay
        self.measured: dict[int, Any] = {}  # the containers whose lengths alone matter
        self.tensors: dict[Tensor, Edge | None] = {}
        self.streams: dict[int, tuple[Any, object]] = {}  # each with its position
        self.memos: list[Any] = []  # functions under `lru_cache`
        self.settings: dict[Callable[[], object], str] = {}  # functions that must give what they did, with their names
        self.entropy_line: str | None = None
        self._foresees = foresees
        self._of_tensor = self.tables[id(Tensor)] = Table(vars(Tensor), "Tensor", Tensor)
        self._pending: collections.deque[tuple[Any, Use, str]] = collections.deque()
        self._reached: dict[tuple[int, Use], object] = {}
        self._attribute_tables: dict[int, tuple[Table, bool]] = {}  # and whether it is a library's namespace
        self._uses = collections.defaultdict[str, set[Use]](set)  # of attributes, by name
        self._methods: set[str] = set()
        self._imports: set[str] = set()
        self._entered: dict[int, frozenset[Mention]] = {}
        self._waiting = collections.defaultdict[int, list[types.FunctionType]](list)  # for their code to be entered
        self._resumptions: dict[Frame, int] = {}
        for name in _ENTRY_POINTS * foresees:
            self._uses[name].add(Depth.CONTENTS)

    # Roots

    def add(self, value: Any, name: str = "", use: Use = Depth.CONTENTS) -> None:
        self._pending.append((value, use, name))
        self._follow_pending()

    def add_attributes(self, attributes: dict[str, Any], owner: str, names: Iterable[str] | None = None) -> None:
        """All of them, or those that are named, while the others change freely."""
        if names is None:
            self._add_attribute_table(self._table(attributes, owner), Depth.HELD)
        else:
            self._table(attributes, owner).keys.update(names)
        self._follow_pending()

    def snapshots(self) -> list[Snapshot]:
        return [*self.tables.values(), *self.contents.values(), *self.arrays.values()]

    def mentions(self, attribute: str) -> bool:
        return attribute in self._uses

    def reached(self) -> dict[int, object]:
        """All that it has come to, by their ids. They are older than the trace."""
        return {id(value): value for value in self._reached.values()}

    def position_of(self, stream: object) -> object:
        return streams.position_of(stream, self._resumptions)

    def finish(self) -> None:
        """A name that is absent matters too, as it may come to hide a class's, or to answer `hasattr`."""
        for table, _ in self._attribute_tables.values():
            table.keys.update(self._uses, self._methods)
        self._of_tensor.keys.update(self._uses.keys() & self._of_tensor.before.keys())

    def ignore_method(self, kind: type, name: str) -> None:
        for table in filter(None, (self.tables.get(id(base)) for base in kind.__mro__)):
            table.keys.discard(name)

    def fingerprints(self) -> dict[str, set[int]]:
        """Checksums of the plain values, by name, for another process to compare."""
        found = collections.defaultdict(set)
        for snapshot in self.snapshots():
            for name, text in snapshot.plain_values():
                found[name].add(zlib.crc32(text))
        return found

    # What the trace runs

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> Callable[[Frame, str], None] | None:
        self._enter(code, namespace)
        self._follow_pending()
        inspected = [x.name for x in mentions_in(code) if x.kind != "attribute" and x.use is Depth.ATTRIBUTES]
        return partial(self._on_event, inspected) if inspected or code.co_flags & inspect.CO_GENERATOR else None

    def _on_event(self, inspected: list[str], frame: Frame, event: str) -> None:
        if event == "call" and frame in self._resumptions:
            self._resumptions[frame] += 1
        for name in inspected:
            if id(value := frame.f_locals.get(name)) in self.objects:
                self.add(value, name, Depth.ATTRIBUTES)

    def imported(self, namespace: dict[str, Any]) -> None:
        name = namespace.get("__name__")
        if name in self._imports or name == "numpy.random":
            self.add(sys.modules.get(name))

    def drew_entropy(self, line: str) -> None:
        self.entropy_line = self.entropy_line or line

    def _enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._entered[id(code)] = mentions = mentions_in(code)
        table = self._table(namespace, str(namespace.get("__name__")))
        for kind, name, use in mentions:
            if kind == "global":
                self._add_keys(table, table.before if name == "globals" else [name], use)
            elif kind == "attribute" and use not in self._uses[name]:
                self._uses[name].add(use)
                for attributes, is_librarys in self._attribute_tables.values():
                    self._follow_attribute(attributes, name, use, is_librarys)
            elif kind == "import":
                self._imports |= (names := {name, name.partition(".")[0]})
                self._pending += ((sys.modules.get(each), use, each) for each in names)
        for function in self._waiting.pop(id(code), ()):
            self._open(function)

    def _open(self, function: types.FunctionType) -> None:
        """Add what a function holds, now that its code is known to run."""
        code = function.__code__
        self._add_keys(self._fields(function, _OF_FUNCTION, code.co_name), ["__defaults__", "__kwdefaults__"])
        self.tables[id(function)].keys.add("__code__")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            for mention in self._entered[id(code)]:
                if mention.kind == "cell" and mention.name == name:
                    table = self._fields(cell, {name: _CELL_CONTENTS}, code.co_name)
                    self._add_keys(table, [name], mention.use)

    # Tables

    def _table(self, live: Any, owner: str) -> Table:
        return self.tables.get(id(live)) or self.tables.setdefault(id(live), Table(live, owner))

    def _fields(self, holder: object, descriptors: dict[str, Any], owner: str) -> Table:
        return self.tables.get(id(holder)) or self.tables.setdefault(
            id(holder), Table(Fields(holder, descriptors), owner)
        )

    def _add_keys(self, table: Table, keys: Iterable[Any], use: Use = Depth.CONTENTS) -> None:
        for key in keys:
            table.keys.add(key)
            self._pending.append((table.before.get(key), use, f"{table.owner}.{key}"))

    def _add_attribute_table(self, table: Table, all_as: Use | None = None, is_librarys: bool = False) -> None:
        if id(table) not in self._attribute_tables:
            self._attribute_tables[id(table)] = table, is_librarys
            for name in self._uses.keys() & table.before.keys():
                for use in self._uses[name]:
                    self._follow_attribute(table, name, use, is_librarys)
        if all_as:
            table.is_whole = True
            self._add_keys(table, (key for key in table.before if key != _FOR_STATE_DICTS), all_as)

    def _follow_attribute(self, table: Table, name: str, use: Use, is_librarys: bool) -> None:
        if name in table.before:
            # `self.modules()` is no reason to follow all of `sys.modules`.
            is_table = is_librarys and isinstance(table.before[name], CONTAINERS)
            self._add_keys(table, [name], Depth.HELD if is_table else use)

    # Following values

    def _follow_pending(self) -> None:
        while self._pending:
            value, use, name = self._pending.popleft()
            if not is_plain(value) and (id(value), use) not in self._reached:
                self._reached[id(value), use] = value
                self._follow(value, use, name)

    def _follow(self, value: Any, use: Use, name: str) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._follow_tensor(value)
        elif issubclass(kind, type):
            self._follow_class(value, use)
        elif issubclass(kind, types.ModuleType):
            is_own = is_users(vars(value))
            all_as = Depth.CONTENTS if is_own and use is Depth.ATTRIBUTES else None
            self._add_attribute_table(self._table(vars(value), value.__name__), all_as, not is_own)
        elif value is os.getenv:
            self._pending.append((os.environ, use, "os.environ"))
        elif kind is _MEMO:
            self._follow_memo(value, use)
        elif kind is types.FunctionType:
            self._follow_function(value, use)
        elif kind in _WRAPPED:
            # A user's function is about to be handed what is bound to it.
            is_bound = kind is partial or (kind is types.MethodType and is_users(getattr(value, "__globals__", {})))
            inner = Depth.CONTENTS if is_bound else use
            self._pending += ((getattr(value, field), inner, name) for field in _WRAPPED[kind])
        elif issubclass(kind, logging.Logger) and use is not Depth.HELD:
            self._follow_logger(value, use)
        elif issubclass(kind, weakref.ref):
            self._pending.append((value(), use, name))
        elif kind is contextvars.ContextVar:
            self._add_keys(self._fields(value, {"value": ContextValue()}, value.name), ["value"])
        elif issubclass(kind, (*CONTAINERS, tuple, frozenset, np.ndarray)):
            self._follow_container(value, use, name)
            if is_users_class(kind):
                self._follow_object(value, use)
        elif use is not Depth.HELD and streams.is_stream(value):
            self.streams.setdefault(id(value), (value, self.position_of(value)))
        elif use is not Depth.HELD or callable(value):
            self._follow_object(value, use)

    def _follow_tensor(self, tensor: Tensor) -> None:
        if is_traced(tensor):
            return
        if edge := self.tensors.setdefault(tensor, tensor._edge):
            self._pending += ((hook, Depth.CONTENTS, "hook") for _, hook in (edge[0].hooks or {}).values())
        if (attributes := self._table(vars(tensor), "tensor")).before:
            self._add_attribute_table(attributes)
        else:
            attributes.is_whole = True  # most have none, and it is quicker to check that than each name

    def _follow_class(self, kind: type, use: Use) -> None:
        """Its methods all matter, as the library and the operators call some that no user's code names."""
        for base in kind.__mro__:
            if id(base) not in self.tables and (is_ours(base) or is_users_class(base)):
                self.tables[id(base)] = table = Table(vars(base), base.__name__, base)
                methods = [name for name, x in table.before.items() if callable(x) or type(x) in _WRAPPED]
                self._methods.update(methods)
                self._add_keys(table, [*methods, *table.before.keys() & {_VALIDATES}], Depth.HELD)
                self._add_attribute_table(table, is_librarys=is_ours(base))
                if is_ours(base) and isinstance(forward := table.before.get("forward"), types.FunctionType):
                    self._add_functional(forward)
            if use is Depth.ATTRIBUTES and is_users_class(base):
                self._add_attribute_table(self.tables[id(base)], Depth.CONTENTS)

    def _add_functional(self, forward: types.FunctionType) -> None:
        """Programs patch the functions of `nn.functional`, which a layer's `forward` calls."""
        if (functional := forward.__globals__.get("functional")) is not None:
            functions = self._table(vars(functional), functional.__name__)
            functions.keys.update(functions.before.keys() & forward.__code__.co_names)

    def _follow_function(self, function: types.FunctionType, use: Use) -> None:
        code = function.__code__
        if code.co_name in _SETTINGS and not code.co_argcount and package_of(function.__globals__) in OURS:
            self.settings[function] = f"{code.co_name}()"
        if not is_users(function.__globals__):  # a decorator's wrapper, perhaps
            cells = (Fields(cell, {"": _CELL_CONTENTS}).get("") for cell in function.__closure__ or ())
            self._pending += ((value, use, code.co_name) for value in cells if callable(value))
            self._pending.append((vars(function).get("registry"), use, function.__name__))  # of `singledispatch`
            return
        if vars(function):
            self._add_attribute_table(self._table(vars(function), code.co_name))
        if id(code) in self._entered:
            self._open(function)
            return
        self._waiting[id(code)].append(function)
        if self._foresees and use is not Depth.HELD:
            self._enter(code, function.__globals__)

    def _follow_memo(self, memo: Any, use: Use) -> None:
        """Its function counts as entered even if the cache answers, as the cache may be cleared."""
        self.memos.append(memo)
        function = memo.__wrapped__
        if use is not Depth.HELD and isinstance(function, types.FunctionType) and is_users(function.__globals__):
            self._enter(function.__code__, function.__globals__)
        self._follow_object(memo, use)

    def _follow_logger(self, logger: logging.Logger, use: Use) -> None:
        """What `isEnabledFor` goes by, and not its cache or its handlers."""
        self._follow_object(logger, use)
        self._add_keys(self._table(vars(logger), logger.name), ["level", "disabled", "parent"])
        self._add_keys(self._table(vars(logger.manager), "logging"), ["_disable"])

    def _follow_container(self, container: Any, use: Use, name: str) -> None:
        is_array = isinstance(container, np.ndarray)
        if use is Depth.HELD and (container.size if is_array else len(container)) > _MOST_HELD_ITEMS:
            return
        # To a subclass of dict, `size` may be a key.
        is_measured = use is Depth.LENGTH and (is_array or type(container) in (*CONTAINERS, tuple))
        if is_measured or isinstance(container, np.memmap):
            self.measured[id(container)] = container
        elif is_array:
            if id(container) not in self.arrays:
                self.arrays[id(container)] = Array(container, name)
        elif isinstance(use, str) and type(container) is dict:
            self._add_keys(self._table(container, name), [use])
        else:
            columns = [container]
            if isinstance(container, CONTAINERS):
                if id(container) not in self.contents:
                    self.contents[id(container)] = Contents(container, name)
                columns = self.contents[id(container)].before
            inner = Depth.HELD if use is Depth.HELD else Depth.CONTENTS
            self._pending += ((item, inner, name) for column in columns for item in column if not is_plain(item))

    def _follow_object(self, value: Any, use: Use) -> None:
        kind = type(value)
        self._follow_class(kind, use)
        slots = {
            name: descriptor
            for base in kind.__mro__
            if "__slots__" in vars(base) and is_users_class(base)
            for name, descriptor in vars(base).items()
            if isinstance(descriptor, types.MemberDescriptorType)
        }
        tables = [self._fields(value, slots, kind.__name__)] if slots else []
        if (attributes := attributes_of(value)) is not None:
            tables.append(self._table(attributes, kind.__name__))
            self._pending.append((attributes.get("__wrapped__"), use, kind.__name__))
        if tables or is_users_class(kind):
            self.objects[id(value)] = value
        # The library reads the attributes of its own objects. Distributions and collections read what those hold too.
        is_librarys = any(map(is_ours, kind.__mro__)) and (callable(value) or issubclass(kind, LRScheduler))
        is_distribution = any(str(base.__module__).startswith(_DISTRIBUTIONS) for base in kind.__mro__)
        reads_all = use is Depth.ATTRIBUTES or is_distribution or issubclass(kind, _COLLECTIONS)
        all_as = Depth.CONTENTS if reads_all else Depth.HELD if is_librarys else None
        for table in tables:
            self._add_attribute_table(table, all_as)
        if issubclass(kind, Module) and attributes:
            for registry in filter(None, map(attributes.get, _REGISTRIES)):
                self._pending.append((registry, Depth.CONTENTS, kind.__name__))
            self._pending.append((GLOBAL_HOOKS, Depth.CONTENTS, "the hooks of all modules"))


def attributes_of(value: object) -> dict[str, Any] | None:
    try:
        attributes = vars(value)
    except TypeError:
        return None
    return attributes if isinstance(attributes, dict) else None

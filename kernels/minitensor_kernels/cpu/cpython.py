"""Built-in Python functions, made at run time against CPython's C API.

A *shortcut* stands for a Python function. It handles that function's commonest case, and calls it for any other, so the
function stays the whole definition. A shortcut holds the GIL throughout and runs no signal's handler, so what it does
between two calls of Python code is one step to other threads, to a fork and to Ctrl-C.

No offset into an object is written down here. They are found in the running interpreter, and are part of the key.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import compiler
from minitensor_kernels.emit import Code, Value

Function = TypeVar("Function", bound=Callable[..., Any])

_ONE_ARGUMENT, _ANY_ARGUMENTS = 0x8, 0x82  # METH_O, and METH_FASTCALL with METH_KEYWORDS
_TYPE_OFFSET, _LENGTH_OFFSET, _ITEMS_OFFSET = object.__basicsize__ - 8, object.__basicsize__, tuple.__basicsize__
_WORD = emit.ir_type("int64")


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def _lasting(record: _MethodDefinition) -> _MethodDefinition:
    """Functions point at it until the very end of the process."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(record))
    return record


@functools.cache
def _of_one_argument(name: str, kernel: Kernel) -> _MethodDefinition:
    return _lasting(_MethodDefinition(name.encode(), compiler.address_of(kernel), _ONE_ARGUMENT))


def built_in(name: str, kernel: Kernel, bound: object) -> Any:
    """A function of one argument, whose code is `kernel(bound, argument)`."""
    return _new_function(ctypes.addressof(_of_one_argument(name, kernel)), bound, None)


def exported(code: Code, name: str) -> Value:
    """The address of one of the interpreter's own objects."""
    module = code.builder.module
    symbol = module.globals.get(name) or ir.GlobalVariable(module, _WORD, name)
    return Value(code, code.builder.ptrtoint(symbol, _WORD), "int64")


def type_of(thing: Value) -> Value:
    return thing.code.load(thing + _TYPE_OFFSET)


@functools.cache
def slot_offsets(kind: type) -> dict[str, int]:
    """Where an instance keeps each slot, found by filling one in and looking."""
    members = {name: x for base in reversed(kind.__mro__) for name, x in vars(base).items()}
    offsets = {}
    probe: object = object.__new__(kind)
    words = (ctypes.c_int64 * (kind.__basicsize__ // 8)).from_address(id(probe))
    for name, member in members.items():
        if isinstance(member, types.MemberDescriptorType):
            member.__set__(probe, marker := functools.partial(bool))  # which can also serve as `__del__`
            offsets[name] = 8 * words[:].index(id(marker))
    return offsets


class Slots:
    """The slots of an object of a known class. `x["name"]` borrows one, which reads as zero while it is unset."""

    def __init__(self, code: Shortcut, ref: Value, kind: type) -> None:
        self._code, self.ref, self._offsets = code, ref, slot_offsets(kind)

    def __getitem__(self, name: str) -> Value:
        return self._code.load(self.ref + self._offsets[name])

    def __setitem__(self, name: str, value: Value) -> None:
        before = self[name]
        self._code.store(self.ref + self._offsets[name], self._code.shared(value))
        self._code.drop(before)

    def add(self, name: str, change: Value | int) -> Value:
        """To an integer. Gives the sum."""
        total = self._code.integer(self[name]) + change
        self[name] = self._code.own("PyLong_FromLongLong", total)
        return total


class Shortcut(Code):
    """The body of a shortcut. Objects are addresses, and every new reference is dropped as the function returns."""

    def __init__(self, module: ir.Module, constants: Sequence[str]) -> None:
        function = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * 4), compiler.ENTRY)
        super().__init__(ir.IRBuilder(function.append_basic_block()))
        self._names, self._cells = constants, list[ir.Value]()
        self._self, *self._given = (Value(self, argument, "int64") for argument in function.args)
        self.function = self.item(self._self, 0)  # which it stands for
        self._passed, self._passed_count = map(self.variable, self._given[:2])
        self._result, self._exit, self._detour = self.variable(0), *(function.append_basic_block() for _ in range(2))
        self.none, self.true, self.false = (exported(self, f"_Py_{x}Struct") for x in ("None", "True", "False"))

    def arguments(self, count: int, default: Value | None = None) -> list[Value]:
        """Positional ones. The last may be left out if it has a default."""
        first, given, keywords = self._given
        self.require((keywords == 0) & (given <= count) & (given >= count - (default is not None)))
        last = self.variable(0 if default is None else default)
        with self.when(given == count):
            last.value = self.load(first + 8 * (count - 1))
        return [*self.words(first, count - 1), last.value]

    def all_arguments(self) -> Sequence[Value]:
        """The address of however many positional ones there are, and their count."""
        self.require(self._given[2] == 0)
        return self._given[:2]

    def constant(self, name: str) -> Value:
        return self.item(self._self, 1 + self._names.index(name))

    # Ways out

    def _leave(self, condition: Value, block: ir.Block) -> None:
        with self.builder.if_then(condition.ir, likely=False):
            self.builder.branch(block)

    def require(self, condition: Value) -> None:
        """Or else call the Python function. Nothing that it would do again may have been done."""
        self._leave(~condition, self._detour)

    def pass_on(self, *arguments: Value) -> None:
        """From here on, `require` calls the Python function with these in place of those that were given."""
        self._passed.value, self._passed_count.value = self._listed(arguments), self.value(len(arguments))

    def raise_if(self, condition: Value) -> None:
        """The exception that has been set."""
        self._leave(condition, self._exit)

    def give(self, result: Value) -> None:
        self._result.value = self.shared(result)
        self.builder.branch(self._exit)

    def finish(self) -> None:
        self.builder.position_at_end(self._detour)
        arguments = self._passed.value, self._passed_count.value, self._given[2]
        self._result.value = self.call("PyObject_Vectorcall", self.function, *arguments)
        self.builder.branch(self._exit)
        self.builder.position_at_end(self._exit)
        for cell in reversed(self._cells):
            self.drop(Value(self, self.builder.load(cell), "int64"))
        self.builder.ret(self._result.value.ir)

    # References

    def shared(self, thing: Value) -> Value:
        """One more reference to it, for something that will keep that."""
        self.call("Py_IncRef", thing, result=None)
        return thing

    def drop(self, thing: Value) -> None:
        with self.when(thing != 0):
            self.call("Py_DecRef", thing, result=None)

    def own(self, function: str, *arguments: Value | int, raises: bool = True) -> Value:
        """Call a function of the API that gives a new reference. In a loop, that lasts until the next turn's."""
        new = self.keep(self.call(function, *arguments))
        if raises:
            self.raise_if(new == 0)
        return new

    def keep(self, new: Value) -> Value:
        with self.builder.goto_entry_block():
            self._cells.append(cell := self.builder.alloca(_WORD))
            self.builder.store(_WORD(0), cell)
        before = Value(self, self.builder.load(cell), "int64")
        self.builder.store(new.ir, cell)
        self.drop(before)
        return new

    # Objects

    def slots(self, thing: Value, kind: type) -> Slots:
        return Slots(self, thing, kind)

    def new(self, kind: type, /, **values: Value) -> Slots:
        """An instance of a class that is among the constants. Its `__init__` is not called."""
        for value in values.values():
            self.shared(value)  # first, as to allocate may collect garbage, and so run any Python
        made = self.slots(self.own("PyType_GenericAlloc", self.constant(kind.__name__), 0), kind)
        for name, value in values.items():
            self.store(made.ref + slot_offsets(kind)[name], value)
        return made

    def is_instance(self, thing: Value, kind: type) -> Value:
        answer = self.variable(type_of(thing) == self.constant(kind.__name__))
        with self.when(~answer.value):
            answer.value = self.status("PyType_IsSubtype", type_of(thing), self.constant(kind.__name__)) != 0
        return answer.value

    def attribute(self, thing: Value, name: str, usual: type | None = None) -> Value:
        """One whose name is among the constants. An instance of just the `usual` class has it in a slot."""
        found = self.variable(0)
        if usual is not None:
            with self.when(type_of(thing) == self.constant(usual.__name__)):
                found.value = self.keep(self.shared(self.slots(thing, usual)[name]))
        with self.when(found.value == 0):
            found.value = self.own("PyObject_GetAttr", thing, self.constant(name))
        return found.value

    def look_up(self, table: Value, key: Value) -> Value:
        """Borrows a dict's value, or gives zero. To hash may run Python, and so raise, if only for Ctrl-C."""
        found = self.call("PyDict_GetItemWithError", table, key)
        with self.when(found == 0):
            self.raise_if(self.call("PyErr_Occurred") != 0)
        return found

    def _listed(self, arguments: Sequence[Value]) -> Value:
        with self.builder.goto_entry_block():
            listed = self.stack(len(arguments))
        for place, argument in enumerate(arguments):
            self.store(listed + 8 * place, argument)
        return listed

    def invoke(self, function: Value, *arguments: Value, raises: bool = True) -> Value:
        return self.own("PyObject_Vectorcall", function, self._listed(arguments), len(arguments), 0, raises=raises)

    def status(self, function: str, *arguments: Value) -> Value:
        """Call a function of the API that gives a C int, which is negative for an exception."""
        answer = self.call(function, *arguments, result="int32")
        self.raise_if(answer < 0)
        return answer

    def integer(self, thing: Value) -> Value:
        """Of an int that is known to fit."""
        return self.call("PyLong_AsLong", thing)

    def boolean(self, condition: Value) -> Value:
        return emit.select(condition, self.true, self.false)

    # Tuples

    def length(self, items: Value) -> Value:
        return self.load(items + _LENGTH_OFFSET)

    def item(self, items: Value, index: Value | int) -> Value:
        return self.load(items + _ITEMS_OFFSET + index * 8)

    def fill(self, items: Value, start: Value | int, *values: Value) -> None:
        """Places in a new one."""
        for place, value in enumerate(values):
            self.store(items + _ITEMS_OFFSET + (start + place) * 8, self.shared(value))

    def tuple(self, *values: Value) -> Value:
        self.fill(made := self.own("PyTuple_New", len(values)), 0, *values)
        return made

    @contextmanager
    def each(self, items: Value) -> Iterator[Sequence[Value]]:
        """A loop that gives each index and item."""
        with self.loop(0, self.length(items)) as index:
            yield index, self.item(items, index)

    def map(self, items: Value, function: Callable[[Value, Value], Value]) -> Value:
        """A tuple of `function(index, item)`."""
        made = self.own("PyTuple_New", self.length(items))
        with self.each(items) as (index, item):
            self.fill(made, index, function(index, item))
        return made

    def any(self, items: Value, test: Callable[[Value], Value]) -> Value:
        found = self.variable(False, "bool")
        with self.each(items) as (_, item):
            found.value |= test(item)
        return found.value


class _Body:
    """The code that some shortcuts share. It is compiled when one of them is first called."""

    by_name: ClassVar[dict[str, _Body]] = {}

    def __init__(self, emit_it: Callable[[Shortcut], None], constants: tuple[str, ...], *kinds: type) -> None:
        self.emit, self.constants, self._kinds = emit_it, constants, kinds
        # This has a built-in's own parameters, so until then a shortcut calls its `self`.
        for_now = ctypes.cast(ctypes.pythonapi.PyObject_Vectorcall, ctypes.c_void_p)
        self.record = _lasting(_MethodDefinition(emit_it.__name__.lstrip("_").encode(), for_now, _ANY_ARGUMENTS))

    def compile(self) -> None:
        source = hashlib.sha256(Path(inspect.getfile(self.emit)).read_bytes()).hexdigest()
        layouts = _TYPE_OFFSET, _ITEMS_OFFSET, *(tuple(slot_offsets(kind).items()) for kind in self._kinds)
        _Body.by_name[name := f"{self.emit.__qualname__} {source}"] = self
        self.record.function = compiler.address_of(Kernel("cpu.cpython", "build_shortcut", (name, layouts)))


def build_shortcut(name: str, layouts: object) -> ir.Module:
    body = _Body.by_name[name]
    body.emit(code := Shortcut(module := ir.Module(), body.constants))
    code.finish()
    return module


class _Bound(tuple[Any, ...]):
    """A shortcut's `self`: the function that it stands for, its constants, and its body."""

    __slots__ = ()

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        self[-1].compile()
        return self[0](*args, **keywords)


_shared_body = functools.cache(_Body)


def shortcut(function: Function, body: Callable[[Shortcut], None], *named: type | str, **constants: Any) -> Function:
    """`named` are the classes whose slots the body uses and the attributes that it looks up, as more constants."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return function
    kinds = [x for x in named if isinstance(x, type)]
    constants |= {x.__name__: x for x in kinds} | {x: sys.intern(x) for x in named if isinstance(x, str)}
    shared = _shared_body(body, tuple(constants), *kinds)
    bound = _Bound((function, *constants.values(), shared))
    return cast(Function, _new_function(ctypes.addressof(shared.record), bound, None))

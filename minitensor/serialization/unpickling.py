"""Reading a pickle as data. Python's own unpickler is never used, and nothing is imported on a file's word.

`parse` turns the instructions into a tree, in which a call is only noted down. `build` then makes values of the tree,
with the functions of a given table and no others.
"""

import io
import pickletools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from minitensor.serialization import limits
from minitensor.serialization.errors import Unreadable, interpreting
from minitensor.serialization.header import bytes_left
from minitensor.serialization.limits import of_type

_INSTRUCTIONS: dict[bytes, tuple[str, Any]] = {
    x.code.encode("latin1"): (x.name, x.arg and x.arg.reader) for x in pickletools.opcodes
}
_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE"}
_LITERALS |= {"SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8", "NONE"}
_TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_CONTAINERS = {"EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET", "FROZENSET", "REDUCE", "NEWOBJ", "BINPERSID"}
_LONGEST_LINE = 256  # only names and old bools come as lines
_MOST_MARKS = 2 * limits.MAX_DEPTH
_EXPANSION = 4  # an array's bytes are made twice, as bytes and as an array; this leaves room to spare


class Maker(NamedTuple):
    """What a callable's name stands for. `finish(value, state)` gives the value once its state is known."""

    make: Callable[..., Any]
    finish: Callable[[Any, Any], Any] | None = None
    passable: bool = False  # whether it may be an argument of another
    new: Callable[..., Any] | None = None  # makes an object without its `__init__`, where that differs from `make`
    value: Any = None  # the class or the function itself, if a file may hold that

    def without_init(self) -> "Maker":
        return self._replace(make=self.new or self.make)

    def as_value(self) -> Any:
        if self.value is None and not self.passable:
            raise ValueError("it holds a function or a class as a value")
        return self if self.value is None else self.value

    def build(self, arguments: list[Any], state: Any, items: list[Any]) -> Any:
        """`items` are a container's members, or a dict's keys and values in turn."""
        value = self.make(*arguments)
        if self.finish:
            value = self.finish(value, state)
        elif state is not None:
            raise ValueError(f"a {type(value).__name__} has no state")
        if not items:
            return value
        if isinstance(value, dict):
            for key, item in zip(items[::2], items[1::2], strict=True):
                value[key] = item
        elif isinstance(value, deque | list):
            value.extend(items)
        else:
            of_type(set, value).update(items)
        return value


_DICT, _SET = Maker(dict), Maker(set)


@dataclass(eq=False, slots=True)
class _Call:
    maker: Maker
    arguments: tuple[Any, ...] = ()
    items: list[Any] = field(default_factory=list)
    state: Any = None


class Pickle(NamedTuple):
    tree: Any
    size: int  # in bytes


class _Bounded:
    """A stream that checks each length against what there is, before memory is taken for it."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size, self.used = stream, size, 0

    def read(self, count: int) -> bytes:
        self.used = used = self.used + count
        if used > self._size:
            raise Unreadable("it is truncated: its pickle ends early")
        if used > limits.MAX_PICKLE_BYTES:
            raise Unreadable(f"its pickle is longer than the limit of {limits.MAX_PICKLE_BYTES} bytes")
        data = self._stream.read(count)
        while len(data) < count and (more := self._stream.read(count - len(data))):
            data += more
        return data

    def readline(self) -> bytes:
        line = b""
        if isinstance(self._stream, io.BufferedIOBase):
            line = self._stream.readline(max(min(_LONGEST_LINE, self._size - self.used), 0))
            self.used += len(line)
        while not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
            line += self.read(1) or b"\n"
        return line


class _Parser:
    def __init__(self, names: Mapping[str, Any], outside: Callable[[Any], Callable[[], Any]] | None) -> None:
        self._names, self._outside = names, outside
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._containers = 0

    def step(self, instruction: str, argument: Any) -> None:
        """Any instruction but a literal, which stands for its argument."""
        match instruction:
            case "TUPLE":
                items = self._since_mark()
                self.stack.append(tuple(items))
            case "BINGET" | "LONG_BINGET":
                self.stack.append(self._memo[argument])
            case "MARK":
                if len(self._below_marks) > _MOST_MARKS:
                    raise ValueError(f"it is nested more than {limits.MAX_DEPTH} deep")
                self._below_marks.append(self.stack)
                self.stack = []
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "PROTO" | "FRAME":
                pass
            case "APPEND" | "APPENDS":
                items = self._take(1) if instruction == "APPEND" else self._since_mark()
                target = self.stack[-1]
                (target.items if type(target) is _Call else of_type(list, target)).extend(items)
            case "SETITEM" | "SETITEMS" | "ADDITEMS":
                items = self._take(2) if instruction == "SETITEM" else self._since_mark()
                of_type(_Call, self.stack[-1]).items.extend(items)
            case "BUILD":
                state = self.stack.pop()
                of_type(_Call, self.stack[-1]).state = state
            case _:
                value = self._value(instruction, argument)  # which may change to another stack
                self.stack.append(value)
                self._containers += instruction in _CONTAINERS
                if self._containers > limits.MAX_VALUES:
                    raise ValueError(f"it has more than {limits.MAX_VALUES} values")

    def _value(self, instruction: str, argument: Any) -> Any:
        if instruction in _TUPLE_LENGTHS:
            return tuple(self._take(_TUPLE_LENGTHS[instruction]))
        match instruction:
            case "BINSTRING" | "SHORT_BINSTRING":
                return _python_2_string(argument)
            case "NEWTRUE" | "NEWFALSE":
                return instruction == "NEWTRUE"
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT" | "EMPTY_SET":
                return _Call(_DICT if instruction == "EMPTY_DICT" else _SET)
            case "FROZENSET":
                return _Call(Maker(frozenset), (self._since_mark(),))
            case "GLOBAL":
                return self._named(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._named(*(of_type(str, part) for part in self._take(2)))
            case "REDUCE" | "NEWOBJ":
                maker, arguments = self._take(2)
                maker = of_type(Maker, maker)
                return _Call(maker if instruction == "REDUCE" else maker.without_init(), of_type(tuple, arguments))
            case "BINPERSID" if self._outside:
                return _Call(Maker(self._outside(self.stack.pop())))
        raise Unreadable(f"its pickle has the instruction {instruction}, which is not supported")

    def _named(self, module: str, name: str) -> Any:
        full = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full not in self._names:
            raise Unreadable(
                f"its pickle names {full!r:.200}, which is refused (nothing in it was run). Only plain values and "
                "dense tensors of minitensor's dtypes load, and what serialization.add_safe_globals allows; of a "
                "model, save the state_dict()"
            )
        return self._names[full]

    def _take(self, count: int) -> list[Any]:
        if (start := len(self.stack) - count) < 0:
            raise ValueError("an instruction lacks its operands")
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def _since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._below_marks.pop()
        return items


def _python_2_string(latin1: str) -> str:
    """It may be text, which was UTF-8 as a rule, or an array's bytes."""
    try:
        return latin1.encode("latin1").decode()
    except UnicodeDecodeError:
        return latin1


def parse(
    stream: BinaryIO,
    names: Mapping[str, Any],
    outside: Callable[[Any], Callable[[], Any]] | None = None,
    size: int | None = None,
) -> Pickle:
    """Read one pickle, and leave the stream just after it. `names` gives a `Maker` or a constant for each known name.

    `outside` is shown each reference to data outside the pickle, and gives a function that will fetch it for `build`.
    """
    parser, source = _Parser(names, outside), _Bounded(stream, bytes_left(stream) if size is None else size)
    with interpreting("its pickle"):
        for _ in range(limits.MAX_INSTRUCTIONS):
            instruction, read_argument = _INSTRUCTIONS[source.read(1)]
            if instruction == "STOP":
                break
            if instruction in _LITERALS:
                parser.stack.append(read_argument and read_argument(source))
            else:
                parser.step(instruction, read_argument and read_argument(source))
        else:
            raise Unreadable(f"its pickle has more than {limits.MAX_INSTRUCTIONS} instructions")
        (tree,) = parser.stack
    return Pickle(tree, source.used)


def build(pickle: Pickle) -> Any:
    with interpreting("its pickle"):
        return _Builder(_EXPANSION * pickle.size).build(pickle.tree, 0)


class _Builder:
    """Containers are unfolded and counted each time they appear, so the limits hold for the result as it is walked."""

    def __init__(self, most_bytes: int) -> None:
        self._values_left, self._bytes_left = limits.MAX_VALUES, most_bytes
        self._made: dict[_Call, Any] = {}

    def build(self, node: Any, depth: int) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise ValueError(f"it has more than {limits.MAX_VALUES} values")
        if type(node) is Maker:
            return node.as_value()
        if type(node) not in (list, tuple, _Call):
            return node
        if depth >= limits.MAX_DEPTH:
            raise ValueError(f"it is nested more than {limits.MAX_DEPTH} deep, or has a cycle")
        if type(node) is not _Call:
            return type(node)(self._each(node, depth))
        if node in self._made:
            return self._made[node]
        value = self._call(node, depth)
        if not isinstance(value, dict | set | frozenset | tuple | deque):
            self._made[node] = value
        return value

    def _each(self, nodes: Any, depth: int) -> list[Any]:
        return [self.build(node, depth + 1) for node in nodes]

    def _call(self, call: _Call, depth: int) -> Any:
        arguments = self._each(call.arguments, depth)
        state = None if call.state is None else self.build(call.state, depth + 1)
        value = call.maker.build(arguments, state, self._each(call.items, depth))
        if isinstance(value, bytes | bytearray | np.ndarray):
            self._bytes_left -= value.nbytes if isinstance(value, np.ndarray) else len(value)
            if self._bytes_left < 0:
                raise ValueError(f"its arrays take over {_EXPANSION} times its own size")
        return value

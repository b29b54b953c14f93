"""Expression trees over buffers, which pointwise and reduction kernels evaluate element by element.

A tree lowers to `Instruction`s that hold no size, address or number. They are the key of the compiled kernel, so one
kernel serves every shape and every scalar.

No node changes once it is made. They are not frozen only because that makes them slower to build.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from minitensor_kernels import layout, scalar
from minitensor_kernels.dtypes import ITEMSIZE, is_float, is_half
from minitensor_kernels.emit import Value
from minitensor_kernels.layout import Shape


@dataclass(slots=True, unsafe_hash=True)
class Late:
    """An integer known only at launch: the sum of at most two of the launch's operands, and a constant."""

    operands: tuple[int, ...]
    constant: int = 0
    aligned: bool = True  # whether the operands add up to a multiple of 16

    def __add__(self, constant: int) -> Late:
        return Late(self.operands, self.constant + constant, self.aligned)

    def is_multiple_of(self, size: int) -> bool:
        return self.aligned and self.constant % size == 0


def _operator(name: str, *, swap: bool = False) -> Callable[[Expr, Expr | float], Expr]:
    return (lambda x, y: call(name, y, x)) if swap else (lambda x, y: call(name, x, y))


@dataclass(eq=False)
class Expr:
    dtype: str

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Expr:
        return call("neg", self)

    def to(self, dtype: str) -> Expr:
        if dtype == self.dtype:
            return self
        return Call(dtype, "cast", (self.to("float32") if is_half(dtype) else self,))

    def widen(self) -> Expr:
        return Call("float32", "cast", (self,)) if is_half(self.dtype) else self


@dataclass(eq=False)
class Call(Expr):
    function: str
    arguments: tuple[Expr, ...]


@dataclass(eq=False)
class Number(Expr):
    """An int64, or the bits of a float64, that reaches the kernel as an argument."""

    word: int | Late


@dataclass(eq=False)
class Strided(Expr):
    """A leaf that differs from element to element. Strides count elements."""

    shape: Shape
    strides: Shape

    def permute(self, *order: int) -> Self:
        return self.restride([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def expand(self, shape: Sequence[int]) -> Self:
        return self.restride(shape, layout.broadcast_strides(self.shape, self.strides, shape))

    def unsqueeze(self, *dims: int) -> Self:
        """Insert dimensions of size 1, which end up at these positions."""
        shape, strides = list(self.shape), list(self.strides)
        for dim in sorted(dims):
            shape.insert(dim, 1)
            strides.insert(dim, 0)
        return self.restride(shape, strides)

    def restride(self, shape: Sequence[int], strides: Sequence[int]) -> Self:
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Position(Strided):
    """The element's indices times the strides, as an int64. No memory is read."""

    def restride(self, shape: Sequence[int], strides: Sequence[int]) -> Position:
        return Position(self.dtype, tuple(shape), tuple(strides))


@dataclass(eq=False)
class Buffer(Strided):
    address: Late

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def byte_strides(self) -> Shape:
        itemsize = ITEMSIZE[self.dtype]
        return tuple([stride * itemsize for stride in self.strides])

    def restride(self, shape: Sequence[int], strides: Sequence[int]) -> Buffer:
        return Buffer(self.dtype, tuple(shape), tuple(strides), self.address)

    def slice(self, dim: int, start: int, size: int, step: int = 1) -> Buffer:
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = size, strides[dim] * step
        address = self.address + start * self.strides[dim] * self.itemsize
        return Buffer(self.dtype, tuple(shape), tuple(strides), address)

    def reshape(self, *shape: int) -> Buffer:
        if not layout.is_dense(self.shape, self.strides) or math.prod(shape) != self.numel:
            raise ValueError(f"cannot reshape {self} to {shape}")
        return self.restride(shape, layout.dense_strides(shape))


def number(value: float) -> Number:
    if isinstance(value, float):
        return Number("float64", struct.unpack("q", struct.pack("d", value))[0])
    return Number("int64", int(value))


def position(shape: Sequence[int], dim: int | None = None) -> Position:
    """Each element's index along `dim`, or its row-major index among all elements."""
    strides = layout.dense_strides(shape) if dim is None else tuple(int(d == dim) for d in range(len(shape)))
    return Position("int64", tuple(shape), strides)


def call(function: str, *arguments: Expr | float) -> Expr:
    """Call a function of `scalar.FUNCTIONS`. Plain numbers and `Number`s take the dtype of the other operands.

    Half-precision operands are read as float32, and so the result is float32 too.
    """
    values = [x.widen() if isinstance(x, Expr) else number(x) for x in arguments]
    condition = [values.pop(0).to("bool")] if function == "where" else []
    typed = [x.dtype for x in values if type(x) is not Number]
    dtype = typed[0] if typed else "float64" if any(is_float(x.dtype) for x in values) else "int64"
    if len(typed) < len(values):
        values = [x.to(dtype) if type(x) is Number else x for x in values]
    return Call(scalar.RESULT_DTYPES.get(function, dtype), function, (*condition, *values))


def where(condition: Expr, chosen: Expr | float, otherwise: Expr | float) -> Expr:
    return call("where", condition, chosen, otherwise)


# (function, dtype, *arguments). An argument is an earlier instruction's place; for "leaf" and "number", the leaf's.
Instruction = tuple[str | int, ...]


class Narrowed(NamedTuple):
    """The bits of a float64, to be rounded to those of a float32 on their way to the kernel."""

    word: int | Late


class Lowered(NamedTuple):
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    leaves: list[Strided]
    numbers: list[int | Late | Narrowed]


def lower(expressions: Sequence[Expr], narrow: bool = False) -> Lowered:
    """Flatten trees into instructions. A subtree that appears twice is evaluated once.

    With `narrow`, a number that is wanted as float32 arrives as one, for devices on which float64 is slow.
    """
    instructions: list[Instruction] = []
    places: dict[Expr, int] = {}
    leaves: list[Strided] = []
    numbers: list[int | Late | Narrowed] = []

    def visit(node: Expr) -> int:
        if type(node) is Call:
            source = node.arguments[0] if narrow and node.function == "cast" else None
            if type(source) is Number and (source.dtype, node.dtype) == ("float64", "float32"):
                instructions.append(("number", node.dtype, len(numbers)))
                numbers.append(Narrowed(source.word))
            else:
                instruction: Instruction = node.function, node.dtype
                for x in node.arguments:
                    instruction += (places[x] if x in places else visit(x),)
                instructions.append(instruction)
        elif type(node) is Number:
            instructions.append(("number", node.dtype, len(numbers)))
            numbers.append(node.word)
        elif isinstance(node, Strided):
            instructions.append(("leaf", node.dtype, len(leaves)))
            leaves.append(node)
        places[node] = place = len(instructions) - 1
        return place

    results = tuple([places[x] if x in places else visit(x) for x in expressions])
    return Lowered(tuple(instructions), results, leaves, numbers)


def leaves_of(values: Iterable[Expr | float]) -> list[Strided]:
    """Those that `lower` would find, in its order."""
    pending, seen, leaves = [*values][::-1], set[Expr](), []
    while pending:
        if type(node := pending.pop()) is Call:
            if node not in seen:
                seen.add(node)
                pending += node.arguments[::-1]
        elif isinstance(node, Strided) and node not in seen:
            seen.add(node)
            leaves.append(node)
    return leaves


def evaluate(
    instructions: Sequence[tuple],
    leaves: Sequence[Value],
    numbers: Sequence[Value],
    apply: Callable[..., Value] = lambda function, *operands: scalar.FUNCTIONS[function](*operands),
) -> list[Value]:
    """Emit the instructions, and return the value of each. A device may `apply` functions in its own way."""
    values: list[Value] = []
    for function, dtype, *arguments in instructions:
        if function == "leaf":
            values.append(leaves[arguments[0]])
        elif function == "number":
            values.append(numbers[arguments[0]].to("int32" if dtype == "float32" else "int64").bits(dtype))
        elif function == "cast":
            values.append(values[arguments[0]].to(dtype))
        else:
            values.append(apply(function, *(values[place] for place in arguments)))
    return values

"""Write LLVM IR as ordinary Python arithmetic.

A `Value` is a typed scalar or vector in a register, and its operators emit instructions. `Code` is the function being
written: it has the loops, branches, variables and memory accesses. Addresses are int64 values, counted in bytes.

No instruction carries a fast-math flag, so LLVM neither reorders a sum nor fuses a multiply with an add.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from minitensor_kernels.dtypes import ITEMSIZE, is_float, is_half, is_signed


def ir_type(dtype: str, lanes: int = 1) -> ir.Type:
    """A half-precision value is held as its 16 bits. It can be moved and converted, but not computed with."""
    if is_float(dtype) and not is_half(dtype):
        element = ir.FloatType() if dtype == "float32" else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype == "bool" else 8 * ITEMSIZE[dtype])
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _mangled(dtype: str, lanes: int) -> str:
    element = (
        "i1" if dtype == "bool" else f"{'f' if is_float(dtype) and not is_half(dtype) else 'i'}{8 * ITEMSIZE[dtype]}"
    )
    return element if lanes == 1 else f"v{lanes}{element}"


def _arithmetic(signed: str, unsigned: str = "", floating: str = "", *, swap: bool = False) -> Callable[..., Value]:
    def operator(self: Value, other: Value | float) -> Value:
        left, right = reversed(self.match(other)) if swap else self.match(other)
        name = floating if is_float(left.dtype) else signed if is_signed(left.dtype) else unsigned or signed
        return left.like(getattr(self.code.builder, name)(left.ir, right.ir))

    return operator


def _comparison(symbol: str) -> Callable[..., Any]:
    def operator(self: Value, other: Value | float) -> Value:
        left, right = self.match(other)
        if is_float(left.dtype):
            name = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        else:
            name = "icmp_signed" if is_signed(left.dtype) else "icmp_unsigned"
        return left.like(getattr(self.code.builder, name)(symbol, left.ir, right.ir), "bool")

    return operator


class Value:
    """A scalar or a vector. `//` and `%` truncate, as in C; a scalar beside a vector is repeated in every lane."""

    def __init__(self, code: Code, register: ir.Value, dtype: str, lanes: int = 1) -> None:
        self.code, self.ir, self.dtype, self.lanes = code, register, dtype, lanes

    __add__ = __radd__ = _arithmetic("add", floating="fadd")
    __mul__ = __rmul__ = _arithmetic("mul", floating="fmul")
    __sub__ = _arithmetic("sub", floating="fsub")
    __rsub__ = _arithmetic("sub", floating="fsub", swap=True)
    __truediv__ = _arithmetic("", floating="fdiv")
    __rtruediv__ = _arithmetic("", floating="fdiv", swap=True)
    __floordiv__ = _arithmetic("sdiv", "udiv")
    __mod__ = _arithmetic("srem", "urem", "frem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr", "lshr")
    __eq__ = _comparison("==")
    __ne__ = _comparison("!=")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")

    def __neg__(self) -> Value:
        return self.like(self.code.builder.fneg(self.ir)) if is_float(self.dtype) else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == "bool" else -1)

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time: use select() or Code.when()")

    def like(self, register: ir.Value, dtype: str | None = None) -> Value:
        return Value(self.code, register, dtype or self.dtype, self.lanes)

    def match(self, other: Value | float) -> tuple[Value, Value]:
        """This value and another of the same dtype, with equal lanes."""
        other = self.code.value(other, self.dtype)
        if other.dtype != self.dtype:
            raise TypeError(f"cannot combine {self.dtype} with {other.dtype}")
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        empty = ir.Constant(ir_type(self.dtype, lanes), ir.Undefined)
        first = self.code.builder.insert_element(empty, self.ir, ir_type("int32")(0))
        vector = Value(self.code, first, self.dtype, lanes)
        return vector.shuffle(vector, [0] * lanes)

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        """The chosen lanes, numbered through this vector and then through `other`."""
        builder = self.code.builder
        if len(picks) == 1:
            return Value(self.code, builder.extract_element(self.ir, ir_type("int32")(picks[0])), self.dtype)
        mask = ir.Constant(ir_type("int32", len(picks)), list(picks))
        return Value(self.code, builder.shuffle_vector(self.ir, other.ir, mask), self.dtype, len(picks))

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes into a scalar, half against half."""
        value = self
        while value.lanes > 1:
            half = value.lanes // 2
            value = combine(value.shuffle(value, range(half)), value.shuffle(value, range(half, 2 * half)))
        return value

    def as_bits(self) -> Value:
        """Up to 32 bools as one int64, with the first lane in its lowest bit."""
        builder = self.code.builder
        return Value(
            self.code, builder.zext(builder.bitcast(self.ir, ir.IntType(self.lanes)), ir_type("int64")), "int64"
        )

    def bits(self, dtype: str) -> Value:
        """The same bits, read as another dtype of equal size."""
        return self.like(self.code.builder.bitcast(self.ir, ir_type(dtype, self.lanes)), dtype)

    def to(self, dtype: str) -> Value:
        """Convert as C does. Integers wrap, and a float beyond int64 is first read as int64's least value."""
        if dtype == self.dtype:
            return self
        if is_half(self.dtype):
            return self.code.widen(self).to(dtype)
        if is_half(dtype):
            return self.code.narrow(self.to("float32"), dtype)
        if dtype == "bool":
            return self != 0
        builder = self.code.builder
        widens = self.dtype == "bool" or ITEMSIZE[dtype] > ITEMSIZE[self.dtype]
        if is_float(self.dtype) and not is_float(dtype):
            whole = self.like(builder.fptosi(self.ir, ir_type("int64", self.lanes)), "int64")
            return select(self.code.intrinsic("fabs", self) < 2.0**63, whole, -(2**63)).to(dtype)
        if is_float(self.dtype):
            convert = builder.fpext if widens else builder.fptrunc
        elif is_float(dtype):
            convert = builder.sitofp if is_signed(self.dtype) else builder.uitofp
        elif widens:
            convert = builder.sext if is_signed(self.dtype) else builder.zext
        else:
            convert = builder.trunc
        return self.like(convert(self.ir, ir_type(dtype, self.lanes)), dtype)


def select(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    code = condition.code
    first = code.value(chosen, otherwise.dtype if isinstance(otherwise, Value) else "int64")
    first, second = first.splat(max(first.lanes, condition.lanes)).match(otherwise)
    return first.like(code.builder.select(condition.splat(first.lanes).ir, first.ir, second.ir))


def least(a: Value, b: Value | int) -> Value:
    return select(a < b, a, b)


def greatest(a: Value, b: Value | int) -> Value:
    return select(a > b, a, b)


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._initial, self._builder = initial, initial.code.builder
        with self._builder.goto_entry_block():
            self._cell = self._builder.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._initial.like(self._builder.load(self._cell))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.splat(self._initial.lanes).ir, self._cell)


class Code:
    """The body of one function."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        # Conditions under which the scalar maths met a bad operand, for the enclosing loop to report.
        self.faults: list[Value] = []

    def value(self, number: Value | float, dtype: str = "int64") -> Value:
        if isinstance(number, Value):
            return number
        return Value(self, ir_type(dtype)(float(number) if is_float(dtype) else int(number)), dtype)

    def lane_numbers(self, lanes: int, dtype: str = "int64") -> Value:
        return Value(self, ir.Constant(ir_type(dtype, lanes), list(range(lanes)) if lanes > 1 else 0), dtype, lanes)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask that holds in the first `count` lanes."""
        return self.lane_numbers(lanes, "int32") < least(count, lanes).to("int32")

    def variable(self, initial: Value | float, dtype: str = "int64") -> Variable:
        return Variable(self.value(initial, dtype))

    # Half precision, by integer operations that any processor has. Narrowing rounds to the nearest, ties to even.

    def widen(self, half: Value) -> Value:
        word = half.bits("uint16").to("uint32")
        if half.dtype == "bfloat16":
            return (word << 16).bits("float32")
        size = (word & 0x7FFF) << 13
        finite = (size.bits("float32") * 2.0**112).bits("uint32")
        return (select(size >= 0x7C00 << 13, size | 0x7F800000, finite) | ((word >> 15) << 31)).bits("float32")

    def narrow(self, value: Value, dtype: str) -> Value:
        word = value.bits("uint32")
        if dtype == "bfloat16":
            rounded = (word + 0x7FFF + ((word >> 16) & 1)) >> 16
        else:
            size = word & 0x7FFFFFFF
            normal = least((size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)
            subnormal = (size.bits("float32") + 0.5).bits("uint32") - 0x3F000000  # the addition does the rounding
            rounded = select(size < 113 << 23, subnormal, normal) | ((word >> 31) << 15)
        return select(value != value, 0x7FFF, rounded).to("uint16").bits(dtype)

    # Control flow

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    def either(self, condition: Value) -> Any:
        """`with code.either(c) as (then, otherwise)`, each of which is a context manager."""
        return self.builder.if_else(condition.ir)

    @contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = self.variable(start, stop.dtype if isinstance(stop, Value) else "int64")
        with self.as_long_as(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def sweep(self, start: Value, stop: Value, lanes: int, body: Callable[[Value, Value | None], None]) -> None:
        """Emit `body(index, mask)` for each whole vector in a range, and once more, masked, for what is left."""
        tail = stop - ((stop - start) & (lanes - 1))
        with self.loop(start, tail, lanes) as index:
            body(index, None)
        with self.when(tail < stop):
            body(tail, self.first_lanes(stop - tail, lanes))

    # Calls

    def _call(self, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
        module = self.builder.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)

    def call(self, function: str | Value, *arguments: Value | int, result: str | None = "int64") -> Value:
        """Call a C function by name or by address."""
        registers = [self.value(argument).ir for argument in arguments]
        returned = ir_type(result) if result else ir.VoidType()
        if isinstance(function, str):
            register = self._call(function, returned, registers)
        else:
            signature = ir.FunctionType(returned, [register.type for register in registers])
            register = self.builder.call(self.builder.inttoptr(function.ir, signature.as_pointer()), registers)
        return Value(self, register, result or "int64")

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """An LLVM intrinsic whose arguments and result all have one type."""
        lanes = max(argument.lanes for argument in arguments)
        values = [argument.splat(lanes) for argument in arguments]
        full_name = f"llvm.{name}.{_mangled(values[0].dtype, lanes)}"
        return values[0].like(self._call(full_name, values[0].ir.type, [value.ir for value in values]))

    # Memory. A bool takes one byte, and nothing is assumed about alignment.

    def pointer(self, address: Value, pointee: ir.Type) -> ir.Value:
        kind = pointee.as_pointer()
        return self.builder.inttoptr(address.ir, kind if address.lanes == 1 else ir.VectorType(kind, address.lanes))

    def stack(self, words: Value | int) -> Value:
        """The address of room for int64 words that lasts until the function returns."""
        room = self.builder.alloca(ir_type("int64"), self.value(words).ir)
        return Value(self, self.builder.ptrtoint(room, ir_type("int64")), "int64")

    def words(self, address: Value, count: int) -> list[Value]:
        return [self.load(address + 8 * index) for index in range(count)]

    def load(self, address: Value, dtype: str = "int64", lanes: int = 1, mask: Value | None = None) -> Value:
        """Read consecutive elements, or one at each lane of `address`. Lanes outside the mask read as zero."""
        if dtype == "bool":
            return self.load(address, "uint8", lanes, mask) != 0
        kind = ir_type(dtype, lanes)
        if mask is None and address.lanes == 1:
            return Value(self, self.builder.load(self.pointer(address, kind), align=1), dtype, lanes)
        name, arguments = self._masked_access("load", "gather", address, dtype, lanes, mask)
        return Value(self, self._call(name, kind, [*arguments, ir.Constant(kind, None)]), dtype, lanes)

    def store(self, address: Value, value: Value | int, mask: Value | None = None) -> None:
        value = self.value(value)
        if value.dtype == "bool":
            value = value.to("uint8")
        if mask is None and address.lanes == 1:
            self.builder.store(value.ir, self.pointer(address, value.ir.type), align=1)
        else:
            name, arguments = self._masked_access("store", "scatter", address, value.dtype, value.lanes, mask)
            self._call(name, ir.VoidType(), [value.ir, *arguments])

    def _masked_access(
        self, consecutive: str, scattered: str, address: Value, dtype: str, lanes: int, mask: Value | None
    ) -> tuple[str, list[ir.Value]]:
        vector = _mangled(dtype, lanes)
        if address.lanes == 1:
            name, pointee = f"{consecutive}.{vector}.p0", ir_type(dtype, lanes)
        else:
            name, pointee = f"{scattered}.{vector}.v{lanes}p0", ir_type(dtype)
        active = self.value(True, "bool").splat(lanes) if mask is None else mask
        return f"llvm.masked.{name}", [self.pointer(address, pointee), ir_type("int32")(1), active.ir]

    def prefetch(self, address: Value, *, level: int = 1, write: bool = False) -> None:
        flags = [ir_type("int32")(flag) for flag in (int(write), 4 - level, 1)]  # the last says data, not code
        self._call("llvm.prefetch.p0", ir.VoidType(), [self.pointer(address, ir_type("int8")), *flags])


@contextmanager
def function(module: ir.Module, name: str, parameters: int) -> Iterator[tuple[Code, list[Value]]]:
    """Define a function of int64 parameters that returns nothing."""
    definition = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir_type("int64")] * parameters), name)
    code = Code(ir.IRBuilder(definition.append_basic_block()))
    yield code, [Value(code, argument, "int64") for argument in definition.args]
    code.builder.ret_void()

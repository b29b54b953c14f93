"""A product's steps for bfloat16, on elements that each hold a pair of them."""

from llvmlite import ir

from minitensor_kernels.cpu import target
from minitensor_kernels.dtypes import is_float
from minitensor_kernels.emit import Value, ir_type
from minitensor_kernels.finishing import finished

PAIR = "uint32"  # which no tensor has


class _Bfloat16(ir.Type):
    """LLVM knows it, and llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat16)

    def __hash__(self) -> int:
        return hash(_Bfloat16)


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    """Add both products to a float32. Spelled out, it lets any processor test the code around it."""
    code, builder = total.code, total.code.builder
    if not target.host().multiplies_bfloat16:
        for x, y in (a & 0xFFFF0000, b & 0xFFFF0000), (a << 16, b << 16):
            total = code.intrinsic("fmuladd", x.bits("float32"), y.bits("float32"), total)
        return total
    name, halves = "llvm.x86.avx512bf16.dpbf16ps.512", ir.VectorType(_Bfloat16(), 2 * total.lanes)
    signature = ir.FunctionType(total.ir.type, [total.ir.type, halves, halves])
    instruction = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return total.like(builder.call(instruction, [total.ir, *(builder.bitcast(x.ir, halves) for x in (a, b))]))


def add_product(a: Value, b: Value, total: Value) -> Value:
    """The step of any product, whose factors are pairs or else have the total's dtype."""
    if a.dtype == PAIR:
        return multiply_add(a, b, total)
    return total.code.intrinsic("fmuladd", a, b, total) if is_float(total.dtype) else a * b + total


def pair_of(first: Value, second: Value) -> Value:
    return first.bits("uint16").to(PAIR) | second.bits("uint16").to(PAIR) << 16


def stored(total: Value, residual: Value | None, relu: bool, dtype: str) -> Value:
    """`finished`, but by the processor's own rounding to bfloat16. Like its product, that flushes subnormals."""
    if dtype != "bfloat16" or total.lanes != 16 or not target.host().multiplies_bfloat16:
        return finished(total, residual, relu, dtype)
    builder, name = total.code.builder, "llvm.x86.avx512bf16.cvtneps2bf16.512"
    signature = ir.FunctionType(ir.VectorType(_Bfloat16(), total.lanes), [total.ir.type])
    halves = builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), [total.ir])
    rounded = total.like(builder.bitcast(halves, ir_type(dtype, total.lanes)), dtype)
    return finished(rounded.to(total.dtype), residual, relu, dtype) if relu or residual is not None else rounded

"""zlib's CRC-32, at the speed of memory where the processor multiplies without carries.

A CRC is the remainder of a polynomial. Multiplying a block by a power of x, modulo the same divisor, moves it on to
where a later block lies, and there the two are added. The kernel folds all blocks onto the last, and zlib finishes.
"""

import ctypes
import functools
import zlib
from collections.abc import Callable

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import compiler, target
from minitensor_kernels.emit import Value

_DIVISOR, _ONE, _ONES = 0xEDB88320, 1 << 31, 0xFFFFFFFF
BLOCK = 256  # bytes: enough vectors to hide the latency of a product
_LEAST_FOLDED = 1 << 14


def _product(a: int, b: int) -> int:
    """Of two remainders. As zlib keeps them, the highest bit is the constant term."""
    total = 0
    for power in range(32):
        total ^= b if a & (_ONE >> power) else 0
        b = (b >> 1) ^ (_DIVISOR if b & 1 else 0)
    return total


@functools.lru_cache(maxsize=256)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return _ONE >> exponent
    return _product(_power_of_x(exponent // 2), _power_of_x(exponent - exponent // 2))


def joined(first: int, second: int, nbytes: int) -> int:
    """The CRC of two runs of bytes, from their own and the length of the second."""
    return _product(first, _power_of_x(8 * nbytes)) ^ second


def build_fold(lanes: int) -> ir.Module:
    module, intrinsic = ir.Module(), "llvm.x86.pclmulqdq" + (f".{64 * lanes}" if lanes > 2 else "")
    kind, offsets = emit.ir_type("int64", lanes), range(0, BLOCK, 8 * lanes)
    multiply = ir.Function(module, ir.FunctionType(kind, [kind, kind, ir.IntType(8)]), intrinsic)
    with emit.function(module, compiler.ENTRY, 4) as (code, (source, nbytes, before, folded)):
        # One for each half of 128 bits, shifted by the place that a product of reversed bits loses.
        factors = ir.Constant(kind, [_power_of_x(8 * BLOCK + half) << 1 for half in (32, -32)] * (lanes // 2))

        def moved_on(x: Value) -> Value:
            low, high = (code.builder.call(multiply, [x.ir, factors, ir.IntType(8)(halves)]) for halves in (0, 0x11))
            return x.like(low) ^ x.like(high)

        sums = [code.variable(code.load(source + offset, "int64", lanes)) for offset in offsets]
        sums[0].value ^= emit.select(code.lane_numbers(lanes) == 0, before ^ _ONES, 0)
        with code.loop(source + BLOCK, source + nbytes, BLOCK) as block:
            for total, offset in zip(sums, offsets, strict=True):
                total.value = moved_on(total.value) ^ code.load(block + offset, "int64", lanes)
        for total, offset in zip(sums, offsets, strict=True):
            code.store(folded + offset, total.value)
    return module


@functools.cache
def folding_kernel() -> Kernel | None:
    """`kernel(source, nbytes, the CRC before them, folded)` takes whole blocks, and leaves one for `finished`."""
    processor = target.host()
    if "+pclmul" not in (features := processor.features.split(",")):
        return None
    return Kernel("cpu.checksum", "build_fold", (processor.vector_bytes // 8 if "+vpclmulqdq" in features else 2,))


def finished(folded: bytes) -> int:
    return zlib.crc32(folded, _ONES)


@functools.cache
def _folder(kernel: Kernel) -> Callable[..., None]:
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    return kind(compiler.address_of(kernel))


def crc32(data: bytes | memoryview, value: int = 0) -> int:
    """As `zlib.crc32`."""
    if len(data) < _LEAST_FOLDED or (kernel := folding_kernel()) is None:
        return zlib.crc32(data, value)
    held = bytes(data) if isinstance(data, bytes) or data.readonly else ctypes.byref(ctypes.c_char.from_buffer(data))
    nbytes, folded = len(data) // BLOCK * BLOCK, ctypes.create_string_buffer(BLOCK)
    _folder(kernel)(held, nbytes, value, folded)
    return zlib.crc32(data[nbytes:], finished(folded.raw))

"""Copies rows from anywhere in main memory, to lie one after another."""

import array
import functools

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import compiler, launcher, threads
from minitensor_kernels.cpu.stage import Stage
from minitensor_kernels.expression import Late
from minitensor_kernels.plan import Launch

_LEAST_SHARED = 1 << 18  # bytes
_OPERANDS = 6


def build_collect() -> ir.Module:
    module = ir.Module()
    with emit.function(module, compiler.ENTRY, 3) as (code, (args, part, parts)):
        destination, nbytes, places, count, base, step = code.words(args, _OPERANDS)
        with code.loop(count * part // parts, count * (part + 1) // parts) as row:
            code.call("memcpy", destination + row * nbytes, base + code.load(places + 8 * row) * step, nbytes)
    return module


@functools.cache
def _collector(parts: int) -> Launch:
    stage = Stage(Kernel("cpu.collecting", "build_collect"), [Late((x,)) for x in range(_OPERANDS)], parts)
    return launcher.make_launch([stage], _OPERANDS, releases_gil=parts > 1)


def collect(destination: int, nbytes: int, places: "array.array[int]", base: int = 0, step: int = 1) -> None:
    """Row `i` is the `nbytes` at `base + places[i] * step`. The places are int64."""
    parts = 2 * threads.pool().count if nbytes * len(places) >= _LEAST_SHARED else 1
    _collector(parts)([destination, nbytes, *places.buffer_info(), base, step])

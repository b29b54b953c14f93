"""Reads a file on all cores, and checksums each chunk while it is in that core's cache."""

import ctypes
import functools

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import checksum, compiler, launcher
from minitensor_kernels.cpu.stage import Stage
from minitensor_kernels.expression import Late
from minitensor_kernels.plan import FAULT, Launch

_CHUNK, _CHUNKS = 1 << 19, 8
STRETCH = _CHUNK * _CHUNKS  # bytes in one launch


def build_read() -> ir.Module:
    module = ir.Module()
    with emit.function(module, compiler.ENTRY, 3) as (code, (args, part, _)):
        descriptor, position, destination, folded, fold, fault = code.words(args, 6)
        chunk = destination + part * _CHUNK
        with code.when(code.call("pread", descriptor.to("int32"), chunk, _CHUNK, position + part * _CHUNK) != _CHUNK):
            code.store(fault, 1)
        code.call(fold, chunk, _CHUNK, 0, folded + part * checksum.BLOCK, result=None)
    return module


@functools.cache
def _reader(fold: Kernel) -> Launch:
    arguments = [*(Late((operand,)) for operand in range(4)), fold, Late((FAULT,))]
    return launcher.make_launch([Stage(Kernel("cpu.reading", "build_read"), arguments, _CHUNKS)], 4, releases_gil=True)


def read_stretch(descriptor: int, position: int, memory: memoryview) -> int | None:
    """Fill the first `STRETCH` bytes, and give their CRC-32. None if that has failed, or cannot be done this way."""
    if (fold := checksum.folding_kernel()) is None:
        return None
    folded, start = ctypes.create_string_buffer(_CHUNKS * checksum.BLOCK), ctypes.c_char.from_buffer(memory[:STRETCH])
    if _reader(fold)([descriptor, position, ctypes.addressof(start), ctypes.addressof(folded)]) is not None:
        return None
    crc32 = 0
    for at in range(0, len(folded), checksum.BLOCK):
        crc32 = checksum.joined(crc32, checksum.finished(folded.raw[at : at + checksum.BLOCK]), _CHUNK)
    return crc32

"""A shuffle whose pattern is known only at run time."""

from llvmlite import ir

from minitensor_kernels.cpu import vectors
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value

_INSTRUCTIONS = {16: "llvm.x86.avx512.permvar.sf.512", 8: "llvm.x86.avx2.permps"}  # by lanes


def picked(vector: Value, picks: Value) -> Value:
    """The lanes of one register that `picks`, which are int32, name. They count modulo the lanes."""
    builder, lanes = vector.code.builder, vector.lanes
    if vectors.has("avx2") and ITEMSIZE[vector.dtype] == 4:
        floats, name = vector.bits("float32"), _INSTRUCTIONS[lanes]
        signature = ir.FunctionType(floats.ir.type, [floats.ir.type, picks.ir.type])
        instruction = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
        return floats.like(builder.call(instruction, [floats.ir, picks.ir])).bits(vector.dtype)
    result, picks = vector.ir, picks & (lanes - 1)
    for lane in range(lanes):
        element = builder.extract_element(vector.ir, picks.shuffle(picks, [lane]).ir)
        result = builder.insert_element(result, element, vector.code.value(lane, "int32").ir)
    return vector.like(result)

"""Products with a quantised weight, in integers, for any number of rows.

Each group of 32 inputs is first rounded to 16 bits, in units of a power of two. A lane then multiplies two codes by two
inputs in one instruction, and a group's sum is exact. Only that is converted and scaled. Inputs of 8 bits would halve
the multiplies, but one row waits for memory in any case, and they would cost as much accuracy as 8-bit codes do.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import target, vectors
from minitensor_kernels.cpu.few_rows import CHAINS, parts_for_streaming, prefetch_distance
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value, Variable, greatest, least, select
from minitensor_kernels.epilogue import Epilogue
from minitensor_kernels.expression import Buffer
from minitensor_kernels.few_rows import Ending, height_for
from minitensor_kernels.layout import ceil_div, round_up
from minitensor_kernels.quantized import (
    BLOCK,
    GROUP,
    LINE,
    TILE,
    WORD,
    Cell,
    Cells,
    Quantized,
    header_of,
    scale_and_zero,
)
from minitensor_kernels.quantizing import ROUTINES

_HEIGHT = 4  # rows whose sums stay in registers
_UNIT, _SUM, _GROUP_BYTES = 2 * GROUP, 2 * GROUP + 4, 2 * GROUP + 8  # rounded inputs are followed by two floats
_LEAST_EXPONENT = 32  # of a group's largest input, as stored. Smaller ones count as zeros
# By the lanes: the feature that `pmaddwd` needs, and its name.
_PAIR_PRODUCTS = {16: ("avx512bw", "avx512.pmaddw.d.512"), 8: ("avx2", "avx2.pmadd.wd"), 4: ("sse2", "sse2.pmadd.wd")}


def _lanes() -> int:
    return target.host().vector_bytes // WORD


def _width(height: int) -> int:
    """The columns that go with so many rows. With few, one tile, as memory serves a single stream the fastest."""
    return min(TILE, 4 // height * _lanes()) if height < _HEIGHT else 2 * _lanes()


def add_cells(plan: StagedPlan, job: Cells) -> None:
    lanes = _lanes() if job.in_vectors else 1
    kernel = Kernel("cpu.quantized", "build_cells", (job.routine, len(job.words), lanes, job.variant))
    cells = job.height * job.width
    plan.add_stage(kernel, [job.height, job.width // lanes, *job.words], cells * job.work, cells // lanes)


def build_cells(routine: str, word_count: int, lanes: int, variant: tuple[Any, ...]) -> ir.Module:
    module = ir.Module()
    with vectors.kernel(module) as (code, (args, part, parts)):
        height, width, *words = code.words(args, 2 + word_count)
        with code.loop(height * width * part // parts, height * width * (part + 1) // parts) as index:
            ROUTINES[routine](Cell(index // width, index % width * lanes, lanes, "fmuladd"), words, *variant)
    return module


class _Product(NamedTuple):
    inputs: Any  # rounded
    pitch: Any
    rows: Any
    row_block: Any
    data: Any
    tile_bytes: Any
    blocks: Any
    columns: Any


def add_product(
    plan: StagedPlan, out: Buffer, a: Buffer, weight: Quantized, bias: Buffer | None, epilogue: Epilogue
) -> None:
    (rows, columns), groups = out.shape, weight.blocks * BLOCK // GROUP
    inputs = plan.temporary("uint8", [rows, pitch := groups * _GROUP_BYTES])
    words = [a.address, a.byte_strides[0], weight.depth, inputs.address, rows, groups]
    plan.add_stage(Kernel("cpu.quantized", "build_rounding", (a.dtype, weight.bits)), words, a.numel, rows)

    height = min(height_for(rows), _HEIGHT)
    row_blocks = ceil_div(inputs.numel, target.level2_cache_bytes() // 4)
    row_block = round_up(ceil_div(rows, row_blocks), height)
    job = _Product(
        inputs.address, pitch, rows, row_block, weight.data.address, weight.tile_bytes, weight.blocks, columns
    )
    size = weight.data.numel * ceil_div(rows, height)
    parts = parts_for_streaming(plan, size, ceil_div(rows, row_block) * ceil_div(columns, _width(height)))
    kernel = Kernel("cpu.quantized", "build_product", (out.dtype, weight.bits, height))
    plan.add_stage(kernel, [*job, *Ending.of(out, bias and plan.dense(bias), epilogue)], size, parts)


def build_rounding(dtype: str, bits: int) -> ir.Module:
    """Inputs are stored in the order in which `_add_group` meets their codes: those half a word apart are a pair."""
    module, half = ir.Module(), 16 // bits
    order = [word + at + side for word in range(0, GROUP, 2 * half) for at in range(half) for side in (0, half)]
    with vectors.kernel(module) as (code, (args, part, parts)):
        a, row_step, depth, inputs, rows, groups = code.words(args, 6)
        with code.loop(rows * part // parts, rows * (part + 1) // parts) as row, code.loop(0, groups) as group:
            start, left = a + row * row_step + group * (GROUP * ITEMSIZE[dtype]), depth - group * GROUP
            x = code.variable(code.value(0, "float32").splat(GROUP))
            with code.either(left >= GROUP) as branches:
                for branch, is_whole in zip(branches, (True, False), strict=True):
                    with branch:
                        mask = None if is_whole else code.first_lanes(left, GROUP)
                        x.value = code.load(start, dtype, GROUP, mask).to("float32")
            exponent = (x.value.bits("int32") & 0x7FFFFFFF).fold(greatest) >> 23
            # The largest input becomes at least 2**14 units. An infinity or a NaN makes the unit NaN.
            is_kept = exponent >= _LEAST_EXPONENT
            unit = select(is_kept, (exponent - 14) << 23, 0).bits("float32")
            per_unit = select(is_kept, (254 + 14 - exponent) << 23, 0).bits("float32")
            rounder = code.value(vectors.rounder("float32"), "float32")
            rounded = least((x.value * per_unit + rounder).bits("int32") - rounder.bits("int32"), 32767)
            place = inputs + (row * groups + group) * _GROUP_BYTES
            code.store(place, (narrow := rounded.to("int16")).shuffle(narrow, order))
            code.store(place + _UNIT, select(exponent == 255, float("nan"), unit))
            code.store(place + _SUM, rounded.fold(add).to("float32"))
    return module


def _add_pairs(codes: Value, inputs: Value, total: Value) -> Value:
    """Each lane of both has two 16-bit integers. Add both of their products to the total's."""
    code, host = total.code, target.host()
    feature, name = _PAIR_PRODUCTS[total.lanes]
    if vectors.has("avx512vnni") or vectors.has("avxvnni"):
        name = f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}"
        return total.like(code._call(name, total.ir.type, [total.ir, codes.ir, inputs.ir]))
    if vectors.has(feature) or host.cpu.startswith("x86-64-v"):  # a level has all that its vectors need
        pairs = [code.builder.bitcast(x.ir, emit.ir_type("int16", 2 * total.lanes)) for x in (codes, inputs)]
        return total + total.like(code._call(f"llvm.x86.{name}", total.ir.type, pairs))
    return total + (codes & 0xFFFF) * (inputs << 16 >> 16) + (codes >> 16) * (inputs >> 16)


def _add_group(
    sums: Sequence[Sequence[Variable]],
    inputs: Sequence[Value],
    headers: Sequence[Value],
    group: Value,
    ahead: Value,
    bits: int,
) -> None:
    """`sums` has a vector for each of the `headers` in each row, and `inputs` the address of each row's group."""
    code, lanes, pairs, mask = group.code, _lanes(), 16 // bits, ((1 << bits) - 1) * 0x10001
    chains, zeros = ceil_div(CHAINS, len(inputs) * len(headers)), code.value(0, "int32").splat(lanes)
    dots = [[[code.variable(zeros) for _ in range(chains)] for _ in headers] for _ in inputs]
    with code.loop(0, bits, 2) as first:
        for turn in range(2):
            line = first + turn
            places = [header + (group * bits + line + 1) * LINE for header in headers]
            words = [code.load(place, "int32", lanes) for place in places]
            for place in places[:: TILE // lanes]:
                code.prefetch(place + ahead)
            for at in range(pairs):
                codes, chain = [(word >> at * bits) & mask for word in words], (turn * pairs + at) % chains
                for start, row in zip(inputs, dots, strict=True):
                    x = code.load(start + (line * pairs + at) * WORD, "int32").splat(lanes)
                    for vector, dot in zip(codes, row, strict=True):
                        dot[chain].value = _add_pairs(vector, x, dot[chain].value)
    for v, header in enumerate(headers):
        scale, zero = scale_and_zero(code.load(header, "uint32", lanes), group.to("uint32"), bits)
        for start, row, totals in zip(inputs, dots, sums, strict=True):
            total = reduce(add, (chain.value for chain in row[v])).to("float32")
            centred = vectors.fma(-zero, code.load(start + _SUM, "float32"), total)
            totals[v].value = vectors.fma(centred, scale * code.load(start + _UNIT, "float32"), totals[v].value)


def build_product(dtype: str, bits: int, height: int) -> ir.Module:
    """A task is a block of rows by some columns, whose codes stay in the cache while the rows pass."""
    module, lanes = ir.Module(), _lanes()
    width = _width(height)
    with vectors.kernel(module) as (code, (args, part, parts)):
        *words, out, bias, residual, relu = code.words(args, len(_Product._fields) + len(Ending._fields))
        job, ending, room = _Product(*words), Ending(out, bias, residual, relu), code.stack(height * width // 2)
        ahead = prefetch_distance(job.tile_bytes, job.tile_bytes, ceil_div(width, TILE))
        across = (job.columns + (width - 1)) // width
        tasks = (job.rows + job.row_block - 1) // job.row_block * across
        with code.loop(tasks * part // parts, tasks * (part + 1) // parts) as task:
            first, left = task // across * job.row_block, task % across * width
            lefts = [least(left + at, (job.columns - 1) & -lanes) for at in range(0, width, lanes)]
            with code.loop(first, least(first + job.row_block, job.rows), height) as top:
                rows = [job.inputs + least(top + r, job.rows - 1) * job.pitch for r in range(height)]
                sums = [[code.variable(code.value(0, "float32").splat(lanes)) for _ in lefts] for _ in rows]
                with code.loop(0, job.blocks) as block:
                    headers = [header_of(job.data, job.tile_bytes, column, block, bits) for column in lefts]
                    for header in headers[:: TILE // lanes]:
                        code.prefetch(header + ahead)
                    with code.loop(0, BLOCK // GROUP) as group:
                        offset = (block * (BLOCK // GROUP) + group) * _GROUP_BYTES
                        _add_group(sums, [row + offset for row in rows], headers, group, ahead, bits)
                for at, total in enumerate(total for row in sums for total in row):
                    code.store(room + at * lanes * 4, total.value)
                with code.loop(0, least(job.rows - top, height)) as r:

                    def store(column: Value, mask: Value | None) -> None:
                        total = code.load(room + (r * width + column - left) * 4, "float32", lanes)
                        ending.store(total, (top + r) * job.columns + column, column, dtype, mask)

                    code.sweep(left, least(left + width, job.columns), lanes, store)
    return module

"""The loop that evaluates expression trees element by element, at any shape and strides.

An operand that vectors could not follow, as it lies transposed or in short rows, is first copied a tile at a time.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from llvmlite import ir

from minitensor_kernels import layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import copying, lines, maths, operands, tiling, transposition, vectors
from minitensor_kernels.cpu.lines import Line, Span
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer, Instruction, Late, Lowered, Strided
from minitensor_kernels.operands import Access, Assignments, Loop, Sweep, describe_map, start_of, steps_of, unit_loop
from minitensor_kernels.plan import FAULT
from minitensor_kernels.rewriting import overlap

_SHORT, _SHORT_IF_STRIDED = 16, 32  # inner loops that leave too much of each vector idle
_TILE, _TURNED_TILE, _TURNED_SIDE = 4096, 8192, 64  # elements
_STREAMED_BYTES, _STREAMED_ROW = 32 << 20, 1024
_FEW_LANES = 8  # for the end of a row of narrow elements, where a mask means a branch for each lane
_CHEAP = 12  # the most instructions for which idle lanes cost less than a copy
_MOST_TOGETHER = 64  # instructions; more hide their own latency, and would be slow to compile twice over


def add_map(plan: StagedPlan, assignments: Assignments) -> None:
    if next(iter(assignments)).numel == 0:
        return
    sweep = describe_map(assignments)
    if not (_transposes(plan, sweep) or _tiles(plan, sweep)):
        _add_loops(plan, sweep)


def _transposes(plan: StagedPlan, sweep: Sweep) -> bool:
    return len(sweep.tree.instructions) == 1 and transposition.try_adding(plan, sweep)


def _is_strided(arrays: Sequence[Strided], loop: Loop) -> bool:
    return any(kind == "strided" for kind, _ in lines.accesses(arrays, loop[1]))


def _wastes_vectors(arrays: Sequence[Strided], loop: Loop) -> bool:
    """Whether it is quicker to move single elements along a longer loop."""
    return loop[0] < (_SHORT_IF_STRIDED if _is_strided(arrays, loop) else 3)


def _is_flat(x: Buffer) -> bool:
    return len(layout.coalesce(x.shape, [x.strides], range(len(x.shape)))) < 2


def _tiles(plan: StagedPlan, sweep: Sweep) -> bool:
    tree, arrays, loops = sweep
    buffers = [x for x in arrays if isinstance(x, Buffer)]
    if len(loops) < 2 or arrays[0].numel < _TILE or len(buffers) < len(arrays):
        return False
    shape = [size for size, _ in loops]
    buffers = [x.restride(shape, [steps[at] // x.itemsize for _, steps in loops]) for at, x in enumerate(buffers)]
    turned = [x.strides.index(1) for x in buffers[len(tree.results) :] if x.strides[-1] > 2 and 1 in x.strides]
    # What all tiles share, such as a bias, is copied only once.
    is_free = len(tree.instructions) > 1 and all(_is_flat(x) or not x.strides[0] for x in buffers)
    is_worth_it = (is_free and shape[0] >= _TILE // _SHORT) or maths.cost(tree.instructions) > _CHEAP
    is_short = _wastes_vectors(arrays, loops[-1]) or (shape[-1] < _SHORT and is_worth_it)
    if not (is_short or turned):
        return False
    tile, room = [1] * len(shape), _TURNED_TILE if turned else _TILE
    if turned and not is_short:
        tile[turned[0]] = shape[turned[0]] if shape[turned[0]] < 2 * _TURNED_SIDE else _TURNED_SIDE
        room //= tile[turned[0]]
    for dim in reversed(range(len(shape))):
        if tile[dim] == 1:
            tile[dim] = shape[dim] if 2 * shape[dim] < 3 * room else room & -16 or room
            room = max(room // shape[dim], 1)
    tiling.add_tiles(plan, buffers, tile, partial(_map_tile, tree, is_short))
    return True


def _map_tile(tree: Lowered, is_short: bool, plan: StagedPlan, *buffers: Buffer) -> None:
    def staged(x: Buffer) -> Buffer:
        if _is_flat(x) or not (is_short or x.strides[-1] > 2):
            return x
        copy = plan.temporary(x.dtype, x.shape)
        if not _transposes(plan, sweep := describe_map({copy: x})):
            _add_loops(plan, sweep)
        return copy

    outputs, leaves = buffers[: len(tree.results)], buffers[len(tree.results) :]
    is_pointless = len(tree.instructions) == 1 or (is_short and not all(map(_is_flat, outputs)))
    arrays: list[Strided] = [*outputs, *(leaves if is_pointless else map(staged, leaves))]
    shape = outputs[0].shape
    _add_loops(plan, Sweep(tree, arrays, layout.coalesce(shape, [*map(steps_of, arrays)], range(len(shape)))))


def _is_worth_streaming(out: Any, at: int, sweep: Sweep) -> bool:
    """An output that no cache could hold need not be read before it is written, unless the map reads it anyway."""
    *outer, (width, steps) = sweep.loops
    # The ends of short rows would be masked stores, which do not pass by the cache.
    is_ragged = width < _STREAMED_ROW and (width % 64 or not _is_flat(out.permute(*layout.memory_order(out.strides))))
    if out.numel * out.itemsize < _STREAMED_BYTES or steps[at] != out.itemsize or is_ragged:
        return False
    is_aligned = out.address.is_multiple_of(16) and not any(each[at] % 16 for size, each in outer if size > 1)
    return is_aligned and not any(
        isinstance(x, Buffer) and overlap(x, out) for x in sweep.arrays[len(sweep.tree.results) :]
    )


def _add_loops(plan: StagedPlan, sweep: Sweep) -> None:
    (tree, arrays, loops), count = sweep, sweep.arrays[0].numel
    loops = [unit_loop(arrays)] * (2 - len(loops)) + loops
    longest = max(loops if count < 2 * _TURNED_TILE else loops[-2:], key=lambda loop: loop[0])
    if _wastes_vectors(arrays, loops[-1]) and longest[0] >= _SHORT_IF_STRIDED:
        loops.append(loops.pop(loops.index(longest)))
    accesses = [*lines.accesses(arrays, loops[-1][1])]
    for at, out in enumerate(arrays[: len(tree.results)]):
        if _is_worth_streaming(out, at, sweep._replace(loops=loops)):
            accesses[at] = "streamed", out.dtype
    variant = tree.instructions, tree.results, tuple(accesses), len(tree.numbers)
    arguments = [Late((FAULT,)), count // loops[-1][0], len(loops) - 1, *tree.numbers, *map(start_of, arrays)]
    work = count * math.ceil(maths.cost(tree.instructions) / 8)
    plan.add_stage(Kernel("cpu.pointwise", "build", variant), arguments + operands.table(loops), work, count // 64)


def _copies_or_fills(instructions: Sequence[Instruction], accesses: Sequence[Access]) -> bool:
    """For one output: whether its rows are copies of consecutive bytes, or hold one number that is at most cast."""
    functions = {function for function, *_ in instructions}
    is_plain = functions == {"leaf"} or functions <= {"number", "cast"}
    return is_plain and all(kind == "consecutive" for kind, _ in accesses)


def _is_clear(x: Value) -> Value:
    return ~x if x.dtype == "bool" else x.bits(f"uint{8 * ITEMSIZE[x.dtype]}") == 0


def build(
    instructions: tuple[Instruction, ...], results: tuple[int, ...], accesses: tuple[Access, ...], number_count: int
) -> ir.Module:
    """`accesses` describes the outputs, one for each result, and then the leaves."""
    module, itemsize = ir.Module(), lines.widest(instructions)
    is_regular = lines.are_regular(accesses)
    together = 2 if is_regular and itemsize <= 4 and len(instructions) <= _MOST_TOGETHER else 1
    lanes = lines.lanes_for(itemsize if is_regular else 4)
    with vectors.kernel(module) as (code, (args, part, parts)):
        fault, row_count, loop_count = code.words(args, 3)
        numbers = code.words(args + 8 * 3, number_count)
        starts = code.words(args + 8 * (3 + number_count), len(accesses))
        table = args + 8 * (3 + number_count + len(accesses))
        width, *steps = code.words(table, 1 + len(accesses))
        first, last, left, right = lines.share(row_count, width, part, parts)
        with lines.stepping(starts, table + 8 * (1 + len(accesses)), loop_count, first, last) as (_, places):
            row = [Line(*operand) for operand in zip(accesses, places, steps, strict=True)]

            def run(span: Span) -> None:
                values = maths.evaluate(instructions, [line.read(span) for line in row[len(results) :]], numbers)
                for line, result in zip(row, results, strict=False):
                    line.write(span, values[result])
                lines.report_faults(fault, span.mask)

            def sweep() -> None:
                if lanes <= _FEW_LANES or vectors.has("avx512bw"):
                    lines.sweep(left, right, lanes, run, together)
                    return
                tail = right - ((right - left) & (lanes - 1))
                with code.loop(left, tail, lanes) as index:
                    run(Span(index, lanes))
                lines.sweep(tail, right, _FEW_LANES, run)

            if len(results) > 1 or not _copies_or_fills(instructions, accesses):
                sweep()
            else:
                item, is_fill = ITEMSIZE[accesses[0][1]], len(accesses) == 1
                size, (out, *source) = (right - left) * item, (place + left * item for place in places)
                suits = size >= copying.LONG_BYTES
                if is_fill:
                    suits &= _is_clear(maths.evaluate(instructions, [], numbers)[results[0]])
                with code.either(suits) as (by_library, by_vectors):
                    with by_library:
                        copying.by_library(code, out, None if is_fill else source[0], size)
                    with by_vectors:
                        sweep()
        if any(kind == "streamed" for kind, _ in accesses):
            code.builder.fence("seq_cst")  # such stores are not ordered with others
    return module

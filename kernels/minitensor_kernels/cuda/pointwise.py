"""Expression trees, element by element: one vector for each thread, or the same one of several rows."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda import maths, transposition
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, locate, nest
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, Thread
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer, Instruction, Late, Lowered, Strided
from minitensor_kernels.layout import Shape, ceil_div
from minitensor_kernels.operands import Access, Assignments, Line, Loop, accesses, describe_map, start_of, unit_loop

_MOST_LANES = 8
_SMALL = 1024  # with fewer elements, vectors gain nothing, and going without them means fewer kernels to compile
_LARGE = 1 << 18  # vectors, with which threads can take several rows each and still fill a card
_ROWS_PER_THREAD = 4
_TENSORS_PER_LAUNCH = 48
_VECTORS_PER_THREAD = 8  # of such a launch, over which a thread spreads the cost of finding its tensor


def vector_lanes(arrays: Sequence[Strided], steps: Shape, other_loops: Sequence[Loop]) -> int:
    """How many elements a thread takes at once along a loop with these steps: 16 bytes' worth, if all are aligned."""
    runs = {place: x for place, x in enumerate(arrays) if isinstance(x, Buffer) and steps[place] == x.itemsize}
    lanes = min(max((ACCESS_BYTES // x.itemsize for x in runs.values()), default=1), _MOST_LANES)
    for place, x in runs.items():
        size = min(lanes * x.itemsize, ACCESS_BYTES)
        if not x.address.is_multiple_of(size) or any(other[place] % size for _, other in other_loops):
            return 1
    return lanes


def thread_accesses(arrays: Sequence[Strided], steps: Shape, lanes: int) -> tuple[Access, ...]:
    """Single elements are all read alike, whatever their steps."""
    return accesses(arrays, steps if lanes > 1 else (-1,) * len(steps))


def add_map(plan: GridPlan, assignments: Assignments) -> None:
    count = next(iter(assignments)).numel
    if count == 0:
        return
    tree, arrays, loops = sweep = describe_map(assignments, narrow=True)
    if count >= _SMALL and transposition.try_adding(plan, sweep):
        return
    *outer, (width, steps) = loops or [unit_loop(arrays)]
    lanes = vector_lanes(arrays, steps, outer) if count >= _SMALL else 1
    if outer and width % lanes:
        lanes = 1
    starts, whole = [start_of(x) for x in arrays], width // lanes
    vectors = whole, tuple(step * lanes for step in steps)
    _add_sweep(plan, tree, thread_accesses(arrays, steps, lanes), lanes, starts, steps, [*outer, vectors])
    if width % lanes:
        rest = [start + whole * step for start, step in zip(starts, vectors[1], strict=True)]
        _add_sweep(plan, tree, thread_accesses(arrays, steps, 1), 1, rest, steps, [(width % lanes, steps)])


def _add_sweep(
    plan: GridPlan,
    tree: Lowered,
    kinds: tuple[Access, ...],
    lanes: int,
    starts: Sequence[Late | int],
    steps: Shape,
    loops: Sequence[Loop],
) -> None:
    count = math.prod(size for size, _ in loops)
    if count > INDEX_LIMIT - THREADS:
        longest = max(range(len(loops)), key=lambda place: loops[place][0])
        size, strides = loops[longest]
        for first, length in ((0, size // 2), (size // 2, size - size // 2)):
            moved = [start + first * stride for start, stride in zip(starts, strides, strict=True)]
            _add_sweep(
                plan, tree, kinds, lanes, moved, steps, [*loops[:longest], (length, strides), *loops[longest + 1 :]]
            )
        return
    named = {"fault": plan.fault, "numbers": tree.numbers, "starts": starts, "steps": steps}
    repeated = _repeated_in_every_row(kinds, loops) if count >= _LARGE else ()
    if repeated:
        *outer, (rows, row_steps), vectors = loops
        count, rows = count // _ROWS_PER_THREAD, rows // _ROWS_PER_THREAD
        loops, named["leaps"] = [*outer, (rows, row_steps), vectors], [rows * step for step in row_steps]
    kernel = Kernel("cuda.pointwise", "build", (tree.instructions, tree.results, kinds, lanes, repeated))
    plan.add_grid(kernel, ceil_div(count, THREADS), named | {"count": count, "loops": nest(loops, len(starts))})


def _repeated_in_every_row(kinds: Sequence[Access], loops: Sequence[Loop]) -> tuple[int, ...]:
    """Operands such as a norm's vectors. Reading them for each row would cost more than reading the row."""
    if len(loops) < 2 or loops[-2][0] % _ROWS_PER_THREAD:
        return ()
    return tuple(place for place, step in enumerate(loops[-2][1]) if not step and kinds[place][0] == "consecutive")


def add_maps(plan: GridPlan, many: Sequence[Assignments]) -> None:
    """Maps of one tree over whole, aligned buffers and single values share launches."""
    alike: dict[Any, list[Any]] = defaultdict(list)
    for assignments in many:
        tree, arrays, loops = describe_map(assignments, narrow=True)
        (count, steps), *others = loops or [unit_loop(arrays)]
        kinds, lanes = accesses(arrays, steps), vector_lanes(arrays, steps, ())
        is_plain = all(kind in ("consecutive", "uniform") for kind, _ in kinds)
        if others or lanes == 1 or not 0 < count < INDEX_LIMIT // 2 or not is_plain:
            add_map(plan, assignments)
        else:
            alike[tree.instructions, tree.results, kinds, lanes, tuple(tree.numbers)].append((count, arrays))
    for (*variant, numbers), members in alike.items():
        for at in range(0, len(members), _TENSORS_PER_LAUNCH):
            tensors: list[list[Any]] = []
            blocks = 0
            for count, arrays in members[at : at + _TENSORS_PER_LAUNCH]:
                tensors.append([blocks, count, *map(start_of, arrays)])
                blocks += ceil_div(count, THREADS * _VECTORS_PER_THREAD * variant[-1])
            tensors += [[blocks] + [0] * (len(tensors[0]) - 1)] * (_TENSORS_PER_LAUNCH - len(tensors))
            named = {"fault": plan.fault, "numbers": numbers, "tensors": tensors}
            plan.add_grid(Kernel("cuda.pointwise", "build_many", tuple(variant)), blocks, named)


def write_results(
    thread: Thread,
    a: Any,
    instructions: Sequence[Instruction],
    results: Sequence[int],
    leaves: Sequence[Value],
    outputs: Sequence[Line],
    index: Value,
) -> None:
    values = maths.evaluate(instructions, leaves, a.numbers)
    for line, result in zip(outputs, results, strict=True):
        line.write(index, values[result], None)
    if thread.faults:
        with thread.when(reduce(operator.or_, thread.faults).fold(operator.or_)):
            thread.report_fault(a.fault, thread.value(0))
        thread.faults.clear()


def build(
    thread: Thread,
    a: Any,
    instructions: Sequence[Instruction],
    results: Sequence[int],
    kinds: Sequence[Access],
    lanes: int,
    repeated: Sequence[int],
) -> None:
    index, zero, first_leaf = thread.block * THREADS + thread.index, thread.value(0), len(results)
    with thread.when(index < a.count.to("int32")):
        places, rows, shared = locate(a.starts, a.loops, index), [], dict[int, Value]()
        for row in range(_ROWS_PER_THREAD if repeated else 1):
            if row:
                places = [place + leap for place, leap in zip(places, a.leaps, strict=True)]
            lines = [Line(*operand, lanes) for operand in zip(kinds, places, a.steps, strict=True)]
            read = {at: lines[at].read(zero, None) for at in range(first_leaf, len(lines)) if at not in shared} | shared
            shared = {at: read[at] for at in repeated}
            rows.append(([read[at] for at in sorted(read)], lines[:first_leaf]))
        for leaves, outputs in rows:  # after all the loads, since none can pass a store
            write_results(thread, a, instructions, results, leaves, outputs, zero)


def build_many(
    thread: Thread,
    a: Any,
    instructions: Sequence[Instruction],
    results: Sequence[int],
    kinds: Sequence[Access],
    lanes: int,
) -> None:
    """Each of `a.tensors` is its first block, its count of elements, and its addresses."""
    mine = a.tensors[0]
    for tensor in a.tensors[1:]:
        reached = thread.block >= tensor[0].to("int32")
        mine = [emit.select(reached, theirs, ours) for theirs, ours in zip(tensor, mine, strict=True)]
    first_block, count, share = mine[0].to("int32"), mine[1].to("int32"), THREADS * _VECTORS_PER_THREAD * lanes
    first = (thread.block - first_block) * share
    last = emit.least(first + share, count)
    whole = last & -lanes
    for start, stop, width in ((first, whole, lanes), (whole, last, 1)):
        lines = [Line(kind, address, address, width) for kind, address in zip(kinds, mine[2:], strict=True)]
        with thread.loop(start + thread.index * width, stop, THREADS * width) as index:
            leaves = [line.read(index.to("int64"), None) for line in lines[len(results) :]]
            write_results(thread, a, instructions, results, leaves, lines[: len(results)], index.to("int64"))

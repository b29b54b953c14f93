"""Expression trees, element by element: one vector for each thread, or the same one of several rows.

Blocks go from the last element to the first. Products and reductions go the other way, so whichever follows the other
starts with what that left in the cache.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda import maths, transposition
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, flatten, locate, nest, rebuild
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.nests import launches
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer, Instruction, Late, Lowered, Strided
from minitensor_kernels.layout import Shape, ceil_div
from minitensor_kernels.operands import (
    Access,
    Assignments,
    Line,
    Loop,
    Sweep,
    accesses,
    describe_map,
    start_of,
    unit_loop,
)

MOST_LANES = 8
_SMALL = 1024  # with fewer elements, vectors gain nothing, and going without them means fewer kernels to compile
_LARGE = 1 << 18  # vectors, with which threads can take several rows each and still fill a GPU
_ROWS_PER_THREAD, _ROWS_SHARING_LOADS = 2, 4
_TENSORS_PER_LAUNCH = 48
_VECTORS_PER_THREAD, _VECTORS_AT_ONCE = 4, 2  # of such a launch
# Sharing a launch, these maps would go element by element. Larger ones gain more by a kernel that suits them.
_LARGEST_STRIDED, _LARGEST_IN_ROWS = 1 << 22, 1 << 19


def vector_lanes(arrays: Sequence[Strided], steps: Shape, other_loops: Sequence[Loop]) -> int:
    """How many elements a thread takes at once along a loop with these steps: 16 bytes' worth, if all are aligned."""
    runs = {place: x for place, x in enumerate(arrays) if isinstance(x, Buffer) and steps[place] == x.itemsize}
    lanes = min(max((ACCESS_BYTES // x.itemsize for x in runs.values()), default=1), MOST_LANES)
    for place, x in runs.items():
        size = min(lanes * x.itemsize, ACCESS_BYTES)
        if not x.address.is_multiple_of(size) or any(other[place] % size for _, other in other_loops):
            return 1
    return lanes


def _map_lanes(sweep: Sweep, steps: Shape, other_loops: Sequence[Loop]) -> int:
    """So few that one store writes them. Each of two stores would fill only half of every sector."""
    widest = max(ITEMSIZE[x.dtype] for x in sweep.arrays[: len(sweep.tree.results)])
    return min(vector_lanes(sweep.arrays, steps, other_loops), ACCESS_BYTES // widest)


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
    lanes = _map_lanes(sweep, steps, outer) if count >= _SMALL else 1
    if outer and width % lanes and width < _SMALL:
        lanes = 1
    starts, whole = [start_of(x) for x in arrays], width // lanes
    vectors = whole, tuple(step * lanes for step in steps)
    rest = [start + whole * step for start, step in zip(starts, vectors[1], strict=True)]
    for at_once, first, inner in (lanes, starts, vectors), (1, rest, (width % lanes, steps)):
        for moved, part in launches(first, [*outer, inner]):
            _add_sweep(plan, tree, thread_accesses(arrays, steps, at_once), at_once, moved, steps, part)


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
    named = {"fault": plan.fault, "numbers": tree.numbers, "starts": starts, "steps": steps}
    rows, repeated = _rows_per_thread(kinds, loops) if count >= _LARGE else (1, ())
    if rows > 1:
        loops, named["leaps"], named["limit"] = _in_groups(loops, rows)
        count, named["starts"] = math.prod(size for size, _ in loops), [*starts, 0]
    blocks = ceil_div(count, THREADS)
    named |= {"count": count, "last_block": blocks - 1, "loops": nest(loops, len(loops[0][1]))}
    kernel = Kernel("cuda.pointwise", "build", (tree.instructions, tree.results, kinds, lanes, rows, repeated))
    plan.add_grid(kernel, blocks, named)


def _rows_per_thread(kinds: Sequence[Access], loops: Sequence[Loop]) -> tuple[int, tuple[int, ...]]:
    """How many, and the operands that are the same in all, such as a norm's vectors. Those are read only once."""
    if len(loops) == 1:
        return _ROWS_PER_THREAD, ()
    count, steps = loops[-2]
    repeated = tuple(place for place, step in enumerate(steps) if not step and kinds[place][0] == "consecutive")
    rows = _ROWS_SHARING_LOADS if repeated else _ROWS_PER_THREAD
    return (rows, repeated) if -count % rows * 8 <= count else (1, ())


def _in_groups(loops: Sequence[Loop], rows: int) -> tuple[list[Loop], Shape, int]:
    """Loops over groups of neighbouring rows, the steps to a group's next row, and the limit of one more operand.

    That operand counts the rows, to tell where the last group ends. A single loop is cut into rows of a block's width.
    """
    if len(loops) == 1:
        ((limit, steps),) = loops
        loops = [(ceil_div(limit, THREADS), tuple(step * THREADS for step in (*steps, 1))), (THREADS, (*steps, 1))]
    else:
        limit = loops[-2][0]
        loops = [(size, (*steps, int(depth == len(loops) - 2))) for depth, (size, steps) in enumerate(loops)]
    *outer, (count, leaps), inner = loops
    return [*outer, (ceil_div(count, rows), tuple(leap * rows for leap in leaps)), inner], leaps, limit


def add_maps(plan: GridPlan, many: Sequence[Assignments]) -> None:
    """Maps of one tree share launches: in vectors if they are over whole, aligned buffers and single values."""
    alike: dict[Any, list[tuple[Assignments, list[Any]]]] = defaultdict(list)
    for assignments in many:
        tree, arrays, loops = sweep = describe_map(assignments, narrow=True)
        count, (*outer, (_, steps)) = arrays[0].numel, loops or [unit_loop(arrays)]
        kinds, lanes = accesses(arrays, steps), _map_lanes(sweep, steps, outer)
        has_vectors = lanes > 1 and all(kind in ("consecutive", "uniform") for kind, _ in kinds)
        largest, walk = INDEX_LIMIT // 2, []
        if outer or not has_vectors:
            largest = _LARGEST_IN_ROWS if has_vectors else _LARGEST_STRIDED
            kinds, lanes, walk = thread_accesses(arrays, steps, 1), 1, nest(loops, len(arrays))
        if 0 < count <= largest:
            key = tree.instructions, tree.results, kinds, lanes, len(walk), tuple(tree.numbers)
            alike[key].append((assignments, [count, [*map(start_of, arrays)], walk]))
        else:
            add_map(plan, assignments)
    for (*variant, lanes, _, numbers), members in alike.items():
        if lanes == 1 and len(members) == 1:
            add_map(plan, members[0][0])
            continue
        for at in range(0, len(members), _TENSORS_PER_LAUNCH):
            _add_many(plan, variant, lanes, numbers, [tensor for _, tensor in members[at : at + _TENSORS_PER_LAUNCH]])


def _add_many(plan: GridPlan, variant: Sequence[Any], lanes: int, numbers: Any, tensors: Sequence[Any]) -> None:
    table, blocks = list[list[Any]](), 0
    for tensor in tensors:
        table.append([])
        outline = flatten([blocks, *tensor], table[-1])
        blocks += ceil_div(tensor[0], THREADS * _VECTORS_PER_THREAD * lanes)
    table += [[blocks, *table[0][1:]]] * (_TENSORS_PER_LAUNCH - len(table))  # which no block reaches
    named = {"fault": plan.fault, "numbers": numbers, "tensors": table}
    plan.add_grid(Kernel("cuda.pointwise", "build_many", (*variant, lanes, outline)), blocks, named)


def report_faults(thread: Thread, record: Sequence[Value]) -> None:
    """Those that the trees which were evaluated since the last call may have met."""
    if thread.faults:
        with thread.when(reduce(operator.or_, thread.faults).fold(operator.or_)):
            thread.report_fault(record, thread.value(0))
        thread.faults.clear()


def write_results(
    thread: Thread,
    a: Any,
    instructions: Sequence[Instruction],
    results: Sequence[int],
    leaves: Sequence[Value],
    outputs: Sequence[Line],
) -> None:
    values = maths.evaluate(instructions, leaves, a.numbers)
    for line, result in zip(outputs, results, strict=True):
        line.write(thread.value(0), values[result], None)
    report_faults(thread, a.fault)


def _map_vectors(
    thread: Thread,
    a: Any,
    instructions: Sequence[Instruction],
    results: Sequence[int],
    vectors: Sequence[tuple[Value | None, Sequence[Line]]],
    repeated: Sequence[int] = (),
) -> None:
    """Each vector is whether it exists, and its operands. All loads come first, since none can pass a store."""
    first, zero, loaded = len(results), thread.value(0), list[dict[int, Value]]()
    for _, lines in vectors:
        same = {at: loaded[0][at] for at in repeated if loaded}
        loaded.append({at: same[at] if at in same else lines[at].read(zero, None) for at in range(first, len(lines))})
    for (exists, lines), leaves in zip(vectors, loaded, strict=True):
        with nullcontext() if exists is None else thread.when(exists):
            write_results(thread, a, instructions, results, [*leaves.values()], lines[:first])


def build(
    thread: Thread,
    a: Any,
    instructions: Sequence[Instruction],
    results: Sequence[int],
    kinds: Sequence[Access],
    lanes: int,
    rows: int,
    repeated: Sequence[int],
) -> None:
    index = (a.last_block.to("int32") - thread.block) * THREADS + thread.index
    places, is_inside = locate(a.starts, a.loops, index), index < a.count.to("int32")

    def exists(row: int) -> Value:
        return places[-1].to("int32") < a.limit.to("int32") - a.leaps[-1].to("int32") * row

    def lines_at(starts: Sequence[Value]) -> list[Line]:
        return [Line(*operand, lanes) for operand in zip(kinds, starts, a.steps, strict=False)]

    with thread.when(is_inside & exists(0) if rows > 1 else is_inside):
        vectors: list[tuple[Value | None, list[Line]]] = [(None, lines_at(places))]
        for row in range(1, rows):
            distance = emit.select(exists(row), thread.value(row, "uint32"), 0).to("int64")  # or the first stands in
            moved = [place + leap * distance for place, leap in zip(places, a.leaps, strict=True)]
            vectors.append((exists(row), lines_at(moved)))
        _map_vectors(thread, a, instructions, results, vectors, repeated)


def _own_tensor(thread: Thread, tensors: Sequence[Sequence[Value]]) -> list[Value]:
    """The words of the last that starts at or before this block, by bisection."""
    chosen = [thread.variable(word) for word in tensors[0]]

    def choose(among: Sequence[Sequence[Value]]) -> None:
        if len(among) == 1:
            for variable, word in zip(chosen, among[0], strict=True):
                variable.value = word
            return
        middle = len(among) // 2
        with thread.either(thread.block < among[middle][0].to("int32")) as (earlier, later):
            with earlier:
                choose(among[:middle])
            with later:
                choose(among[middle:])

    choose(tensors)
    return [variable.value for variable in chosen]


def build_many(
    thread: Thread,
    a: Any,
    instructions: Sequence[Instruction],
    results: Sequence[int],
    kinds: Sequence[Access],
    lanes: int,
    outline: Any,
) -> None:
    """Each of `a.tensors` is its first block, its count of elements, its addresses, and without vectors its loops."""
    first_block, count, starts, loops = rebuild(thread, outline, iter(_own_tensor(thread, a.tensors)), iter(()))
    share = THREADS * _VECTORS_PER_THREAD * lanes
    first = (thread.block - first_block.to("int32")) * share
    last = emit.least(first + share, count.to("int32"))
    steps = [ITEMSIZE[dtype] * (kind == "consecutive") for kind, dtype in kinds]

    def lines_at(index: Value, width: int) -> list[Line]:
        places = locate(starts, loops or [(None, steps)], index)
        return [Line(kind, place, thread.value(0), width) for kind, place in zip(kinds, places, strict=True)]

    whole, leap = last & -lanes, THREADS * lanes
    with thread.loop(first + thread.index * lanes, whole, leap * _VECTORS_AT_ONCE) as index:
        others = [index + more * leap for more in range(1, _VECTORS_AT_ONCE)]
        vectors = [(x < whole, lines_at(emit.select(x < whole, x, index), lanes)) for x in others]
        _map_vectors(thread, a, instructions, results, [(None, lines_at(index, lanes)), *vectors])
    if lanes > 1:
        with thread.when(whole + thread.index < last):
            _map_vectors(thread, a, instructions, results, [(None, lines_at(whole + thread.index, 1))])

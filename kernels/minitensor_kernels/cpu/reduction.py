"""The loops of one pass of a reduction."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from minitensor_kernels import emit, expression, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import lines, maths, operands, vectors
from minitensor_kernels.cpu.lines import SUM_LANES, Line, Span, Total
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, is_float
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer, Expr, Instruction, Strided
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.operands import Access, Fold, start_of, steps_of, unit_loop
from minitensor_kernels.rewriting import substituted

_CHUNK_ALONG, _CHUNK_ACROSS = 512 * SUM_LANES, 512  # either way, a lane takes 512 terms
_FEW_PIXELS = 2 * SUM_LANES  # fewer are added in order
_MANY_PIXELS = 16 * SUM_LANES  # with more, a walk down a few channels at a time is slower than a pass of its own
_AHEAD = 256  # bytes, of such a walk
_STRIP = 2048  # results that one task keeps in the first-level cache
_ROWS_AT_ONCE = 8  # terms added for each load and store of such a result


def chunk_length(fold: Fold) -> int:
    return _CHUNK_ACROSS if fold.across else _CHUNK_ALONG


def outer_dims(x: Buffer, dims: Sequence[int]) -> list[int]:
    """If x's innermost run is folded but is not the longest: the others, to fold while vectors follow that run."""
    order = [dim for dim in layout.memory_order(x.strides) if x.shape[dim] > 1 and x.strides[dim]]
    sizes = [size for size, _ in layout.coalesce(x.shape, [x.strides], [dim for dim in order if dim in dims])]
    if not sizes or order[-1] not in dims or sizes[-1] == max(sizes):
        return []
    folded = [dim for dim in order if dim in dims]
    while math.prod(x.shape[dim] for dim in folded) * sizes[-1] > math.prod(sizes):
        folded.pop()
    return folded


def sums_in_order(plan: StagedPlan, values: Sequence[Expr], x: Buffer, dim: int) -> list[Buffer]:
    """Sums along one dimension of x's shape, whose bits do not depend on how the operands lie."""
    tree = expression.lower(values)
    leaves, kept = (
        [leaf.expand(x.shape) for leaf in tree.leaves],
        [d for d in layout.memory_order(x.strides) if d != dim],
    )
    steps = [*map(steps_of, leaves)]
    *outer, inner = layout.coalesce(x.shape, steps, kept) or [unit_loop(leaves)]
    fold = Fold("add", values[0].dtype, tree, leaves, outer, inner, (x.shape[dim], tuple(s[dim] for s in steps)), True)
    shape = [ceil_div(size, _CHUNK_ACROSS) if d == dim else size for d, size in enumerate(x.shape)]
    partials = [plan.temporary(fold.dtype, shape, [dim, *kept]) for _ in values]
    add_fold(plan, fold, _CHUNK_ACROSS, partials)
    return sums_in_order(plan, partials, partials[0], dim) if shape[dim] > 1 else partials


def _halved(terms: Sequence[Any]) -> Any:
    """The sum of values or expressions, in the order in which the lanes of a vector are folded."""
    while half := len(terms) // 2:
        terms = [low + high for low, high in zip(terms[:half], terms[half:], strict=True)]
    return terms[0]


def _pixel_sums_at_once(plan: StagedPlan, values: Sequence[Expr], x: Buffer) -> list[Buffer]:
    tree, across = expression.lower(values), x.strides[2] != 1
    leaves = [leaf.expand(x.shape) for leaf in tree.leaves]
    steps = [*map(steps_of, leaves)]
    outer, along = layout.coalesce(x.shape, steps, [0, 1]), tuple(each[2] for each in steps)
    inner = outer.pop() if across and outer else (1, along)
    totals = [plan.temporary(value.dtype, [*x.shape[:2], 1]) for value in values]
    fold = Fold("add", values[0].dtype, tree, leaves, outer, inner, (x.shape[2], along), across)
    add_fold(plan, fold, x.shape[2], totals, is_dealt=across)
    return totals


def pixel_sums(plan: StagedPlan, values: Sequence[Expr], x: Buffer) -> list[Buffer]:
    """Pixels are dealt in turn to `SUM_LANES` sums, so that vectors can follow either them or the channels.

    Those are then added half against half. That is just what a fold along one chunk of a row does.
    """
    samples, channels, pixels = x.shape
    if pixels < _FEW_PIXELS:
        return sums_in_order(plan, values, x, 2)
    if pixels <= (_CHUNK_ALONG if x.strides[2] == 1 else _MANY_PIXELS):
        return _pixel_sums_at_once(plan, values, x)

    def dealt(leaf: Strided, first: int, turns: int, lanes: int) -> Any:
        leaf = leaf.expand(x.shape).slice(2, first, lanes)  # type: ignore[attr-defined]
        *outer, step = leaf.strides
        return leaf.restride((samples, channels, turns, lanes), (*outer, lanes * step, step))

    turns, rest = divmod(pixels, SUM_LANES)
    whole = substituted(values, lambda leaf: dealt(leaf, 0, turns, SUM_LANES))
    sums = sums_in_order(plan, whole, dealt(x, 0, turns, SUM_LANES), 2)
    if rest:
        terms = substituted(values, lambda leaf: dealt(leaf, pixels - rest, 1, rest))
        firsts = [each.slice(3, 0, rest) for each in sums]
        plan.map({first: first + term for first, term in zip(firsts, terms, strict=True)})
    totals = [plan.temporary(each.dtype, [samples, channels, 1]) for each in sums]
    lanes = [[each.slice(3, lane, 1) for lane in range(SUM_LANES)] for each in sums]
    plan.map({total.unsqueeze(3): _halved(each) for total, each in zip(totals, lanes, strict=True)})
    return totals


def add_fold(plan: StagedPlan, fold: Fold, chunk: int, partials: Sequence[Buffer], is_dealt: bool = False) -> None:
    """A sum across that `is_dealt` has the order, and so the bits, of one along."""
    way = "dealt" if is_dealt else "across" if fold.across else "along"
    tree, (width, steps), (length, fold_steps) = fold.tree, fold.inner, fold.folded
    outer = [(ceil_div(length, chunk), tuple(step * chunk for step in fold_steps)), *fold.outer]
    line_count = math.prod(size for size, _ in outer)
    # One more operand counts the terms of the chunks before.
    loops = [(size, (*each, chunk * (at == 0))) for at, (size, each) in enumerate(outer)]
    expressions = tree.instructions, tree.results, lines.accesses(fold.leaves, steps), len(tree.numbers)
    arguments = [line_count, chunk, len(loops), *(partial.address for partial in partials), *tree.numbers]
    arguments += [*map(start_of, fold.leaves), *operands.table([fold.inner, fold.folded]), *operands.table(loops)]
    kernel = Kernel("cpu.reduction", "build", (fold.combine, fold.dtype, way, *expressions))
    work = line_count * width * min(length, chunk) * math.ceil(maths.cost(tree.instructions) / 8)
    plan.add_stage(kernel, arguments, work, max(line_count, width // 256))


def lanes_along(combine: str, dtype: str, accesses: Sequence[Access]) -> int:
    """A fold whose order does not matter takes more, as far as its terms are as quick to read."""
    has_order = is_float(dtype) and combine in ("add", "mul")
    if has_order or not lines.are_regular(accesses):
        return SUM_LANES
    return lines.lanes_for(max(ITEMSIZE[kind] for kind in (dtype, *(kind for _, kind in accesses))))


def build(
    combine: str,
    dtype: str,
    way: str,
    instructions: tuple[Instruction, ...],
    results: tuple[int, ...],
    accesses: tuple[Access, ...],
    number_count: int,
) -> ir.Module:
    """The vectors run "along" the folded loop towards a single result, or else across neighbouring ones."""
    module, row_words, lanes = ir.Module(), 1 + len(accesses), lanes_along(combine, dtype, accesses)
    with vectors.kernel(module) as (code, (args, part, parts)):
        line_count, chunk, loop_count = code.words(args, 3)
        words = code.words(args + 8 * 3, len(results) + number_count + len(accesses))
        outputs, numbers, starts = words[: len(results)], words[len(results) : -len(accesses)], words[-len(accesses) :]
        table = args + 8 * (3 + len(words))
        length, *fold_steps = code.words(table, row_words)
        width, *vector_steps = code.words(table + 8 * row_words, row_words)
        together = 2 if lines.are_regular(accesses) and len(results) * ITEMSIZE[dtype] <= 16 else 1
        cell = together * lanes * ITEMSIZE[dtype]
        tables = [(code.stack(SUM_LANES * cell // 8 + 8) + 63) & -64 for _ in results if way == "dealt"]

        def take(totals: Sequence[Total], places: Sequence[Value], span: Span, mask: Value | None) -> None:
            leaves = [Line(*operand).read(span) for operand in zip(accesses, places, vector_steps, strict=True)]
            values = maths.evaluate(instructions, leaves, numbers)
            for total, result in zip(totals, results, strict=True):
                total.take(values[result], mask)

        def fold_along(places: Sequence[Value], targets: Sequence[Value], count: Value) -> None:
            totals = [Total(code, combine, dtype, lanes) for _ in results]
            lines.sweep(code.value(0), count, lanes, lambda span: take(totals, places, span, span.mask))
            for total, address in zip(totals, targets, strict=True):
                code.store(address, total.of_all_lanes())

        def fold_across(places: Sequence[Value], targets: Sequence[Value], count: Value) -> None:
            at_once = emit.select(right - left <= lanes, count, _ROWS_AT_ONCE)
            with code.loop(left, right, _STRIP) as strip, code.loop(0, count, at_once) as top:

                def step(span: Span) -> None:
                    addresses = [address + span.start * ITEMSIZE[dtype] for address in targets]
                    totals = [Total(code, combine, dtype, span.lanes) for _ in results]
                    with code.when(top > 0):
                        for total, address in zip(totals, addresses, strict=True):
                            total.resume(code.load(address, dtype, span.lanes, span.mask))
                    with code.loop(top, emit.least(top + at_once, count)) as row:
                        starts = [x + row * step for x, step in zip(places, fold_steps, strict=True)]
                        take(totals, starts, span, None)
                        # The processor does not foresee a walk down a few rows at a time.
                        for access, start, along, down in zip(accesses, starts, vector_steps, fold_steps, strict=True):
                            Line(access, start, along).prefetch(span, down * (2 * _ROWS_AT_ONCE))
                    for total, address in zip(totals, addresses, strict=True):
                        code.store(address, total.by_lane(), span.mask)

                lines.sweep(strip, emit.least(strip + _STRIP, right), lanes, step, together)

        def fold_dealt(places: Sequence[Value], targets: Sequence[Value], count: Value) -> None:
            def step(span: Span) -> None:
                with code.loop(0, SUM_LANES) as lane:
                    totals = [Total(code, combine, dtype, span.lanes) for _ in results]
                    with code.loop(lane, count, SUM_LANES) as row:
                        starts = [x + row * step for x, step in zip(places, fold_steps, strict=True)]
                        take(totals, starts, span, None)
                        for operand in zip(accesses, starts, vector_steps, strict=True):
                            Line(*operand).prefetch(span, _AHEAD)
                    for total, sums in zip(totals, tables, strict=True):
                        code.store(sums + lane * cell, total.by_lane())
                for address, sums in zip(targets, tables, strict=True):
                    total = _halved([code.load(sums + at * cell, dtype, span.lanes) for at in range(SUM_LANES)])
                    code.store(address + span.start * ITEMSIZE[dtype], total, span.mask)

            lines.sweep(left, right, lanes, step, together)

        # A line is a long chunk, and memory serves its whole rows up to twice as fast as a few columns of them.
        first, last, left, right = lines.share(line_count, width, part, parts, few=1)
        with lines.stepping([*starts, code.value(0)], table + 16 * row_words, loop_count, first, last) as (
            line,
            places,
        ):
            targets = [output + line * width * ITEMSIZE[dtype] for output in outputs]
            fold = {"along": fold_along, "across": fold_across, "dealt": fold_dealt}[way]
            fold(places[:-1], targets, emit.least(length - places[-1], chunk))
    return module

"""The loops of one pass of a reduction."""

import math
from collections.abc import Sequence

from llvmlite import ir

from minitensor_kernels import emit, layout, scalar
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import maths, operands, vectors
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer, Instruction
from minitensor_kernels.operands import Access, Fold, Line, accesses, identity, start_of

_LANES = 16  # the same on every processor, because the order of a sum depends on it
_CHUNK_ALONG, _CHUNK_ACROSS = 512 * _LANES, 512  # either way, a lane takes 512 terms
_STRIP = 512  # results that one task keeps in the first-level cache
_ROWS_AT_ONCE = 8  # terms added for each load and store of such a result


def chunk_length(fold: Fold) -> int:
    return _CHUNK_ACROSS if fold.across else _CHUNK_ALONG


def add_fold(plan: StagedPlan, fold: Fold, chunk: int, partials: Sequence[Buffer]) -> None:
    tree, lines, (width, steps) = fold.tree, math.prod(size for size, _ in fold.outer), fold.inner
    tasks = layout.ceil_div(fold.folded[0], chunk) * lines * layout.ceil_div(width, _STRIP)
    expressions = tree.instructions, tree.results, accesses(fold.leaves, steps), len(tree.numbers)
    arguments = [tasks, lines, chunk, len(fold.outer), *(partial.address for partial in partials), *tree.numbers]
    arguments += [*map(start_of, fold.leaves), *operands.table([*fold.outer, fold.inner, fold.folded])]
    kernel = Kernel("cpu.reduction", "build", (fold.combine, fold.dtype, fold.across, *expressions))
    plan.add_stage(kernel, arguments, lines * width * fold.folded[0], tasks)


def build(
    combine: str,
    dtype: str,
    across: bool,
    instructions: tuple[Instruction, ...],
    results: tuple[int, ...],
    accesses: tuple[Access, ...],
    number_count: int,
) -> ir.Module:
    """The vectors run `across` neighbouring results, or else along the folded loop towards a single one."""
    module, row_words, fold = ir.Module(), 1 + len(accesses), scalar.FUNCTIONS[combine]
    with vectors.kernel(module) as (code, (args, part, parts)):
        tasks, line_count, chunk, outer_count = code.words(args, 4)
        words = code.words(args + 8 * 4, len(results) + number_count + len(accesses))
        outputs, numbers, starts = words[: len(results)], words[len(results) : -len(accesses)], words[-len(accesses) :]
        table = args + 8 * (4 + len(words))
        length, *fold_steps = code.words(table, row_words)
        width, *vector_steps = code.words(table + 8 * row_words, row_words)
        neutral = code.value(identity(combine, dtype), dtype).splat(_LANES)
        strips = (width + (_STRIP - 1)) // _STRIP

        def terms(places: Sequence[Value], index: Value, mask: Value | None) -> list[Value]:
            lines = [Line(*operand, _LANES) for operand in zip(accesses, places, vector_steps, strict=True)]
            values = maths.evaluate(instructions, [line.read(index, mask) for line in lines], numbers)
            return [values[result] for result in results]

        def fold_along(places: Sequence[Value], targets: Sequence[Value], first: Value, last: Value) -> None:
            totals = [code.variable(neutral) for _ in results]

            def step(index: Value, mask: Value | None) -> None:
                for total, term in zip(totals, terms(places, index, mask), strict=True):
                    total.value = fold(total.value, term if mask is None else emit.select(mask, term, neutral))

            code.sweep(first, last, _LANES, step)
            for total, address in zip(totals, targets, strict=True):
                code.store(address, total.value.fold(fold))

        def fold_across(
            places: Sequence[Value], targets: Sequence[Value], first: Value, last: Value, left: Value
        ) -> None:
            with code.loop(first, last, _ROWS_AT_ONCE) as top:

                def step(column: Value, mask: Value | None) -> None:
                    addresses = [address + column * ITEMSIZE[dtype] for address in targets]
                    totals = [code.variable(neutral) for _ in results]
                    with code.when(top > first):
                        for total, address in zip(totals, addresses, strict=True):
                            total.value = code.load(address, dtype, _LANES, mask)
                    with code.loop(top, emit.least(top + _ROWS_AT_ONCE, last)) as row:
                        moved = [place + row * stride for place, stride in zip(places, fold_steps, strict=True)]
                        for total, term in zip(totals, terms(moved, column, mask), strict=True):
                            total.value = fold(total.value, term)
                    for total, address in zip(totals, addresses, strict=True):
                        code.store(address, total.value, mask)

                code.sweep(left, emit.least(left + _STRIP, width), _LANES, step)

        with code.loop(tasks * part // parts, tasks * (part + 1) // parts) as task:
            line = task // strips if across else task
            places = operands.locate(code, starts, table + 16 * row_words, outer_count, line % line_count)
            targets = [output + line * width * ITEMSIZE[dtype] for output in outputs]
            first = line // line_count * chunk
            last = emit.least(first + chunk, length)
            if across:
                fold_across(places, targets, first, last, task % strips * _STRIP)
            else:
                fold_along(places, targets, first, last)
    return module

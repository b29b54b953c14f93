"""Gives each thread its own rows through a whole chain of stages, so that the threads meet only at its end."""

import itertools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import target
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.stage import Stage, StagedPlan
from minitensor_kernels.expression import Buffer

# Of a share, to pay for its reading all of a matrix: from its own cache, or from beyond.
_LEAST_ROWS, _LEAST_ROWS_IF_FAR = 4, 12
_BYTES_PER_THREAD = 1 << 17  # of the matrix, from which cutting its columns pays for a meeting at each stage


def _count(threads: int, rows: int, matrix: Buffer | None) -> int:
    if not matrix:  # with fewer rows than threads, all threads had better share each stage
        return threads if rows >= threads else 1
    size = matrix.numel * matrix.itemsize
    count = min(threads, rows // (_LEAST_ROWS if size <= target.level2_cache_bytes() else _LEAST_ROWS_IF_FAR))
    return count if count >= min(threads, size // _BYTES_PER_THREAD) else 1


def shares(plan: StagedPlan, rows: int, matrix: Buffer | None) -> Iterator[range]:
    """`matrix` is one that every share reads whole."""
    threads, stages = plan.threads, plan.stages
    if (count := _count(threads, rows, matrix)) < 2:
        yield range(rows)
        return
    places: list[int] = []
    chains: list[Any] = []
    first, work, plan.threads = len(stages), plan.work, 1
    for start, stop in itertools.pairwise(rows * share // count for share in range(count + 1)):
        plan.keep_temporaries()
        yield range(start, stop)
        places.append(count + 1 + len(chains))
        chains += (word for stage in stages[first:] for word in (stage.kernel, len(stage.arguments), *stage.arguments))
        del stages[first:]
    plan.threads = threads
    arguments = [*places, count + 1 + len(chains), *chains]
    stages.append(Stage(Kernel("cpu.shares", "build"), [count, *arguments], plan.parts_for(plan.work - work, count)))


def build() -> ir.Module:
    """After the count of chains come their bounds, and then each stage's kernel, count of arguments, and arguments."""
    module = ir.Module()
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        count, words = code.load(args), args + 8
        start, stop = (words + 8 * code.load(words + 8 * (count * end // parts)) for end in (part, part + 1))
        stage = code.variable(start)
        with code.as_long_as(lambda: stage.value < stop):
            kernel, length = code.words(stage.value, 2)
            code.call(kernel, stage.value + 16, 0, 1, result=None)
            stage.value += 8 * (length + 2)
    return module

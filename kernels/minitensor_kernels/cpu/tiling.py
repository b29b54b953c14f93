"""Runs several stages on one tile after another, so that what passes between them stays in the cache."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from llvmlite import ir

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import lines, operands
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.stage import Stage, StagedPlan
from minitensor_kernels.expression import Buffer, Late
from minitensor_kernels.plan import FAULT, WORKSPACE

_CORNER = FAULT - 1  # with those below it, the operands that stand for where a tile starts in each buffer


def add_tiles(plan: StagedPlan, buffers: Sequence[Buffer], tile: Sequence[int], describe: Callable[..., None]) -> None:
    """`describe(plan, *tiles)` plans the work on a tile of each of the buffers, which have one shape.

    Its temporaries lie on the stack of the thread that has the tile. They last from tile to tile, so a stage that
    reads only what all tiles share runs once. Each ragged edge is a stage of its own.
    """
    cuts = [
        [cut for cut in ((0, size // side, side), (size - size % side, 1, size % side)) if all(cut[1:])]
        for size, side in zip(buffers[0].shape, tile, strict=True)
    ]
    for region in itertools.product(*cuts):
        corner, counts, sides = zip(*region, strict=True)
        inner = type(plan)()  # type: ignore[call-arg]
        inner.threads = 1
        corners = [Late((_CORNER - at,), aligned=False) for at in range(len(buffers))]
        describe(inner, *(replace(x, shape=sides, address=at) for x, at in zip(buffers, corners, strict=True)))
        starts = [x.address + sum(map(math.prod, zip(corner, x.byte_strides, strict=True))) for x in buffers]
        steps = [tuple(map(math.prod, zip(sides, x.byte_strides, strict=True))) for x in buffers]
        loops = layout.coalesce(counts, steps, range(len(counts))) or [(1, (0,) * len(buffers))]
        moving = {_CORNER - at for at in range(len(buffers)) if any(each[at] for _, each in loops)}
        program = [word for stage in inner.stages for word in _encoded(stage, moving)]
        room = inner.workspace_size // 8, max(len(stage.arguments) for stage in inner.stages)
        arguments = [math.prod(counts), len(loops), len(inner.stages), *room, *starts, *operands.table(loops), *program]
        kernel = Kernel("cpu.tiling", "build", (len(buffers),))
        plan.add_stage(kernel, arguments, inner.work * math.prod(counts), math.prod(counts))


def _encoded(stage: Stage, moving: set[int]) -> list[object]:
    """Each argument as a word, and what to add to it: nothing, the tile's workspace, or one of its corners."""
    repeats = any(isinstance(x, Late) and x.operands[0] in moving for x in stage.arguments)
    words: list[object] = [stage.kernel, len(stage.arguments), int(repeats)]
    for x in stage.arguments:
        if isinstance(x, Late) and (x.operands[0] == WORKSPACE or x.operands[0] <= _CORNER):
            words += x.constant, 1 if x.operands[0] == WORKSPACE else 2 + _CORNER - x.operands[0]
        else:
            words += x, 0
    return words


def build(buffer_count: int) -> ir.Module:
    module = ir.Module()
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        tiles, loop_count, stage_count, workspace_words, most_arguments, *starts = code.words(args, 5 + buffer_count)
        table = args + 8 * (5 + buffer_count)
        bases, inner_args = code.stack(2 + buffer_count), code.stack(most_arguments)
        code.store(bases, 0)
        code.store(bases + 8, (code.stack(workspace_words + 8) + 63) & -64)
        first, last = tiles * part // parts, tiles * (part + 1) // parts
        with lines.stepping(starts, table, loop_count, first, last) as (tile, corners):
            for at, corner in enumerate(corners, 2):
                code.store(bases + 8 * at, corner)
            cursor = code.variable(table + loop_count * (8 * (1 + buffer_count)))
            with code.loop(0, stage_count):
                kernel, count, repeats = code.words(cursor.value, 3)
                with code.when((repeats != 0) | (tile == first)):
                    with code.loop(0, count) as index:
                        word, base = code.words(cursor.value + 24 + 16 * index, 2)
                        code.store(inner_args + 8 * index, word + code.load(bases + 8 * base))
                    code.call(kernel, inner_args, 0, 1, result=None)
                cursor.value += 24 + 16 * count
    return module

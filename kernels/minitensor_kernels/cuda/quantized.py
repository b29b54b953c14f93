"""Quantised weights on a GPU. A product of few rows unpacks them in registers, with a block for each tile."""

from typing import Any

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor
from minitensor_kernels.cuda.few_rows import add_sums, lies_in_vectors, new_sums, read, store_sums
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, Thread
from minitensor_kernels.emit import least
from minitensor_kernels.epilogue import Epilogue
from minitensor_kernels.expression import Buffer
from minitensor_kernels.few_rows import Ending
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.quantized import BLOCK, GROUP, LINE, TILE, WORD, Cell, Cells, Decoder, Quantized, header_of
from minitensor_kernels.quantizing import ROUTINES

_OUTPUTS = ACCESS_BYTES // WORD  # of a thread
_TEAM = TILE // _OUTPUTS  # threads that read a line together


def add_cells(plan: GridPlan, job: Cells) -> None:
    kernel = Kernel("cuda.quantized", "build_cells", (job.routine, job.variant))
    for first in range(0, job.height, rows := (INDEX_LIMIT - THREADS) // job.width):
        count = min(rows, job.height - first) * job.width
        named = {"first": first, "count": count, "width": Divisor(job.width), "words": job.words}
        plan.add_grid(kernel, ceil_div(count, THREADS), named)


def build_cells(thread: Thread, args: Any, routine: str, variant: tuple[Any, ...]) -> None:
    index = thread.block * THREADS + thread.index
    with thread.when(index < args.count.to("int32")):
        row, column = (x.to("int64") for x in args.width.split(index))
        ROUTINES[routine](Cell(row + args.first, column, 1, "fma"), args.words, *variant)


def add_product(
    plan: GridPlan, out: Buffer, a: Buffer, weight: Quantized, bias: Buffer | None, epilogue: Epilogue
) -> None:
    in_vectors = lies_in_vectors(a, 1) and weight.depth % GROUP == 0
    named = {"a": (a.address, a.byte_strides[0]), "data": weight.data.address, "tile_bytes": weight.tile_bytes}
    named |= {"depth": weight.depth, "ending": Ending.of(out, bias and plan.dense(bias), epilogue)}
    kernel = Kernel("cuda.quantized", "build_product", (weight.bits, in_vectors))
    add_sums(plan, kernel, named, out, TILE, ceil_div(weight.depth, GROUP) * _TEAM)


def build_product(
    thread: Thread, args: Any, dtype: str, height: int, threads: int, bits: int, in_vectors: bool
) -> None:
    """A thread takes a whole group of four outputs at a time, and asks for all of its lines before it uses any."""
    (a, a_step), index, per_word = args.a, thread.index.to("int64"), 32 // bits
    rows = [a + least(args.rows - 1, r) * a_step for r in range(height)]
    output, sums = thread.block.to("int64") * TILE + index % _TEAM * _OUTPUTS, new_sums(thread, height, _OUTPUTS)
    with thread.loop(index // _TEAM * GROUP, args.depth, threads // _TEAM * GROUP) as k:
        header, group = header_of(args.data, args.tile_bytes, output, k // BLOCK, bits), k // GROUP & 1
        decoders = [
            Decoder(word, group, bits, "fma") for word in thread.lanes_of(thread.load(header, "uint32", _OUTPUTS))
        ]
        lines = [thread.load(header + (group * bits + (line + 1)) * LINE, "uint32", _OUTPUTS) for line in range(bits)]
        for line, words in enumerate(lines):
            weights = [decoder.weights(word) for decoder, word in zip(decoders, thread.lanes_of(words), strict=True)]
            for start, totals in zip(rows, sums, strict=True):
                inputs = read(thread, start, k + line * per_word, args.depth, dtype, per_word, in_vectors)
                for column, total in zip(weights, totals, strict=True):
                    for x, weight in zip(inputs, column, strict=True):
                        total.value = thread.intrinsic("fma", x, weight, total.value)
    store_sums(thread, args, sums, TILE, threads, dtype)

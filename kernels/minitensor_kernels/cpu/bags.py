"""Sums of the rows that runs of indices name, kept in registers."""

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.bags import Bags, bag_totals
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import target, vectors
from minitensor_kernels.cpu.indexing import in_blocks
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Late
from minitensor_kernels.plan import FAULT

_AHEAD, _LINE = 48, 64  # rows; bytes


def add_bags(plan: StagedPlan, job: Bags) -> None:
    count, width = job.out.shape
    words = [Late((FAULT,)), job.out.address, job.bounds.address, count, width, *job.words]
    work = (job.indices.numel + count) * width
    plan.add_stage(Kernel("cpu.bags", "build", job.variant), words, work, count)


def build(dtype: str, index_dtype: str, has_shares: bool, averages: bool) -> ir.Module:
    module, item, lanes = ir.Module(), ITEMSIZE[dtype], target.host().vector_bytes // ITEMSIZE[widened(dtype)]
    with vectors.kernel(module) as (code, (args, part, parts)):
        fault, out, bounds, count, width, *words = code.words(args, 12)
        table, pitch, _, indices, length, *_ = words

        def report(index: Value) -> None:
            code.store(fault + 8, index)
            code.store(fault, 1)

        with code.loop(count * part // parts, count * (part + 1) // parts) as bag:

            def body(columns: list[Value], mask: Value | None) -> None:
                def read(row: Value, turn: Value) -> list[Value]:
                    later = code.load(
                        indices + emit.least(turn + _AHEAD, length - 1) * ITEMSIZE[index_dtype], index_dtype
                    )
                    for offset in range(0, len(columns) * lanes * item, _LINE):
                        code.prefetch(table + later.to("int64") * pitch + columns[0] * item + offset, level=2)
                    return [code.load(row + column * item, dtype, lanes, mask) for column in columns]

                zeros = [code.value(0, widened(dtype)).splat(lanes)] * len(columns)
                totals = bag_totals(
                    words, bounds + bag * 8, (dtype, index_dtype, has_shares, averages), zeros, read, report
                )
                for column, total in zip(columns, totals, strict=True):
                    code.store(out + (bag * width + column) * item, total, mask)

            in_blocks(code, width, lanes, body)
    return module

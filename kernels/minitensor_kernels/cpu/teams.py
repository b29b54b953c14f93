"""A team is the lanes of a few vectors, and a task takes whole matrices."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

from llvmlite import ir

from minitensor_kernels import emit, factoring
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import operands, target
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.teams import Columns, Combine, Job, Matrix, Team

_FEW = 16


class _Lanes(Team):
    def __init__(self, code: Code, lanes: int) -> None:
        super().__init__(code)
        self._lanes = lanes

    def each(self, start: Value | int, stop: Value) -> Callable[[Callable[[Columns], None]], None]:
        code, lanes = self.code, self._lanes
        return lambda body: code.sweep(code.value(start), stop, lanes, lambda at, mask: body(Columns(at, lanes, mask)))

    def fold(
        self, start: Value, stop: Value, combine: Combine, neutral: Value, term: Callable[[Columns], Value]
    ) -> Value:
        folded = self.code.variable(neutral.splat(self._lanes))

        @self.each(start, stop)
        def _(at: Columns) -> None:
            folded.value = combine(
                folded.value, term(at) if at.mask is None else emit.select(at.mask, term(at), neutral)
            )

        return folded.value.fold(combine)

    def place_of_greatest(self, start: Value, stop: Value, key: Callable[[Columns], Value]) -> Value:
        """Among a few, going one by one is quicker than folding the lanes twice."""
        code, place = self.code, self.code.variable(start)
        with code.either(stop - start > _FEW) as (by_vectors, one_by_one):
            with by_vectors:
                place.value = super().place_of_greatest(start, stop, key)
            with one_by_one:
                peak = code.variable(key(Columns(start)))
                with code.loop(start + 1, stop) as column:
                    is_greater = (value := key(Columns(column))) > peak.value
                    place.value = emit.select(is_greater, column, place.value)
                    peak.value = emit.select(is_greater, value, peak.value)
        return place.value

    def alone(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.code.intrinsic("fmuladd", a, b, c)


def add_job(plan: StagedPlan, job: Job) -> None:
    # Four registers hide the latency of a sum that runs down the rows.
    register = target.host().vector_bytes // ITEMSIZE[job.dtypes[0]]
    lanes = register * (4 if job.width > 2 * register else 2)
    arguments = [job.count, len(job.stacks), *(x.address for x in job.matrices)]
    arguments += [word for geometry in job.geometries for word in geometry] + operands.table(job.stacks)
    work = job.count * job.matrices[0].shape[-2] ** 2 * max(job.width, 4 * lanes) // 8
    plan.add_stage(
        Kernel("cpu.teams", "build", (job.routine, job.options, job.dtypes, lanes)), arguments, work, job.count
    )


def build(routine: str, options: tuple[bool, ...], dtypes: tuple[str, ...], lanes: int) -> ir.Module:
    module, operand_count = ir.Module(), len(dtypes)
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        count, stack_count, *starts = code.words(args, 2 + operand_count)
        geometries = [code.words(args + 8 * (2 + operand_count + 4 * place), 4) for place in range(operand_count)]
        with code.loop(count * part // parts, count * (part + 1) // parts) as number:
            addresses = operands.locate(code, starts, args + 8 * (2 + 5 * operand_count), stack_count, number)
            matrices = (Matrix(kind, at, *rest) for kind, at, rest in zip(dtypes, addresses, geometries, strict=True))
            getattr(factoring, routine)(_Lanes(code, lanes), *matrices, *options)
    return module

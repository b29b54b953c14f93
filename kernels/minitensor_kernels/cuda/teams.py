"""A team is a block of threads. Barriers on either side of every store keep its scalar code in step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from minitensor_kernels import factoring
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import locate, nest
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import WARP, Thread
from minitensor_kernels.emit import Value
from minitensor_kernels.teams import Columns, Combine, Job, Matrix, Team

_WORD = 8  # bytes of shared memory for each warp's share of a fold


class _Block(Team):
    def __init__(self, thread: Thread, size: int) -> None:
        super().__init__(thread)
        self._thread, self._size = thread, size

    @contextmanager
    def _apart(self) -> Iterator[None]:
        self._thread.barrier()
        yield
        self._thread.barrier()

    def each(self, start: Value | int, stop: Value) -> Callable[[Callable[[Columns], None]], None]:
        def run(body: Callable[[Columns], None]) -> None:
            with self._apart(), self.code.loop(self._thread.index.to("int64") + start, stop, self._size) as column:
                body(Columns(column))

        return run

    def fold(
        self, start: Value, stop: Value, combine: Combine, neutral: Value, term: Callable[[Columns], Value]
    ) -> Value:
        thread, own = self._thread, self.code.variable(neutral)
        with thread.loop(thread.index.to("int64") + start, stop, self._size) as column:
            own.value = combine(own.value, term(Columns(column)))
        folded = own.value
        for distance in 16, 8, 4, 2, 1:
            folded = combine(folded, thread.from_partner(folded, distance))
        # Even one warp takes its first lane's result, as the lanes may not agree among NaNs.
        shares = thread.shared_memory()
        with self._apart(), thread.when(thread.lane == 0):
            thread.store(shares + thread.warp * _WORD, folded)
        return thread.load(shares, neutral.dtype, self._size // WARP).fold(combine)

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._apart(), self.code.when(self._thread.index == 0):
            yield

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.code.intrinsic("fma", a, b, c)


def add_job(plan: GridPlan, job: Job) -> None:
    size = WARP if job.width <= 2 * WARP else THREADS
    named = {
        "starts": [x.address for x in job.matrices],
        "geometries": job.geometries,
        "stacks": nest(job.stacks, len(job.matrices)),
    }
    kernel = Kernel("cuda.teams", "build", (job.routine, job.options, job.dtypes, size))
    plan.add_grid(kernel, job.count, named, size, size // WARP * _WORD)


def build(thread: Thread, a: Any, routine: str, options: tuple[bool, ...], dtypes: tuple[str, ...], size: int) -> None:
    addresses = locate(a.starts, a.stacks, thread.block)
    matrices = (Matrix(kind, at, *rest) for kind, at, rest in zip(dtypes, addresses, a.geometries, strict=True))
    getattr(factoring, routine)(_Block(thread, size), *matrices, *options)

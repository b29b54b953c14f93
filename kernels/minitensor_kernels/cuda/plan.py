"""CUDA's answer to each thing that a `Plan` must do."""

from collections.abc import Callable, Sequence

from minitensor_kernels.attention import Problem
from minitensor_kernels.bags import Bags
from minitensor_kernels.cuda import (
    bags,
    few_rows,
    grouped,
    indexing,
    pointwise,
    pooling,
    products,
    quantized,
    ranking,
    reduction,
    resampling,
    rows,
    sampling,
    scan,
    searching,
    teams,
)
from minitensor_kernels.cuda.attention.planning import FusedAttention
from minitensor_kernels.cuda.depthwise import Depthwise, applies
from minitensor_kernels.cuda.finishing import Phase, Product
from minitensor_kernels.cuda.hopper_gemm import products as hopper_products
from minitensor_kernels.cuda.launcher import GridPlan, Queue
from minitensor_kernels.cuda.row_job import RowJob
from minitensor_kernels.dtypes import is_float, widened
from minitensor_kernels.epilogue import PLAIN, Epilogue, Moments
from minitensor_kernels.expression import Buffer, Expr, number
from minitensor_kernels.few_rows import MOST_ROWS, describe_few_rows
from minitensor_kernels.operands import Assignments, Fold
from minitensor_kernels.ordering import Ranking
from minitensor_kernels.pooling import Pool
from minitensor_kernels.quantized import Cells, Quantized
from minitensor_kernels.resampling import Filter, Resampler
from minitensor_kernels.row_job import RowPlan
from minitensor_kernels.rows import Rows, with_totals_stored
from minitensor_kernels.sampling import Sampling
from minitensor_kernels.scanning import Combine, Scan
from minitensor_kernels.teams import Job
from minitensor_kernels.window import Window, phases


class CudaPlan(GridPlan, RowPlan):
    """The two flags let float32 products, and float32 convolutions, round their inputs to TF32."""

    row_alignment = 16
    tile_elements = 1 << 23

    def __init__(self, queue: Queue, fault_tag: int, *, tf32_matmul: bool, tf32_convolution: bool) -> None:
        super().__init__(queue, fault_tag)
        self._tf32_matmul, self._tf32_convolution = tf32_matmul, tf32_convolution
        self._latest_fold: tuple[Fold, Sequence[Buffer]] | None = None
        self._latest_product: Product | None = None

    def _rows_of(self, x: Buffer, dims: Sequence[int]) -> Rows | None:
        found = rows.rows_of(x, dims)
        return found if found and self.queue.allows("row_kernels") else None

    def _job_for(self, assignments: Assignments) -> RowJob | None:
        return RowJob.for_map(self, assignments)

    def map(self, assignments: Assignments) -> None:
        if not self._joins_rows(assignments):
            pointwise.add_map(self, self._with_totals_stored(assignments))

    def map_each(self, many: Sequence[Assignments]) -> None:
        pointwise.add_maps(self, [self._with_totals_stored(x) for x in many if not self._joins_rows(x)])

    def accumulator(self, dtype: str) -> str:
        """float64 is slow on most GPUs. A thread adds at most 64 terms in a row, which keeps float32's digits."""
        return widened(dtype) if is_float(dtype) else "int64"

    def _chunk_length(self, fold: Fold) -> int:
        return reduction.chunk_length(fold)

    def _add_fold(self, fold: Fold, chunk: int, partials: Sequence[Buffer]) -> None:
        reduction.add_fold(self, fold, partials)
        self._latest_fold = fold, partials

    def reduce_and_map(
        self, combine: str, values: Sequence[Expr], dims: Sequence[int], finish: Callable[..., Assignments]
    ) -> None:
        if self._sums_join_rows(combine, values, dims, finish):
            return
        values, self._latest_fold = with_totals_stored(self, values), None
        totals = self.reduce(combine, values, dims)
        latest, count = self._latest_fold, len(self.grids)
        assignments = finish(*totals)
        if latest and count == len(self.grids) and (ending := reduction.as_ending(self, *latest, assignments)):
            self.grids.pop()
            reduction.add_fold(self, *latest, ending)
        else:
            self.map(assignments)

    def _add_product(self, product: Product, epilogue: Epilogue) -> Moments | None:
        self._latest_product = product
        return product.add(epilogue)

    def matmul(self, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None = None, epilogue: Epilogue = PLAIN) -> None:
        if few_rows.takes(self, out, a.shape[-1]) and (product := describe_few_rows(self, out, a, b, bias)):
            few_rows.add_product(self, product, epilogue)
        elif hopper_products.takes_matmul(self, out, a):
            self._add_product(hopper_products.matmul(self, out, a, b, bias), epilogue)
        elif out.numel:
            self._add_product(products.matmul(self, out, a, b, bias, self._tf32_matmul), epilogue)

    def matmul_lean(self, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None = None, adds: bool = False) -> None:
        if out.dtype == a.dtype:  # the thread that writes an element is the one that has read its residual
            self.matmul(out, a, b, bias, Epilogue(out) if adds else PLAIN)
        else:
            super().matmul_lean(out, a, b, bias, adds)

    def matmul_of_widened(self, out: Buffer, a: Buffer, b: Buffer) -> None:
        if out.numel:
            products.matmul(self, out, a, b, None, True).add(PLAIN)

    def matmul_quantized(
        self, out: Buffer, a: Buffer, weight: Quantized, bias: Buffer | None, epilogue: Epilogue, transposed: bool
    ) -> None:
        if not transposed and out.shape[0] <= MOST_ROWS and few_rows.takes(self, out, weight.depth):
            quantized.add_product(self, out, a, weight, bias, epilogue)
        else:
            super().matmul_quantized(out, a, weight, bias, epilogue, transposed)

    def run_cells(self, job: Cells) -> None:
        quantized.add_cells(self, job)

    def grouped_matmul(self, out: Buffer, a: Buffer, b: Buffer, bounds: Buffer) -> None:
        grouped.add_grouped_matmul(self, out, a, b, bounds)

    def convolve(
        self,
        y: Buffer,
        x: Buffer,
        weight: Buffer,
        bias: Buffer | None,
        window: Window,
        groups: int,
        epilogue: Epilogue = PLAIN,
    ) -> Moments | None:
        if applies(x, y, groups):
            Depthwise(self).forward(y, x, weight, bias, window, epilogue)
            return None
        if hopper_products.takes_convolution(self, x, y, weight, window, groups):
            return self._add_product(hopper_products.forward(self, y, x, weight, bias, window), epilogue)
        if y.numel == 0:
            return None
        product = products.forward(self, y, x, weight, bias, window, groups, self._tf32_convolution)
        return self._add_product(product, epilogue)

    def convolve_input_grad(
        self, dx: Buffer, dy: Buffer, weight: Buffer, window: Window, groups: int, epilogue: Epilogue = PLAIN
    ) -> None:
        if applies(dx, dy, groups):
            Depthwise(self).input_grad(dx, dy, weight, window, epilogue)
        elif hopper_products.takes_convolution(self, dx, dy, weight, window, groups):
            self._add_phases(dx, window, epilogue, *hopper_products.input_grad(self, dy, weight))
        elif dx.numel:
            self._add_phases(
                dx, window, epilogue, *products.input_grad(self, dy, weight, groups, self._tf32_convolution)
            )

    def _add_phases(self, dx: Buffer, window: Window, epilogue: Epilogue, weight: Buffer, phase: Phase) -> None:
        untouched: list[Assignments] = []  # the pixels that meet no tap
        for backwards, part, taps in phases(dx, weight, window):
            ending = epilogue.for_view(part, of=dx)
            if taps.numel:
                self._add_product(phase(backwards, part, taps), ending)
            else:
                untouched.append({part: ending.applied_to(number(0), dx.dtype)})
        self.map_each(untouched)

    def convolve_weight_grad(self, dweight: Buffer, dy: Buffer, x: Buffer, window: Window, groups: int) -> None:
        if applies(x, dy, groups):
            Depthwise(self).weight_grad(dweight, dy, x, window)
        elif hopper_products.takes_convolution(self, x, dy, dweight, window, groups):
            hopper_products.add_weight_grad(self, dweight, dy, x, window)
        else:
            products.add_weight_grad(self, dweight, dy, x, window, groups, self._tf32_convolution)

    def finish_product(
        self,
        product: Buffer,
        assignments: Assignments,
        terms: Sequence[Expr] = (),
        keep: bool = True,
        finish: Callable[..., Assignments] | None = None,
    ) -> None:
        latest, self._latest_product = self._latest_product, None
        sums = latest.add_again(product, assignments, terms, keep) if latest else None
        if sums is None:
            super().finish_product(product, assignments, terms, keep, finish)
        elif finish:
            pixels = range(2, len(product.shape))
            self.reduce_and_map("add", [runs.unsqueeze(*pixels) for runs in sums], [0, *pixels], finish)

    def attention(self, out: Buffer, log_sums: Buffer, problem: Problem) -> None:
        if fused := FusedAttention.of(self, problem):
            fused.forward(out, log_sums)
        else:
            super().attention(out, log_sums, problem)

    def attention_grad(
        self,
        dq: Buffer,
        dk: Buffer,
        dv: Buffer,
        dout: Buffer,
        out: Buffer,
        log_sums: Buffer,
        problem: Problem,
        dmask: Buffer | None = None,
    ) -> None:
        if not dmask and (fused := FusedAttention.of(self, problem)):
            fused.backward((dq, dk, dv), dout, out, log_sums)
        else:
            super().attention_grad(dq, dk, dv, dout, out, log_sums, problem, dmask)

    def _add_pool(self, job: Pool) -> None:
        pooling.add_pool(self, job)

    def gather(self, out: Buffer, source: Buffer, index: Buffer, dim: int, wraps: bool = False) -> None:
        indexing.add_lookup(self, "gather", out, source, index, dim, wraps)

    def scatter(self, out: Buffer, source: Buffer, index: Buffer, dim: int, how: str, wraps: bool = False) -> None:
        indexing.add_scatter(self, how, source, out, index, dim, wraps)

    def sum_bags(self, job: Bags) -> None:
        bags.add_bags(self, job)

    def resample(self, out: Buffer, x: Buffer, steps: Sequence[float | None], how: Filter, is_transposed: bool) -> None:
        Resampler(self, resampling.add_records, resampling.add_job).resample(out, x, steps, how, is_transposed)

    def sample(self, job: Sampling) -> None:
        sampling.add_sampling(self, job)

    def _add_rank(self, job: Ranking) -> None:
        ranking.add_rank(self, job)

    def _add_search(self, out: Buffer, sequence: Buffer, values: Buffer, right: bool) -> None:
        searching.add_search(self, out, sequence, values, right)

    def true_places(self, out: Buffer, mask: Buffer) -> None:
        searching.add_true_places(self, out, mask)

    def scan(
        self,
        terms: Sequence[Expr],
        combine: Combine,
        finish: Callable[..., Assignments],
        dim: int,
        reverse: bool = False,
        needed: Buffer | None = None,
    ) -> None:
        scan.add_scan(self, Scan.of(terms, combine, finish, self.narrows_numbers), combine, dim, reverse)

    def _add_team_job(self, job: Job) -> None:
        teams.add_job(self, job)

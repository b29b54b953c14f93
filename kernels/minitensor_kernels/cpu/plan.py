"""The CPU's answer to each thing that a `Plan` must do. Kernels that have no half-precision form get float32 copies."""

from collections.abc import Callable, Iterator, Sequence

from minitensor_kernels.attention import Problem
from minitensor_kernels.bags import Bags
from minitensor_kernels.cpu import (
    bags,
    convolution_choice,
    convolution_endings,
    copying,
    endings,
    few_rows,
    grouped,
    indexing,
    launcher,
    matmul,
    pooling,
    quantized,
    ranking,
    resampling,
    sampling,
    scan,
    searching,
    shares,
    side_by_side,
    small_products,
    teams,
    threads,
)
from minitensor_kernels.cpu.attention.planning import FusedAttention
from minitensor_kernels.cpu.folding import RowFolding
from minitensor_kernels.cpu.stage import GRAIN
from minitensor_kernels.epilogue import PLAIN, Epilogue, Moments
from minitensor_kernels.expression import Buffer, Expr, Late
from minitensor_kernels.few_rows import MOST_ROWS, describe_few_rows
from minitensor_kernels.operands import Assignments
from minitensor_kernels.ordering import Ranking
from minitensor_kernels.packing import Packed
from minitensor_kernels.plan import Launch, Multiplier
from minitensor_kernels.pooling import Pool
from minitensor_kernels.quantized import Cells, Quantized
from minitensor_kernels.resampling import Filter, Resampler
from minitensor_kernels.sampling import Sampling
from minitensor_kernels.scanning import Combine, Scan
from minitensor_kernels.teams import Job
from minitensor_kernels.window import Window


class CpuPlan(RowFolding):
    in_place_depth = 384  # a deeper product keeps its sums in the result between blocks
    skips_scans = True

    def __init__(self) -> None:
        super().__init__(threads.pool().count)

    def finish(self) -> Launch:
        # Handing the GIL over and winning it back costs more than a short kernel does.
        return launcher.make_launch(self.stages, self.operand_count + bool(self.workspace_size), self.work > GRAIN)

    def map_each(self, many: Sequence[Assignments]) -> None:
        side_by_side.add_maps(self, copying.add_copies(self, many))

    def matmul(self, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None = None, epilogue: Epilogue = PLAIN) -> None:
        if not matmul.has_many_small(out, b) and (product := describe_few_rows(self, out, a, b, bias)):
            few_rows.add_product(self, product, epilogue)
            return
        matmul.add_matmul(self, out, a, b, bias, epilogue)

    def matmul_packed(self, out: Buffer, a: Buffer, b: Packed, bias: Buffer | None, epilogue: Epilogue) -> None:
        if not matmul.try_packed(self, out, a, b, bias, epilogue):
            super().matmul_packed(out, a, b, bias, epilogue)

    def matmul_unrounded(self, out: Buffer, a: Buffer, b: Buffer) -> None:
        if min(out.shape[-2:]) > MOST_ROWS:
            matmul.add_matmul(self, out, a, b, None, PLAIN)
        else:
            super().matmul_unrounded(out, a, b)

    def finish_product(
        self,
        product: Buffer,
        assignments: Assignments,
        terms: Sequence[Expr] = (),
        keep: bool = True,
        finish: Callable[..., Assignments] | None = None,
    ) -> None:
        if convolution_endings.try_adding(self, product, assignments, terms, finish):
            return
        is_taken = endings.try_adding(self, product, assignments)
        super().finish_product(product, {} if is_taken else assignments, terms, keep, finish)

    def multiplier(self, b: Buffer, uses: int) -> Multiplier:
        return small_products.multiplier(self, b) if uses > 2 and b.numel else Multiplier(b)

    def shares(self, rows: int, by: Multiplier | None = None) -> Iterator[range]:
        return super().shares(rows, by) if by and not by.packed else shares.shares(self, rows, by and by.packed)

    def multiply(self, a: Buffer, by: Multiplier, addend: Buffer | None = None, turn: int | None = None) -> Buffer:
        if not by.packed:
            return super().multiply(a, by, addend, turn)
        return small_products.multiply(self, a, by.packed, by.b.shape[1], addend, turn)

    def matmul_quantized(
        self, out: Buffer, a: Buffer, weight: Quantized, bias: Buffer | None, epilogue: Epilogue, transposed: bool
    ) -> None:
        if transposed or a.dtype == "float64":
            super().matmul_quantized(out, a, weight, bias, epilogue, transposed)
        else:
            quantized.add_product(self, out, a, weight, bias, epilogue)

    def run_cells(self, job: Cells) -> None:
        quantized.add_cells(self, job)

    def grouped_matmul(self, out: Buffer, a: Buffer, b: Buffer, bounds: Buffer) -> None:
        with self.narrowing(out) as wide:
            grouped.add_grouped_matmul(self, wide, a, b, bounds)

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
        return convolution_choice.add_forward(self, y, x, weight, bias, window, groups, epilogue)

    def convolve_packed(
        self, y: Buffer, x: Buffer, panels: Buffer, bias: Buffer | None, window: Window, epilogue: Epilogue
    ) -> None:
        if convolution_choice.takes_panels(y, x, panels, window):
            convolution_choice.add_packed(self, y, x, panels, bias, window, epilogue)
        else:
            super().convolve_packed(y, x, panels, bias, window, epilogue)

    def convolve_input_grad(
        self, dx: Buffer, dy: Buffer, weight: Buffer, window: Window, groups: int, epilogue: Epilogue = PLAIN
    ) -> None:
        convolution_choice.add_input_grad(self, dx, dy, weight, window, groups, epilogue)

    def convolve_weight_grad(self, dweight: Buffer, dy: Buffer, x: Buffer, window: Window, groups: int) -> None:
        convolution_choice.add_weight_grad(self, dweight, dy, x, window, groups)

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
        if fused := FusedAttention.of(self, problem):
            fused.backward((dq, dk, dv), dmask, dout, out, log_sums)
        else:
            super().attention_grad(dq, dk, dv, dout, out, log_sums, problem, dmask)

    def max_pool_grad(self, dx: Buffer, dy: Buffer, places: Buffer, window: Window | None) -> None:
        if not pooling.try_max_grad(self, dx, dy, places, window):
            super().max_pool_grad(dx, dy, places, window)

    def _pool(self, kind: str, written: Buffer, read: Buffer, window: Window | None, *options: int | Late) -> None:
        if not pooling.try_global_average(self, kind, written, read, window, options):
            super()._pool(kind, written, read, window, *options)

    def _add_pool(self, job: Pool) -> None:
        pooling.add_pool(self, job)

    def gather(self, out: Buffer, source: Buffer, index: Buffer, dim: int, wraps: bool = False) -> None:
        indexing.add_unordered(self, "gather", out, source, index, dim, wraps)

    def scatter(self, out: Buffer, source: Buffer, index: Buffer, dim: int, how: str, wraps: bool = False) -> None:
        indexing.add_scatter(self, how, source, out, index, dim, wraps)

    def check_indices(self, index: Buffer, size: int, wraps: bool = False) -> None:
        indexing.add_check(self, index, size, wraps)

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
        scan.add_scan(self, Scan.of(terms, combine, finish, self.narrows_numbers), dim, reverse, needed)

    def _add_team_job(self, job: Job) -> None:
        teams.add_job(self, job)

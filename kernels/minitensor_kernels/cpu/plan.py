"""The CPU's answer to each thing that a `Plan` must do. Kernels that have no half-precision form get float32 copies."""

from collections.abc import Sequence

from minitensor_kernels.cpu import (
    convolution,
    depthwise,
    grouped,
    indexing,
    launcher,
    matmul,
    pairs,
    pointwise,
    pooling,
    ranking,
    reduction,
    threads,
    winograd,
)
from minitensor_kernels.cpu.stage import GRAIN, StagedPlan
from minitensor_kernels.depthwise import Depthwise, applies
from minitensor_kernels.dtypes import is_float
from minitensor_kernels.epilogue import PLAIN, Epilogue, Moments
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import CHANNELS_LAST, memory_order
from minitensor_kernels.operands import Assignments, Fold
from minitensor_kernels.plan import Launch
from minitensor_kernels.pooling import Pool
from minitensor_kernels.window import Window


class CpuPlan(StagedPlan):
    def __init__(self) -> None:
        super().__init__(threads.pool().count)

    def finish(self) -> Launch:
        # Handing the GIL over and winning it back costs more than a short kernel does.
        return launcher.make_launch(self.stages, self.operand_count + bool(self.workspace_size), self.work > GRAIN)

    def map(self, assignments: Assignments) -> None:
        pointwise.add_map(self, assignments)

    def accumulator(self, dtype: str) -> str:
        return "float64" if is_float(dtype) else "int64"

    def _chunk_length(self, fold: Fold) -> int:
        return reduction.chunk_length(fold)

    def _add_fold(self, fold: Fold, chunk: int, partials: Sequence[Buffer]) -> None:
        reduction.add_fold(self, fold, chunk, partials)

    def _factors(
        self, a: Buffer, a_dim: int, b: Buffer, b_dim: int, images: int = 0, groups: int = 1
    ) -> tuple[Buffer, Buffer]:
        """Two operands as the micro-kernel takes them, given the dimensions that meet. The first `images` are such."""
        a_order, b_order = (CHANNELS_LAST if at < images else memory_order(x.strides) for at, x in enumerate((a, b)))
        if pairs.suit(b, b.shape[b_dim] // groups):
            return pairs.paired(self, a, a_dim, a_order), pairs.paired(self, b, b_dim, b_order)
        return self.widened(a, a_order), self.widened(b, b_order)

    def matmul(self, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None = None, epilogue: Epilogue = PLAIN) -> None:
        with self.narrowing(out, epilogue) as wide:
            (a, b), bias = self._factors(a, -1, b, -2), bias and self.widened(bias)
            matmul.add_matmul(self, wide, a, b, bias, epilogue if wide is out else PLAIN)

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
        if applies(x, y, groups):
            Depthwise(self, depthwise.add_job).forward(y, x, weight, bias, window, epilogue)
            return None
        bias = bias and self.widened(bias)
        if winograd.pays(y, x, window, groups):
            winograd.add_forward(self, y, x, weight, bias, window, epilogue)
            return None
        x, weight = self._factors(x, 1, weight, 1, images=1)
        return convolution.add_forward(self, y, x, weight, bias, window, groups, epilogue)

    def convolve_packed(
        self, y: Buffer, x: Buffer, panels: Buffer, bias: Buffer | None, window: Window, epilogue: Epilogue
    ) -> None:
        if panels.dtype != "float32" or panels.shape != convolution.panels_shape(y.shape[1], x.shape[1], window):
            super().convolve_packed(y, x, panels, bias, window, epilogue)  # they were packed for another processor
            return
        panels = self.dense(panels)
        first = panels.restride(panels.shape[2:], panels.strides[2:]).permute(3, 2, 0, 1)
        add = winograd.add_forward if winograd.pays(y, x, window, 1) else convolution.add_packed
        add(self, y, x, first, bias, window, epilogue)

    def convolve_input_grad(
        self, dx: Buffer, dy: Buffer, weight: Buffer, window: Window, groups: int, epilogue: Epilogue = PLAIN
    ) -> None:
        if applies(dx, dy, groups):
            Depthwise(self, depthwise.add_job).input_grad(dx, dy, weight, window, epilogue)
        elif winograd.pays(dy, dx, window, groups):
            winograd.add_input_grad(self, dx, dy, weight, window, epilogue)
        else:
            dy, weight = self._factors(dy, 1, weight, 0, images=1, groups=groups)
            convolution.add_input_grad(self, dx, dy, weight, window, groups, epilogue)

    def convolve_weight_grad(self, dweight: Buffer, dy: Buffer, x: Buffer, window: Window, groups: int) -> None:
        if applies(x, dy, groups):
            Depthwise(self, depthwise.add_job).weight_grad(dweight, dy, x, window)
            return
        with self.narrowing(dweight) as wide:
            if winograd.pays(dy, x, window, groups):
                winograd.add_weight_grad(self, wide, dy, x, window)
            else:
                convolution.add_weight_grad(self, wide, *self._factors(dy, 0, x, 0, images=2), window, groups)

    def _add_pool(self, job: Pool) -> None:
        pooling.add_pool(self, job)

    def gather(self, out: Buffer, source: Buffer, index: Buffer, dim: int) -> None:
        indexing.add_lookup(self, "build_gather", out, source, index, dim)

    def _scatter(self, out: Buffer, source: Buffer, index: Buffer, dim: int, how: str) -> None:
        indexing.add_lookup(self, f"build_scatter_{how.removesuffix('_unordered')}", source, out, index, dim)

    def rank(self, indices: Buffer, x: Buffer, dim: int, largest: bool) -> None:
        ranking.add_rank(self, indices, self.widened(x), dim, largest)

"""Depthwise convolution. Each channel has one filter, so vectors run along the channels of a pixel.

A job fills a grid of three dimensions with such vectors, and has a thread for each.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor, digits
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import Thread
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Value, Variable, least
from minitensor_kernels.epilogue import Epilogue
from minitensor_kernels.expression import Buffer, Late
from minitensor_kernels.layout import CHANNELS_LAST, ceil_div
from minitensor_kernels.window import Window, phases

_LANES = 4
_RUN_PIXELS = 128  # about as many terms of a weight gradient are added in a row, before `reduce` takes over
WORDS = 21  # of a job


class Job(NamedTuple):
    kind: str  # "convolve" or "correlate"
    dtype: str
    grid: Sequence[int]
    channels: int
    words: Sequence[int | Late]  # as `Filler` reads them


def applies(x: Buffer, y: Buffer, groups: int) -> bool:
    return x.shape[1] == y.shape[1] == groups > 1 and x.numel > 0 and y.numel > 0


class Depthwise:
    """The three passes, with the arguments of `Plan`'s."""

    def __init__(self, plan: GridPlan) -> None:
        self._plan = plan

    def _add(self, kind: str, out: Buffer, x: Buffer, window: Window, others: Sequence[int | Late]) -> None:
        """`out` is [grid, channels]."""
        words = [out.address, *out.byte_strides[:3], x.address, *x.shape[1:], *window[0], *window[1], *others]
        _add_job(self._plan, Job(kind, x.dtype, out.shape[:3], x.shape[1], words + [0] * (WORDS - len(words))))

    def _convolve(self, y: Buffer, x: Buffer, weight: Buffer, bias: Buffer | None, window: Window) -> None:
        plan = self._plan
        taps = plan.compute(weight.widen(), weight.shape, (1, 2, 3, 0))
        start = plan.temporary(taps.dtype, y.shape[1:2])
        plan.map({start: bias or 0})
        self._add("convolve", y.permute(*CHANNELS_LAST), x, window, [taps.address, start.address])

    def _finish(self, out: Buffer, epilogue: Epilogue) -> None:
        if epilogue.residual or epilogue.relu:
            self._plan.map({out: epilogue.applied_to(out, out.dtype)})

    def forward(self, y: Buffer, x: Buffer, weight: Buffer, bias: Buffer | None, window: Window, end: Epilogue) -> None:
        self._convolve(y, self._plan.images(x), weight, bias, window)
        self._finish(y, end)

    def input_grad(self, dx: Buffer, dy: Buffer, weight: Buffer, window: Window, end: Epilogue) -> None:
        dy = self._plan.images(dy)
        for backwards, part, taps in phases(dx, weight, window):
            self._convolve(part, dy, taps, None, backwards)
        self._finish(dx, end)

    def weight_grad(self, dweight: Buffer, dy: Buffer, x: Buffer, window: Window) -> None:
        plan, (images, channels, height, width) = self._plan, dy.shape
        lines, run = images * height, ceil_div(_RUN_PIXELS, width)
        sums = plan.temporary(widened(x.dtype), [ceil_div(lines, run), *dweight.shape[2:], channels])
        others = plan.images(dy).address, height, width, run, lines
        self._add("correlate", sums, plan.images(x), window, others)
        (total,) = plan.reduce("add", [sums.to(plan.accumulator(sums.dtype))], [0])
        plan.map({dweight.permute(1, 2, 3, 0): total})


class _Axis(NamedTuple):
    inputs: Value
    taps: Value
    stride: Value
    padding: Value
    dilation: Value

    def place(self, output: Value, tap: Value) -> Value:
        return output * self.stride - self.padding + tap * self.dilation

    def holds(self, place: Value) -> Value:
        return place.bits("uint64") < self.inputs.bits("uint64")


class Filler:
    """Emits the work for one vector of a job's grid."""

    def __init__(self, kind: str, dtype: str, lanes: int, words: Sequence[Value]) -> None:
        self._kind, self._dtype, self._wide, self._lanes, self._code = kind, dtype, widened(dtype), lanes, words[0].code
        self._out, self._steps = words[0], words[1:4]
        self._x, self.channels, height, width = words[4:8]
        self._down, self._along, self._others = _Axis(height, *words[8:12]), _Axis(width, *words[12:16]), words[16:]

    def fill(self, cell: Sequence[Value], channel: Value) -> None:
        def read(address: Value, pixel: Value | int, dtype: str) -> Value:
            element = self.channels * pixel + channel
            return self._code.load(address + element * ITEMSIZE[dtype], dtype, self._lanes).to(self._wide)

        is_image = self._kind == "convolve"
        total = (self._pixel if is_image else self._tap)(read, *cell).to(self._dtype if is_image else self._wide)
        corner = sum((index * step for index, step in zip(cell, self._steps, strict=True)), self._out)
        self._code.store(corner + channel * ITEMSIZE[total.dtype], total)

    def _add_product(self, total: Variable, a: Value, b: Value) -> None:
        total.value = self._code.intrinsic("fma", a, b, total.value)

    def _pixel(self, read: Callable[..., Value], image: Value, p: Value, q: Value) -> Value:
        code, down, along, (weight, bias, *_) = self._code, self._down, self._along, self._others
        total = code.variable(read(bias, 0, self._wide))
        with code.loop(0, down.taps) as i, code.when(down.holds(h := down.place(p, i))):
            line = (image * down.inputs + h) * along.inputs
            with code.loop(0, along.taps) as j, code.when(along.holds(w := along.place(q, j))):
                x = read(self._x, line + w, self._dtype)
                self._add_product(total, x, read(weight, i * along.taps + j, self._wide))
        return total.value

    def _tap(self, read: Callable[..., Value], run: Value, i: Value, j: Value) -> Value:
        """The sum for one tap, over one run of the lines of dy."""
        code, down, along, (dy, height, width, length, lines) = self._code, self._down, self._along, self._others
        total = code.variable(code.value(0, self._wide).splat(self._lanes))
        with code.loop(run * length, least((run + 1) * length, lines)) as line:
            h = down.place(line % height, i)
            start = (line // height * down.inputs + h) * along.inputs
            with code.when(down.holds(h)), code.loop(0, width) as q, code.when(along.holds(w := along.place(q, j))):
                self._add_product(total, read(self._x, start + w, self._dtype), read(dy, line * width + q, self._dtype))
        return total.value


def _add_job(plan: GridPlan, job: Job) -> None:
    (planes, height, width), lanes = job.grid, 1 if job.channels % _LANES else _LANES
    per_plane = height * width * job.channels // lanes
    if not (planes_per_launch := (INDEX_LIMIT - THREADS) // per_plane):
        raise RuntimeError(f"on CUDA, {job.channels} channels of {height} by {width} are too many for one image")
    for first in range(0, planes, planes_per_launch):
        count = min(planes_per_launch, planes - first) * per_plane
        named = {"count": count, "first": first, "words": job.words}
        named |= {"vectors": Divisor(job.channels // lanes), "sizes": [Divisor(height), Divisor(width)]}
        plan.add_grid(Kernel("cuda.depthwise", "build", (job.kind, job.dtype, lanes)), ceil_div(count, THREADS), named)


def build(thread: Thread, a: Any, kind: str, dtype: str, lanes: int) -> None:
    index = thread.block * THREADS + thread.index
    with thread.when(index < a.count.to("int32")):
        cell, vector = a.vectors.split(index)
        plane, row, column = (digit.to("int64") for digit in digits(a, cell))
        Filler(kind, dtype, lanes, a.words).fill((plane + a.first, row, column), vector.to("int64") * lanes)

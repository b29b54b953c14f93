"""Plans the three passes of a convolution whose groups have too few filters or channels to fill a product's tile."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from minitensor_kernels import layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import pairs, target, vectors
from minitensor_kernels.cpu.direct_kernels import Feed, Job, Variant
from minitensor_kernels.cpu.pair_product import PAIR
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, is_half, widened
from minitensor_kernels.epilogue import Epilogue
from minitensor_kernels.expression import Buffer, number
from minitensor_kernels.layout import CHANNELS_LAST, ceil_div
from minitensor_kernels.window import Axis, Window, phases

LEAST_PRODUCTS = 1 << 18  # for fewer, a kernel for this very window is not worth compiling
_BLOCK_PIXELS, _MOST_TAPS, _LONGEST_SLIDE = (8, 14, 16), 7, 2
_FOLD_COST = 8  # of adding up a vector's lanes, in multiply-adds
_FEW_CHANNELS = 8  # are read from row-major planes as they lie
_SHARE_BYTES = 1 << 17  # of the weights that a task goes through for each block
_RUN_BLOCKS, _LEAST_TASKS = 128, 16  # of a weight gradient
_PRODUCTS_PER_WORK, _CACHE_WAY_BYTES = 16, 4096


class _Lanes(NamedTuple):
    """What the lanes of a vector of weights hold: so many groups, by filters of each, by channels of each."""

    feed: Feed
    groups: int
    filters: int
    channels: int


def _lanes_for(weight: Buffer, lanes: int) -> _Lanes:
    """Here and below, a weight is [groups, filters, channels, kH, kW]."""
    groups, filters, channels, *taps = weight.shape
    if filters == channels == 1 < groups:
        return _Lanes("own", lanes, 1, 1)
    if (together := min(lanes // max(filters, channels), groups)) > 1:
        return _Lanes("picked", together, filters, 1)
    shared_cost = ceil_div(filters, lanes) * channels * math.prod(taps)
    summed_cost = filters * (ceil_div(channels, lanes) * math.prod(taps) + _FOLD_COST)
    return _Lanes("shared", 1, lanes, 1) if shared_cost <= summed_cost else _Lanes("summed", 1, 1, lanes)


def _spacing(along: Axis, width: int, pixel_bytes: int) -> int:
    """From one pixel of a block to the next. At a dilated window's own, they share their inputs again."""
    crowds_a_set = along.dilation * pixel_bytes % _CACHE_WAY_BYTES == 0
    fills_blocks = width >= 4 * _BLOCK_PIXELS[-1] * along.dilation
    return along.dilation if along.stride == 1 < along.size and fills_blocks and not crowds_a_set else 1


def _sliding(along: Axis, width: int, spacing: int) -> tuple[int, int, int]:
    """The pixels of a block, the taps that slide together, and the slide."""
    slide, between = divmod(along.stride * spacing, along.dilation)
    taps = max(count for count in range(1, _MOST_TAPS + 1) if along.size % count == 0)
    if between or slide > min(taps - 1, _LONGEST_SLIDE):  # no input would serve twice
        taps, slide = 1, 1
    fitting = [count for count in _BLOCK_PIXELS[1:] if count + 2 * taps + 2 <= target.host().vector_registers]
    pixels = min([_BLOCK_PIXELS[0], *fitting], key=lambda count: ceil_div(width, count * spacing) * (count + 2))
    return pixels, taps, slide


def _cuts(size: int, run: int) -> list[tuple[int, int, int]]:
    """The whole runs and the rest, each as its first run, its count of runs, and their length."""
    whole, rest = divmod(size, run)
    return [cut for cut in ((0, whole, run), (whole, 1, rest)) if 0 not in cut[1:]]


class _Pass:
    """A convolution from x to y, cut into vectors and blocks."""

    def __init__(self, plan: StagedPlan, y: Buffer, x: Buffer, weight: Buffer, window: Window) -> None:
        if y.shape[3] < min(y.shape[2], _BLOCK_PIXELS[0] - 1):  # slide down the columns instead
            y, x, weight = y.permute(0, 1, 3, 2), x.permute(0, 1, 3, 2), weight.permute(0, 1, 2, 4, 3)
            window = window[1], window[0]
        self._plan, self._y, self._x, self._weight, self._window = plan, y, x, weight, window
        count = target.host().vector_bytes // ITEMSIZE[widened(y.dtype)]
        self._lanes = lanes = _lanes_for(weight, count)
        self._products = y.numel * math.prod(weight.shape[2:])
        self._spacing = _spacing(window[1], y.shape[3], x.shape[1] * x.itemsize)
        is_large = self._products >= LEAST_PRODUCTS
        block = _sliding(window[1], y.shape[3], self._spacing) if is_large else (_BLOCK_PIXELS[0], 1, 1)
        (groups, filters, channels, height, width), taps = weight.shape, block[1]
        bundles, pieces, terms = map(ceil_div, weight.shape[:3], lanes[1:])
        self.shape = bundles, pieces, height, width // taps, terms, taps, count  # of the weights, as kernels have them
        self._across = ceil_div(y.shape[3], block[0] * self._spacing) * self._spacing
        self.blocks = y.shape[0] * y.shape[2] * self._across
        masks_x, masks_y = (
            groups % lanes.groups > 0 or lanes.groups * size % count > 0 for size in (channels, filters)
        )
        masks = masks_x and lanes.feed != "shared", masks_y and lanes.feed != "summed"
        self.variant = Variant(lanes.feed, x.dtype, y.dtype, *block, *masks)

    def twins(self, packed: Buffer) -> Iterator[tuple[Buffer, Buffer]]:
        """Views of the same elements in a buffer of `self.shape`, and in the weight."""
        lanes, weight, (bundle, vector, row, chunk, term, tap, lane) = self._lanes, self._weight, packed.strides
        steps = bundle, lane * lanes.filters, vector, lane, term, lane, row, chunk, tap
        whole = packed.restride([1] * len(steps), steps)
        for cuts in itertools.product(*map(_cuts, weight.shape[:3], lanes[1:])):
            ours, theirs, shape, strides = whole, weight, list[int](), list[int]()
            for dim, ((first, count, length), run) in enumerate(zip(cuts, lanes[1:], strict=True)):
                ours, theirs = ours.slice(2 * dim, first, count), theirs.slice(dim, first * run, 1)
                shape += count, length
                strides += run * weight.strides[dim], weight.strides[dim]
            shape += *self.shape[2:4], self.variant.taps
            strides += weight.strides[3], self.variant.taps * weight.strides[4], weight.strides[4]
            yield ours.restride(shape, steps), theirs.restride(shape, strides)

    def _readable_x(self) -> Buffer:
        """Its channels are consecutive, or else they are few and its planes have no gaps."""
        plan, x, variant = self._plan, self._x, self.variant
        is_planar = variant.feed == "shared" and 1 < x.shape[1] <= _FEW_CHANNELS and layout.is_dense(x.shape, x.strides)
        # Widening a broadcast costs more than its products, and only AVX-512 can mask a load of 16-bit elements.
        if is_half(x.dtype) and (variant.feed == "shared" or (variant.masks_x and not vectors.has("avx512bw"))):
            return plan.widened(x, None if is_planar else CHANNELS_LAST)
        return x if is_planar or x.strides[1] == 1 else plan.dense(x, CHANNELS_LAST)

    def add(self, builder: str, flags: tuple[bool, ...], weights: Buffer, runs: int | None, *extras: object) -> None:
        """Without `runs`, they are as many as suit the threads."""
        plan, y, x, (bundles, count, *_, terms, _, _) = self._plan, self._y, self._readable_x(), self.shape
        groups, filters, channels = self._weight.shape[:3]
        variant, work = self.variant._replace(x_dtype=x.dtype), self._products // _PRODUCTS_PER_WORK + y.numel
        zeros = plan.temporary(x.dtype, [max(x.shape[1] * x.strides[1], 2 * variant.lanes)])
        planes = zeros.restride(x.shape[1:2], x.strides[1:2])
        plan.map_each([{zeros: 0}] if x.strides[1] == 1 else [{planes: 0}, {zeros.slice(0, 0, 2 * variant.lanes): 0}])
        parts = plan.parts_for(work, bundles * (runs or self.blocks))
        shares = ceil_div(math.prod(self.shape) * weights.itemsize, _SHARE_BYTES)
        runs = runs or min(parts, self.blocks)
        shares = min(max(shares, ceil_div(parts, runs)), bundles)
        tables = plan.temporary("uint8", [parts, self.shape[2] * self.shape[3] * variant.table_pitch])
        words: tuple[Any, ...] = (
            x.address, *x.permute(*CHANNELS_LAST).byte_strides, *x.shape[2:],
            y.address, *y.permute(*CHANNELS_LAST).byte_strides[:3], *y.shape[2:],
            *self._window[0], *self._window[1],
            groups, channels, filters, self._lanes.groups, bundles, count, terms,
            self._spacing, self._across, self.blocks, runs, shares,
            weights.address, zeros.address, tables.address, *extras,
        )  # fmt: skip
        plan.add_stage(Kernel("cpu.direct_kernels", builder, (variant, *flags)), Job(*words), work, parts)


def _grouped(weight: Buffer, groups: int) -> Buffer:
    filters = weight.shape[0] // groups
    return weight.restride([groups, filters, *weight.shape[1:]], [filters * weight.strides[0], *weight.strides])


def _factors(plan: StagedPlan, x: Buffer, weight: Buffer) -> tuple[Buffer, Buffer]:
    """As pairs if they suit. An image with few channels then stays in its order of memory."""
    groups, _, channels = weight.shape[:3]
    order = layout.memory_order(x.strides) if x.shape[1] <= _FEW_CHANNELS else CHANNELS_LAST
    is_thin = groups == 1 and 1 < channels < _FEW_CHANNELS  # and then worth a channel of zeros to make them even
    if not pairs.suit(x, channels + (is_thin and channels % 2)):
        return x, weight
    return pairs.paired(plan, x, 1, order), pairs.factor(plan, weight, 2, True)


def _convolve(
    plan: StagedPlan, y: Buffer, x: Buffer, weight: Buffer, bias: Buffer | None, window: Window, epilogue: Epilogue
) -> None:
    work = _Pass(plan, y, x, weight, window)
    packed = plan.temporary(PAIR if x.dtype == PAIR else widened(x.dtype), work.shape)
    if packed.numel > weight.numel:
        plan.map({packed: 0})
    plan.map_each([{ours: theirs} for ours, theirs in work.twins(packed)])
    extras = (extra.address if extra else 0 for extra in (bias and plan.dense(bias), epilogue.residual))
    work.add("build_convolve", (bool(epilogue.residual), epilogue.relu), packed, None, *extras)


def add_forward(
    plan: StagedPlan,
    y: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    window: Window,
    groups: int,
    epilogue: Epilogue,
) -> None:
    _convolve(plan, y, *_factors(plan, x, _grouped(weight, groups)), bias, window, epilogue)


def add_input_grad(
    plan: StagedPlan, dx: Buffer, dy: Buffer, weight: Buffer, window: Window, groups: int, epilogue: Epilogue
) -> None:
    dy, weight = _factors(plan, plan.dense(dy, CHANNELS_LAST), _grouped(weight, groups).permute(0, 2, 1, 3, 4))
    for backwards, part, taps in phases(dx, weight, window):
        ending = epilogue.for_view(part, of=dx)
        if taps.numel == 0:
            plan.map({part: ending.applied_to(number(0), dx.dtype)})
            continue
        for dim in (3, 4):  # so that the taps run the same way as the pixels
            taps = taps.slice(dim, taps.shape[dim] - 1, taps.shape[dim], -1)
        down, along = (Axis(size, 1, padding - (size - 1) * gap, -gap) for size, _, padding, gap in backwards)
        with plan.scope():
            _convolve(plan, part, dy, taps, None, (down, along), ending)


def add_weight_grad(plan: StagedPlan, dweight: Buffer, dy: Buffer, x: Buffer, window: Window, groups: int) -> None:
    """Each run of blocks has sums of its own, and `reduce` adds those. The runs depend on the shapes alone."""
    dy, to_partner = plan.dense(dy, CHANNELS_LAST), 0
    if dweight.shape[1] > 1 and pairs.suit(x, x.shape[0]):  # of images. The kernel pairs dy's as it reads them
        x = pairs.paired(plan, x, 0, layout.memory_order(x.strides) if x.shape[1] <= _FEW_CHANNELS else CHANNELS_LAST)
        dy, to_partner = dy.slice(0, 0, x.shape[0], 2), dy.byte_strides[0]
    work = _Pass(plan, dy, x, _grouped(dweight, groups), window)
    length = max(_RUN_BLOCKS, dweight.numel // dweight.shape[0])  # so that the sums are far smaller than dy
    runs = min(max(ceil_div(work.blocks, length), ceil_div(_LEAST_TASKS, work.shape[0])), work.blocks)
    sums = plan.temporary(widened(dy.dtype), [runs, *work.shape])
    work.add("build_correlate", (), sums, runs, 0, 0, to_partner)
    (total,) = plan.reduce("add", [sums.to(plan.accumulator(sums.dtype))], [0]) if runs > 1 else [sums]
    total = plan.compute(total.to(sums.dtype), total.shape) if runs > 1 else total
    plan.map_each([{theirs: ours} for ours, theirs in work.twins(total.restride(total.shape[1:], total.strides[1:]))])

"""The kernels of a direct convolution, which slide a few taps of one vector of filters along a block of pixels.

A block is some neighbours in one row of the output. Its sums stay in registers, and each input that it loads serves
every tap of the row that meets it. Inputs are read through a table of addresses, which points at zeros for padding.
The weight gradient is the mirror image: the block's gradients stay in registers, and the taps' sums pass through.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cpu import pair_product, target, vectors
from minitensor_kernels.cpu.picking import picked
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.layout import round_up

# How the lanes get their inputs for one term of a tap:
#   own     each is a group of one channel and one filter
#   picked  they are the filters of several groups, and each picks a channel of its own group out of one vector
#   shared  they are filters of one group, and all take the same channel
#   summed  they are channels of one filter, and are added up at the end
Feed = Literal["own", "picked", "shared", "summed"]

_ADDRESS_LANES = 8


class Variant(NamedTuple):
    feed: Feed
    x_dtype: str
    y_dtype: str
    pixels: int  # in a block
    taps: int  # that slide together
    slide: int  # inputs from one pixel's first tap to the next pixel's
    masks_x: bool
    masks_y: bool

    @property
    def lanes(self) -> int:
        return target.host().vector_bytes // ITEMSIZE[widened(self.y_dtype)]

    @property
    def inputs(self) -> int:
        """That a block reads for those taps."""
        return (self.pixels - 1) * self.slide + self.taps

    @property
    def table_pitch(self) -> int:
        return round_up(self.inputs, _ADDRESS_LANES) * 8


class Job(NamedTuple):
    """Steps count bytes. A bundle is the groups that share a vector, and has one or more vectors of filters."""

    x: Any
    x_image_step: Any
    x_row_step: Any
    x_pixel_step: Any
    x_channel_step: Any
    x_height: Any
    x_width: Any
    y: Any
    y_image_step: Any
    y_row_step: Any
    y_pixel_step: Any
    y_height: Any
    y_width: Any
    taps_down: Any
    stride_down: Any
    padding_down: Any
    dilation_down: Any
    taps_along: Any
    stride_along: Any
    padding_along: Any
    dilation_along: Any
    groups: Any
    channels: Any  # of a group
    filters: Any
    bundle_groups: Any
    bundles: Any
    vectors: Any  # of a bundle
    terms: Any  # of a tap
    spacing: Any  # of a block's pixels. So many blocks interleave
    across: Any  # blocks in a row
    blocks: Any
    runs: Any  # of blocks. A task is a run by a share of the bundles
    shares: Any
    weights: Any  # [bundles, vectors, rows of the table, terms, taps, lanes]; for a gradient, that for each run
    zeros: Any
    tables: Any  # one for each part
    bias: Any = 0
    residual: Any = 0
    to_partner: Any = 0  # from an element of dy to the other of its pair


def _entry(address: Value) -> Value:
    """Atomic only so that LLVM leaves it in its loop. It would otherwise step and spill a pointer for each input."""
    code = address.code
    return address.like(code.builder.load_atomic(code.pointer(address, emit.ir_type("int64")), "monotonic", 8))


class _Block(NamedTuple):
    """One vector of filters at one block of pixels."""

    y: Value
    pixels: Value  # that exist, if they are fewer than the variant's
    first_filter: Value
    y_mask: Value | None
    first_channel: Value
    channels: Value  # of the bundle
    weights: Value


class _Slider:
    """The loops that both kernels share."""

    def __init__(self, code: Code, arguments: Sequence[Value], variant: Variant) -> None:
        args, self._part, self._parts = arguments
        self.code, self.variant, self.job = code, variant, (job := Job(*code.words(args, len(Job._fields))))
        self.dtype = widened(variant.y_dtype)
        self.factors = variant.x_dtype if variant.x_dtype == pair_product.PAIR else self.dtype
        self.vector_bytes = variant.lanes * ITEMSIZE[self.dtype]
        self.zero = code.value(0, self.dtype).splat(variant.lanes)
        self._table_bytes = job.taps_down * (job.taps_along // variant.taps) * variant.table_pitch
        self._table = job.tables + self._part * self._table_bytes
        self.weights_step = job.taps_down * job.taps_along * job.terms * self.vector_bytes  # from vector to vector
        self._picks = code.lane_numbers(variant.lanes, "int32") // job.filters.to("int32") * job.channels.to("int32")

    @contextmanager
    def tasks(self) -> Iterator[tuple[Value, tuple[Value, Value]]]:
        """Gives a run, and a range of bundles."""
        job, count = self.job, self.job.runs * self.job.shares
        with self.code.loop(count * self._part // self._parts, count * (self._part + 1) // self._parts) as task:
            share, run = task // job.runs, task % job.runs
            yield run, (job.bundles * share // job.shares, job.bundles * (share + 1) // job.shares)

    def _fill_table(self, image: Value, p: Value, q: Value) -> None:
        code, job, variant, entry = self.code, self.job, self.variant, self.code.variable(self._table)
        gap = job.dilation_along if variant.taps > 1 else job.stride_along * job.spacing
        with code.loop(0, job.taps_down) as i, code.loop(0, job.taps_along, variant.taps) as j:
            h = p * job.stride_down - job.padding_down + i * job.dilation_down
            w = q * job.stride_along - job.padding_along + j * job.dilation_along
            width = emit.select(h.bits("uint64") < job.x_height.bits("uint64"), job.x_width, 0).bits("uint64")
            corner = job.x + image * job.x_image_step + h * job.x_row_step + w * job.x_pixel_step
            for first in range(0, variant.inputs, _ADDRESS_LANES):
                distances = (code.lane_numbers(_ADDRESS_LANES) + first) * gap
                inside = (distances + w).bits("uint64") < width
                code.store(
                    entry.value + first * 8, emit.select(inside, distances * job.x_pixel_step + corner, job.zeros)
                )
            entry.value += variant.table_pitch

    @contextmanager
    def blocks(self, run: Value, bundles: tuple[Value, Value], weights: Value) -> Iterator[_Block]:
        code, job, variant = self.code, self.job, self.variant
        at_once = 1 if variant.feed == "summed" else variant.lanes
        with code.loop(job.blocks * run // job.runs, job.blocks * (run + 1) // job.runs) as block:
            line, number = block // job.across, block % job.across
            image, p = line // job.y_height, line % job.y_height
            q, pixels = code.variable(number * variant.pixels), code.variable(job.y_width - number * variant.pixels)
            with code.when(job.spacing > 1):
                q.value -= number % job.spacing * (variant.pixels - 1)
                pixels.value = (job.y_width - q.value + job.spacing - 1) // job.spacing
            self._fill_table(image, p, q.value)
            y = job.y + image * job.y_image_step + p * job.y_row_step + q.value * job.y_pixel_step
            with code.loop(*bundles) as bundle, code.loop(0, job.vectors) as vector:
                group = bundle * job.bundle_groups
                groups = emit.least(job.groups - group, job.bundle_groups)
                first = group * job.filters + vector * at_once
                filters = groups * job.filters - vector * at_once
                mask = code.first_lanes(filters, variant.lanes) if variant.masks_y else None
                outputs = y + first * ITEMSIZE[variant.y_dtype], pixels.value, first, mask
                place = weights + (bundle * job.vectors + vector) * self.weights_step
                yield _Block(*outputs, group * job.channels, groups * job.channels, place)

    def _input(self, block: _Block, pixel: Value, term: Value) -> Value:
        code, (feed, dtype, *_), lanes = self.code, self.variant, self.variant.lanes
        if feed == "shared":
            return code.load(pixel + (block.first_channel + term) * self.job.x_channel_step, dtype).splat(lanes)
        skipped = term * lanes if feed == "summed" else 0
        mask = code.first_lanes(block.channels - skipped, lanes) if self.variant.masks_x else None
        vector = code.load(pixel + (block.first_channel + skipped) * ITEMSIZE[dtype], dtype, lanes, mask).to(
            self.factors
        )
        return picked(vector, self._picks + term.to("int32")) if feed == "picked" else vector

    @contextmanager
    def terms(self, block: _Block) -> Iterator[tuple[list[Value], Iterator[tuple[int, int, Value]]]]:
        """Gives the addresses of some taps' weights, and then each pixel and tap with the input that they meet."""
        code, variant, weights = self.code, self.variant, self.code.variable(block.weights)

        def meetings(row: Value, term: Value) -> Iterator[tuple[int, int, Value]]:
            for place in range(variant.inputs):
                x = self._input(block, _entry(row + 8 * place), term)
                for tap in range(variant.taps):
                    pixel, between = divmod(place - tap, variant.slide)
                    if 0 <= pixel < variant.pixels and not between:
                        yield pixel, tap, x

        with (
            code.loop(self._table, self._table + self._table_bytes, variant.table_pitch) as row,
            code.loop(0, 1 if variant.feed == "own" else self.job.terms) as term,
        ):
            yield [weights.value + tap * self.vector_bytes for tap in range(variant.taps)], meetings(row, term)
            weights.value += variant.taps * self.vector_bytes


def build_convolve(variant: Variant, adds_residual: bool, relu: bool) -> ir.Module:
    module = ir.Module()
    with vectors.kernel(module) as (code, arguments):
        slider = _Slider(code, arguments, variant)
        job, lanes = slider.job, 1 if variant.feed == "summed" else variant.lanes
        with slider.tasks() as (run, bundles), slider.blocks(run, bundles, job.weights) as block:
            bias = code.variable(code.value(0, slider.dtype).splat(lanes))
            with code.when(job.bias != 0):
                address = job.bias + block.first_filter * ITEMSIZE[slider.dtype]
                bias.value = code.load(address, slider.dtype, lanes, block.y_mask)
            sums = [code.variable(bias.value if lanes > 1 else slider.zero) for _ in range(variant.pixels)]
            for pixel in range(variant.pixels):
                code.prefetch(block.y + job.y_pixel_step * job.spacing * pixel, write=True)
            with slider.terms(block) as (addresses, meetings):
                weights = [code.load(address, slider.factors, variant.lanes) for address in addresses]
                for pixel, tap, x in meetings:
                    sums[pixel].value = pair_product.add_product(x, weights[tap], sums[pixel].value)
            output = code.variable(block.y)
            for pixel, total in enumerate(sums):
                with code.when(block.pixels > pixel):
                    value = total.value if lanes > 1 else total.value.fold(operator.add) + bias.value
                    twin = output.value + (job.residual - job.y)
                    residual = code.load(twin, variant.y_dtype, lanes, block.y_mask) if adds_residual else None
                    code.store(output.value, pair_product.stored(value, residual, relu, variant.y_dtype), block.y_mask)
                    output.value += job.y_pixel_step * job.spacing
    return module


def _gradient(slider: _Slider, block: _Block, pixel: int, lanes: int) -> Value:
    """Zeros past the end of the row."""
    job, address = slider.job, block.y + slider.job.y_pixel_step * slider.job.spacing * pixel
    places = (emit.select(block.pixels > pixel, place, job.zeros) for place in (address, address + job.to_partner))
    for place in (address, address + job.to_partner)[: 1 + (slider.factors == pair_product.PAIR)]:  # the next block's
        slider.code.prefetch(place + job.y_pixel_step * slider.variant.pixels, level=2)
    first, second = (slider.code.load(place, slider.variant.y_dtype, lanes, block.y_mask) for place in places)
    return pair_product.pair_of(first, second) if slider.factors == pair_product.PAIR else first.to(slider.dtype)


def build_correlate(variant: Variant) -> ir.Module:
    """The weight gradient. The job's y is dy."""
    module = ir.Module()
    with vectors.kernel(module) as (code, arguments):
        slider = _Slider(code, arguments, variant)
        job, lanes = slider.job, 1 if variant.feed == "summed" else variant.lanes
        bundle_step = job.vectors * slider.weights_step
        with slider.tasks() as (run, bundles):
            totals = job.weights + run * job.bundles * bundle_step
            start, stop = (totals + bundle * bundle_step for bundle in bundles)
            with code.loop(start, stop, slider.vector_bytes) as address:
                code.store(address, slider.zero)
            with slider.blocks(run, bundles, totals) as block:
                dy = [_gradient(slider, block, pixel, lanes).splat(variant.lanes) for pixel in range(variant.pixels)]
                with slider.terms(block) as (addresses, meetings):
                    sums = [[slider.zero] * 2 for _ in addresses]  # two chains each, which hide each other's latency
                    for pixel, tap, x in meetings:
                        chain = pixel & 1 if variant.taps < 5 else 0
                        sums[tap][chain] = pair_product.add_product(x, dy[pixel], sums[tap][chain])
                    for address, (even, odd) in zip(addresses, sums, strict=True):
                        code.store(address, code.load(address, slider.dtype, variant.lanes) + (even + odd))
    return module

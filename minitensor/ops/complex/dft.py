"""The discrete Fourier transform along one dimension, in O(n log n) for any length.

It is Stockham's form of Cooley and Tukey's algorithm, with a `map` for each factor of the length. The lines of a tile
lie side by side, and their real and imaginary parts apart, so that every pass reads whole vectors. A length with a
large prime factor becomes Bluestein's convolution. A real signal's even and odd samples pose as the two parts of one
of half its length. Nothing here is a matrix product, so TF32 has no say.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.complex.formulas import Complex, at_angle, choose
from minitensor.ops.tensor.views import view_strides
from minitensor_kernels import layout
from minitensor_kernels.dtypes import widened
from minitensor_kernels.expression import Buffer, Expr, call, number, position, where
from minitensor_kernels.plan import Plan

RealSide = Literal["input", "output", None]

_RADICES = 4, 2, 3, 5, 7
_LEAST_LINES = 16  # in a tile, to fill a vector
_TILE_SHARE = 4  # of the plan's `tile_elements`: there are two copies, each of two parts
_SIDE_BY_SIDE = 0, 3, 1, 2  # the order of [length, outer, inner, parts] that has the lines innermost


def _factors(n: int) -> list[int] | None:
    """None if the radices do not make up the length."""
    found = []
    for radix in _RADICES:
        while not n % radix:
            found.append(radix)
            n //= radix
    return found if n == 1 else None


def _root(k: Expr, n: int) -> Complex:
    """exp(-2 pi i k / n) in float64, for k below n. Quarter turns are taken out first, so they are exact."""
    quarters = call("trunc_divide", 8 * k + n, 2 * n)
    rest = at_angle((quarters * n - 4 * k).to("float64") * (math.pi / 2 / n))
    rest = choose((quarters & 1).ne(0), -rest.times_i(), rest)
    return choose((quarters & 2).ne(0), -rest, rest)


def _chirp(k: Expr, n: int) -> Complex:
    return _root(call("remainder", k * k, 2 * n), 2 * n)


def _butterfly(x: Sequence[Complex], dtype: str) -> list[Complex]:
    """The transform of a few values."""
    radix = len(x)
    if radix == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if radix == 4:
        (even, across), (odd, turn) = _butterfly(x[::2], dtype), _butterfly(x[1::2], dtype)
        return [even + odd, across - turn.times_i(), even - odd, across + turn.times_i()]
    # Outputs j and -j share their cosines of sums, and their sines of differences.
    half = range(1, radix // 2 + 1)
    cos, sin = ([number(f(math.tau * k / radix)).to(dtype) for k in range(radix)] for f in (math.cos, math.sin))
    sums, differences = {k: x[k] + x[-k] for k in half}, {k: x[k] - x[-k] for k in half}
    results = [sum(sums.values(), x[0])] * radix
    for j in half:
        even = sum((sums[k] * cos[j * k % radix] for k in half), x[0])
        odd = functools.reduce(operator.add, (differences[k] * sin[j * k % radix] for k in half)).times_i()
        results[j], results[-j] = even - odd, even + odd
    return results


def _rows(z: Complex, start: int, count: int, step: int = 1) -> Complex:
    return z.each(lambda part: part.slice(0, start, count, step))


def _shaped(z: Complex, *shape: int) -> Complex:
    return z.each(lambda part: part.reshape(*shape))


def _room(plan: Plan, dtype: str, shape: Sequence[int]) -> Complex:
    return Complex(plan.temporary(dtype, shape), plan.temporary(dtype, shape))


def _computed(plan: Plan, dtype: str, value: Complex, shape: Sequence[int]) -> Complex:
    plan.map((room := _room(plan, dtype, shape)).takes(value))
    return room


def _has_lines_side_by_side(x: Expr) -> bool:
    return isinstance(x, Buffer) and layout.is_dense(x.shape[1:], x.strides[1:])


class _Transform:
    """Forward transforms of one length, and the tables that they share. Tiles are [length, outer, inner]."""

    def __init__(self, plan: Plan, dtype: str, n: int) -> None:
        self._plan, self._dtype, self._n = plan, dtype, n
        smooth = (odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5))
        self.size = size = min(smooth) if _factors(n) is None else n  # at least 2n - 1, for Bluestein's convolution
        k = position((size, 1, 1))
        self._roots = _computed(plan, dtype, _root(k, size), (size, 1, 1))
        if size != n:
            self._chirp = _computed(plan, dtype, _chirp(position((n, 1, 1)), n), (n, 1, 1))
            lag = call("minimum", k, size - k)
            taps = (_chirp(lag, n).conj() * (1 / size)).each(lambda part: where(lag < n, part, 0))
            self._filter = self._passes(_computed(plan, dtype, taps, (size, 1, 1)), _room(plan, dtype, (size, 1, 1)))[0]

    def _passes(self, source: Complex, target: Complex, first: Complex | None = None) -> tuple[Complex, Complex]:
        """Transform a tile, going to and fro between two. Gives the one with the result, and then the other.

        The first pass may read `first` in place of `source`.
        """
        shape, done = source.real.shape, 1
        for radix in _factors(self.size) or ():
            left, width = self.size // done // radix, done * math.prod(shape[1:])
            read = first if first and done == 1 else _shaped(source, radix * left, 1, width)
            inputs = [_rows(read, k * left, left) for k in range(radix)]
            assignments: dict[Buffer, Expr] = {}
            for j, value in enumerate(_butterfly(inputs, self._dtype)):
                twiddled = value * _rows(self._roots, 0, left, j * done) if j and left > 1 else value
                assignments |= _rows(_shaped(target, *read.real.shape), j, left, radix).takes(twiddled)
            self._plan.map(assignments)
            source, target, done = target, source, done * radix
        return source, target

    def of(self, x: Complex, shape: Sequence[int], count: int) -> Complex:
        """The first `count` results for values of this shape, which are taken to go on with zeros."""
        plan, given, is_direct = self._plan, shape[0], self.size == self._n
        tile, spare = (_room(plan, self._dtype, (self.size, *shape[1:])) for _ in range(2))
        if is_direct and given == self.size > 1 and all(map(_has_lines_side_by_side, (x.real, x.imag))):
            return _rows(self._passes(tile, spare, x)[0], 0, count)
        plan.map(_rows(tile, 0, given).takes(x if is_direct else x * _rows(self._chirp, 0, given)))
        if given < self.size:
            plan.map(_rows(tile, given, self.size - given).takes(Complex(number(0.0), number(0.0))))
        tile, spare = self._passes(tile, spare)
        if is_direct:
            return _rows(tile, 0, count)
        plan.map(tile.takes(tile * self._filter))
        return _rows(self._passes(tile.swapped(), spare)[0].swapped(), 0, count) * _rows(self._chirp, 0, count)


class _RealTransform:
    """Between a real signal of even length and the first half of its spectrum, by a transform of half that length."""

    def __init__(self, plan: Plan, dtype: str, n: int) -> None:
        self._plan, self._dtype, self._half = plan, dtype, n // 2
        self._transform = _Transform(plan, dtype, self._half)
        self._roots = _computed(plan, dtype, _root(position((self._half, 1, 1)), n), (self._half, 1, 1))

    def fill_spectrum(self, spectrum: Complex, x: Buffer, mirrored: bool, inverse: bool, scale: float) -> None:
        half = self._half
        samples = Complex(*(x.slice(0, first, half, 2).widen() for first in (0, 1)))
        z = self._transform.of(samples, (half, *x.shape[1:]), half)
        own, image, first = _rows(z, 1, half - 1), _rows(z, half - 1, half - 1, -1).conj(), _rows(z, 0, 1)
        odd = (own - image) * _rows(self._roots, 1, half - 1)
        bins = (own + image - odd.times_i()) * (scale if mirrored else scale / 2)
        self._plan.map(_rows(spectrum, 1, half - 1).takes(bins.conj() if inverse else bins))
        ends = where(position((2, 1, 1)).eq(0), first.real + first.imag, first.real - first.imag)
        self._plan.map(_rows(spectrum, 0, 2, half).takes(Complex(ends * scale, number(0.0))))

    def samples_of(self, x: Complex, mirrored: bool, inverse: bool) -> Complex:
        """The even ones and the odd ones."""
        half, is_end = self._half, position((self._half, 1, 1)).eq(0)

        def bins(first: int, step: int) -> Complex:
            z = _rows(x, first, half, step).each(Expr.widen)
            z = choose(is_end, Complex(z.real, 0), z if mirrored else z * 0.5)
            return z.conj() if inverse else z

        own, image = bins(0, 1), bins(half, -1).conj()
        return self._transform.of(
            own + image + ((own - image) * self._roots).times_i(), (half, *x.real.shape[1:]), half
        )


def _lines(plan: Plan, x: Buffer, dim: int, is_real: bool) -> Buffer:
    """As [length, outer, inner, parts]."""
    x = x.unsqueeze(len(x.shape)) if is_real else x
    shape = math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 : -1]), x.shape[-1]
    strides = view_strides(x, shape)
    return (x.restride(shape, strides) if strides else plan.dense(x).reshape(*shape)).permute(1, 0, 2, 3)


def _tiles(lines: int, *buffers: Buffer) -> Iterator[list[Buffer]]:
    outer, inner = buffers[0].shape[1:3]
    tall, wide = max(lines // inner, 1), min(lines, inner)
    for row, column in itertools.product(range(0, outer, tall), range(0, inner, wide)):
        yield [x.slice(1, row, min(tall, outer - row)).slice(2, column, min(wide, inner - column)) for x in buffers]


def _as_spectrum_of_reals(z: Complex, count: int, n: int, mirrored: bool) -> Complex:
    """The bins that are their own mirror images are real. With `mirrored`, each other one counts for its image too."""
    k = position((count, 1, 1))
    is_own_image = k.eq(0) | (2 * k).eq(n)
    return choose(is_own_image, Complex(z.real, 0), z + z if mirrored else z)


def _kernel(
    plan: Plan, out: Buffer, x: Buffer, dim: int, n: int, count: int, real: RealSide, mirrored: bool, inverse: bool,
    scale: float,
) -> None:  # fmt: skip
    if not out.numel or not x.numel:
        plan.map({out: number(0.0)})
        return
    dtype, half = widened(x.dtype), n // 2
    lengths = {"input": (n, half + 1), "output": (half + 1, n), None: None}[real]
    is_halved = (x.shape[dim], count) == lengths and not n % 2 and _factors(half) is not None
    transform = _RealTransform(plan, dtype, n) if is_halved else _Transform(plan, dtype, n)

    def run(source: Buffer, target: Buffer) -> None:
        given, room = Complex.in_pairs(source), Complex.in_pairs(target)
        if isinstance(transform, _Transform):
            given = given.each(Expr.widen)
            if real == "input":
                given = Complex(given.real, number(0.0).to(dtype))
            elif real == "output":
                given = _as_spectrum_of_reals(given, source.shape[0], n, mirrored)
            # With the parts swapped before and after, a forward transform is an inverse one.
            result = transform.of(given.swapped() if inverse else given, source.shape[:3], count)
            result = result.swapped() if inverse else result
        elif real == "input":
            transform.fill_spectrum(room, given.real, mirrored, inverse, scale)
            return
        else:
            samples = Complex(*(room.real.slice(0, first, half, 2) for first in (0, 1)))
            plan.map(samples.takes(transform.samples_of(given, mirrored, inverse) * scale))
            return
        result = _as_spectrum_of_reals(result * scale, count, n, mirrored) if real == "input" else result * scale
        plan.map({room.real: result.real} if real == "output" else room.takes(result))

    def run_tile(source: Buffer, target: Buffer) -> None:
        if source.shape[2] > 1 or source.shape[1] < _LEAST_LINES:
            run(source, target)
            return
        turned = plan.temporary(target.dtype, target.shape, _SIDE_BY_SIDE)  # only a plain copy transposes whole vectors
        run(plan.dense(source, _SIDE_BY_SIDE), turned)
        plan.map({target: turned})

    vectors = plan.tile_elements // _TILE_SHARE // n // _LEAST_LINES
    sides = _lines(plan, x, dim, real == "input"), _lines(plan, out, dim, real == "output")
    tiles = list(_tiles(max(vectors, 1) * _LEAST_LINES, *sides))
    # A thread keeps a tile in its own cache through all the passes, unless the tile is too large for one.
    for share in plan.shares(len(tiles)) if n * _LEAST_LINES <= plan.tile_elements else [range(len(tiles))]:
        for at in share:
            with plan.scope():
                run_tile(*tiles[at])


def _infer(x: Spec, dim: int, n: int, count: int, real: RealSide, *_: Any) -> Spec:
    if x.dtype is dtypes.bfloat16:
        raise RuntimeError("bfloat16 has no complex counterpart; convert it with float()")
    shape = x.shape if real == "input" else x.shape[:-1]
    return x.like((*shape[:dim], count, *shape[dim + 1 :], *(() if real == "output" else (2,))))


def _adjoint(
    g: Tensor, specs: Sequence[Spec], dim: int, n: int, real: RealSide, mirrored: bool, inverse: bool, scale: float
) -> Tensor:
    other_side = real and ("input" if real == "output" else "output")
    return apply(DFT, (g,), (dim, n, specs[0].shape[dim], other_side, mirrored, not inverse, scale))


def _cost(outputs: Sequence[Spec], inputs: Sequence[Spec], dim: int, n: int, count: int, *_: Any) -> int:
    return 5 * outputs[0].numel // max(count, 1) * n * n.bit_length()


# The first `count` terms of a transform of length `n`, times `scale`. A shorter input goes on with zeros. Both sides
# are pairs, but for the one that `real` names. With `mirrored`, the other side is one half of a symmetric spectrum.
DFT: Op = Op(
    "fft", "x", _infer, _kernel, {"x": _adjoint},
    attrs="dim n count real mirrored inverse scale", cost=_cost, amp="float32",
)  # fmt: skip

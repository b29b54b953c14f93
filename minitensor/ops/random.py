"""Random ops. Each takes a seed and an offset from a generator as operands, so any call can be repeated exactly."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from minitensor.base import dtypes
from minitensor.base.op import Op, Order
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, broadcast, integer, result_dtype
from minitensor.core.apply import apply
from minitensor.core.generator import Generator, default_generator, generator_or_default
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.guards import check, guard, offending
from minitensor.ops.common.pointwise import floating_input, floats_only, result_spec, widen
from minitensor.ops.math import comparison
from minitensor.ops.tensor.creation import (
    Options,
    Shape,
    create,
    empty,
    factory,
    finished,
    requested_spec,
    sized_spec,
    spec_like,
)
from minitensor_kernels.dtypes import limits, widened
from minitensor_kernels.expression import Buffer, Expr, call, position, where
from minitensor_kernels.plan import Plan


def _draw(distribution: str, out: Buffer, seed: Expr, offset: Expr) -> Expr:
    return call(f"{distribution}_{widened(out.dtype)}", seed, offset, position(out.shape))


def _fraction(shape: Sequence[int], seed: Expr, offset: Expr) -> Expr:
    return call("uniform_float64", seed, offset, position(shape))


def _uniform(out: Buffer, low: Expr, high: Expr, seed: Expr, offset: Expr) -> Expr:
    value = (_draw("uniform", out, seed, offset) * (high - low).to(widened(out.dtype)) + low).to(out.dtype)
    return where(value < high.to(out.dtype), value, low)  # the sum can round up to the end of the range


UNIFORM = factory("uniform", "low high seed offset", _uniform)
NORMAL = factory("normal", "mean std seed offset", lambda out, mean, std, *key: _draw("normal", out, *key) * std + mean)
RANDINT = factory(
    "randint",
    "low span seed offset",
    lambda out, low, span, *key: call("random_below", *key, position(out.shape), span) + low,
)


def _shuffle(plan: Plan, out: Buffer, seed: Expr, offset: Expr, spec: Spec) -> None:
    """The order of random keys. Saved loaders run their shuffles again, so these stay the keys of `randint`."""
    keys = plan.compute(call("random_below", seed, offset, position(out.shape), 2**63 - 1), out.shape)
    plan.rank(out, keys, 0, False)


RANDPERM = Op("randperm", "seed offset", lambda *specs: specs[-1], _shuffle, attrs="spec", numbers="seed offset")


def _drop(plan: Plan, out: Buffer, x: Buffer, p: Expr, scale: Expr, seed: Expr, offset: Expr) -> None:
    plan.map({out: x * where(_draw("uniform", out, seed, offset) < p, 0, scale.to(widened(x.dtype)))})


# The gradient draws the mask again, so none is saved.
DROPOUT: Op = Op(
    "dropout",
    "x p scale seed offset",
    lambda x, *numbers: result_spec(floats_only(x), x),
    _drop,
    {"x": lambda g, p, scale, seed, offset: apply(DROPOUT, (g, p, scale, seed, offset))},
    numbers="p scale seed offset",
    order=Order.KEEP,
    ends_in_map=True,
    takes_expressions="x",
)
DROPOUT_ = DROPOUT.in_place()


def _floats(name: str, op: Op, first: float, second: float, spec: Spec, generator: Any, options: Options) -> Tensor:
    if not spec.dtype.is_differentiable:
        raise RuntimeError(f"{name}: needs a floating-point dtype, not {spec.dtype.name}")
    source = default_generator if generator is None else generator_or_default(name, generator)
    seed, offset = source._draw(spec.device)
    result: Tensor = apply(op, (first, second, seed, offset), (spec,))
    return finished(name, result, options) if options else result


def _drawn(name: str, op: Op, spec: Spec, generator: Generator | None, *parameters: float) -> Tensor:
    return apply(op, (*parameters, *generator_or_default(name, generator)._draw(spec.device)), (spec,))


def rand(
    *sizes: Shape, size: Shape | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Uniform numbers in [0, 1)."""
    return _floats("rand", UNIFORM, 0.0, 1.0, sized_spec("rand", sizes, size, options), generator, options)


def randn(
    *sizes: Shape, size: Shape | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Standard normal numbers."""
    return _floats("randn", NORMAL, 0.0, 1.0, sized_spec("randn", sizes, size, options), generator, options)


def rand_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Uniform draws from [0, 1) in the input's shape, and by default of its dtype and device."""
    return _floats("rand_like", UNIFORM, 0.0, 1.0, spec_like("rand_like", input, options), generator, options)


def randn_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Standard normal draws in the input's shape, and by default of its dtype and device."""
    return _floats("randn_like", NORMAL, 0.0, 1.0, spec_like("randn_like", input, options), generator, options)


@functools.cache
def _largest_of(kind: dtypes.dtype) -> float:
    return dtypes.finfo(kind if kind.is_floating_point else dtypes.float64).max


def uniform_(self: Tensor, from_: float = 0.0, to: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Overwrite every element with an even draw from between `from_` and `to`."""
    largest = _largest_of(self._spec.dtype)
    if not (-largest <= from_ <= to <= largest and to - from_ <= largest):
        raise RuntimeError(f"uniform_: {from_} to {to} is not a finite range of {self.dtype.name}")
    return self.copy_(_floats("uniform_", UNIFORM, float(from_), float(to), self._spec.like(), generator, {}))


def normal_(self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Overwrite every element with a draw from a normal distribution."""
    if not std >= 0:
        raise RuntimeError(f"normal_: std must not be negative, got {std}")
    return self.copy_(_floats("normal_", NORMAL, float(mean), float(std), self._spec.like(), generator, {}))


_PROBABILITY_RULE = "a probability must be between 0 and 1"


def _is_probability(p: Expr) -> Expr:
    return (p >= 0) & (p <= 1)


CHECK_PROBABILITIES = guard("check_probabilities", _is_probability, ValueError, _PROBABILITY_RULE)


def _check_probability(op: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: {_PROBABILITY_RULE}, got {p}")


def _flip_each(plan: Plan, out: Buffer, p: Buffer, seed: Expr, offset: Expr, like: Spec, caller: str) -> None:
    plan.map({out: _fraction(out.shape, seed, offset) < check(plan, p, _is_probability)})


def _infer_flips(p: Spec, seed: Spec, offset: Spec, like: Spec, caller: str) -> Spec:
    return p.like(like.shape, like.dtype)


FLIPS = factory("flips", "p seed offset", lambda out, p, *key: _fraction(out.shape, *key) < p)
FLIP_EACH = Op(
    "flip_each", "p seed offset", _infer_flips, _flip_each, attrs="like caller", numbers="seed offset",
    fault=lambda value, *rest: ValueError(f"{rest[-1]}: {_PROBABILITY_RULE}, got {offending(value):.9g}"),
)  # fmt: skip


def _flips(op: str, like: Tensor, p: float | Tensor, generator: Generator | None) -> Tensor:
    """Ones and zeros, which `like` can take."""
    spec = like._spec.like(dtype=like._spec.dtype.to_real())
    if not isinstance(p, Tensor):
        _check_probability(op, p)
        return _drawn(op, FLIPS, spec, generator, float(p))
    if p._spec is not spec:
        try:
            p.expand(spec.shape)
        except RuntimeError:
            raise RuntimeError(f"{op}: probabilities of shape {list(p.shape)} do not fit {list(spec.shape)}") from None
        p = p.to(spec.device)
    return apply(FLIP_EACH, (p, *generator_or_default(op, generator)._draw(spec.device)), (spec, op))


@functools.cache
def whole_numbers(kind: dtypes.dtype) -> tuple[float, float]:
    """The range in which a dtype holds every integer."""
    if dtypes.can_cast(kind, dtypes.int64):
        return limits(kind.name)
    reach = int(2 / dtypes.finfo(kind).eps)
    return -reach, reach


def bernoulli_(self: Tensor, p: float | Tensor = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones, each with probability `p`, and zeros."""
    return self.copy_(_flips("bernoulli_", self, p, generator))


@takes_out
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """Ones, with the probabilities in `input` or else with probability `p`, and zeros."""
    require_tensor("bernoulli", input)
    flips = _flips("bernoulli", input, input if p is None else p, generator)
    return flips if flips._spec.dtype is input._spec.dtype else flips.to(input.dtype)


def randint(
    low: int = 0,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform integers in [low, high). As in `randint(10, (3,))`, `low` may be left out."""
    if size is None and isinstance(high, Sequence):
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    spec = requested_spec("randint", size, dtypes.int64, options)
    bounds = _low_and_span(low, high, spec.dtype)
    return create(RANDINT, (*bounds, *generator_or_default("randint", generator)._draw(spec.device)), spec, options)


@remembered
def _low_and_span(low: int, high: int, kind: dtypes.dtype) -> tuple[int, int]:
    """The span is an unsigned word in a signed one."""
    low, high = integer("randint", "low", low), integer("randint", "high", high)
    lowest, highest = whole_numbers(kind)
    if not lowest <= low < high <= highest + 1:
        raise RuntimeError(f"randint: [{low}, {high}) is empty, or does not fit in {kind.name}")
    span = min(high - low, 2**64 - 1)
    return low, span - (span >> 63 << 64)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers below `n`, shuffled."""
    spec = requested_spec("randperm", integer("randperm", "n", n), dtypes.int64, options)
    if n - 1 > whole_numbers(spec.dtype)[1]:
        raise RuntimeError(f"randperm: {n - 1} does not fit in {spec.dtype.name}")
    key = generator_or_default("randperm", generator)._draw(spec.device)
    if spec.dtype is dtypes.int64:
        return create(RANDPERM, key, spec, options)
    return finished("randperm", apply(RANDPERM, key, (spec.like(dtype=dtypes.int64),)).to(spec.dtype), options)


def _drop_channels(op: str, x: Tensor, spatial: int, p: float, training: bool, inplace: bool) -> Tensor:
    _check_probability(op, p)
    if not training or p == 0:
        return x
    floating_input(op, x)
    scales = dropout(widen(x.new_ones(*x.shape[: x.ndim - spatial], *[1] * spatial)), p)
    return x.mul_(scales) if inplace else (x * scales).to(x.dtype)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of [N, C, L] or [C, L]."""
    if require_tensor("dropout1d", input).ndim not in (2, 3):
        raise RuntimeError(f"dropout1d: expected an input of shape [N, C, L] or [C, L], got {list(input.shape)}")
    return _drop_channels("dropout1d", input, 1, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of [N, C, ...]. The first dimension is always taken for the batch."""
    if require_tensor("dropout2d", input).ndim < 2:
        raise RuntimeError(f"dropout2d: expected an input of shape [N, C, ...], got {list(input.shape)}")
    return _drop_channels("dropout2d", input, input.ndim - 2, p, training, inplace)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of [N, C, D, H, W]. With any other number of dimensions, the channels come first."""
    ndim = require_tensor("dropout3d", input).ndim
    return _drop_channels("dropout3d", input, 3 if ndim == 5 else max(ndim - 1, 0), p, training, inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """While training, zero each element with probability `p`, and scale the others to keep the mean."""
    require_tensor("dropout", input)
    _check_probability("dropout", p)
    if not training or p == 0:
        return input
    scale = 1 / (1 - p) if p < 1 else 0.0
    return apply(DROPOUT_ if inplace else DROPOUT, (input, float(p), scale, *default_generator._draw(input.device)))


CHECK_DRAWN = guard(
    "check_drawn", lambda x: x > 0, RuntimeError, "without replacement, each sample needs a weight of its own above 0"
)
CHECK_SPREADS = guard("check_spreads", lambda x: x >= 0, RuntimeError, "std must not be negative")


def _wait(shape: Sequence[int], seed: Expr, offset: Expr) -> Expr:
    """An exponential number of mean 1, in float64. None is zero."""
    return -call("log1p", -call("maximum", _fraction(shape, seed, offset), 2.0**-54))


EXPONENTIAL = factory("exponential", "rate seed offset", lambda out, rate, *key: _wait(out.shape, *key) / rate)


def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponential numbers of mean `1 / lambd`."""
    spec = floating_input("exponential_", self)
    if not lambd > 0:
        raise RuntimeError(f"exponential_: lambd must be positive, got {lambd}")
    return self.copy_(_drawn("exponential_", EXPONENTIAL, spec.like(), generator, float(lambd)))


def geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with the number of trials up to the first success, each of which succeeds with probability `p`."""
    if not 0 < p < 1:
        raise RuntimeError(f"geometric_: p must lie between 0 and 1, got {p}")
    spec = self._spec.like(dtype=dtypes.float64)
    return self.copy_(_drawn("geometric_", EXPONENTIAL, spec, generator, -math.log1p(-p)).ceil())


def log_normal_(self: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers whose logarithms are normal, with this mean and standard deviation."""
    floating_input("log_normal_", self)
    if not std > 0:
        raise RuntimeError(f"log_normal_: std must be positive, got {std}")
    spec = self._spec.like(dtype=dtypes.widened(self.dtype))
    return self.copy_(_drawn("log_normal_", NORMAL, spec, generator, float(mean), float(std)).exp())


def random_(
    self: Tensor, from_: int | None = None, to: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Fill with integers in [from_, to). One bound alone is `to`, and with none they reach as far as the dtype does."""
    low, high = (0, from_) if to is None else (from_ or 0, to)
    high = int(whole_numbers(self.dtype)[1]) + 1 if high is None else high
    return self.copy_(_drawn("random_", RANDINT, self._spec.like(), generator, *_low_and_span(low, high, self.dtype)))


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform integers in [low, high). As in `randint_like(x, 10)`, `low` may be left out."""
    spec = spec_like("randint_like", input, options)
    drawn = randint(low, high, spec.shape, dtype=spec.dtype, device=spec.device, generator=generator)
    return finished("randint_like", drawn, options)


@takes_out
def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal numbers: a `size` of them, or one for each element of `mean` and `std`. They have no gradient."""
    if not isinstance(std, Tensor) and not std >= 0:
        raise RuntimeError(f"normal: std must not be negative, got {std}")
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if bool(tensors) == (size is not None) or (tensors and options):
        raise TypeError("normal: give two numbers with a size and options, or else a tensor as mean or std")
    if size is not None:
        made = empty(size, **options)
        made.detach().normal_(float(mean), float(std), generator=generator)
        return made
    for x in tensors:
        floating_input("normal", x)
    specs = [x._spec for x in tensors]
    kind, place = result_dtype(*specs), max(specs, key=lambda spec: spec.ndim).device
    noise = randn(broadcast(*specs), dtype=dtypes.widened(kind), device=place, generator=generator)
    spread = apply(CHECK_SPREADS, (std,), ("normal",)).to(noise.dtype) if isinstance(std, Tensor) else std
    return (noise * spread + (mean.detach() if isinstance(mean, Tensor) else mean)).to(kind)


def _largest(plan: Plan, weights: Buffer) -> Buffer:
    """Of each row, as float64, once the weights are checked."""
    largest, negated = plan.reduce("maximum", [weights, -weights], [len(weights.shape) - 1])
    check(plan, plan.compute(-negated, negated.shape), lambda least: least >= 0)
    return plan.compute(check(plan, largest, lambda x: (x > 0) & (x < math.inf)), largest.shape)


def _shares(weights: Buffer, largest: Buffer) -> Expr:
    """The reciprocal of a tiny float64 would overflow."""
    return weights / largest if weights.dtype == "float64" else weights.to("float64") * (1 / largest)


def _bad_weights(fault: int, *_: Any) -> Exception:
    weight = offending(fault)
    rule = "a weight must be finite and not negative" if weight else "the weights of a row must add up to more than 0"
    return RuntimeError(f"multinomial: {rule}, got {weight:.9g}")


def _race(plan: Plan, out: Buffer, weights: Buffer, seed: Expr, offset: Expr, count: int) -> None:
    """Each index waits for a time of mean 1 / weight, and the first to arrive are drawn."""
    speeds = _shares(weights, _largest(plan, weights)) / _wait(weights.shape, seed, offset)
    if weights.dtype == "float64":  # a speed may underflow, and must still beat a weight of zero
        speeds = where(weights > 0, speeds, -1)
    plan.rank(out, plan.compute(speeds, weights.shape), len(out.shape) - 1, True)


def _by_edges(plan: Plan, out: Buffer, weights: Buffer, seed: Expr, offset: Expr, count: int) -> None:
    """Each index takes a stretch of a line, in which random points then fall."""
    out, weights = (x if len(x.shape) == 2 else x.unsqueeze(0) for x in (out, weights))
    (rows, length), largest = weights.shape, _largest(plan, weights)
    together = max(plan.tile_elements // length, 1)  # rows, whose edges then stay in the cache
    for top in range(0, rows, together):
        drawn, *block = (x.slice(0, top, min(together, rows - top)) for x in (out, weights, largest))
        with plan.scope():
            edges = plan.temporary("int64", block[0].shape)  # exact, so that rounding opens no gap for a weight of zero
            plan.running_sums(edges, _shares(*block) * 2.0 ** (63 - length.bit_length()), 1)
            total = edges.slice(1, length - 1, 1)
            fractions = call("uniform_float64", seed, offset, position(drawn.shape) + top * count)
            points = call("minimum", (fractions * total.to("float64")).to("int64"), total - 1)
            plan.search(drawn, edges, plan.compute(points, drawn.shape), True)


def _drawing_indices(name: str, kernel: Callable[..., None]) -> Op:
    def infer(weights: Spec, seed: Spec, offset: Spec, count: int) -> Spec:
        return weights.like((*weights.shape[:-1], count), dtypes.int64)

    return Op(name, "weights seed offset", infer, kernel, attrs="count", numbers="seed offset", fault=_bad_weights)


DRAW_DISTINCT, DRAW_ANY = _drawing_indices("draw_distinct", _race), _drawing_indices("draw_any", _by_edges)


@takes_out
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn in proportion to the weights in a vector, or in each row of a matrix."""
    floating_input("multinomial", input)
    if input.ndim not in (1, 2) or not input.shape[-1]:
        raise RuntimeError(f"multinomial: expected a vector or a matrix of weights, got shape {list(input.shape)}")
    if not 0 < integer("multinomial", "num_samples", num_samples) <= (math.inf if replacement else input.shape[-1]):
        raise RuntimeError(f"multinomial: cannot draw {num_samples} samples from shape {list(input.shape)}")
    op = DRAW_ANY if replacement and num_samples > 1 else DRAW_DISTINCT
    key = generator_or_default("multinomial", generator)._draw(input.device)
    winners: Tensor = apply(op, (input, *key), (int(num_samples),))
    if replacement or num_samples == 1:
        return winners
    drawn = apply(CHECK_DRAWN, (input.gather(-1, winners),), ("multinomial",))
    return comparison.where(drawn > 0, winners, 0)  # a Graph would drop a check that nothing depends on


def _cauchy(out: Buffer, median: Expr, sigma: Expr, seed: Expr, offset: Expr) -> Expr:
    return call("tan", (_fraction(out.shape, seed, offset) - 0.5) * math.pi) * sigma + median


CAUCHY = factory("cauchy", "median sigma seed offset", _cauchy)


def cauchy_(self: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with draws from a Cauchy distribution, half of which lie within `sigma` of `median`."""
    floating_input("cauchy_", self)
    if not sigma > 0:
        raise RuntimeError(f"cauchy_: sigma must be positive, got {sigma}")
    return self.copy_(_drawn("cauchy_", CAUCHY, self._spec.like(), generator, float(median), float(sigma)))

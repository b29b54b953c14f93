"""Random ops. Each takes a seed and an offset from a generator as operands, so any call can be repeated exactly."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Unpack

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, broadcast, integer, make_spec, result_dtype
from minitensor.core.apply import apply
from minitensor.core.generator import Generator, default_generator, generator_or_default
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.guards import check, guard, offending
from minitensor.ops.common.pointwise import floating_input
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


def draw_of(distribution: str, out: Buffer, seed: Expr, offset: Expr) -> Expr:
    return call(f"{distribution}_{widened(out.dtype)}", seed, offset, position(out.shape))


def fraction(shape: Sequence[int], seed: Expr, offset: Expr) -> Expr:
    return call("uniform_float64", seed, offset, position(shape))


def _uniform(out: Buffer, low: Expr, high: Expr, seed: Expr, offset: Expr) -> Expr:
    value = (draw_of("uniform", out, seed, offset) * (high - low).to(widened(out.dtype)) + low).to(out.dtype)
    return where(value < high.to(out.dtype), value, low)  # the sum can round up to the end of the range


UNIFORM = factory("uniform", "low high seed offset", _uniform)
NORMAL = factory(
    "normal", "mean std seed offset", lambda out, mean, std, *key: draw_of("normal", out, *key) * std + mean
)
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


def _floats(name: str, op: Op, first: float, second: float, spec: Spec, generator: Any, options: Options) -> Tensor:
    if not spec.dtype.is_differentiable:
        raise RuntimeError(f"{name}: needs a floating-point dtype, not {spec.dtype.name}")
    source = default_generator if generator is None else generator_or_default(name, generator)
    seed, offset = source._draw(spec.device)
    result: Tensor = apply(op, (first, second, seed, offset), (spec,))
    return finished(name, result, options) if options else result


def _drawn(name: str, op: Op, spec: Spec, generator: Generator | None, *parameters: float) -> Tensor:
    source = default_generator if generator is None else generator_or_default(name, generator)
    return apply(op, parameters + source._draw(spec.device), (spec,))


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


def uniform_(self: Tensor, from_: float = 0.0, to: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Overwrite every element with an even draw from between `from_` and `to`."""
    largest = dtypes.largest_float(kind if (kind := self._spec.dtype).is_floating_point else dtypes.float64)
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


def check_probability(op: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: {_PROBABILITY_RULE}, got {p}")


def _flip_each(plan: Plan, out: Buffer, p: Buffer, seed: Expr, offset: Expr, like: Spec, caller: str) -> None:
    plan.map({out: fraction(out.shape, seed, offset) < check(plan, p, _is_probability)})


def _infer_flips(p: Spec, seed: Spec, offset: Spec, like: Spec, caller: str) -> Spec:
    return p.like(like.shape, like.dtype)


FLIPS = factory("flips", "p seed offset", lambda out, p, *key: fraction(out.shape, *key) < p)
FLIP_EACH = Op(
    "flip_each", "p seed offset", _infer_flips, _flip_each, attrs="like caller", numbers="seed offset",
    fault=lambda value, *rest: ValueError(f"{rest[-1]}: {_PROBABILITY_RULE}, got {offending(value):.9g}"),
)  # fmt: skip


def _flips(op: str, like: Tensor, p: float | Tensor, generator: Generator | None) -> Tensor:
    """Ones and zeros, which `like` can take."""
    spec = like._spec.like(dtype=like._spec.dtype.to_real())
    if not isinstance(p, Tensor):
        check_probability(op, p)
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
    if size is None and isinstance(high, (tuple, Sequence)):
        low, high, size = 0, low, high
    return _integers("randint", low, high, requested_spec("randint", size, dtypes.int64, options), generator, options)


def _integers(op: str, low: int, high: int | None, spec: Spec, generator: Generator | None, options: Options) -> Tensor:
    bounds = _low_and_span(0, low, spec.dtype) if high is None else _low_and_span(low, high, spec.dtype)
    result = _drawn(op, RANDINT, spec, generator, *bounds)
    return finished(op, result, options) if options else result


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


CHECK_SPREADS = guard("check_spreads", lambda x: x >= 0, RuntimeError, "std must not be negative")


def waiting_time(shape: Sequence[int], seed: Expr, offset: Expr) -> Expr:
    """An exponential number of mean 1, in float64. None is zero."""
    return -call("log1p", -call("maximum", fraction(shape, seed, offset), 2.0**-54))


EXPONENTIAL = factory("exponential", "rate seed offset", lambda out, rate, *key: waiting_time(out.shape, *key) / rate)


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
    return self.copy_(_integers("random_", low, high, self._spec.like(), generator, {}))


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform integers in [low, high). As in `randint_like(x, 10)`, `low` may be left out."""
    return _integers("randint_like", low, high, spec_like("randint_like", input, options).like(), generator, options)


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
    noise = _drawn("normal", NORMAL, make_spec(broadcast(*specs), dtypes.widened(kind), place), generator, 0.0, 1.0)
    spread = apply(CHECK_SPREADS, (std,), ("normal",)).to(noise.dtype) if isinstance(std, Tensor) else std
    return (noise * spread + (mean.detach() if isinstance(mean, Tensor) else mean)).to(kind)


def _cauchy(out: Buffer, median: Expr, sigma: Expr, seed: Expr, offset: Expr) -> Expr:
    return call("tan", (fraction(out.shape, seed, offset) - 0.5) * math.pi) * sigma + median


CAUCHY = factory("cauchy", "median sigma seed offset", _cauchy)


def cauchy_(self: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with draws from a Cauchy distribution, half of which lie within `sigma` of `median`."""
    floating_input("cauchy_", self)
    if not sigma > 0:
        raise RuntimeError(f"cauchy_: sigma must be positive, got {sigma}")
    return self.copy_(_drawn("cauchy_", CAUCHY, self._spec.like(), generator, float(median), float(sigma)))

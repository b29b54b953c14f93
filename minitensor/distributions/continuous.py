"""Distributions of one real number."""

from __future__ import annotations

import math
from typing import Any

from minitensor import special
from minitensor.base import dtypes
from minitensor.core.tensor import Tensor
from minitensor.distributions import constraints
from minitensor.distributions.distribution import Distribution, Parameter, Shape
from minitensor.distributions.utils import broadcast_all
from minitensor.ops.draws import rand, randn
from minitensor.ops.math.comparison import where
from minitensor.ops.rejection import _standard_gamma
from minitensor.ops.tensor.creation import full_like
from minitensor.ops.tensor.joining import stack

EULER = 0.5772156649015329
LOG_ROOT_TAU = math.log(math.tau) / 2


def normal_noise(shape: Shape, like: Tensor) -> Tensor:
    return randn(shape, dtype=like.dtype, device=like.device)


def uniform_noise(shape: Shape, like: Tensor) -> Tensor:
    """It is never 0 or 1, where an inverse `cdf` may be infinite."""
    half_step = dtypes.finfo(like.dtype).eps / 2
    return rand(shape, dtype=like.dtype, device=like.device).clamp(half_step, 1 - half_step)


def dirichlet_draws(concentration: Tensor) -> Tensor:
    """In float64, as the gamma draws for small concentrations would all be zero in less."""
    draws, limits = _standard_gamma(concentration.double()), dtypes.finfo(concentration.dtype)
    return (draws / draws.sum(-1, keepdim=True)).to(concentration.dtype).clamp(limits.tiny, 1 - limits.eps / 2)


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


class _LocationScale(Distribution):
    """A standard distribution, stretched by `scale` and moved by `loc`. A family defines the standard one."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    has_rsample = True
    _MEAN, _VARIANCE, _ENTROPY = 0.0, 1.0, 0.0

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    def _log_density(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def _cdf(self, z: Tensor) -> Tensor:
        raise self._undefined("cdf")

    def _icdf(self, p: Tensor) -> Tensor:
        raise self._undefined("icdf")

    def _noise(self, shape: Shape) -> Tensor:
        return self._icdf(uniform_noise(shape, self.loc))

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * self._MEAN if self._MEAN else self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * self._VARIANCE

    @property
    def stddev(self) -> Tensor:
        return self.scale * math.sqrt(self._VARIANCE)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self.scale * self._noise(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_density((self._checked(value) - self.loc) / self.scale) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return self._cdf((self._checked(value) - self.loc) / self.scale)

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._icdf(value)

    def entropy(self) -> Tensor:
        return self.scale.log() + self._ENTROPY


class Normal(_LocationScale):
    """The Gaussian, with mean `loc` and standard deviation `scale`."""

    _ENTROPY = 0.5 + LOG_ROOT_TAU

    def _noise(self, shape: Shape) -> Tensor:
        return normal_noise(shape, self.loc)

    def _log_density(self, z: Tensor) -> Tensor:
        return -0.5 * z * z - LOG_ROOT_TAU

    def _cdf(self, z: Tensor) -> Tensor:
        return special.ndtr(z)

    def _icdf(self, p: Tensor) -> Tensor:
        return math.sqrt(2) * special.erfinv(2 * p - 1)


class Laplace(_LocationScale):
    """A density that falls exponentially on both sides of `loc`."""

    _VARIANCE, _ENTROPY = 2.0, 1 + math.log(2)

    def _log_density(self, z: Tensor) -> Tensor:
        return -z.abs() - math.log(2)

    def _cdf(self, z: Tensor) -> Tensor:
        return 0.5 - 0.5 * z.sign() * (-z.abs()).expm1()

    def _icdf(self, p: Tensor) -> Tensor:
        return (0.5 - p).sign() * (-2 * (p - 0.5).abs()).log1p()


class Cauchy(_LocationScale):
    """The ratio of two normal draws, with median `loc`. Its mean is NaN, and its variance infinite."""

    _MEAN, _VARIANCE, _ENTROPY = math.nan, math.inf, math.log(4 * math.pi)

    def _log_density(self, z: Tensor) -> Tensor:
        return -(z * z).log1p() - math.log(math.pi)

    def _cdf(self, z: Tensor) -> Tensor:
        return z.atan() / math.pi + 0.5

    def _icdf(self, p: Tensor) -> Tensor:
        return (math.pi * (p - 0.5)).tan()


class Gumbel(_LocationScale):
    """The limit of the greatest of many draws, with mode `loc`."""

    _MEAN, _VARIANCE, _ENTROPY = EULER, math.pi**2 / 6, 1 + EULER

    def _log_density(self, z: Tensor) -> Tensor:
        return -z - (-z).exp()

    def _cdf(self, z: Tensor) -> Tensor:
        return (-(-z).exp()).exp()

    def _icdf(self, p: Tensor) -> Tensor:
        return -(-p.log()).log()


class StudentT(_LocationScale):
    """Student's t, with `df` degrees of freedom."""

    arg_constraints = {"df": constraints.positive, **_LocationScale.arg_constraints}

    def __init__(
        self, df: Parameter, loc: Parameter = 0.0, scale: Parameter = 1.0, validate_args: bool | None = None
    ) -> None:
        self.df, loc, scale = broadcast_all(df, loc, scale)
        super().__init__(loc, scale, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc.masked_fill(self.df <= 1, math.nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale**2 * self.df / where(self.df > 2, self.df - 2, 1)
        return finite.masked_fill(self.df <= 2, math.inf).masked_fill(self.df <= 1, math.nan)

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def _noise(self, shape: Shape) -> Tensor:
        half = self.df / 2
        return normal_noise(shape, self.df) * (Gamma(half, half, False).expand(shape).rsample()).rsqrt()

    def _log_normalizer(self) -> Tensor:
        return self.df.log() / 2 + log_beta(self.df / 2, full_like(self.df, 0.5))

    def _log_density(self, z: Tensor) -> Tensor:
        return -(self.df + 1) / 2 * (z * z / self.df).log1p() - self._log_normalizer()

    def entropy(self) -> Tensor:
        half = (self.df + 1) / 2
        return self.scale.log() + half * (half.digamma() - (self.df / 2).digamma()) + self._log_normalizer()


class Uniform(Distribution):
    """An even density from `low` up to `high`."""

    has_rsample = True

    def __init__(self, low: Parameter, high: Parameter, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, validate_args=validate_args)

    @property
    def arg_constraints(self) -> Any:  # type: ignore[override]
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return full_like(self.low, math.nan)

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low) ** 2 / 12

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(rand(self._extended_shape(sample_shape), dtype=self.low.dtype, device=self.low.device))

    def log_prob(self, value: Tensor) -> Tensor:
        is_inside = (self._checked(value) >= self.low) & (value < self.high)
        return is_inside.to(self.low.dtype).log() - self.entropy()

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._checked(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


class Exponential(Distribution):
    """The wait for an event that comes at this `rate`."""

    arg_constraints = {"rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True

    def __init__(self, rate: Parameter, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return full_like(self.rate, 0)

    @property
    def variance(self) -> Tensor:
        return self.rate**-2

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(uniform_noise(self._extended_shape(sample_shape), self.rate))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * self._checked(value)

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * self._checked(value)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()


class Gamma(Distribution):
    """The wait for `concentration` events that come at this `rate`."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True

    def __init__(self, concentration: Parameter, rate: Parameter, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate**2

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        draws = _standard_gamma(self.concentration.expand(self._extended_shape(sample_shape))) / self.rate
        return draws.clamp(min=dtypes.finfo(draws.dtype).tiny)

    def log_prob(self, value: Tensor) -> Tensor:
        shape, value = self.concentration, self._checked(broadcast_all(self.rate, value)[1])
        return special.xlogy(shape, self.rate) + special.xlogy(shape - 1, value) - self.rate * value - shape.lgamma()

    def cdf(self, value: Tensor) -> Tensor:
        return special.gammainc(self.concentration, self.rate * self._checked(value))

    def entropy(self) -> Tensor:
        shape = self.concentration
        return shape - self.rate.log() + shape.lgamma() + (1 - shape) * shape.digamma()


class Chi2(Gamma):
    """The sum of the squares of `df` standard normal draws."""

    def __init__(self, df: Parameter, validate_args: bool | None = None) -> None:
        super().__init__(df / 2, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        return 2 * self.concentration


class Beta(Distribution):
    """A probability, after `concentration1` successes and `concentration0` failures."""

    arg_constraints = {"concentration1": constraints.positive, "concentration0": constraints.positive}
    support = constraints.unit_interval
    has_rsample = True

    def __init__(self, concentration1: Parameter, concentration0: Parameter, validate_args: bool | None = None) -> None:
        self.concentration1, self.concentration0 = broadcast_all(concentration1, concentration0)
        super().__init__(self.concentration1.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def mode(self) -> Tensor:
        return dirichlet_mode(stack([self.concentration1, self.concentration0], -1))[..., 0]

    @property
    def variance(self) -> Tensor:
        total = self.concentration1 + self.concentration0
        return self.concentration1 * self.concentration0 / (total**2 * (total + 1))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        both = stack([self.concentration1, self.concentration0], -1)
        return dirichlet_draws(both.expand(*self._extended_shape(sample_shape), 2))[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return special.xlogy(a - 1, self._checked(value)) + special.xlogy(b - 1, 1 - value) - log_beta(a, b)

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return log_beta(a, b) - (a - 1) * a.digamma() - (b - 1) * b.digamma() + (a + b - 2) * (a + b).digamma()


def dirichlet_mode(concentration: Tensor) -> Tensor:
    """Where the density is infinite at every corner, the first of them."""
    excess = (concentration - 1).clamp(min=0)
    corner = concentration.new_zeros(concentration.shape[-1])
    corner[0] = 1
    peaks_at_corners = (concentration < 1).all(-1, keepdim=True)
    return where(peaks_at_corners, corner, excess / excess.sum(-1, keepdim=True).masked_fill(peaks_at_corners, 1))

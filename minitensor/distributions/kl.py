"""Kullback-Leibler divergences, by the classes of the two distributions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from minitensor import special
from minitensor.core.tensor import Tensor
from minitensor.distributions.composed import HalfNormal, Independent, TransformedDistribution
from minitensor.distributions.continuous import (
    EULER,
    LOG_ROOT_TAU,
    Beta,
    Cauchy,
    Exponential,
    Gamma,
    Gumbel,
    Laplace,
    Normal,
    Uniform,
    log_beta,
)
from minitensor.distributions.discrete import Bernoulli, Binomial, Categorical, Geometric, OneHotCategorical, Poisson
from minitensor.distributions.distribution import Distribution
from minitensor.distributions.multivariate import (
    Dirichlet,
    MultivariateNormal,
    Wishart,
    half_log_det,
    log_multivariate_beta,
)
from minitensor.distributions.utils import sum_last
from minitensor.nn.functional import logsigmoid
from minitensor.ops.math.comparison import where

Divergence = Callable[[Any, Any], Tensor]

_divergences: dict[tuple[type, type], Divergence] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Divergence], Divergence]:
    """Decorates the function that `kl_divergence` is to call for these classes, and for their subclasses."""
    if not all(isinstance(kind, type) and issubclass(kind, Distribution) for kind in (type_p, type_q)):
        raise TypeError(f"register_kl: expected two subclasses of Distribution, got {type_p!r} and {type_q!r}")

    def register(function: Divergence) -> Divergence:
        _divergences[type_p, type_q] = function
        return function

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean under `p` of `p.log_prob(x) - q.log_prob(x)`, in closed form, for each place in the batch."""
    for kinds in itertools.product(type(p).__mro__, type(q).__mro__):
        if kinds in _divergences:
            return _divergences[kinds](p, q)
    raise _unknown(p, q)


def _unknown(p: Distribution, q: Distribution, reason: str = "see register_kl") -> NotImplementedError:
    return NotImplementedError(f"kl_divergence: none is known from {type(p).__name__} to {type(q).__name__}; {reason}")


def _terms(mass: Tensor, log_p: Tensor, log_q: Tensor, is_impossible: Tensor) -> Tensor:
    """`mass * (log_p - log_q)`: zero where there is no mass, and otherwise infinite where `q` has none."""
    is_empty = mass == 0
    gaps = where(is_empty | is_impossible, 0, log_p) - where(is_empty | is_impossible, 0, log_q)
    return (mass * gaps).masked_fill(is_impossible & ~is_empty, math.inf)


@register_kl(Bernoulli, Bernoulli)
def _trials(p: Any, q: Any) -> Tensor:
    successes = _terms(p.probs, logsigmoid(p.logits), logsigmoid(q.logits), q.probs == 0)
    return successes + _terms(1 - p.probs, logsigmoid(-p.logits), logsigmoid(-q.logits), q.probs == 1)


@register_kl(Binomial, Binomial)
def _binomials(p: Binomial, q: Binomial) -> Tensor:
    if (p.total_count < q.total_count).any():
        raise _unknown(p, q, "the second has the greater total_count")
    return (p.total_count * _trials(p, q)).masked_fill(p.total_count > q.total_count, math.inf)


@register_kl(Geometric, Geometric)
def _geometrics(p: Geometric, q: Geometric) -> Tensor:
    return _trials(p, q) / p.probs


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _classes(p: Categorical, q: Categorical) -> Tensor:
    return _terms(p.probs, p.logits, q.logits, q.probs == 0).sum(-1)


@register_kl(Poisson, Poisson)
def _poissons(p: Poisson, q: Poisson) -> Tensor:
    return special.xlogy(p.rate, p.rate / q.rate) - p.rate + q.rate


@register_kl(Uniform, Normal)
@register_kl(Laplace, Normal)
@register_kl(Gumbel, Normal)
@register_kl(Exponential, Normal)
@register_kl(Gamma, Normal)
@register_kl(Beta, Normal)
def _to_normal(p: Distribution, q: Normal) -> Tensor:
    return (p.variance + (p.mean - q.loc) ** 2) / (2 * q.variance) + q.scale.log() + LOG_ROOT_TAU - p.entropy()


@register_kl(Normal, Normal)
def _normals(p: Normal, q: Normal) -> Tensor:
    """By the ratio of the scales, which is exactly 1 for equal ones."""
    ratio = (p.scale / q.scale) ** 2
    return (ratio - 1 - ratio.log() + ((p.loc - q.loc) / q.scale) ** 2) / 2


@register_kl(HalfNormal, HalfNormal)
def _half_normals(p: HalfNormal, q: HalfNormal) -> Tensor:
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(Laplace, Laplace)
def _laplaces(p: Laplace, q: Laplace) -> Tensor:
    ratio, gap = p.scale / q.scale, (p.loc - q.loc).abs()
    return ratio * (-gap / p.scale).exp() + gap / q.scale - ratio.log() - 1


@register_kl(Cauchy, Cauchy)
def _cauchys(p: Cauchy, q: Cauchy) -> Tensor:
    return (((p.scale + q.scale) ** 2 + (p.loc - q.loc) ** 2) / (4 * p.scale * q.scale)).log()


@register_kl(Gumbel, Gumbel)
def _gumbels(p: Gumbel, q: Gumbel) -> Tensor:
    ratio, gap = p.scale / q.scale, (p.loc - q.loc) / q.scale
    return ((1 + ratio).lgamma() - gap).exp() + gap + EULER * (ratio - 1) - ratio.log() - 1


@register_kl(Uniform, Uniform)
def _uniforms(p: Uniform, q: Uniform) -> Tensor:
    return (q.entropy() - p.entropy()).masked_fill((q.low > p.low) | (q.high < p.high), math.inf)


@register_kl(Exponential, Exponential)
@register_kl(Gamma, Exponential)
@register_kl(Beta, Exponential)
def _to_exponential(p: Distribution, q: Exponential) -> Tensor:
    return q.rate * p.mean - q.rate.log() - p.entropy()


@register_kl(Gamma, Gamma)
def _gammas(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * a.digamma() - a.lgamma() + b.lgamma() - b * ratio.log() + a * (ratio - 1)


@register_kl(Beta, Beta)
def _betas(p: Beta, q: Beta) -> Tensor:
    a, b, c, d = p.concentration1, p.concentration0, q.concentration1, q.concentration0
    total = (a + b).digamma()
    return log_beta(c, d) - log_beta(a, b) + (a - c) * (a.digamma() - total) + (b - d) * (b.digamma() - total)


@register_kl(Dirichlet, Dirichlet)
def _dirichlets(p: Dirichlet, q: Dirichlet) -> Tensor:
    a, b = p.concentration, q.concentration
    return log_multivariate_beta(b) - log_multivariate_beta(a) + ((a - b) * p._mean_logs()).sum(-1)


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(f"kl_divergence: the event shapes {list(p.event_shape)} and {list(q.event_shape)} differ")
    trace = (q._whitened(p._factor) ** 2).sum((-2, -1))
    spread = half_log_det(q._factor) - half_log_det(p._factor)
    return spread + (trace + q._squared_distance(p.loc) - p.event_shape[0]) / 2


@register_kl(Wishart, Wishart)
def _wisharts(p: Wishart, q: Wishart) -> Tensor:
    trace = (q._whitened(p._factor) ** 2).sum((-2, -1))
    shapes = (p.df - q.df) * p._mean_log_det() + p.df * (trace - p.event_shape[0])
    return shapes / 2 + q._log_normalizer() - p._log_normalizer()


@register_kl(Independent, Independent)
def _independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise _unknown(p, q, "they reinterpret different numbers of dimensions")
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise _unknown(p, q, "their transforms or their event shapes differ")
    return kl_divergence(p.base_dist, q.base_dist)

"""Distributions that are made of others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minitensor.base import mode
from minitensor.base.spec import Size
from minitensor.core.tensor import Tensor
from minitensor.distributions import constraints
from minitensor.distributions.continuous import Cauchy, Normal
from minitensor.distributions.discrete import Categorical
from minitensor.distributions.distribution import Distribution, Parameter, Shape
from minitensor.distributions.transforms import AbsTransform, ComposeTransform, ExpTransform, Transform, widened
from minitensor.distributions.utils import sum_last
from minitensor.ops.tensor.creation import full_like
from minitensor.ops.tensor.shaping import broadcast_shapes


def _require_distribution(name: str, value: object) -> None:
    if not isinstance(value, Distribution):
        raise ValueError(f"{name}: expected a Distribution, not {type(value).__name__}")


class Independent(Distribution):
    """A distribution whose last few batch dimensions count as one event, so that `log_prob` sums over them."""

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        _require_distribution("Independent", base_distribution)
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        self.has_rsample, shape = base_distribution.has_rsample, base_distribution.batch_shape
        if not 0 <= (kept := len(shape) - reinterpreted_batch_ndims) <= len(shape):
            raise ValueError(f"Independent: batch_shape {list(shape)} has no {reinterpreted_batch_ndims} dimensions")
        super().__init__(shape[:kept], shape[kept:] + base_distribution.event_shape, validate_args)

    def _expanded_members(self, shape: Size) -> dict[str, Any]:
        return {"base_dist": self.base_dist.expand(shape + self._event_shape[: self.reinterpreted_batch_ndims])}

    @property
    def support(self) -> constraints.Constraint | None:
        return self.base_dist.support and widened(self.base_dist.support, len(self._event_shape))

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist}, {self.reinterpreted_batch_ndims})"


class TransformedDistribution(Distribution):
    """The distribution of what some transforms, one after another, make of another's draws."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        _require_distribution("TransformedDistribution", base := base_distribution)
        self.transforms = list(transforms) if isinstance(transforms, Sequence) else [transforms]
        if not all(isinstance(x, Transform) for x in self.transforms):
            raise ValueError(f"TransformedDistribution: expected a Transform or a list of them, not {transforms!r}")
        chain, given = self._chain(), base._extended_shape()
        if len(given) < (needed := chain.domain.event_dim):
            raise ValueError(f"TransformedDistribution: the transforms need {needed} dimensions, not {list(given)}")
        shape = tuple(chain.forward_shape(given))
        if (broadcast := tuple(chain.inverse_shape(shape))) != given:
            base = base.expand(broadcast[: len(broadcast) - len(base.event_shape)])
        if needed > len(base.event_shape):
            base = Independent(base, needed - len(base.event_shape))
        self.base_dist, self.has_rsample = base, base.has_rsample
        cut = len(shape) - (len(base.event_shape) + chain.codomain.event_dim - needed)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    def _chain(self) -> ComposeTransform:
        return ComposeTransform(self.transforms)

    def _expanded_members(self, shape: Size) -> dict[str, Any]:
        return {"base_dist": self.base_dist.expand(shape)}

    @property
    def support(self) -> constraints.Constraint | None:
        if not self.transforms:
            return self.base_dist.support
        return widened(self.transforms[-1].codomain, len(self._event_shape))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with mode.using(grad_enabled=False):
            return self._chain()(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._chain()(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        y, event_dim = self._checked(value), len(self._event_shape)
        stretch: Any = 0
        for transform in reversed(self.transforms):
            x, extra = transform.inv(y), event_dim - transform.codomain.event_dim
            stretch = stretch + sum_last(transform.log_abs_det_jacobian(x, y), extra)
            y, event_dim = x, extra + transform.domain.event_dim
        return self.base_dist.log_prob(y) - stretch

    def _as_if_rising(self, p: Tensor) -> Tensor:
        sign = self._chain().sign
        return p if isinstance(sign, int) and sign == 1 else sign * (p - 0.5) + 0.5

    def cdf(self, value: Tensor) -> Tensor:
        return self._as_if_rising(self.base_dist.cdf(self._chain().inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return self._chain()(self.base_dist.icdf(self._as_if_rising(value)))


class LogNormal(TransformedDistribution):
    """The exponential of a `Normal(loc, scale)`."""

    arg_constraints = Normal.arg_constraints
    base_dist: Normal

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, False), ExpTransform(), validate_args)

    @property
    def loc(self) -> Tensor:
        return self.base_dist.loc

    @property
    def scale(self) -> Tensor:
        return self.base_dist.scale

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale**2 / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale**2).exp()

    @property
    def variance(self) -> Tensor:
        return (self.scale**2).expm1() * self.mean**2

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class _Half(TransformedDistribution):
    """The absolute value of a distribution that is symmetric about zero."""

    arg_constraints = {"scale": constraints.positive}
    support: Any = constraints.nonnegative
    base_dist: Normal | Cauchy
    _WHOLE: type[Normal | Cauchy]
    _MEAN: float
    _VARIANCE: float

    def __init__(self, scale: Parameter, validate_args: bool | None = None) -> None:
        super().__init__(self._WHOLE(0, scale, False), AbsTransform(), validate_args)

    @property
    def scale(self) -> Tensor:
        return self.base_dist.scale

    @property
    def mean(self) -> Tensor:
        return self.scale * self._MEAN

    @property
    def mode(self) -> Tensor:
        return full_like(self.scale, 0)

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * self._VARIANCE

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.base_dist.log_prob(self._checked(value)) + math.log(2)).masked_fill(value < 0, -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return 2 * self.base_dist.cdf(self._checked(value)) - 1

    def icdf(self, value: Tensor) -> Tensor:
        return self.base_dist.icdf((value + 1) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Half):
    """The absolute value of a `Normal(0, scale)`."""

    _WHOLE, _MEAN, _VARIANCE = Normal, math.sqrt(2 / math.pi), 1 - 2 / math.pi


class HalfCauchy(_Half):
    """The absolute value of a `Cauchy(0, scale)`."""

    _WHOLE, _MEAN, _VARIANCE = Cauchy, math.inf, math.inf


class MixtureSameFamily(Distribution):
    """A draw from one of the components, which lie along their last batch dimension, as a `Categorical` chooses."""

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        _require_distribution("MixtureSameFamily", component_distribution)
        shape = component_distribution.batch_shape
        if not isinstance(mixture_distribution, Categorical) or (mixture_distribution._num_events,) != shape[-1:]:
            raise ValueError(f"MixtureSameFamily: expected a Categorical over the last of batch_shape {list(shape)}")
        self.mixture_distribution, self.component_distribution = mixture_distribution, component_distribution
        batch_shape = broadcast_shapes(shape[:-1], mixture_distribution.batch_shape)
        super().__init__(batch_shape, component_distribution.event_shape, validate_args)
        self._dim = -1 - len(self._event_shape)  # that of the components, in their draws

    def _expanded_members(self, shape: Size) -> dict[str, Any]:
        components = self.component_distribution.expand(shape + self.component_distribution.batch_shape[-1:])
        return {"mixture_distribution": self.mixture_distribution.expand(shape), "component_distribution": components}

    def _mixed(self, values: Tensor) -> Tensor:
        weights = self.mixture_distribution.probs
        return (weights.view(*weights.shape, *[1] * len(self._event_shape)) * values).sum(self._dim)

    @property
    def mean(self) -> Tensor:
        return self._mixed(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        components = self.component_distribution
        return self._mixed(components.variance + (components.mean - self.mean.unsqueeze(self._dim)) ** 2)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        whole = self.expand(self._batch_shape)
        draws, chosen = (
            whole.component_distribution.sample(sample_shape),
            whole.mixture_distribution.sample(sample_shape),
        )
        return draws.take_along_dim(chosen[(..., *[None] * -self._dim)], self._dim).squeeze(self._dim)

    def log_prob(self, value: Tensor) -> Tensor:
        each = self.component_distribution.log_prob(self._checked(value).unsqueeze(self._dim))
        return (each + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return self._mixed(self.component_distribution.cdf(value.unsqueeze(self._dim)))

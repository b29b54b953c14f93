"""Distributions of counts and of classes."""

from __future__ import annotations

import math
from typing import Any

from minitensor import special
from minitensor.base import dtypes, mode
from minitensor.base.spec import integer
from minitensor.core.history import detach
from minitensor.core.tensor import Tensor
from minitensor.distributions import constraints
from minitensor.distributions.continuous import Gamma, uniform_noise
from minitensor.distributions.distribution import Distribution, Parameter, Shape
from minitensor.distributions.utils import broadcast_all, lazy_property, logits_to_probs, probs_to_logits
from minitensor.nn.functional import binary_cross_entropy_with_logits, logsigmoid, one_hot
from minitensor.ops.draws import bernoulli
from minitensor.ops.math.comparison import where
from minitensor.ops.multinomial import multinomial
from minitensor.ops.rejection import binomial, poisson
from minitensor.ops.tensor.creation import arange, eye, full_like
from minitensor.ops.tensor.shaping import broadcast_tensors


class Odds(Distribution):
    """A family that is given either `probs` or `logits`, and computes the other when it is asked for."""

    _IS_BINARY = True  # whether each element is the chance of one event, and not of one class among the last dimension

    def _take(self, probs: Any, logits: Any, *others: Parameter) -> tuple[Tensor, ...]:
        """Keep whichever is given. Returns the `others`, with which it is broadcast."""
        if (probs is None) == (logits is None):
            raise ValueError(f"{type(self).__name__}: give either probs or logits, and not both")
        self._given = "logits" if probs is None else "probs"
        given, *rest = broadcast_all(logits if probs is None else probs, *others)
        if not self._IS_BINARY:
            if not given.ndim:
                raise ValueError(f"{type(self).__name__}: {self._given} must have a dimension for the classes")
            given = given - given.logsumexp(-1, keepdim=True) if probs is None else given / given.sum(-1, keepdim=True)
        vars(self)[self._given] = given
        return tuple(x.to(given.dtype) for x in rest)

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, self._IS_BINARY)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, self._IS_BINARY)

    @property
    def _param(self) -> Tensor:
        return vars(self)[self._given]

    @property
    def param_shape(self) -> Shape:
        return self._param.shape

    def _chances(self, sample_shape: Shape) -> Tensor:
        return detach(self.probs).expand(self._extended_shape(sample_shape))


class Bernoulli(Odds):
    """1 with probability `probs`, and otherwise 0."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}
    support = constraints.boolean
    has_enumerate_support = True

    def __init__(
        self, probs: Parameter | None = None, logits: Parameter | None = None, validate_args: bool | None = None
    ) -> None:
        self._take(probs, logits)
        super().__init__(self.param_shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return (self.probs >= 0.5).to(self.probs.dtype).masked_fill(self.probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return bernoulli(self._chances(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return -binary_cross_entropy_with_logits(*broadcast_all(self.logits, self._checked(value)), reduction="none")

    def entropy(self) -> Tensor:
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._listed(arange(2, dtype=self._param.dtype, device=self._param.device), expand)


class Geometric(Odds):
    """The failures before the first success, which each trial is with probability `probs`."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}
    support = constraints.nonnegative_integer

    def __init__(
        self, probs: Parameter | None = None, logits: Parameter | None = None, validate_args: bool | None = None
    ) -> None:
        self._take(probs, logits)
        super().__init__(self.param_shape, validate_args=validate_args)
        if self._validate_args and probs is not None:
            self._require("parameter probs", self.probs, constraints.positive)

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Tensor:
        return full_like(self._param, 0)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        probs = self._chances(sample_shape)
        return (uniform_noise(probs.shape, probs).log() / (-probs).log1p()).floor()

    def log_prob(self, value: Tensor) -> Tensor:
        return (
            self._checked(value) * (-where((self.probs == 1) & (value == 0), 0, self.probs)).log1p() + self.probs.log()
        )

    def entropy(self) -> Tensor:
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none") / self.probs


class Binomial(Odds):
    """The successes in `total_count` trials, each with probability `probs`."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **Bernoulli.arg_constraints}
    has_enumerate_support = True

    def __init__(
        self,
        total_count: Parameter = 1,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        (self.total_count,) = self._take(probs, logits, total_count)
        super().__init__(self.param_shape, validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return ((self.total_count + 1) * self.probs).floor().minimum(self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        probs = self._chances(sample_shape)
        return binomial(detach(self.total_count).expand(probs.shape), probs)

    def log_prob(self, value: Tensor) -> Tensor:
        failures = self.total_count - self._checked(value)
        ways = (self.total_count + 1).lgamma() - (value + 1).lgamma() - (failures + 1).lgamma()
        return ways + value * logsigmoid(self.logits) + failures * logsigmoid(-self.logits)

    def entropy(self) -> Tensor:
        log_probs = self.log_prob(self.enumerate_support(expand=False))
        return -(log_probs.exp() * log_probs).sum(0)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if (count := int(self.total_count.max())) != self.total_count.min():
            raise NotImplementedError("Binomial: the support can be listed only if every total_count is the same")
        return self._listed(arange(count + 1, dtype=self._param.dtype, device=self._param.device), expand)


class NegativeBinomial(Odds):
    """The successes before `total_count` failures, where each trial succeeds with probability `probs`."""

    arg_constraints = {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    def __init__(
        self,
        total_count: Parameter,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        (self.total_count,) = self._take(probs, logits, total_count)
        super().__init__(self.param_shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return ((self.total_count - 1) * self.logits.exp()).floor().clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.mean / (-self.logits).sigmoid()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with mode.using(grad_enabled=False):
            return poisson(Gamma(self.total_count, (-self.logits).exp(), False).sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        count, is_nothing = self.total_count, self.total_count + self._checked(value) == 0
        ways = (
            where(is_nothing, 1, count + value).lgamma() - (value + 1).lgamma() - where(is_nothing, 1, count).lgamma()
        )
        return ways + value * logsigmoid(self.logits) + count * logsigmoid(-self.logits)


class Poisson(Distribution):
    """The count of events that come `rate` times on average."""

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer

    def __init__(self, rate: Parameter, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return poisson(detach(self.rate).expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return special.xlogy(self._checked(value), self.rate) - self.rate - (value + 1).lgamma()


class Classes(Odds):
    """A family over the last dimension of `probs`, which need not add up to 1, or of `logits`."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    _IS_BINARY = False

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        self._take(probs, logits)
        event_shape = self.param_shape[-1:] if self.support.event_dim else ()
        super().__init__(self.param_shape[:-1], event_shape, validate_args)

    @property
    def _num_events(self) -> int:
        return self.param_shape[-1]

    def _indices(self, sample_shape: Shape) -> Tensor:
        shape = *sample_shape, *self._batch_shape
        if not math.prod(shape):
            return self._param.new_zeros(shape, dtype=dtypes.int64)
        rows = detach(self.probs).reshape(-1, self._num_events)
        return multinomial(rows, math.prod(sample_shape), replacement=True).T.reshape(shape)

    def _log_probs_at(self, indices: Tensor) -> Tensor:
        indices, logits = broadcast_tensors(indices.long()[..., None], self.logits)
        return logits.gather(-1, indices[..., :1]).squeeze(-1)

    def _entropy_of_one(self) -> Tensor:
        return -(self.probs * self.logits.clamp(min=dtypes.finfo(self.logits.dtype).min)).sum(-1)


class Categorical(Classes):
    """The index of a class along the last dimension of `probs`, which need not add up to 1, or of `logits`."""

    has_enumerate_support = True

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mean(self) -> Tensor:
        """NaN, as are the variance's: the classes have no order."""
        return self._param.new_full(self._batch_shape, math.nan)

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._indices(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_probs_at(self._checked(value))

    def entropy(self) -> Tensor:
        return self._entropy_of_one()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._listed(arange(self._num_events, device=self._param.device), expand)


class OneHotCategorical(Classes):
    """As `Categorical`, but a draw is a vector with a 1 at its class."""

    support = constraints.one_hot
    has_enumerate_support = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return one_hot(self.probs.argmax(-1), self._num_events).to(self._param.dtype)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return one_hot(self._indices(sample_shape), self._num_events).to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_probs_at(self._checked(value).argmax(-1))

    def entropy(self) -> Tensor:
        return self._entropy_of_one()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._listed(eye(self._num_events, dtype=self._param.dtype, device=self._param.device), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """A `OneHotCategorical` whose `rsample` has the gradient of `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - detach(self.probs))


class Multinomial(Classes):
    """How often each class comes in `total_count` draws from a `Categorical`."""

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.total_count = integer("Multinomial", "total_count", total_count)
        super().__init__(probs, logits, validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        drawn = self._indices((self.total_count, *sample_shape)).movedim(0, -1)
        counts = drawn.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add_(-1, drawn, full_like(drawn, 1)).to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        logits = where((self._checked(value) == 0) & (self.logits == -math.inf), 0, self.logits)
        return (value.sum(-1) + 1).lgamma() + (value * logits - (value + 1).lgamma()).sum(-1)

    def entropy(self) -> Tensor:
        each = Binomial(self.total_count, self.probs, validate_args=False)
        counts = each.enumerate_support(expand=False)
        log_factorials = (each.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        return self.total_count * self._entropy_of_one() - math.lgamma(self.total_count + 1) + log_factorials

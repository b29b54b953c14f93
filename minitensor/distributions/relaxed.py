"""Smooth stand-ins for discrete draws, which have gradients. They near the discrete ones as `temperature` falls."""

from __future__ import annotations

import math

from minitensor.core.tensor import Tensor
from minitensor.distributions import constraints
from minitensor.distributions.continuous import uniform_noise
from minitensor.distributions.discrete import Bernoulli, Classes, Odds
from minitensor.distributions.distribution import Parameter, Shape
from minitensor.distributions.transforms import SigmoidTransform
from minitensor.nn.functional import logsigmoid

_SIGMOID = SigmoidTransform()


def _log(temperature: Parameter) -> Parameter:
    return temperature.log() if isinstance(temperature, Tensor) else math.log(temperature)


class RelaxedBernoulli(Odds):
    """A number between 0 and 1, which is above a half with probability `probs`."""

    arg_constraints = Bernoulli.arg_constraints
    support = constraints.unit_interval
    has_rsample = True

    def __init__(
        self,
        temperature: Parameter,
        probs: Parameter | None = None,
        logits: Parameter | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = temperature
        self._take(probs, logits)
        super().__init__(self.param_shape, validate_args=validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = _SIGMOID.inv(uniform_noise(self._extended_shape(sample_shape), self._param))
        return _SIGMOID((self.logits + noise) / self.temperature)

    def log_prob(self, value: Tensor) -> Tensor:
        x = _SIGMOID.inv(self._checked(value))
        noise = x * self.temperature - self.logits
        return _log(self.temperature) + logsigmoid(noise) + logsigmoid(-noise) - _SIGMOID.log_abs_det_jacobian(x, value)


class RelaxedOneHotCategorical(Classes):
    """A vector of probabilities, whose largest is at a class that is drawn by `probs`: the Gumbel-softmax."""

    support = constraints.simplex
    has_rsample = True

    def __init__(
        self,
        temperature: Parameter,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = -(-uniform_noise(self._extended_shape(sample_shape), self._param).log()).log()
        return ((self.logits + noise) / self.temperature).softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        logs, count = self._checked(value).log(), self._num_events
        scores = (self.logits - logs * self.temperature).log_softmax(-1)
        return math.lgamma(count) + (count - 1) * _log(self.temperature) + (scores - logs).sum(-1)

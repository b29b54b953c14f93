"""What all distributions share: shapes, checks of parameters and values, and `expand`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

from minitensor.base import mode
from minitensor.base.spec import Size
from minitensor.core.tensor import Tensor
from minitensor.distributions.constraints import Constraint
from minitensor.distributions.utils import lazy_property
from minitensor.ops.common.assertions import may_hold

Shape = Sequence[int]
Parameter = Tensor | float


class Distribution:
    """A batch of probability distributions. A draw has the shape `sample_shape + batch_shape + event_shape`.

    Parameters, and the values given to `log_prob`, are checked unless `validate_args` is False.
    """

    has_rsample = False
    has_enumerate_support = False
    arg_constraints: Mapping[str, Constraint] = {}
    support: Any = None
    _validate_args = True

    def __init__(self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        for name, value in self._parameters().items() if self._validate_args else ():
            self._require(f"parameter {name}", value, self.arg_constraints[name])

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """For every distribution that is not given `validate_args`."""
        if not isinstance(value, bool):
            raise ValueError(f"set_default_validate_args: expected a bool, not {value!r}")
        Distribution._validate_args = value

    def _parameters(self) -> dict[str, Any]:
        """Without those that would first have to be computed from the others."""
        lazy = {name for name in self.arg_constraints if isinstance(getattr(type(self), name, None), lazy_property)}
        return {name: getattr(self, name) for name in self.arg_constraints if name in vars(self) or name not in lazy}

    def _require(self, what: str, value: Any, constraint: Constraint) -> None:
        with mode.using(grad_enabled=False):
            holds = constraint.check(value)
        if not (may_hold(holds) if isinstance(holds, Tensor) else holds):
            raise ValueError(
                f"Expected {what} of distribution {type(self).__name__} to satisfy the constraint {constraint}, "
                f"but found invalid values:\n{value!r}"
            )

    def _validate_sample(self, value: Tensor) -> None:
        name, whole = type(self).__name__, self._batch_shape + self._event_shape
        if not isinstance(value, Tensor):
            raise ValueError(f"{name}: the value must be a tensor, not {type(value).__name__}")
        sizes = zip(reversed(value.shape), reversed(whole), strict=False)
        is_event = value.shape[max(value.ndim - len(self._event_shape), 0) :] == self._event_shape
        if not is_event or any(1 not in pair and pair[0] != pair[1] for pair in sizes):
            raise ValueError(
                f"{name}: a value of shape {list(value.shape)} does not fit batch_shape {list(self._batch_shape)} "
                f"and event_shape {list(self._event_shape)}"
            )
        if self.support is not None:
            self._require("value argument", value, self.support)

    def _checked(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return value

    def __repr__(self) -> str:
        shown = (f"{name}: {x if x.numel() == 1 else x.shape}" for name, x in self._parameters().items())
        return f"{type(self).__name__}({', '.join(shown)})"

    # Shapes

    @property
    def batch_shape(self) -> Size:
        """The shape of the parameters, each of whose places is a distribution of its own."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one draw from one distribution."""
        return self._event_shape

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def expand(self, batch_shape: Shape, _instance: Self | None = None) -> Self:
        """The same, with views of its parameters that are broadcast to a larger batch."""
        new, shape = self._get_checked_instance(type(self), _instance), Size(batch_shape)
        vars(new).update(vars(self) | self._expanded_members(shape) | vars(new) | {"_batch_shape": shape})
        return new

    def _expanded_members(self, shape: Size) -> dict[str, Any]:
        tensors = {name: x for name, x in vars(self).items() if name in self.arg_constraints}
        return {name: x.expand(shape + x.shape[len(self._batch_shape) :]) for name, x in tensors.items()}

    def _get_checked_instance(self, cls: type, _instance: Self | None = None) -> Self:
        """For the `expand` of subclasses that were written for PyTorch."""
        return object.__new__(type(self)) if _instance is None else _instance

    # What a family defines

    def _undefined(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {what}")

    @property
    def mean(self) -> Tensor:
        raise self._undefined("mean")

    @property
    def mode(self) -> Tensor:
        raise self._undefined("mode")

    @property
    def variance(self) -> Tensor:
        raise self._undefined("variance")

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws that have no history."""
        with mode.using(grad_enabled=False):
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws through which gradients reach the parameters."""
        raise self._undefined("rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density, or of the mass."""
        raise self._undefined("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw that is no greater."""
        raise self._undefined("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        raise self._undefined("icdf")

    def entropy(self) -> Tensor:
        """In nats."""
        raise self._undefined("entropy")

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every value, along a new first dimension. Without `expand`, the batch's dimensions are of size 1."""
        raise self._undefined("enumerate_support")

    def _listed(self, values: Tensor, expand: bool) -> Tensor:
        values = values.view(len(values), *[1] * len(self._batch_shape), *self._event_shape)
        return values.expand(self._extended_shape([len(values)])) if expand else values

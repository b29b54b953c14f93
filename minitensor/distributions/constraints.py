"""Sets of values: those that a parameter may take, and those that a distribution can give."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minitensor import linalg
from minitensor.core.tensor import Tensor

__all__ = [
    "Constraint",
    "boolean",
    "greater_than",
    "greater_than_eq",
    "half_open_interval",
    "independent",
    "integer_interval",
    "interval",
    "less_than",
    "lower_cholesky",
    "lower_triangular",
    "multinomial",
    "nonnegative",
    "nonnegative_integer",
    "one_hot",
    "positive",
    "positive_definite",
    "positive_integer",
    "positive_semidefinite",
    "real",
    "real_vector",
    "simplex",
    "symmetric",
    "unit_interval",
]

Bound = Tensor | float

_TOLERANCE = 1e-6


class Constraint:
    """A set of values. Each takes up the last `event_dim` dimensions of a tensor."""

    is_discrete = False
    event_dim = 0

    def check(self, value: Tensor) -> Tensor:
        """A bool for each value: whether it is in the set."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={x}' for name, x in vars(self).items())})"


class _Named(Constraint):
    def __init__(self, name: str, test: Callable[[Tensor], Tensor], event_dim: int = 0, is_discrete: bool = False):
        self._name, self._test, self.event_dim, self.is_discrete = name, test, event_dim, is_discrete

    def check(self, value: Tensor) -> Tensor:
        return self._test(value)

    def __repr__(self) -> str:
        return self._name

    def __reduce__(self) -> str:
        return self._name


class independent(Constraint):
    """Another constraint, for which so many more of the last dimensions count as one value."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint, self.reinterpreted_batch_ndims = base_constraint, reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        if value.ndim < self.event_dim:
            raise ValueError(f"{self}: expected at least {self.event_dim} dimensions, got shape {list(value.shape)}")
        holds = self.base_constraint.check(value)
        return holds.flatten(-self.reinterpreted_batch_ndims).all(-1) if self.reinterpreted_batch_ndims else holds

    def __repr__(self) -> str:
        return f"independent({self.base_constraint}, {self.reinterpreted_batch_ndims})"


class greater_than(Constraint):
    """The numbers above a bound."""

    def __init__(self, lower_bound: Bound) -> None:
        self.lower_bound = lower_bound

    def check(self, value: Tensor) -> Tensor:
        return value > self.lower_bound


class greater_than_eq(greater_than):
    """The numbers from a bound upwards."""

    def check(self, value: Tensor) -> Tensor:
        return value >= self.lower_bound


class less_than(Constraint):
    """The numbers below a bound."""

    def __init__(self, upper_bound: Bound) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return value < self.upper_bound


class interval(Constraint):
    """The numbers between two bounds, with both."""

    def __init__(self, lower_bound: Bound, upper_bound: Bound) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value <= self.upper_bound)


class half_open_interval(interval):
    """The numbers between two bounds, with only the lower."""

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value < self.upper_bound)


class integer_interval(interval):
    """The whole numbers between two bounds, with both."""

    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return super().check(value) & _is_whole(value)


class multinomial(Constraint):
    """The vectors of counts that add up to no more than a bound."""

    is_discrete, event_dim = True, 1

    def __init__(self, upper_bound: Bound) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)


def _is_whole(x: Tensor) -> Tensor:
    return x % 1 == 0


def _is_boolean(x: Tensor) -> Tensor:
    return (x == 0) | (x == 1)


def _is_triangular(x: Tensor) -> Tensor:
    return (x.tril() == x).flatten(-2).all(-1)


def _symmetric_and(test: Callable[[Tensor], Any]) -> Callable[[Tensor], Tensor]:
    def check(x: Tensor) -> Tensor:
        if x.shape[-2] != x.shape[-1]:
            return x.new_zeros(x.shape[:-2]).bool()
        return x.isclose(x.mT, atol=_TOLERANCE).flatten(-2).all(-1) & test(x)

    return check


real = _Named("real", lambda x: x == x)
real_vector = independent(real, 1)
positive, nonnegative, unit_interval = greater_than(0.0), greater_than_eq(0.0), interval(0.0, 1.0)
boolean = _Named("boolean", _is_boolean, is_discrete=True)
nonnegative_integer = _Named("nonnegative_integer", lambda x: _is_whole(x) & (x >= 0), is_discrete=True)
positive_integer = _Named("positive_integer", lambda x: _is_whole(x) & (x >= 1), is_discrete=True)
one_hot = _Named("one_hot", lambda x: _is_boolean(x).all(-1) & (x.sum(-1) == 1), 1, is_discrete=True)
simplex = _Named("simplex", lambda x: (x >= 0).all(-1) & ((x.sum(-1) - 1).abs() < _TOLERANCE), 1)
lower_triangular = _Named("lower_triangular", _is_triangular, 2)
lower_cholesky = _Named("lower_cholesky", lambda x: _is_triangular(x) & (x.diagonal(0, -2, -1) > 0).all(-1), 2)
symmetric = _Named("symmetric", _symmetric_and(lambda x: True), 2)
positive_definite = _Named("positive_definite", _symmetric_and(lambda x: linalg.cholesky_ex(x)[1] == 0), 2)
positive_semidefinite = _Named("positive_semidefinite", _symmetric_and(lambda x: (linalg.eigvalsh(x) >= 0).all(-1)), 2)

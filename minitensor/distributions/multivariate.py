"""Distributions of real vectors and matrices."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from minitensor import linalg, special
from minitensor.base.spec import Size
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.distributions import constraints
from minitensor.distributions.continuous import LOG_ROOT_TAU, Chi2, dirichlet_draws, dirichlet_mode, normal_noise
from minitensor.distributions.distribution import Distribution, Parameter, Shape
from minitensor.distributions.utils import broadcast_all, lazy_property
from minitensor.ops.tensor.creation import arange, eye
from minitensor.ops.tensor.shaping import broadcast_shapes


def log_multivariate_beta(concentration: Tensor) -> Tensor:
    return concentration.lgamma().sum(-1) - concentration.sum(-1).lgamma()


class Dirichlet(Distribution):
    """A vector of probabilities, after each class has been seen `concentration` times."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if not require_tensor("Dirichlet", concentration, "concentration").ndim:
            raise ValueError("Dirichlet: concentration must have a dimension for the classes")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    @property
    def mode(self) -> Tensor:
        return dirichlet_mode(self.concentration)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self.concentration.sum(-1, keepdim=True) + 1)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return dirichlet_draws(self.concentration.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        powers = special.xlogy(self.concentration - 1, self._checked(value))
        return powers.sum(-1) - log_multivariate_beta(self.concentration)

    def _mean_logs(self) -> Tensor:
        return self.concentration.digamma() - self.concentration.sum(-1, keepdim=True).digamma()

    def entropy(self) -> Tensor:
        return log_multivariate_beta(self.concentration) - ((self.concentration - 1) * self._mean_logs()).sum(-1)


def half_log_det(factor: Tensor) -> Tensor:
    return factor.diagonal(0, -2, -1).log().sum(-1)


def _identity_like(matrix: Tensor) -> Tensor:
    return eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


class _Covariant(Distribution):
    """A family that is given a covariance matrix, its inverse, or its Cholesky factor."""

    arg_constraints: Mapping[str, constraints.Constraint] = {
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    has_rsample = True

    def _one_of(self, *matrices: Tensor | None) -> tuple[str, Tensor]:
        given = [(name, x) for name, x in zip(_Covariant.arg_constraints, matrices, strict=True) if x is not None]
        if len(given) != 1 or require_tensor(type(self).__name__, given[0][1], given[0][0]).ndim < 2:
            raise ValueError(f"{type(self).__name__}: give a matrix as just one of {list(_Covariant.arg_constraints)}")
        return given[0]

    def _start(self, name: str, matrix: Tensor, batch_shape: Shape, event_shape: Shape, validate_args: Any) -> None:
        vars(self)[name] = matrix.expand(*batch_shape, -1, -1)
        super().__init__(batch_shape, event_shape, validate_args)
        # The factor is not broadcast, so that a batch which shares it also shares the work.
        factorize = linalg.cholesky if name == "covariance_matrix" else _factor_of_inverse
        self._factor = matrix if name == "scale_tril" else factorize(matrix)

    def _over_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self._batch_shape, -1, -1)

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._over_batch(self._factor)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._over_batch(self._factor @ self._factor.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        inverse = self._whitened(_identity_like(self._factor))
        return self._over_batch(inverse.mT @ inverse)

    def _whitened(self, matrix: Tensor) -> Tensor:
        return linalg.solve_triangular(self._factor, matrix, upper=False)


def _factor_of_inverse(precision: Tensor) -> Tensor:
    """Factoring the reversed matrix gives the inverse of the factor, so only a triangle has to be inverted."""
    inverse = linalg.cholesky(precision.flip(-2, -1)).flip(-2, -1).mT
    return linalg.solve_triangular(inverse, _identity_like(precision), upper=False)


class MultivariateNormal(_Covariant):
    """The Gaussian over vectors, with mean `loc`. Give one of the three matrices."""

    arg_constraints = {"loc": constraints.real_vector, **_Covariant.arg_constraints}
    support = constraints.real_vector

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, matrix = self._one_of(covariance_matrix, precision_matrix, scale_tril)
        if require_tensor("MultivariateNormal", loc, "loc").shape[-1:] != matrix.shape[-1:]:
            raise ValueError(f"MultivariateNormal: a {loc._spec} loc does not fit a {matrix._spec} {name}")
        batch_shape = broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        self.loc = loc.expand(*batch_shape, -1)
        self._start(name, matrix, batch_shape, loc.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return (self._factor**2).sum(-1).expand(self._extended_shape())

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = normal_noise(self._extended_shape(sample_shape), self.loc)
        return self.loc + self._on_vectors(self._factor.matmul, noise)

    def _on_vectors(self, function: Any, vectors: Tensor) -> Tensor:
        """`function` takes matrices. Vectors that share a factor become the columns of one, so it is not copied."""
        vectors = vectors.expand(*broadcast_shapes(vectors.shape[:-1], self._factor.shape[:-2]), -1)
        shared = vectors.ndim + 1 - self._factor.ndim
        columns = vectors.reshape(math.prod(vectors.shape[:shared]), *vectors.shape[shared:]).movedim(0, -1)
        return function(columns).movedim(-1, 0).reshape(vectors.shape)

    def _squared_distance(self, value: Tensor) -> Tensor:
        return (self._on_vectors(self._whitened, value - self.loc) ** 2).sum(-1)

    def _log_normalizer(self) -> Tensor:
        return half_log_det(self._factor) + self._event_shape[0] * LOG_ROOT_TAU

    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._squared_distance(self._checked(value)) - self._log_normalizer()

    def entropy(self) -> Tensor:
        return (self._event_shape[0] / 2 + self._log_normalizer()).expand(self._batch_shape)


class Wishart(_Covariant):
    """The sum of the outer products of `df` normal vectors with mean zero. Give one of the three matrices."""

    support = constraints.positive_definite

    def __init__(
        self,
        df: Parameter,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, matrix = self._one_of(covariance_matrix, precision_matrix, scale_tril)
        self.df = broadcast_all(matrix[..., 0, 0], df)[1]
        self.arg_constraints = {"df": constraints.greater_than(matrix.shape[-1] - 1), **_Covariant.arg_constraints}
        self._start(name, matrix, self.df.shape, Size(matrix.shape[-2:]), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.df[..., None, None] * self.covariance_matrix

    @property
    def mode(self) -> Tensor:
        excess = self.df - self._event_shape[0] - 1
        return excess.masked_fill(excess <= 0, math.nan)[..., None, None] * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        diagonal = self.covariance_matrix.diagonal(0, -2, -1)
        return self.df[..., None, None] * (self.covariance_matrix**2 + diagonal[..., None] * diagonal[..., None, :])

    def _degrees(self) -> Tensor:
        return self.df[..., None] - arange(self._event_shape[0], dtype=self.df.dtype, device=self.df.device)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """By Bartlett's decomposition."""
        diagonal = Chi2(self._degrees(), False).rsample(sample_shape).sqrt().diag_embed()
        root = self._factor @ (normal_noise(diagonal.shape, diagonal).tril(-1) + diagonal)
        return root @ root.mT

    def _log_normalizer(self) -> Tensor:
        size = self._event_shape[0]
        return self.df * (half_log_det(self._factor) + size * math.log(2) / 2) + special.multigammaln(self.df / 2, size)

    def log_prob(self, value: Tensor) -> Tensor:
        trace = (self.precision_matrix * self._checked(value)).sum((-2, -1))
        return ((self.df - self._event_shape[0] - 1) * linalg.slogdet(value)[1] - trace) / 2 - self._log_normalizer()

    def _mean_log_det(self) -> Tensor:
        return ((self._degrees() / 2).digamma() + math.log(2)).sum(-1) + 2 * half_log_det(self._factor)

    def entropy(self) -> Tensor:
        size = self._event_shape[0]
        return self._log_normalizer() - (self.df - size - 1) / 2 * self._mean_log_det() + self.df * size / 2

"""Functions that know their inverses and their Jacobians, for `TransformedDistribution`."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

from minitensor.base import dtypes
from minitensor.base.spec import Size
from minitensor.core.tensor import Tensor
from minitensor.distributions import constraints
from minitensor.distributions.distribution import Parameter, Shape
from minitensor.distributions.utils import broadcast_all, sum_last
from minitensor.nn.functional import logsigmoid, pad, softplus
from minitensor.ops.tensor.creation import arange, full_like
from minitensor.ops.tensor.shaping import broadcast_shapes

__all__ = [
    "AbsTransform",
    "AffineTransform",
    "ComposeTransform",
    "ExpTransform",
    "IndependentTransform",
    "PowerTransform",
    "SigmoidTransform",
    "SoftmaxTransform",
    "SoftplusTransform",
    "StickBreakingTransform",
    "TanhTransform",
    "Transform",
    "identity_transform",
]


class Transform:
    """A function from `domain` to `codomain`. A subclass defines `_call`, `_inverse` and `log_abs_det_jacobian`.

    With a `cache_size` of 1 it remembers its latest pair, so the inverse of what it has just given is exact.
    """

    bijective = False
    domain: Any
    codomain: Any

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"{type(self).__name__}: cache_size must be 0 or 1, not {cache_size}")
        self._cache_size = cache_size
        self._latest: tuple[Any, Any] = None, None

    @property
    def event_dim(self) -> int:
        """How many of the last dimensions it takes together."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError(f"{self}: the domain and the codomain each have an event_dim of their own")
        return self.domain.event_dim

    @property
    def inv(self) -> Transform:
        """The inverse."""
        return _Inverse(self)

    @property
    def sign(self) -> Any:
        """1 where it rises, and -1 where it falls."""
        raise NotImplementedError(f"{type(self).__name__} is not monotonic")

    def with_cache(self, cache_size: int = 1) -> Self:
        """A copy with this `cache_size`."""
        other = copy.copy(self)
        Transform.__init__(other, cache_size)
        return other

    def __call__(self, x: Tensor) -> Tensor:
        if not self._cache_size:
            return self._call(x)
        if x is not self._latest[0]:
            self._latest = x, self._call(x)
        return self._latest[1]

    def _inv_call(self, y: Tensor) -> Tensor:
        if not self._cache_size:
            return self._inverse(y)
        if y is not self._latest[1]:
            self._latest = self._inverse(y), y
        return self._latest[0]

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define _call")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no inverse")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """`log |det dy/dx|`, where `y` is what it gives for `x`."""
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian")

    def forward_shape(self, shape: Shape) -> Shape:
        """Of the result, from that of the argument."""
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        """Of the argument, from that of the result."""
        return shape

    def __eq__(self, other: object) -> bool:
        """Whether they are of one class, with equal parameters."""
        if self is other or type(self) is not type(other):
            return self is other
        names = (vars(self).keys() | vars(other).keys()) - {"_cache_size", "_latest"}
        pairs = ((vars(self).get(name), vars(other).get(name)) for name in names)
        return all(a is b or bool(same.all() if isinstance(same := a == b, Tensor) else same) for a, b in pairs)

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _Inverse(Transform):
    def __init__(self, forward: Transform) -> None:
        super().__init__()
        self._forward, self.bijective = forward, forward.bijective
        self.domain, self.codomain = forward.codomain, forward.domain

    @property
    def inv(self) -> Transform:
        return self._forward

    @property
    def sign(self) -> Any:
        return self._forward.sign

    def _call(self, x: Tensor) -> Tensor:
        return self._forward._inv_call(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._forward(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._forward.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Shape) -> Shape:
        return self._forward.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._forward.forward_shape(shape)


def widened(constraint: constraints.Constraint, event_dim: int) -> constraints.Constraint:
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra else constraint


class ComposeTransform(Transform):
    """Several transforms, one after another."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = [part.with_cache() if cache_size else part for part in parts]
        self.bijective = all(part.bijective for part in parts)

    def _event_dims(self) -> tuple[int, int]:
        """The fewest before the first part that leave enough for every part, and what that leaves after the last."""
        needed = change = 0
        for part in self.parts:
            needed = max(needed, part.domain.event_dim - change)
            change += part.codomain.event_dim - part.domain.event_dim
        return needed, needed + change

    @property
    def domain(self) -> constraints.Constraint:
        return widened(self.parts[0].domain, self._event_dims()[0]) if self.parts else constraints.real

    @property
    def codomain(self) -> constraints.Constraint:
        return widened(self.parts[-1].codomain, self._event_dims()[1]) if self.parts else constraints.real

    @property
    def sign(self) -> Any:
        return math.prod(part.sign for part in self.parts)

    def _call(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def _inverse(self, y: Tensor) -> Tensor:
        for part in reversed(self.parts):
            y = part.inv(y)
        return y

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        event_dim, total = self._event_dims()[0], full_like(x, 0) if not self.parts else 0
        for place, part in enumerate(self.parts, 1):
            after = y if place == len(self.parts) else part(x)
            total = total + sum_last(part.log_abs_det_jacobian(x, after), event_dim - part.domain.event_dim)
            x, event_dim = after, event_dim + part.codomain.event_dim - part.domain.event_dim
        return total  # type: ignore[return-value]

    def forward_shape(self, shape: Shape) -> Shape:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        for part in reversed(self.parts):
            shape = part.inverse_shape(shape)
        return shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts})"


identity_transform = ComposeTransform([])


class IndependentTransform(ComposeTransform):
    """A transform whose Jacobian is summed over so many more of the last dimensions."""

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__([base_transform], cache_size)
        self.base_transform, self.reinterpreted_batch_ndims = self.parts[0], reinterpreted_batch_ndims

    def _event_dims(self) -> tuple[int, int]:
        before, after = super()._event_dims()
        return before + self.reinterpreted_batch_ndims, after + self.reinterpreted_batch_ndims


class _Rising(Transform):
    domain: Any = constraints.real
    bijective, sign = True, 1


class ExpTransform(_Rising):
    """`exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


def _short_of_the_ends(p: Tensor) -> Tensor:
    limits = dtypes.finfo(p.dtype)
    return p.clamp(limits.tiny, 1 - limits.eps)


class SigmoidTransform(_Rising):
    """`sigmoid(x)`, kept from reaching 0 or 1."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return _short_of_the_ends(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        y = _short_of_the_ends(y)
        return y.log() - (-y).log1p()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x)


class SoftplusTransform(_Rising):
    """`log(1 + exp(x))`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x)


class TanhTransform(_Rising):
    """`tanh(x)`. That rounds to 1 for a large `x`, so give it a `cache_size` of 1."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return math.log(4) + logsigmoid(2 * x) + logsigmoid(-2 * x)


class AbsTransform(Transform):
    """`abs(x)`. Its inverse takes the positive branch."""

    domain, codomain = constraints.real, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class PowerTransform(Transform):
    """`x ** exponent`, for a positive `x`."""

    domain = codomain = constraints.positive
    bijective = True

    def __init__(self, exponent: Parameter, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.exponent,) = broadcast_all(exponent)

    @property
    def sign(self) -> Tensor:
        return self.exponent.sign()

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.exponent * y / x).abs().log()

    def forward_shape(self, shape: Shape) -> Shape:
        return broadcast_shapes(shape, self.exponent.shape)

    inverse_shape = forward_shape


class AffineTransform(Transform):
    """`loc + scale * x`. Its Jacobian is summed over the last `event_dim` dimensions."""

    bijective = True

    def __init__(self, loc: Parameter, scale: Parameter, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale, self._event_dim = loc, scale, event_dim

    @property
    def domain(self) -> constraints.Constraint:
        return widened(constraints.real, self._event_dim)

    codomain = domain

    @property
    def sign(self) -> Any:
        return self.scale.sign() if isinstance(self.scale, Tensor) else (self.scale > 0) - (self.scale < 0)

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return sum_last(broadcast_all(x, self.scale)[1].abs().log(), self._event_dim)

    def forward_shape(self, shape: Shape) -> Shape:
        return broadcast_shapes(shape, *(x.shape for x in (self.loc, self.scale) if isinstance(x, Tensor)))

    inverse_shape = forward_shape


class SoftmaxTransform(Transform):
    """`softmax(x, -1)`, which forgets a constant, and so has no Jacobian's determinant."""

    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class StickBreakingTransform(Transform):
    """From real vectors to probabilities with one more element: each takes a share of what the earlier ones left."""

    domain, codomain = constraints.real_vector, constraints.simplex
    bijective = True

    @staticmethod
    def _offsets(x: Tensor) -> Tensor:
        """They make zeros give even shares."""
        return arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def _call(self, x: Tensor) -> Tensor:
        shares = _short_of_the_ends((x - self._offsets(x)).sigmoid())
        return pad(shares, (0, 1), value=1) * pad((1 - shares).cumprod(-1), (1, 0), value=1)

    def _inverse(self, y: Tensor) -> Tensor:
        taken = y[..., :-1]
        left = (1 - taken.cumsum(-1)).clamp(min=dtypes.finfo(y.dtype).tiny)
        return taken.log() - left.log() + self._offsets(taken)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (logsigmoid(self._offsets(x) - x) + y[..., :-1].log()).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        return Size((*shape[:-1], shape[-1] + 1))

    def inverse_shape(self, shape: Shape) -> Shape:
        return Size((*shape[:-1], shape[-1] - 1))

"""Draws from further distributions, built on the uniform and normal ones."""

import math
from collections.abc import Sequence
from typing import Unpack

from minitensor.base import dtypes
from minitensor.base.spec import broadcast, integer, result_dtype
from minitensor.core.apply import apply
from minitensor.core.generator import Generator
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.comparison import where
from minitensor.ops.counting import searchsorted
from minitensor.ops.creation import Options, empty, finished, spec_like
from minitensor.ops.guards import guard
from minitensor.ops.random import rand, randint, randn, whole_numbers
from minitensor.ops.scans import cummax, cumsum

CHECK_WEIGHTS = guard(
    "check_weights", lambda x: (x >= 0) & (x < math.inf), RuntimeError, "a weight must be finite and not negative"
)
CHECK_TOTALS = guard("check_totals", lambda x: x > 0, RuntimeError, "the weights of a row must add up to more than 0")
CHECK_DRAWN = guard(
    "check_drawn", lambda x: x > 0, RuntimeError, "without replacement, each sample needs a weight of its own above 0"
)
CHECK_SPREADS = guard("check_spreads", lambda x: x >= 0, RuntimeError, "std must not be negative")


def _floats_only(op: str, x: Tensor) -> None:
    if not require_tensor(op, x).dtype.is_floating_point:
        raise RuntimeError(f"{op}: needs a floating-point tensor, not {x.dtype.name}")


def _waits(like: Tensor, generator: Generator | None) -> Tensor:
    """Exponential numbers of mean 1, in float64. None is zero."""
    fractions = rand(like.shape, dtype=dtypes.float64, device=like.device, generator=generator)
    return -(-fractions.clamp(min=2.0**-54)).log1p()


def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponential numbers of mean `1 / lambd`."""
    _floats_only("exponential_", self)
    if not lambd > 0:
        raise RuntimeError(f"exponential_: lambd must be positive, got {lambd}")
    return self.copy_(_waits(self, generator) / lambd)


def geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with the number of trials up to the first success, each of which succeeds with probability `p`."""
    if not 0 < p < 1:
        raise RuntimeError(f"geometric_: p must lie between 0 and 1, got {p}")
    return self.copy_((_waits(self, generator) / -math.log1p(-p)).ceil())


def log_normal_(self: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers whose logarithms are normal, with this mean and standard deviation."""
    _floats_only("log_normal_", self)
    if not std > 0:
        raise RuntimeError(f"log_normal_: std must be positive, got {std}")
    logarithms = self.new_empty(self.shape, dtype=dtypes.widened(self.dtype)).normal_(mean, std, generator=generator)
    return self.copy_(logarithms.exp())


def random_(
    self: Tensor, from_: int | None = None, to: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Fill with integers in [from_, to). One bound alone is `to`, and with none they reach as far as the dtype does."""
    low, high = (0, from_) if to is None else (from_ or 0, to)
    high = int(whole_numbers(self.dtype)[1]) + 1 if high is None else high
    return self.copy_(randint(low, high, self.shape, dtype=self.dtype, device=self.device, generator=generator))


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform integers in [low, high). As in `randint_like(x, 10)`, `low` may be left out."""
    spec = spec_like("randint_like", input, options)
    drawn = randint(low, high, spec.shape, dtype=spec.dtype, device=spec.device, generator=generator)
    return finished("randint_like", drawn, options)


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
        _floats_only("normal", x)
    specs = [x._spec for x in tensors]
    kind, place = result_dtype(*specs), max(specs, key=lambda spec: spec.ndim).device
    noise = randn(broadcast(*specs), dtype=dtypes.widened(kind), device=place, generator=generator)
    spread = apply(CHECK_SPREADS, (std,), ("normal",)).to(noise.dtype) if isinstance(std, Tensor) else std
    return (noise * spread + (mean.detach() if isinstance(mean, Tensor) else mean)).to(kind)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn in proportion to the weights in a vector, or in each row of a matrix."""
    _floats_only("multinomial", input)
    if input.ndim not in (1, 2) or not input.shape[-1]:
        raise RuntimeError(f"multinomial: expected a vector or a matrix of weights, got shape {list(input.shape)}")
    if not 0 < integer("multinomial", "num_samples", num_samples) <= (math.inf if replacement else input.shape[-1]):
        raise RuntimeError(f"multinomial: cannot draw {num_samples} samples from shape {list(input.shape)}")
    weights = apply(CHECK_WEIGHTS, (input,), ("multinomial",))
    weights = weights / apply(CHECK_TOTALS, (weights.amax(-1, keepdim=True),), ("multinomial",))
    if not replacement or num_samples == 1:  # a race, in which each index waits for a time of mean 1 / weight
        speeds = weights / _waits(weights, generator)
        if num_samples == 1:
            return speeds.argmax(-1, keepdim=True)
        winners = speeds.topk(num_samples).indices
        drawn = apply(CHECK_DRAWN, (weights.gather(-1, winners),), ("multinomial",))
        return where(drawn > 0, winners, 0)  # a Graph would drop a check that nothing depends on
    # Rounding must not open a gap for a weight of zero.
    edges = cummax(where(weights > 0, cumsum(weights, -1), 0), -1).values
    fractions = rand((*input.shape[:-1], num_samples), dtype=dtypes.float64, device=input.device, generator=generator)
    return searchsorted(edges, fractions * edges[..., -1:], right=True).clamp(max=input.shape[-1] - 1)

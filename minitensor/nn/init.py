"""Ways to fill a parameter. Each writes in place, unseen by autograd, and returns the tensor."""

import math

from minitensor.base import dtypes
from minitensor.core.generator import Generator
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.random import rand_like, randn_like
from minitensor.ops.tensor.creation import eye

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = "linear", *(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3))
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for what a nonlinearity does to the deviation. `param` is leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain: {nonlinearity!r} is not one of {', '.join(_GAINS)} or leaky_relu")
    return _GAINS[nonlinearity]


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Set every element to `val`, unseen by autograd."""
    return tensor.fill_(val)


def ones_(tensor: Tensor) -> Tensor:
    """Set every element to 1, unseen by autograd."""
    return constant_(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    """Set every element to 0, unseen by autograd."""
    return constant_(tensor, 0)


@no_grad()
def eye_(tensor: Tensor) -> Tensor:
    """Give a matrix ones on its diagonal and zeros elsewhere. It need not be square."""
    if require_tensor("eye_", tensor).ndim != 2:
        raise ValueError(f"eye_: expected a matrix, got shape {list(tensor.shape)}")
    return tensor.copy_(eye(*tensor.shape, dtype=tensor.dtype, device=tensor.device))


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw every element evenly from between `a` and `b`, unseen by autograd."""
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw every element from a normal distribution, unseen by autograd."""
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal numbers that lie in [a, b]. The bounds are values, not multiples of `std`."""
    if not require_tensor("trunc_normal_", tensor).dtype.is_floating_point:
        raise RuntimeError(f"trunc_normal_: needs a floating-point dtype, not {tensor.dtype.name}")
    low, high = ((a - mean) / std, (b - mean) / std) if std > 0 else (0.0, 0.0)
    if not low < high:
        raise ValueError(f"trunc_normal_: needs a finite mean, std > 0 and a < b, got {mean=}, {std=}, {a=}, {b=}")
    if tensor.is_meta:  # where there is no telling which draws to keep
        return tensor
    if high < 0:
        low, high, std = -high, -low, -std
    values = tensor.new_zeros(tensor.shape, dtype=dtypes.float64)
    done = tensor.new_zeros(tensor.shape, dtype=dtypes.bool_)
    missing = tensor.numel()
    while missing:
        draws, kept = _propose(values, low, high, generator)
        values += draws.masked_fill_(done | ~kept, 0)  # in place, so that it needs no larger a budget than Adam does
        done |= kept
        missing = int((~done).sum())
    return tensor.copy_((values * std + mean).clamp(a, b))


def _propose(like: Tensor, low: float, high: float, generator: Generator | None) -> tuple[Tensor, Tensor]:
    """A round of rejection sampling for a standard normal in [low, high], with high >= 0: draws, and which to keep.

    The proposal suits the interval, so that over a third are kept however narrow or remote it is.
    """
    peak = max(low, 0.0)
    if high - low < 2 / (1 + peak):
        draws = rand_like(like, generator=generator) * (high - low) + low
        log_ratio = (peak - draws) * (peak + draws) / 2
    elif low <= 0:
        draws = randn_like(like, generator=generator)
        return draws, (draws >= low) & (draws <= high)
    else:
        rate = low / 2 + math.hypot(low / 2, 1)
        draws = low - (-rand_like(like, generator=generator)).log1p() / rate
        log_ratio = -(draws - rate).square() / 2
    return draws, (draws <= high) & (rand_like(like, generator=generator) < log_ratio.exp())


def _fans(op: str, tensor: Tensor) -> dict[str, int]:
    """How many inputs feed an output, and the reverse. An empty tensor has nothing to scale, so 1 will do for 0."""
    shape = require_tensor(op, tensor).shape
    if len(shape) < 2:
        raise ValueError(f"{op}: fan in and fan out need at least 2 dimensions, got shape {list(shape)}")
    window = math.prod(shape[2:])
    return {"fan_in": max(shape[1] * window, 1), "fan_out": max(shape[0] * window, 1)}


def _xavier_std(op: str, tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(op, tensor).values()))


def _kaiming_std(op: str, tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(op, tensor)
    if mode.lower() not in fans:
        raise ValueError(f"{op}: mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, slope) / math.sqrt(fans[mode.lower()])


def _uniform_with_std(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform numbers with a deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _uniform_with_std(tensor, _xavier_std("xavier_uniform_", tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal numbers with a deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(tensor, 0.0, _xavier_std("xavier_normal_", tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform numbers with a deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return _uniform_with_std(tensor, _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal numbers with a deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    return normal_(tensor, 0.0, _kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity), generator)

"""Ways to fill a parameter. Each writes in place, unseen by autograd, and returns the tensor."""

import math

from minitensor.base import dtypes
from minitensor.core.generator import Generator
from minitensor.core.grad_mode import no_grad
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.draws import rand_like, randn_like
from minitensor.ops.linalg.qr import qr
from minitensor.ops.tensor.creation import eye

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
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
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Make a convolution's weight pass each channel through unchanged, as far as each group has filters."""
    shape = list(require_tensor("dirac_", tensor).shape)
    if len(shape) not in (3, 4, 5):
        raise ValueError(f"dirac_: expected 3, 4 or 5 dimensions, got shape {shape}")
    if groups < 1 or shape[0] % groups:
        raise ValueError(f"dirac_: groups={groups} must divide the {shape[0]} filters")
    centres = tensor.zero_()[..., *(size // 2 for size in shape[2:])]
    centres.unflatten(0, (groups, shape[0] // groups)).diagonal(0, 1, 2).fill_(1)
    return tensor


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Draw a matrix whose rows or columns are orthonormal, times `gain`. All dimensions but the first count as one."""
    if require_tensor("orthogonal_", tensor).ndim < 2:
        raise ValueError(f"orthogonal_: needs at least 2 dimensions, got shape {list(tensor.shape)}")
    if tensor.is_meta or not tensor.numel():
        return tensor
    draws = randn_like(tensor, dtype=dtypes.widened(tensor.dtype), generator=generator).flatten(1)
    is_wide = len(draws) < draws.shape[1]
    q, r = qr(draws.T if is_wide else draws)
    q *= r.diagonal().sign() * gain  # without these signs, not every orthogonal matrix would be as likely
    return tensor.copy_((q.T if is_wide else q).reshape(tensor.shape))


@no_grad()
def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Draw a matrix of normal numbers, in which a share `sparsity` of each column is zero."""
    if require_tensor("sparse_", tensor).ndim != 2:
        raise ValueError(f"sparse_: expected a matrix, got shape {list(tensor.shape)}")
    places = rand_like(tensor, dtype=dtypes.float32, generator=generator).argsort(0)
    return tensor.normal_(0, std, generator=generator).masked_fill_(places < math.ceil(sparsity * len(tensor)), 0)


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


def _calculate_fan_in_and_fan_out(tensor: Tensor, op: str = "init") -> tuple[int, int]:
    """How many inputs feed an output, and the reverse. Libraries call this and the next by PyTorch's private names."""
    shape = require_tensor(op, tensor).shape
    if len(shape) < 2:
        raise ValueError(f"{op}: fan in and fan out need at least 2 dimensions, got shape {list(shape)}")
    window = math.prod(shape[2:])
    return shape[1] * window, shape[0] * window


def _calculate_correct_fan(tensor: Tensor, mode: str, op: str = "init") -> int:
    fan_in, fan_out = _calculate_fan_in_and_fan_out(tensor, op)
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"{op}: mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return fan_in if mode.lower() == "fan_in" else fan_out


# An empty tensor has nothing to scale, so in these two a fan of 1 will do for 0.
def _xavier_std(op: str, tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor, op)), 1))


def _kaiming_std(op: str, tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, slope) / math.sqrt(max(_calculate_correct_fan(tensor, mode, op), 1))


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

"""Activations with a curve."""

import math
from collections.abc import Callable

from minitensor.base.spec import dimension
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.activation_ops import activation
from minitensor.ops.comparison import where as select
from minitensor.ops.pointwise import floating, floating_input, widen
from minitensor_kernels.expression import Expr, call, where
from minitensor_kernels.scalar import PEAK_DENSITY, SHARE_CUBIC, SHARE_LINEAR

GELU = activation(
    "gelu",
    lambda x: x * call("normal_share", x),
    lambda dy, x: dy * call("multiply_add", x * PEAK_DENSITY, call("bell", x), call("normal_share", x)),
    lambda x: PEAK_DENSITY * (-0.5 * x * x).exp() * (2 - x * x),
)


def _tanh_gelu_grad(dy: Expr, x: Expr) -> Expr:
    share = call("normal_share_by_tanh", x)
    rise = share * (1 - share) * x  # first, since it is 0 wherever a power of x would overflow
    return dy * call("multiply_add", rise * x * x, 3 * SHARE_CUBIC, call("multiply_add", rise, SHARE_LINEAR, share))


def _tanh_gelu_bend(x: Tensor) -> Tensor:
    share, rate = (x * (SHARE_LINEAR + SHARE_CUBIC * x * x)).sigmoid(), SHARE_LINEAR + 3 * SHARE_CUBIC * x * x
    return share * (1 - share) * (2 * rate + x * ((1 - 2 * share) * rate * rate + 6 * SHARE_CUBIC * x))


GELU_TANH = activation("gelu_tanh", lambda x: x * call("normal_share_by_tanh", x), _tanh_gelu_grad, _tanh_gelu_bend)


def _softplus(x: Expr) -> Expr:
    return where(x < 0, 0, x) + call("log1p", call("exp", -call("abs", x)))


def _sigmoid_slope(x: Tensor) -> Tensor:
    return x.sigmoid() * (-x).sigmoid()


def _silu_grad(dy: Expr, x: Expr) -> Expr:
    share = call("sigmoid", x)
    return dy * share * (1 + x * (1 - share))


def _mish_grad(dy: Expr, x: Expr) -> Expr:
    share = call("tanh", _softplus(x))
    return dy * (share + x * call("sigmoid", x) * (1 - share * share))


def _mish_bend(x: Tensor) -> Tensor:
    share, rate = softplus(x, threshold=math.inf).tanh(), x.sigmoid()
    return rate * (1 - share * share) * (2 + x * (1 - rate - 2 * share * rate))


SILU = activation(
    "silu",
    lambda x: x * call("sigmoid", x),
    _silu_grad,
    lambda x: _sigmoid_slope(x) * (2 + x * (1 - 2 * x.sigmoid())),
    in_place=True,
)
MISH = activation("mish", lambda x: x * call("tanh", _softplus(x)), _mish_grad, _mish_bend, in_place=True)
LOGSIGMOID = activation(
    "logsigmoid", lambda x: -_softplus(-x), lambda dy, x: dy * call("sigmoid", -x), lambda x: -_sigmoid_slope(x)
)
SOFTPLUS = activation(
    "softplus",
    lambda x, beta, threshold: where(x * beta > threshold, x, _softplus(x * beta) / beta),
    lambda dy, x, beta, threshold: where(x * beta > threshold, dy, dy * call("sigmoid", x * beta)),
    lambda x, beta, threshold: select(x * beta > threshold, 0, beta * _sigmoid_slope(x * beta)),
    amp="float32_on_cuda",
)
ELU = activation(
    "elu",
    lambda x, scale, depth, rate: where(x > 0, x * scale, depth * call("expm1", x * rate)),
    lambda dy, x, scale, depth, rate: dy * where(x > 0, scale, depth * rate * call("exp", x * rate)),
    lambda x, scale, depth, rate: select(x > 0, 0, (x.clamp(max=0) * rate).exp() * depth * rate * rate),
    in_place=True,
)

# With these, SELU maps a mean of 0 and a variance of 1 to themselves.
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    return SILU(input, inplace=inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`."""
    return MISH(input, inplace=inplace)


def logsigmoid(input: Tensor) -> Tensor:
    """The logarithm of `sigmoid`, without its underflow."""
    return LOGSIGMOID(input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`, or the input itself where `beta * input` is above `threshold`."""
    return SOFTPLUS(input, beta, threshold)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """The input where it is positive, and elsewhere `alpha * (exp(input) - 1)`."""
    return ELU(input, 1.0, alpha, 1.0, inplace=inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """The multiple of `elu` that keeps activations at a mean of 0 and a variance of 1."""
    floating_input("selu", input)
    return ELU(input, _SELU_SCALE, _SELU_SCALE * _SELU_ALPHA, 1.0, inplace=inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """The input where it is positive, and elsewhere `alpha * (exp(input / alpha) - 1)`."""
    floating_input("celu", input)
    if alpha == 0:
        raise RuntimeError("celu: alpha must not be 0")
    return ELU(input, 1.0, alpha, 1 / alpha, inplace=inplace)


def softsign(input: Tensor) -> Tensor:
    """`input / (1 + abs(input))`."""
    require_tensor("softsign", input)
    return _in_float32(lambda x: x / (1 + x.abs()), input)


def tanhshrink(input: Tensor) -> Tensor:
    """`input - tanh(input)`."""
    require_tensor("tanhshrink", input)
    return _in_float32(lambda x: x - x.tanh(), input)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of a dimension, times the sigmoid of its second half."""
    shape = floating_input("glu", input).shape
    dim = dimension("glu", dim, len(shape))
    if not shape or shape[dim] % 2:
        raise RuntimeError(f"glu: dimension {dim} of shape {list(shape)} cannot be halved")
    half = shape[dim] // 2
    return _in_float32(lambda x: x.narrow(dim, 0, half) * x.narrow(dim, half, half).sigmoid(), input)


def _in_float32(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Half precision is rounded only at the end."""
    return function(widen(x)).to(floating(x._spec))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """The input times the standard normal distribution function of it, or with "tanh" an estimate of that."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return (GELU if approximate == "none" else GELU_TANH)(input)

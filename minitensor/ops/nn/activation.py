"""Activations. Each is one pass forward and one backward, and saves only its input."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from minitensor.base import dtypes, mode
from minitensor.base.dtypes import dtype
from minitensor.base.op import Amp, Op, Order
from minitensor.base.spec import Spec, dimension
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.forms import unary_forms
from minitensor.ops.common.pointwise import (
    as_number,
    floating_input,
    floats_only,
    numeric,
    pointwise,
    same_dtype,
    widen,
)
from minitensor.ops.math.arithmetic import flat
from minitensor.ops.math.formulas import asking_for, fusing
from minitensor.ops.math.formulas import where as choose
from minitensor.ops.math.trigonometry import smooth
from minitensor.ops.math.unary import neg
from minitensor.ops.tensor.joining import cat
from minitensor_kernels.dtypes import limits
from minitensor_kernels.expression import Buffer, Expr, call, where
from minitensor_kernels.plan import Plan
from minitensor_kernels.scalar import PEAK_DENSITY, SHARE_CUBIC, SHARE_LINEAR


class Activation(NamedTuple):
    op: Op
    in_place: Op | None

    def __call__(self, input: Tensor, *numbers: float, inplace: bool = False) -> Tensor:
        op = self.in_place if inplace and self.in_place else self.op
        require_tensor(op.name, input)
        return apply(op, (input, *(as_number(op.name, number) for number in numbers)))


def activation(
    name: str,
    value: Callable[..., Expr],
    grad: Callable[..., Expr],
    bend: Callable[..., Tensor] | None = None,
    *,
    in_place: bool = False,
    accepts: Callable[[Spec], dtype] = floats_only,
    amp: Amp = "keep",
) -> Activation:
    """The records of `value(x, *numbers)` and of its gradient, `grad(dy, x, *numbers)`.

    `bend(x, *numbers)` is the second derivative, in ops that have gradients. Without one, it is 0.
    """
    names = list(inspect.signature(value).parameters)

    def backward(g: Tensor, *inputs: Any) -> Tensor:
        return apply(grad_op, (g, *inputs))

    def second(g: Tensor, dy: Tensor, x: Tensor, *numbers: float) -> Tensor:
        return widen(g) * dy * bend(widen(x), *numbers) if bend else flat(g)

    rule, inputs = asking_for(["g", *names], backward), " ".join(names)
    rules = {"dy": rule, "x": asking_for(["g", "dy", *names], second)}
    grad_op = pointwise(f"{name}_grad", f"dy {inputs}", rules, formula=lambda dy, x, *rest: grad(dy, x.widen(), *rest))
    op = pointwise(
        name,
        inputs,
        {"x": rule},
        formula=lambda x, *rest: value(x.widen(), *rest),
        compute=lambda x, *_: accepts(x),
        amp=amp,
    )
    return Activation(op, op.in_place() if in_place else None)


# ReLU, which saves its output instead

RELU_GRAD: Op = pointwise(
    "relu_grad",
    "dy y",
    {"dy": lambda g, y: apply(RELU_GRAD, (g, y)), "y": flat},
    formula=lambda dy, y: where(y <= 0, 0, dy),
)
RELU = pointwise(
    "relu", "x", {"x": lambda g, out: apply(RELU_GRAD, (g, out))}, formula=lambda x: where(x < 0, 0, x), compute=numeric
)
relu, relu_ = unary_forms(RELU, "Zero in place of each negative element.")


# Made of straight pieces, or nearly. At a corner, each has the slope that PyTorch gives it


def _clamped(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return where(x < low, low, where(x > high, high, x))


def _leaky(x: Expr, slope: Expr) -> Expr:
    return where(x > 0, x, x * slope)


def _beyond_band(dy: Expr, x: Expr, lambd: Expr) -> Expr:
    return where(call("abs", x) <= lambd, 0, dy)


LEAKY_RELU = activation("leaky_relu", _leaky, lambda dy, x, slope: where(x > 0, dy, dy * slope), in_place=True)
HARDTANH = activation(
    "hardtanh",
    _clamped,
    lambda dy, x, low, high: where((x <= low) | (x >= high), 0, dy),
    in_place=True,
    accepts=numeric,
)
THRESHOLD = activation(
    "threshold",
    lambda x, threshold, value: where(x <= threshold, value, x),
    lambda dy, x, threshold, value: where(x <= threshold, 0, dy),
    in_place=True,
    accepts=numeric,
)
HARDSIGMOID = activation(
    "hardsigmoid",
    lambda x: _clamped(x + 3, 0, 6) / 6,
    lambda dy, x: where(call("abs", x) < 3, dy / 6, 0),
    in_place=True,
)
HARDSWISH = activation(
    "hardswish",
    lambda x: x * _clamped(x + 3, 0, 6) / 6,
    lambda dy, x: where(x <= -3, 0, where(x < 3, dy * (x / 3 + 0.5), dy)),
    lambda x: (x.abs() < 3).to(x.dtype) / 3,
    in_place=True,
)
HARDSHRINK = activation("hardshrink", lambda x, lambd: _beyond_band(x, x, lambd), _beyond_band)
SOFTSHRINK = activation("softshrink", lambda x, lambd: x - _clamped(x, -lambd, lambd), _beyond_band)
PRELU = fusing(
    "prelu",
    "x slope",
    {"x": lambda g, x, slope: choose(x > 0, g, g * slope), "slope": lambda g, x: choose(x > 0, 0, g * x)},
    formula=_leaky,
    compute=lambda x, slope: same_dtype(input=x, weight=slope),
    amp="lower",
)


def _check_fit(op: str, input: Tensor, *numbers: float) -> None:
    """A number would wrap round on its way to an integer dtype that is too narrow for it."""
    kind = require_tensor(op, input).dtype
    if kind is dtypes.bool_:
        raise RuntimeError(f"{op}: not defined for bool")
    if not kind.is_floating_point:
        lowest, highest = limits(kind.name)
        if not all(lowest <= number <= highest for number in numbers):
            raise RuntimeError(f"{op}: {' and '.join(map(str, numbers))} do not both fit in {kind.name}")


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """The input, times `negative_slope` where it is negative."""
    return LEAKY_RELU(input, negative_slope, inplace=inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with the slopes in a tensor: one in all, or one for each channel of [N, C, ...]."""
    shape, slopes = floating_input("prelu", input).shape, require_tensor("prelu", weight, "weight")
    if slopes.ndim > 1 or (slopes.numel != 1 and slopes.shape != shape[1:2]):
        raise RuntimeError(
            f"prelu: a weight of shape {list(slopes.shape)} needs one slope, or one a channel of {list(shape)}"
        )
    return apply(PRELU, (input, weight.view([slopes.numel if dim == 1 else 1 for dim in range(len(shape))])))


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """The input, clamped between `min_val` and `max_val`."""
    _check_fit("hardtanh", input, min_val, max_val)
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val={min_val} is greater than max_val={max_val}")
    return HARDTANH(input, min_val, max_val, inplace=inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """The input, clamped between 0 and 6."""
    _check_fit("relu6", input)
    return HARDTANH(input, 0.0, 6.0, inplace=inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """The input where it is above `threshold`, and elsewhere `value`."""
    _check_fit("threshold", input, threshold, value)
    return THRESHOLD(input, threshold, value, inplace=inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`input / 6 + 1 / 2`, clamped between 0 and 1."""
    return HARDSIGMOID(input, inplace=inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * hardsigmoid(input)`."""
    return HARDSWISH(input, inplace=inplace)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """The input, or 0 where it is within `lambd` of 0."""
    return HARDSHRINK(input, lambd)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """The input, moved towards 0 by at most `lambd`."""
    if not lambd >= 0:
        raise RuntimeError(f"softshrink: lambd must not be negative, got {lambd}")
    return SOFTSHRINK(input, lambd)


# With a curve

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


_MISH_END = 25  # beyond which it is x itself, even in float64


def _mish_terms(x: Expr) -> tuple[Expr, Expr]:
    """exp(x), and the n for which tanh(softplus(x)) is n / (n + 2)."""
    power = call("exp", where(x > _MISH_END, _MISH_END, x))
    return power, power * (power + 2)


def _mish(x: Expr) -> Expr:
    _, excess = _mish_terms(x)
    return x * (excess / (excess + 2))


def _mish_grad(dy: Expr, x: Expr) -> Expr:
    power, excess = _mish_terms(x)
    rest = 2 / (excess + 2)
    return dy * where(x > _MISH_END, 1, (excess * 0.5 + x * (power * (power + 1) * rest)) * rest)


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
MISH = activation("mish", _mish, _mish_grad, _mish_bend, in_place=True)
LOGSIGMOID = activation(
    "logsigmoid", lambda x: -_softplus(-x), lambda dy, x: dy * call("sigmoid", -x), lambda x: neg(_sigmoid_slope(x))
)
SOFTPLUS = activation(
    "softplus",
    lambda x, beta, threshold: where(x * beta > threshold, x, _softplus(x * beta) / beta),
    lambda dy, x, beta, threshold: where(x * beta > threshold, dy, dy * call("sigmoid", x * beta)),
    lambda x, beta, threshold: choose(x * beta > threshold, 0, beta * _sigmoid_slope(x * beta)),
    amp="float32_on_cuda",
)
ELU = activation(
    "elu",
    lambda x, scale, depth, rate: where(x > 0, x * scale, depth * call("expm1", x * rate)),
    lambda dy, x, scale, depth, rate: dy * where(x > 0, scale, depth * rate * call("exp", x * rate)),
    lambda x, scale, depth, rate: choose(x > 0, 0, (x.clamp(max=0) * rate).exp() * depth * rate * rate),
    in_place=True,
)
SOFTSIGN = smooth("softsign", lambda x: (1 + x.abs()) ** -2, lambda x: x / (1 + call("abs", x)), "keep")
TANHSHRINK = smooth("tanhshrink", lambda x: x.tanh() ** 2, lambda x: x - call("tanh", x), "keep")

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
    return apply(SOFTSIGN, (input,))


def tanhshrink(input: Tensor) -> Tensor:
    """`input - tanh(input)`."""
    require_tensor("tanhshrink", input)
    return apply(TANHSHRINK, (input,))


def _halves(x: Buffer, dim: int) -> list[Buffer]:
    return [x.slice(dim, start, x.shape[dim] // 2) for start in (0, x.shape[dim] // 2)]


def _infer_glu(x: Spec, dim: int) -> Spec:
    if not x.shape or x.shape[dim] % 2:
        raise RuntimeError(f"dimension {dim} of shape {list(x.shape)} cannot be halved")
    return x.like((*x.shape[:dim], x.shape[dim] // 2, *x.shape[dim + 1 :]), floats_only(x))


def _glu(plan: Plan, out: Buffer, x: Buffer, dim: int) -> None:
    value, gate = _halves(x, dim)
    plan.map({out: value * call("sigmoid", gate)})


def _glu_grad(plan: Plan, dx: Buffer, dy: Buffer, x: Buffer, dim: int) -> None:
    (dvalue, dgate), (value, gate) = _halves(dx, dim), _halves(x, dim)
    share = call("sigmoid", gate)
    plan.map({dvalue: dy * share, dgate: dy * share * value * (1 - share)})


def _glu_rule(g: Tensor, x: Tensor, dim: int) -> Tensor:
    if not mode.current().grad_enabled:
        return apply(GLU_GRAD, (g, x), (dim,))
    value, gate = widen(x).tensor_split(2, dim)
    return cat([g * gate.sigmoid(), g * value * _sigmoid_slope(gate)], dim)


GLU = Op("glu", "x", _infer_glu, _glu, {"x": _glu_rule}, attrs="dim", order=Order.KEEP)
GLU_GRAD = Op("glu_grad", "dy x", lambda dy, x, dim: x.like(), _glu_grad, attrs="dim", order=Order.KEEP)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of a dimension, times the sigmoid of its second half."""
    return apply(GLU, (input,), (dimension("glu", dim, floating_input("glu", input).ndim),))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """The input times the standard normal distribution function of it, or with "tanh" an estimate of that."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return (GELU if approximate == "none" else GELU_TANH)(input)


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def write(input: Tensor, *args: float, **keywords: float) -> Tensor:
        return function(input, *args, **keywords, inplace=True)

    write.__name__ = write.__qualname__ = f"{function.__name__}_"
    write.__doc__ = f"`{function.__name__}`, written into its first argument."
    return write


celu_, elu_, selu_ = _in_place(celu), _in_place(elu), _in_place(selu)
hardtanh_, leaky_relu_, threshold_ = _in_place(hardtanh), _in_place(leaky_relu), _in_place(threshold)

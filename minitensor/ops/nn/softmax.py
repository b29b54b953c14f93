"""Softmax and its logarithm."""

from collections.abc import Callable

from minitensor.base import dtypes, mode
from minitensor.base.dtypes import dtype
from minitensor.base.op import Op
from minitensor.base.spec import Spec, dimension
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.pointwise import floating_input, floats_only, widen
from minitensor_kernels.dtypes import widened
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan


def _infer_softmax(x: Spec, dims: tuple[int, ...]) -> Spec:
    return x.like(dtype=floats_only(x))


def _total(plan: Plan, terms: Expr, x: Buffer, dims: tuple[int, ...]) -> Expr:
    return plan.reduce_rows("add", [terms.to(plan.accumulator(x.dtype))], x, dims)[0].to(widened(x.dtype))


def log_sum_exp(plan: Plan, x: Buffer, dims: tuple[int, ...]) -> tuple[Expr, Expr]:
    """As two terms: the maximum, and that of x less the maximum, whose exponentials stay in range."""
    (peak,) = plan.reduce_rows("maximum", [x], x, dims)
    terms = call("decay", x - peak).to(plan.accumulator(x.dtype))
    return peak, plan.reduce_rows("add", [terms], x, dims, lambda total: call("log", total).to(peak.dtype))[0]


def _softmax(plan: Plan, out: Buffer, x: Buffer, dims: tuple[int, ...]) -> None:
    weight = call("exp", x - plan.reduce_rows("maximum", [x], x, dims)[0])
    plan.map({out: call("divide_by_shared", weight, _total(plan, weight, x, dims))})


def _log_softmax(plan: Plan, out: Buffer, x: Buffer, dims: tuple[int, ...]) -> None:
    peak, excess = log_sum_exp(plan, x, dims)
    plan.map({out: x - peak - excess})


def _softmax_grad(plan: Plan, dx: Buffer, dy: Buffer, y: Buffer, dims: tuple[int, ...]) -> None:
    plan.map({dx: y * (dy - _total(plan, dy * y, y, dims))})


def _log_softmax_grad(plan: Plan, dx: Buffer, dy: Buffer, y: Buffer, dims: tuple[int, ...]) -> None:
    plan.map({dx: dy - call("exp", y) * _total(plan, dy.widen(), y, dims)})


def _fused_gradient(name: str, kernel: Callable[..., None], composite: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A rule that runs one op, unless its result is to be differentiated. Then it runs ops that have gradients."""
    op = Op(name, "dy y", lambda dy, y, dims: y.like(), kernel, attrs="dims", ends_in_map=True)

    def rule(g: Tensor, out: Tensor, dims: tuple[int, ...]) -> Tensor:
        return composite(widen(g), widen(out), dims) if mode.current().grad_enabled else apply(op, (g, out), (dims,))

    return rule


_softmax_rule = _fused_gradient("softmax_grad", _softmax_grad, lambda g, y, dims: y * (g - (g * y).sum(dims, True)))
SOFTMAX = Op("softmax", "x", _infer_softmax, _softmax, {"x": _softmax_rule}, attrs="dims", amp="float32_on_cuda")
LOG_SOFTMAX = Op(
    "log_softmax",
    "x",
    _infer_softmax,
    _log_softmax,
    {"x": _fused_gradient("log_softmax_grad", _log_softmax_grad, lambda g, y, dims: g - y.exp() * g.sum(dims, True))},
    attrs="dims",
    amp="float32_on_cuda",
)


def _normalise(op: Op, input: Tensor, dim: int, dtype: dtype | None) -> Tensor:
    spec = require_tensor(op.name, input)
    dims = (dimension(op.name, dim, spec.ndim),)[: spec.ndim]
    if dtype is None:
        return apply(op, (input,), (dims,))
    return apply(op, (input.to(dtypes.checked(op.name, dtype, dtype)),), (dims,)).to(dtype)


@takes_out
def softmax(input: Tensor, dim: int, dtype: dtype | None = None) -> Tensor:
    """Exponentials, scaled to sum to 1 along `dim`."""
    return _normalise(SOFTMAX, input, dim, dtype)


@takes_out
def log_softmax(input: Tensor, dim: int, dtype: dtype | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _normalise(LOG_SOFTMAX, input, dim, dtype)


def _softmax_backward_data(grad_output: Tensor, output: Tensor, dim: int, input_dtype: dtype) -> Tensor:
    """The gradient of `softmax`'s input, from its output and the gradient of that."""
    op = "_softmax_backward_data"
    given, spec = floating_input(op, grad_output, "grad_output"), floating_input(op, output, "output")
    if given.like() is not spec.like():
        raise RuntimeError(f"{op}: a gradient of {given} does not fit an output of {spec}")
    dims = (dimension(op, dim, spec.ndim),)[: spec.ndim]
    return _softmax_rule(grad_output, output, dims).to(dtypes.checked(op, input_dtype, input_dtype))

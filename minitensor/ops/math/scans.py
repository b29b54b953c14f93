"""Running totals along a dimension."""

import math
from collections.abc import Callable, Iterator

from minitensor.base import dtypes, mode
from minitensor.base.dtypes import dtype
from minitensor.base.op import Op
from minitensor.base.spec import Spec, dimension
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.forms import overwriting
from minitensor.ops.common.pointwise import floats_only, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.math.digits import times_power_of_two
from minitensor.ops.math.reduction import total_dtype
from minitensor.ops.math.sorting import ValuesAndIndices
from minitensor.ops.math.special import log_of_sum
from minitensor.ops.math.weighting import weighted
from minitensor_kernels import expression
from minitensor_kernels.dtypes import is_float
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan

_MANY_LINES = 8


def _steps(x: Buffer, dim: int, reverse: bool) -> Iterator[tuple[Buffer, Buffer]]:
    """Brent and Kung's scan: totals of blocks that double in length, and then the places between them.

    In each step, later places take in earlier ones. That combines each element about twice, in an order that depends on
    the length alone.
    """
    length = x.shape[dim] if x.shape else 1
    gaps = [1 << level for level in range(length.bit_length() - 1)]
    for first, gap in [*((2 * gap - 1, gap) for gap in gaps), *((3 * gap - 1, gap) for gap in reversed(gaps))]:
        if places := range(first, length, 2 * gap):
            start, back = (length - 1 - places[-1], gap) if reverse else (first, -gap)
            yield x.slice(dim, start, len(places), 2 * gap), x.slice(dim, start + back, len(places), 2 * gap)


def _scan(
    plan: Plan, combine: str | Callable[..., Expr], value: Expr, shape: tuple[int, ...], dim: int, reverse: bool = False
) -> Buffer:
    across = math.prod(shape) >= _MANY_LINES * (shape[dim] if shape else 1)  # then vectors run across the lines
    totals = plan.compute(value, shape, sorted(range(len(shape)), key=lambda other: other != dim) if across else None)
    for later, earlier in _steps(totals, dim, reverse):
        plan.map({later: call(combine, earlier, later) if isinstance(combine, str) else combine(earlier, later)})
    return totals


def _sums(plan: Plan, x: Buffer, dim: int, reverse: bool) -> Expr:
    return _scan(plan, "add", x.to(plan.accumulator(x.dtype)), x.shape, dim, reverse)


def _products(plan: Plan, x: Buffer, dim: int, reverse: bool) -> Expr:
    """A block's product may overflow though no running product does, and would turn a zero before it into NaN.

    So each factor is scaled by a power of two, which rounds nothing, such that all running products stay near 1.
    """
    if not is_float(x.dtype) or not x.shape or x.shape[dim] < 2:
        return _scan(plan, "mul", x.to(plan.accumulator(x.dtype)), x.shape, dim, reverse)
    wide, later = x.to("float64"), x.shape[dim] - 1
    size = call("abs", wide)
    logarithms = _scan(
        plan, "add", expression.where((size > 0) & (size < math.inf), call("log2", size), 0), x.shape, dim
    )
    exponents = plan.compute(call("round", logarithms), x.shape)
    drops = logarithms  # whose room it takes
    plan.map({drops.slice(dim, 0, 1): -exponents.slice(dim, 0, 1)})
    plan.map({drops.slice(dim, 1, later): exponents.slice(dim, 0, later) - exponents.slice(dim, 1, later)})
    return times_power_of_two(_scan(plan, "mul", times_power_of_two(wide, drops), x.shape, dim), exponents)


def _running(name: str, totals: Callable[[Plan, Buffer, int, bool], Expr], grad: Callable[..., Tensor]) -> Op:
    def kernel(plan: Plan, out: Buffer, x: Buffer, dim: int, reverse: bool) -> None:
        plan.map({out: totals(plan, x, dim, reverse)})

    def infer(x: Spec, dim: int, reverse: bool) -> Spec:
        return x.like(dtype=total_dtype(x))

    return Op(name, "x", infer, kernel, {"x": grad}, attrs="dim reverse", amp="float32_on_cuda", ends_in_map=True)


def _product_slopes(g: Tensor, x: Tensor, dim: int, differentiable: bool) -> Tensor:
    """The first zero is taken out as a factor, so that nothing is divided by it."""
    is_zero = x == 0
    zeros = cumsum(is_zero, dim)
    before, first = zeros == 0, is_zero & (zeros == 1)
    rest, factor = where(first, 1, x), where(first, x, 0).sum(dim, keepdim=True)
    early, late = (apply(CUMSUM, (weighted(g, cumprod(factors, dim)),), (dim, True)) for factors in (x, rest))
    # Past the first zero the gradient is zero, but its own slope is not.
    beyond = weighted(factor, _product_slopes(g, rest, dim, False)) if differentiable else 0
    return where(before, early / where(before, x, 1), where(first, late, beyond))


CUMSUM: Op = _running("cumsum", _sums, lambda g, dim, reverse: apply(CUMSUM, (g,), (dim, not reverse)))
CUMPROD = _running(
    "cumprod", _products, lambda g, x, dim: _product_slopes(g, widen(x), dim, mode.current().grad_enabled)
)


def _total(op: Op, input: Tensor, dim: int, kind: dtype | None) -> Tensor:
    attrs = dimension(op.name, dim, require_tensor(op.name, input).ndim), False
    if kind is None:
        return apply(op, (input,), attrs)
    return apply(op, (input.to(dtypes.checked(op.name, kind, kind)),), attrs).to(kind)


@takes_out
def cumsum(input: Tensor, dim: int, *, dtype: dtype | None = None) -> Tensor:
    """The running sum along `dim`. Integers and bools sum to int64."""
    return _total(CUMSUM, input, dim, dtype)


@takes_out
def cumprod(input: Tensor, dim: int, *, dtype: dtype | None = None) -> Tensor:
    """The running product along `dim`."""
    return _total(CUMPROD, input, dim, dtype)


cumsum_, cumprod_ = overwriting(cumsum), overwriting(cumprod)


def _faded_sums(plan: Plan, out: Buffer, x: Buffer, levels: Buffer, dim: int, reverse: bool) -> None:
    """Running sums in which a term is scaled by `exp(-abs(d))`, where d is how far the rising levels have moved."""
    totals = plan.compute(x, x.shape)
    for (later, earlier), (here, there) in zip(_steps(totals, dim, reverse), _steps(levels, dim, reverse), strict=True):
        plan.map(
            {later: later + earlier * expression.where(here.eq(there), 1, call("exp", -call("abs", here - there)))}
        )
    plan.map({out: totals})


def _faded_grads(g: Tensor, x: Tensor, levels: Tensor, out: Tensor, dim: int, reverse: bool) -> tuple[Tensor, Tensor]:
    back = apply(FADED_SUMS, (g, levels), (dim, not reverse))
    return back, (g * out - x * back) * (1 if reverse else -1)


FADED_SUMS: Op = Op(
    "faded_sums", "x levels", lambda x, *_: x.like(), _faded_sums, {"x levels": _faded_grads}, attrs="dim reverse"
)


def _logcumsumexp_grad(g: Tensor, x: Tensor, dim: int) -> Tensor:
    levels = logcumsumexp(x.double(), dim)  # the exponential would magnify the rounding of the result
    return where(x == levels, 0, x - levels).exp() * apply(FADED_SUMS, (g.double(), levels), (dim, True))


LOGCUMSUMEXP = Op(
    "logcumsumexp",
    "x",
    lambda x, dim: x.like(dtype=floats_only(x)),
    lambda plan, out, x, dim: plan.map({out: _scan(plan, log_of_sum, x.to(plan.accumulator(x.dtype)), x.shape, dim)}),
    {"x": _logcumsumexp_grad},
    attrs="dim",
)


@takes_out
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))` along `dim`, with no overflow on the way."""
    return apply(LOGCUMSUMEXP, (input,), (dimension("logcumsumexp", dim, require_tensor("logcumsumexp", input).ndim),))


def _leader(name: str, combine: str) -> Op:
    def kernel(plan: Plan, out: Buffer, x: Buffer, dim: int) -> None:
        leads = x.eq(_scan(plan, combine, x.widen(), x.shape, dim)) | x.ne(x)
        places = expression.where(leads, expression.position(x.shape, dim), 0)
        plan.map({out: _scan(plan, "maximum", places, x.shape, dim)})

    return Op(name, "x", lambda x, dim: x.like(dtype=dtypes.int64), kernel, attrs="dim")


CUMMAX, CUMMIN = _leader("cummax", "maximum"), _leader("cummin", "minimum")


def _leaders(op: Op, input: Tensor, dim: int) -> ValuesAndIndices:
    indices = apply(op, (input,), (dimension(op.name, dim, require_tensor(op.name, input).ndim),))
    return ValuesAndIndices(input.gather(dim, indices), indices)


@takes_out
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """The largest element so far along `dim`, and its index. NaN wins, and so does the last of equals."""
    return _leaders(CUMMAX, input, dim)


@takes_out
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """The smallest element so far along `dim`, and its index. NaN wins, and so does the last of equals."""
    return _leaders(CUMMIN, input, dim)

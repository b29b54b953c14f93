"""Running totals along a dimension."""

import math
from collections.abc import Callable, Sequence
from typing import Any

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
from minitensor.ops.math.reduction import total_dtype
from minitensor.ops.math.sorting import ValuesAndIndices, grad_of_chosen, line_along
from minitensor.ops.math.weighting import weighted
from minitensor.ops.tensor.indexing import at_least_1d
from minitensor_kernels import expression
from minitensor_kernels.dtypes import is_float, widened
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.operands import Assignments
from minitensor_kernels.plan import Plan
from minitensor_kernels.scanning import Combine, each, has_memory

State = Sequence[Expr]

_SAFE_FACTORS = 6  # of float32, whose product cannot leave the range of float64
_WORTH_A_TRY = 1 << 14  # elements, for which plain products are taken first
_SCALE = 2.0**512  # a product is kept as a number between this one's square root and its inverse, and a power of this


def _scan(
    plan: Plan,
    out: Buffer,
    terms: State,
    combine: Combine,
    finish: Callable[..., Expr],
    dim: int,
    reverse: bool = False,
    needed: Buffer | None = None,
) -> None:
    if not out.numel:
        return
    written = out if has_memory(out) else plan.temporary(out.dtype, out.shape)  # Graphs of 0.1.0 fused scans
    plan.scan(terms, combine, lambda *state: {at_least_1d(written)[0]: finish(*state)}, dim, reverse, needed)
    if written is not out:
        plan.map({out: written})


def _sums(plan: Plan, out: Buffer, x: Buffer, dim: int, reverse: bool) -> None:
    """The sum of a stretch may overflow though no running sum does. As the difference of two of those, its half cannot.

    So unless the accumulator has a wider range than x, a scaled sum is kept beside the plain one, to stand in for it.
    """
    term = x.to(plan.accumulator(x.dtype))
    if not is_float(x.dtype) or term.dtype != widened(x.dtype) or x.dtype == "float16":
        _scan(plan, out, [term], each("add"), lambda total: total, dim, reverse)
        return

    def finish(total: Expr, quarter: Expr) -> Expr:
        return expression.where(call("abs", total) < math.inf, total, quarter * 4)

    _scan(plan, out, [term, term * 0.25], each("add"), finish, dim, reverse)


def _rescaled(value: Expr, power: Expr) -> State:
    size = call("abs", value)
    is_large, is_small = size > _SCALE**0.5, size < _SCALE**-0.5
    factor = expression.where(is_large, 1 / _SCALE, expression.where(is_small, _SCALE, 1.0))
    return value * factor, expression.where(is_large, power + 1, expression.where(is_small, power - 1, power))


def _try_plain_products(plan: Plan, out: Buffer, x: Buffer, dim: int, reverse: bool) -> Buffer:
    """Products with no scaling, and whether any is in doubt.

    A stretch is the quotient of two running products, so it is in range if they are well inside it, or follow a zero.
    """
    doubts = plan.temporary("bool", out.shape)

    def combine(earlier: State, later: State) -> State:
        return earlier[0] * later[0], expression.where(earlier[1] < later[1], earlier[1], later[1])

    def finish(product: Expr, least: Expr) -> Assignments:
        size = call("abs", product)
        return {out: product, doubts: call("bitwise_not", (size < 2.0**500) & ((size > 2.0**-500) | least.eq(0)))}

    plan.scan([x.to("float64"), call("abs", x)], combine, finish, dim, reverse)
    return plan.reduce("maximum", [doubts], range(len(out.shape)))[0]


def _products(plan: Plan, out: Buffer, x: Buffer, dim: int, reverse: bool) -> None:
    """The product of a stretch may overflow too, and would turn a zero before it into NaN. Scaling rounds nothing."""
    if not is_float(x.dtype) or (x.dtype != "float64" and max(x.shape[dim:][:1], default=1) <= _SAFE_FACTORS):
        _scan(
            plan,
            out,
            [x.to("float64" if is_float(x.dtype) else "int64")],
            each("mul"),
            lambda total: total,
            dim,
            reverse,
        )
        return

    def finish(value: Expr, power: Expr) -> Expr:
        for level in range(1, 4 if x.dtype == "float64" else 2):  # enough to leave the range of the result
            value = value * expression.where(power >= level, _SCALE, expression.where(power <= -level, 1 / _SCALE, 1.0))
        return value

    needed = None
    if plan.skips_scans and out.numel >= _WORTH_A_TRY and has_memory(out):
        needed = _try_plain_products(plan, out, x := plan.dense(x), dim, reverse)
    terms: State = x.to("float64"), expression.number(0).to("float64")
    terms = _rescaled(*_rescaled(*terms)) if x.dtype == "float64" else terms
    _scan(plan, out, terms, lambda a, b: _rescaled(a[0] * b[0], a[1] + b[1]), finish, dim, reverse, needed)


def _running(name: str, kernel: Callable[[Plan, Buffer, Buffer, int, bool], None], grad: Callable[..., Tensor]) -> Op:
    def infer(x: Spec, dim: int, reverse: bool) -> Spec:
        return x.like(dtype=total_dtype(x))

    return Op(name, "x", infer, kernel, {"x": grad}, attrs="dim reverse", amp="float32_on_cuda")


def _slopes_of_products(plan: Plan, out: Buffer, g: Buffer, x: Buffer, dim: int) -> None:
    """The first zero is taken out as a factor, so that nothing is divided by it. Past it, the gradient is zero."""
    if not out.numel:
        return
    out, g, x = at_least_1d(out, g, plan.dense(x))  # which four passes read
    place, kind = expression.position(x.shape, dim), widened(x.dtype)
    (first_zero,) = plan.reduce("minimum", [expression.where(x.eq(0), place, x.shape[dim])], [dim])
    factors, products = (
        plan.compute(expression.where(place.eq(first_zero), 1, x), x.shape),
        plan.temporary(kind, x.shape),
    )
    _products(plan, products, factors, dim, False)
    term = expression.where(g.eq(0), 0, g.to(kind) * products).to(plan.accumulator(kind))
    (at_zero,) = plan.reduce("add", [expression.where(place >= first_zero, term, 0)], [dim])
    plan.scan([expression.where(place < first_zero, term, 0)], each("add"), lambda total: {products: total}, dim, True)
    plan.map(
        {
            out: expression.where(
                place < first_zero, products / x, expression.where(place.eq(first_zero), at_zero.to(kind), 0)
            )
        }
    )


def _product_slopes(g: Tensor, x: Tensor, dim: int, differentiable: bool) -> Tensor:
    """`_slopes_of_products` in ops that have gradients."""
    is_zero = x == 0
    zeros = cumsum(is_zero, dim)
    before, first = zeros == 0, is_zero & (zeros == 1)
    rest, factor = where(first, 1, x), where(first, x, 0).sum(dim, keepdim=True)
    early, late = (apply(CUMSUM, (weighted(g, cumprod(factors, dim)),), (dim, True)) for factors in (x, rest))
    # Past the first zero the gradient is zero, but its own slope is not.
    beyond = weighted(factor, _product_slopes(g, rest, dim, False)) if differentiable else 0
    return where(before, early / where(before, x, 1), where(first, late, beyond))


def _cumprod_grad(g: Tensor, x: Tensor, dim: int) -> Tensor:
    if mode.current().grad_enabled:
        return _product_slopes(g, widen(x), dim, True)
    return apply(CUMPROD_GRAD, (g, x), (dim,))


CUMSUM: Op = _running("cumsum", _sums, lambda g, dim, reverse: apply(CUMSUM, (g,), (dim, not reverse)))
CUMPROD = _running("cumprod", _products, _cumprod_grad)
CUMPROD_GRAD = Op("cumprod_grad", "g x", lambda g, x, dim: x.like(), _slopes_of_products, attrs="dim")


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


def _fading(a: Expr, b: Expr) -> Expr:
    return call("exp", expression.where(a.eq(b), 0, -call("abs", a - b)))  # equal infinities have no difference


def _faded_sums(plan: Plan, out: Buffer, x: Buffer, levels: Buffer, dim: int, reverse: bool) -> None:
    """Running sums in which a term is scaled by `exp(-abs(d))`, where d is how far the rising levels have moved."""

    def combine(earlier: State, later: State) -> State:
        return later[0] + earlier[0] * _fading(earlier[1], later[1]), later[1]

    _scan(plan, out, [x, levels], combine, lambda total, level: total, dim, reverse)


def _faded_grads(g: Tensor, x: Tensor, levels: Tensor, out: Tensor, dim: int, reverse: bool) -> tuple[Tensor, Tensor]:
    back = apply(FADED_SUMS, (g, levels), (dim, not reverse))
    return back, (g * out - x * back) * (1 if reverse else -1)


FADED_SUMS: Op = Op(
    "faded_sums", "x levels", lambda x, *_: x.like(), _faded_sums, {"x levels": _faded_grads}, attrs="dim reverse"
)


def _logcumsumexp_grad(g: Tensor, x: Tensor, dim: int) -> Tensor:
    levels = logcumsumexp(x.double(), dim)  # the exponential would magnify the rounding of the result
    return where(x == levels, 0, x - levels).exp() * apply(FADED_SUMS, (g.double(), levels), (dim, True))


def _logs_of_sums(plan: Plan, out: Buffer, x: Buffer, dim: int) -> None:
    """The state is the peak, and the sum of the other exponentials over the peak's."""

    def combine(earlier: State, later: State) -> State:
        rises = later[0] > earlier[0]
        kept, faded = expression.where(rises, later[1], earlier[1]), expression.where(rises, earlier[1], later[1])
        return call("maximum", earlier[0], later[0]), kept + (faded + 1) * _fading(earlier[0], later[0])

    terms = [value.to(plan.accumulator(x.dtype)) for value in (x, expression.number(0))]
    _scan(plan, out, terms, combine, lambda top, rest: top + call("log1p", rest), dim)


LOGCUMSUMEXP = Op(
    "logcumsumexp",
    "x",
    lambda x, dim: x.like(dtype=floats_only(x)),
    _logs_of_sums,
    {"x": _logcumsumexp_grad},
    attrs="dim",
)


@takes_out
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))` along `dim`, with no overflow on the way."""
    return apply(LOGCUMSUMEXP, (input,), (dimension("logcumsumexp", dim, require_tensor("logcumsumexp", input).ndim),))


def _leader(name: str, comparison: str) -> Op:
    def combine(earlier: State, later: State) -> State:
        leads = call(comparison, later[0], earlier[0]) | later[0].ne(later[0])
        return [expression.where(leads, new, old) for new, old in zip(later, earlier, strict=True)]

    def infer(x: Spec, dim: int, with_values: bool = False) -> Spec | tuple[Spec, Spec]:
        """Graphs of 0.1.0 ask only for the indices."""
        return (x.like(), x.like(dtype=dtypes.int64)) if with_values else x.like(dtype=dtypes.int64)

    def kernel(plan: Plan, *arguments: Any) -> None:
        *outputs, x = at_least_1d(*(buffer for buffer in arguments if isinstance(buffer, Buffer)))
        dim = arguments[len(outputs) + 1]
        places = expression.position(x.shape, dim).to("int32" if x.shape[dim] < 2**31 else "int64")
        terms = [x.widen() if x.itemsize > 1 else x.to("int32"), places]
        if x.numel:
            plan.scan(terms, combine, lambda *state: dict(zip(outputs, state[-len(outputs) :], strict=True)), dim)

    return Op(name, "x", infer, kernel, {"x": grad_of_chosen}, attrs="dim with_values", outputs="values indices")


CUMMAX, CUMMIN = _leader("cummax", "ge"), _leader("cummin", "le")


def _leaders(op: Op, input: Tensor, dim: int) -> ValuesAndIndices:
    return ValuesAndIndices(*apply(op, (input,), (line_along(op.name, input, dim)[0], True)))


@takes_out
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """The largest element so far along `dim`, and its index. NaN wins, and so does the last of equals."""
    return _leaders(CUMMAX, input, dim)


@takes_out
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """The smallest element so far along `dim`, and its index. NaN wins, and so does the last of equals."""
    return _leaders(CUMMIN, input, dim)

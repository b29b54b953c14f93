"""Ops that fold dimensions away. Sums are kept in the device's accumulator, or for half precision in float32."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.dtypes import dtype
from minitensor.base.op import Op, Order
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, dimensions, integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import spread_or_named, takes_out
from minitensor.ops.common.pointwise import floating_input, floats_only, result_spec
from minitensor.ops.math.formulas import Elements, as_tensors, asking_for, parameters_of, where
from minitensor_kernels import layout
from minitensor_kernels.dtypes import is_half, widened
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan

Dims = int | Sequence[int] | None


def _record(
    name: str,
    fill: Callable[..., None],
    result: Callable[[Spec], dtype],
    grad: Callable[..., Tensor] | None = None,
    *,
    needs_elements: bool = False,
    attrs: str = "",
    **fields: Any,
) -> Op:
    """`fill(plan, out, x, dims, *attrs)` writes the result, which it gets with the folded dimensions kept."""

    def infer(x: Spec, dims: tuple[int, ...], keepdim: bool, *_: Any) -> Spec:
        if needs_elements and builtins.any(x.shape[dim] == 0 for dim in dims):
            raise IndexError(f"there is nothing to choose from along dimensions {list(dims)} of shape {list(x.shape)}")
        return x.like(
            [1 if d in dims else size for d, size in enumerate(x.shape) if keepdim or d not in dims], result(x)
        )

    def kernel(plan: Plan, out: Buffer, x: Buffer, dims: tuple[int, ...], keepdim: bool, *rest: Any) -> None:
        fill(plan, out if keepdim else out.unsqueeze(*dims), x, dims, *rest)

    return Op(name, "x", infer, kernel, {"x": grad} if grad else {}, attrs=f"dims keepdim {attrs}".strip(), **fields)


def reduction(name: str, fold: Callable[..., Expr], *rest: Any, **fields: Any) -> Op:
    """The record of a reduction. `fold(plan, x, dims, *attrs)` gives the result, with the folded dimensions kept."""
    return _record(name, lambda plan, out, *given: plan.map({out: fold(plan, *given)}), *rest, **fields)


@remembered
def _kept_shape(shape: Sequence[int], dims: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape))


def with_kept_dims(result: Tensor, x: Spec | Tensor, dims: tuple[int, ...]) -> Tensor:
    """A result, or its gradient, with the folded dimensions as 1."""
    return result.reshape(_kept_shape(x.shape, dims))


def fused_over_rows(name: str, rule: Callable[..., Any]) -> Callable[..., Tensor]:
    """As `formulas.fused`, for `rule(g, x, out, dims, *attrs)`, in which g and `out` have the folded dimensions as 1.

    It may fold those too. One that does not name `out` does not get it.
    """
    names = parameters_of(rule)
    count = names.index("dims")

    def kernel(plan: Plan, dx: Buffer, *given: Any) -> None:
        x, dims = given[1], given[count]
        kept = [each if len(each.shape) == len(x.shape) else each.unsqueeze(*dims) for each in given[:count]]
        plan.map({dx: rule(*(Elements(each, widened(dx.dtype), (plan, x)) for each in kept), *given[count:]).value})

    def infer(g: Spec, x: Spec, *_: Any) -> Spec:
        return result_spec(x.dtype, x)

    op = Op(f"{name}_grad", " ".join(names[:count]), infer, kernel, attrs=" ".join(names[count:]))

    def run(*given: Any) -> Any:
        if not mode.current().grad_enabled:
            return apply(op, given[:count], given[count:])
        g, x, *out = as_tensors(*given[:count])
        g, *out = (with_kept_dims(each, x, given[count]) for each in (g, *out))
        return rule(g, x, *out, *given[count:])

    return asking_for(names, run)


def element_count(x: Spec | Buffer | Tensor, dims: tuple[int, ...]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def summand(plan: Plan, x: Buffer) -> Expr:
    return x.widen() if is_half(x.dtype) else x.to(plan.accumulator(x.dtype))


def _wide(combine: str, averages: bool = False) -> Callable[[Plan, Buffer, Buffer, tuple[int, ...]], None]:
    def fill(plan: Plan, out: Buffer, x: Buffer, dims: tuple[int, ...]) -> None:
        terms = [summand(plan, x) if combine == "add" else x.to(plan.accumulator(x.dtype))]
        plan.reduce_and_map(
            combine, terms, dims, lambda total: {out: total / element_count(x, dims) if averages else total}
        )

    return fill


def total_dtype(x: Spec) -> dtype:
    return x.dtype if x.dtype.is_floating_point else dtypes.int64


def _sum_grad(g: Tensor, specs: Sequence[Spec], dims: tuple[int, ...]) -> Tensor:
    return with_kept_dims(g, specs[0], dims).expand(specs[0].shape)


def product_of_others(x: Tensor, product: Tensor, count: Tensor, zeros: Tensor) -> Tensor:
    """For each factor of a product, without dividing by zero. Zeros stay in as factors, for the second derivative.

    `product` is of the factors that are not zero. Those that are have a `count`, and add up to `zeros`.
    """
    is_zero = x == 0
    others = count - is_zero.long()
    return product / where(is_zero, 1, x) * where(others == 0, 1, where(others == 1, zeros - where(is_zero, x, 0), 0))


def _prod_grad(g: Tensor, x: Tensor, dims: tuple[int, ...]) -> Tensor:
    is_zero = x == 0
    product, count = where(is_zero, 1, x).prod(dims, True), is_zero.sum(dims, True)
    return g * product_of_others(x, product, count, where(is_zero, x, 0).sum(dims, True))


def extreme_grad(g: Tensor, x: Tensor, out: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Ties share the gradient evenly."""
    chosen = (x == out) | (x != x)
    return where(chosen, g / chosen.sum(dims, True), 0)


_extreme_rule = fused_over_rows("extreme", extreme_grad)


def _extreme(name: str, combine: str) -> Op:
    def fold(plan: Plan, x: Buffer, dims: tuple[int, ...]) -> Expr:
        return plan.reduce_rows(combine, [x], x, dims)[0]

    return reduction(name, fold, lambda x: x.dtype, _extreme_rule, needs_elements=True)


def _logical(name: str, combine: str) -> Op:
    def result(x: Spec) -> dtype:
        return dtypes.uint8 if x.dtype is dtypes.uint8 else dtypes.bool_  # as in PyTorch, whose masks were once uint8

    return reduction(name, lambda plan, x, dims: plan.reduce(combine, [x.to("bool")], dims)[0], result)


SUM = _record("sum", _wide("add"), total_dtype, _sum_grad, amp="float32_on_cuda")
PROD = _record("prod", _wide("mul"), total_dtype, fused_over_rows("prod", _prod_grad), amp="float32")
MEAN = _record(
    "mean",
    _wide("add", averages=True),
    floats_only,
    lambda g, specs, dims: _sum_grad(g / element_count(specs[0], dims), specs, dims),
)
AMAX, AMIN = _extreme("amax", "maximum"), _extreme("amin", "minimum")


def are_images(x: Spec) -> bool:
    """Whether a tensor of floats might privately lie channels-last."""
    return x.ndim == 4 and x.is_contiguous and x.dtype.is_floating_point and x.numel > 0


def as_pixels(plan: Plan, x: Buffer) -> Buffer:
    """Images as [N, C, pixels]."""
    x = x if layout.is_dense(x.shape, x.strides, layout.CHANNELS_LAST) else plan.dense(x)
    step = 1 if layout.is_dense(x.shape, x.strides) else x.shape[1]
    pixels = math.prod(x.shape[2:])
    return x.restride((*x.shape[:2], pixels), (x.shape[1] * pixels, pixels if step == 1 else 1, step))


def _over_pixels(op: Op) -> Op:
    """The same sum or mean, for images that it reads in either order."""

    def fill(plan: Plan, out: Buffer, x: Buffer, dims: tuple[int, ...]) -> None:
        (total,) = plan.sum_pixels(lambda x: [summand(plan, x)], as_pixels(plan, x))
        plan.map({out: total.unsqueeze(3) / element_count(x, dims) if op is MEAN else total.unsqueeze(3)})

    return _record(f"pixel_{op.name}", fill, floats_only, op.grad["x"], amp=op.amp, order=Order.ANY)


_OVER_PIXELS = {op: _over_pixels(op) for op in (SUM, MEAN)}
ANY, ALL = _logical("any", "maximum"), _logical("all", "minimum")


@remembered
def _folded_dims(op: str, ndim: int, dim: Dims) -> tuple[int, ...]:
    chosen = () if dim is None else dimensions(op, dim, ndim)
    return tuple(sorted(chosen)) if chosen and ndim else tuple(range(ndim))


def folded_dims(op: str, input: Tensor, dim: Dims) -> tuple[int, ...]:
    """None, or no dimensions at all, stands for every dimension."""
    return _folded_dims(op, require_tensor(op, input).ndim, dim)


@remembered
def _reducing(op: Op, x: Spec, dim: Dims, keepdim: bool) -> tuple[Op, tuple[tuple[int, ...], bool]]:
    dims = _folded_dims(op.name, x.ndim, dim)
    if op in (ANY, ALL) and dim in ((), []):  # PyTorch takes these two at their word
        dims = ()
    return _OVER_PIXELS.get(op, op) if dims == (2, 3) and are_images(x) else op, (dims, bool(keepdim))


def reduce(op: Op, input: Tensor, dim: Dims, keepdim: bool, dtype: dtype | None = None) -> Tensor:
    op, attrs = _reducing(op, require_tensor(op.name, input), dim, keepdim)
    if dtype is None:
        return apply(op, (input,), attrs)
    return apply(op, (input.to(dtypes.checked(op.name, dtype, dtype)),), attrs).to(dtype)


@takes_out
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None) -> Tensor:
    """The sum over `dim`, or over everything. Integers and bools sum to int64."""
    return reduce(SUM, input, dim, keepdim, dtype)


@takes_out
def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None) -> Tensor:
    """The product over `dim`, or of all the elements."""
    return reduce(PROD, input, dim, keepdim, dtype)


@takes_out
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None) -> Tensor:
    """The average over `dim`, or of all the elements."""
    return reduce(MEAN, input, dim, keepdim, dtype)


@takes_out
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest values, without their indices. NaN wins."""
    return reduce(AMAX, input, dim, keepdim)


@takes_out
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest values, without their indices. NaN wins."""
    return reduce(AMIN, input, dim, keepdim)


@takes_out
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is nonzero, over `dim` or in the whole tensor."""
    return reduce(ANY, input, dim, keepdim)


@takes_out
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element is nonzero, over `dim` or in the whole tensor."""
    return reduce(ALL, input, dim, keepdim)


def sum_to_size(self: Tensor, *sizes: int | Sequence[int], size: Sequence[int] | None = None) -> Tensor:
    """Sum over the dimensions along which this shape would be broadcast to the tensor's."""
    shape = integers("sum_to_size", "size", spread_or_named("sum_to_size", sizes, size))
    added = self.ndim - len(shape)
    if added < 0 or builtins.any(ours not in (1, its) for ours, its in zip(shape, self.shape[added:], strict=True)):
        raise RuntimeError(f"sum_to_size: shape {list(shape)} does not broadcast to {list(self.shape)}")
    dims = [dim for dim, its in enumerate(self.shape) if dim < added or shape[dim - added] != its]
    return sum(self, dims, True).view(shape) if dims or not shape else self


def _variance(plan: Plan, x: Buffer, dims: tuple[int, ...], correction: float) -> Expr:
    """The second pass also finds what rounding took from a large mean."""
    count, wide = element_count(x, dims), plan.accumulator(x.dtype)
    (centre,) = plan.reduce_rows("add", [x.to(wide)], x, dims, lambda total: (total / count).to(widened(x.dtype)))
    deviation = (x - centre).to(wide)
    total, squares = plan.reduce_rows("add", [deviation, deviation * deviation], x, dims)
    return call("maximum", squares - total * total / count, 0) / max(count - correction, 0)


def _variance_grad(g: Tensor, x: Tensor, dims: tuple[int, ...], correction: float) -> Tensor:
    count = element_count(x, dims)
    deviation = x - x.sum(dims, True) / count
    return (deviation - deviation.sum(dims, True) / count) * (2 * g / max(count - correction, 0))


def _deviation_grad(g: Tensor, x: Tensor, out: Tensor, dims: tuple[int, ...], correction: float) -> Tensor:
    """Where the root has no slope, PyTorch takes the gradient to be zero."""
    return _variance_grad(g / (2 * where(out == 0, math.inf, out)), x, dims, correction)


VAR = reduction("var", _variance, floats_only, fused_over_rows("var", _variance_grad), attrs="correction")
STD = reduction(
    "std",
    lambda *given: call("sqrt", _variance(*given)),
    floats_only,
    fused_over_rows("std", _deviation_grad),
    attrs="correction",
)


def spread(
    name: str, op: Op, x: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None
) -> Tensor:
    """`op` is VAR or STD."""
    if isinstance(dim, bool):  # PyTorch's `var(x, False)`
        dim, unbiased = None, dim
    dims = folded_dims(name, x, dim)
    if x.dtype.is_complex:
        real, imag = (spread(name, VAR, part, dims, unbiased, keepdim, correction) for part in (x.real, x.imag))
        return real + imag if op is VAR else root_of(real + imag)
    floating_input(name, x)
    if correction is None:
        correction = 1 if unbiased is None or unbiased else 0
    elif unbiased is not None:
        raise TypeError(f"{name}: give unbiased or correction, not both")
    return apply(op, (x,), (dims, bool(keepdim), float(correction)))


@takes_out
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The sum of squared deviations over `count - correction`, where the correction is 1 unless given."""
    return spread("var", VAR, input, dim, unbiased, keepdim, correction)


@takes_out
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return spread("std", STD, input, dim, unbiased, keepdim, correction)


def root_of(square: Tensor) -> Tensor:
    flat = square == 0  # where the root has no slope, PyTorch takes the gradient to be zero
    return where(flat, 0, where(flat, 1, square).sqrt())

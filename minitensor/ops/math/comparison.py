"""Comparisons, logic, and choosing between values."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import overload

from minitensor.base import dtypes
from minitensor.base.dtypes import dtype
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec, broadcast, result_dtype
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.destinations import into
from minitensor.ops.common.forms import binary, overwriting, unary_forms
from minitensor.ops.common.pointwise import Operand, floating, integral, numeric, pointwise, result_spec, spec_of
from minitensor.ops.tensor.copies import check_fits
from minitensor_kernels import expression
from minitensor_kernels.dtypes import is_half
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan


def _compared(*specs: Spec) -> dtype:
    """A Python integer is compared as it stands, where promotion would wrap 300 into a uint8."""
    promoted = result_dtype(*specs)
    return dtypes.int64 if not promoted.is_floating_point and any(spec.is_number for spec in specs) else promoted


def _compare(name: str, x: Expr, y: Expr) -> Expr:
    """A number is rounded like the half-precision tensor beside it, so that a tensor made from 0.1 equals 0.1."""
    kind = x.dtype if is_half(x.dtype) else y.dtype
    return call(name, x.to(kind), y.to(kind))


EQ, NE, LT, LE, GT, GE = (
    pointwise(name, "x y", formula=partial(_compare, name), compute=_compared, result=dtypes.bool_)
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
)
BITWISE_AND, BITWISE_OR, BITWISE_XOR = (
    pointwise(f"bitwise_{name}", "x y", compute=integral) for name in ("and", "or", "xor")
)
BITWISE_AND_, BITWISE_OR_, BITWISE_XOR_ = (op.in_place() for op in (BITWISE_AND, BITWISE_OR, BITWISE_XOR))
BITWISE_NOT = pointwise("bitwise_not", "x", compute=integral)
LOGICAL_AND, LOGICAL_OR, LOGICAL_XOR = (
    pointwise(f"logical_{name}", "x y", formula=partial(call, f"bitwise_{name}"), compute=lambda *_: dtypes.bool_)
    for name in ("and", "or", "xor")
)


def _as_float(x: Spec) -> dtype:
    """Not the default dtype, in which a large integer might be infinite."""
    return x.dtype if x.dtype.is_floating_point else dtypes.float32


def _close(x: Expr, y: Expr, rtol: Expr, atol: Expr) -> Expr:
    distance = call("abs", x - y)
    return x.eq(y) | ((distance <= atol + rtol * call("abs", y)) & (distance < float("inf")))


ISINF = pointwise("isinf", "x", formula=lambda x: call("abs", x).eq(math.inf), compute=_as_float, result=dtypes.bool_)
ISFINITE = pointwise(
    "isfinite", "x", formula=lambda x: call("abs", x) < math.inf, compute=_as_float, result=dtypes.bool_
)
ISCLOSE = pointwise("isclose", "x y rtol atol", formula=_close, compute=floating, result=dtypes.bool_)


def _infer_where(condition: Spec, x: Spec, y: Spec) -> Spec:
    if condition.dtype is not dtypes.bool_:
        raise RuntimeError(f"the condition must be a bool tensor, not {condition.dtype.name}")
    return result_spec(result_dtype(x, y), condition, x, y)


def _choose(plan: Plan, out: Buffer, condition: Expr, x: Expr, y: Expr) -> None:
    plan.map({out: expression.where(condition, x.to(out.dtype), y.to(out.dtype))})


WHERE = Op(
    "where",
    "condition x y",
    _infer_where,
    _choose,
    {"x": lambda g, condition: where(condition, g, 0), "y": lambda g, condition: where(condition, 0, g)},
    numbers="x y",
    order=Order.KEEP,
    ends_in_map=True,
    takes_expressions="condition x y",
)


def _infer_masked_fill(x: Spec, mask: Spec, value: Spec) -> Spec:
    if mask.dtype is not dtypes.bool_ or value.ndim:
        raise RuntimeError(f"expected a bool mask and a single value, got a {mask} mask and a {value} value")
    return x.like(broadcast(x, mask))


MASKED_FILL = Op(
    "masked_fill",
    "x mask value",
    _infer_masked_fill,
    lambda plan, out, x, mask, value: _choose(plan, out, mask, value, x),
    {"x": lambda g, mask: where(mask, 0, g), "value": lambda g, mask: where(mask, g, 0)},
    numbers="value",
    order=Order.KEEP,
)
MASKED_FILL_ = MASKED_FILL.in_place()

eq = binary(EQ, "`input == other`, as a bool for each element.")
ne = binary(NE, "`input != other`, as a bool for each element.")
lt = binary(LT, "`input < other`, as a bool for each element.")
le = binary(LE, "`input <= other`, as a bool for each element.")
gt = binary(GT, "`input > other`, as a bool for each element.")
ge = binary(GE, "`input >= other`, as a bool for each element.")
logical_and = binary(LOGICAL_AND, "True where both are nonzero.")
logical_or = binary(LOGICAL_OR, "True where at least one is nonzero.")
logical_xor = binary(LOGICAL_XOR, "True where just one of the two is nonzero.")
bitwise_and = binary(BITWISE_AND, "`input & other`, for integers and bools.")
bitwise_or = binary(BITWISE_OR, "`input | other`, for integers and bools.")
bitwise_xor = binary(BITWISE_XOR, "`input ^ other`, for integers and bools.")
bitwise_and_, bitwise_or_, bitwise_xor_ = binary(BITWISE_AND_), binary(BITWISE_OR_), binary(BITWISE_XOR_)
bitwise_not, bitwise_not_ = unary_forms(BITWISE_NOT, "`~input`: every bit of an integer flipped, or a bool negated.")


def isnan(input: Tensor) -> Tensor:
    """True where an element is NaN."""
    return ne(input, input)


def isinf(input: Tensor) -> Tensor:
    """True where an element is an infinity of either sign."""
    if require_tensor("isinf", input).dtype.is_complex:
        return isinf(input.real) | isinf(input.imag)
    return apply(ISINF, (input,))


def isfinite(input: Tensor) -> Tensor:
    """True where an element is neither NaN nor an infinity."""
    if require_tensor("isfinite", input).dtype.is_complex:
        return isfinite(input.real) & isfinite(input.imag)
    return apply(ISFINITE, (input,))


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Where `|input - other| <= atol + rtol * |other|`."""
    specs = require_tensor("isclose", input), require_tensor("isclose", other, "other")
    if not (rtol >= 0 and atol >= 0):
        raise RuntimeError(f"isclose: rtol and atol must not be negative, got {rtol} and {atol}")
    if not result_dtype(*specs).is_differentiable:
        input, other = input.double(), other.double()
    close: Tensor = apply(ISCLOSE, (input, other, rtol, atol))
    return close | (isnan(input) & isnan(other)) if equal_nan else close


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere, as a Python bool."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and values."""
    same_shape = require_tensor("equal", input).shape == require_tensor("equal", other, "other").shape
    return same_shape and bool(eq(input, other).all())


@takes_out
def logical_not(input: Tensor) -> Tensor:
    """True where an element is zero."""
    return eq(input, 0)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
def where(
    condition: Tensor, input: Operand | None = None, other: Operand | None = None, *, out: Tensor | None = None
) -> Tensor | tuple[Tensor, ...]:
    """`input` where the condition holds, and `other` elsewhere. With the condition alone, the indices where it does."""
    if out is not None:
        return into(out, where, condition, input, other)
    if input is None and other is None:
        require_tensor("where", condition, "condition")
        return condition.nonzero(as_tuple=True)
    for x, value in ((input, other), (other, input)):
        if isinstance(x, Tensor) and isinstance(value, int):
            check_fits("where", value, x.dtype)
    return apply(WHERE, (condition, input, other))


def _masked_fill(op: Op, input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    check_fits(op.name, value, require_tensor(op.name, input).dtype)
    return apply(op, (input, mask, value))


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`value` where the mask holds, and `input` elsewhere."""
    return _masked_fill(MASKED_FILL, input, mask, value)


def masked_fill_(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return _masked_fill(MASKED_FILL_, input, mask, value)


@takes_out
def isposinf(input: Tensor) -> Tensor:
    """Where an element is positive infinity."""
    return eq(input, math.inf)


@takes_out
def isneginf(input: Tensor) -> Tensor:
    """Where an element is negative infinity."""
    return eq(input, -math.inf)


HEAVISIDE = pointwise(
    "heaviside",
    "x values",
    {"values": lambda g, x: where(x == 0, g, 0)},
    formula=lambda x, values: expression.where(x.eq(0), values, (x > 0).to(values.widen().dtype)),
)


@takes_out
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """0 where `input` is negative, 1 where it is positive, and `values` where it is zero."""
    specs = require_tensor("heaviside", input), require_tensor("heaviside", values, "values")
    if specs[0].dtype is not specs[1].dtype:
        raise RuntimeError(f"heaviside: the dtypes must be the same, got {specs[0]} and {specs[1]}")
    return apply(HEAVISIDE, (input, values))


def _shifted(*specs: Spec) -> dtype:
    integral(*specs)
    return numeric(*specs)


LEFT_SHIFT, RIGHT_SHIFT = (pointwise(f"bitwise_{side}_shift", "x y", compute=_shifted) for side in ("left", "right"))
LEFT_SHIFT_, RIGHT_SHIFT_ = LEFT_SHIFT.in_place(), RIGHT_SHIFT.in_place()
bitwise_left_shift = binary(LEFT_SHIFT, "`input << other`.")
bitwise_right_shift = binary(RIGHT_SHIFT, "`input >> other`, which keeps the sign.")
bitwise_left_shift_, bitwise_right_shift_ = binary(LEFT_SHIFT_), binary(RIGHT_SHIFT_)


def _storing(op: Op, function: Callable[[Tensor, Operand], Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    """A comparison in place. It takes one pass, unless there is a history to cut or complex numbers to lower."""
    in_place, by_a_copy = op.in_place(), overwriting(function)

    @wraps(by_a_copy)
    def write(input: Tensor, other: Operand) -> Tensor:
        specs = require_tensor(in_place.name, input), spec_of(in_place.name, other)
        if any(spec.dtype.is_complex for spec in specs) or input.requires_grad:
            return by_a_copy(input, other)
        return apply(in_place, (input, other.detach() if isinstance(other, Tensor) else other))

    return write


heaviside_ = overwriting(heaviside)
eq_, ne_, lt_, le_, gt_, ge_ = map(_storing, (EQ, NE, LT, LE, GT, GE), (eq, ne, lt, le, gt, ge))
logical_and_, logical_or_ = overwriting(logical_and), overwriting(logical_or)
logical_xor_, logical_not_ = overwriting(logical_xor), overwriting(logical_not)


def is_nonzero(input: Tensor) -> bool:
    """Whether the only element is not zero."""
    require_tensor("is_nonzero", input)
    return bool(input)


def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have one shape."""
    return require_tensor("is_same_size", input).shape == require_tensor("is_same_size", other, "other").shape

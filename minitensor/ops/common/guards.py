"""Checks of values that run on the device, so that they wait for nothing and a Graph can hold them."""

import struct
from collections.abc import Callable

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor_kernels.expression import Buffer, Expr, call, where
from minitensor_kernels.plan import Plan

_NONE = -(2**63)  # the least int64, and the bits of -0.0


def _require_all(plan: Plan, values: Expr, ndim: int, least: int) -> None:
    """Fault unless all are `least`. The fault is the greatest of them, with the bits of `least` flipped."""
    worst = plan.reduce("maximum", [values], range(ndim))[0].restride([1], [1])
    index = plan.compute(call("bitwise_xor", call("maximum", worst, least), least), [1])
    # A gather reports the index that it cannot reach, and in one element it reaches only 0.
    plan.gather(plan.temporary("int64", [1]), worst, index, 0)


def require_zeros(plan: Plan, faults: Expr, ndim: int) -> None:
    """Fault on the greatest of these int64s, if it is positive."""
    _require_all(plan, faults, ndim, 0)


def check(plan: Plan, x: Buffer, is_valid: Callable[[Expr], Expr]) -> Expr:
    """Fault on an element that is not valid. Gives x as float64."""
    value = x.to("float64") + 0.0  # which is never -0.0
    _require_all(plan, where(is_valid(value), _NONE, call("float64_bits", value)), len(x.shape), _NONE)
    return value


def offending(fault: int) -> float:
    """The element that `check` met."""
    return struct.unpack("d", struct.pack("q", fault ^ _NONE))[0]


def guard(name: str, is_valid: Callable[[Expr], Expr], error: type[Exception], rule: str) -> Op:
    """The record of an op that gives its input as float64, and faults on an element that breaks a rule.

    Its attribute is the name of the function that asks.
    """

    def kernel(plan: Plan, out: Buffer, x: Buffer, caller: str) -> None:
        plan.map({out: check(plan, x, is_valid)})

    def fault(index: int, x: object, caller: str) -> Exception:
        return error(f"{caller}: {rule}, got {offending(index):.9g}")

    return Op(name, "x", lambda x, caller: x.like(dtype=dtypes.float64), kernel, attrs="caller", fault=fault)

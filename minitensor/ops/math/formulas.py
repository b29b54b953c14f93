"""Gradient rules that run as one pass.

A rule is written once, in Tensor's operators and methods. Under `create_graph` it runs as it stands, so that it can be
differentiated. Otherwise one op runs in its place, whose kernel calls the rule on `Elements` to get an expression.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import mode
from minitensor.base.op import REGISTRY, Op
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import pointwise, widen
from minitensor.ops.math import comparison
from minitensor_kernels import expression
from minitensor_kernels.dtypes import is_float, widened
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.operands import Assignments
from minitensor_kernels.plan import Plan

Rule = Callable[..., Any]

# The general power costs about 70 instructions.
QUICK_POWERS: dict[float, Callable[[Expr], Expr]] = {
    -2: lambda x: 1 / (x * x),
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / call("sqrt", x),
    0: lambda x: expression.number(1.0).to(x.dtype),
    0.5: lambda x: call("sqrt", x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def power(x: Expr, exponent: float) -> Expr:
    return QUICK_POWERS[exponent](x) if exponent in QUICK_POWERS else call("pow", x, exponent)


def _arithmetic(name: str, *, swap: bool = False) -> Callable[..., Any]:
    def operator(self: Elements, other: Elements | float) -> Elements:
        return self.like(call(name, *self.as_floats(*((other, self) if swap else (self, other)))))

    return operator


class _Capture:
    """A plan for a pointwise op's kernel."""

    def map(self, assignments: Assignments) -> None:
        (self.value,) = assignments.values()


class Elements:
    """An expression that poses as a tensor. Its arithmetic is in `dtype`, and a method is the op of that name.

    In the kernel of a reduction's gradient, `rows` has the plan and the input, and it can be folded too.
    """

    def __init__(self, value: Expr, dtype: str, rows: tuple[Plan, Buffer] | None = None) -> None:
        self.value, self.dtype, self._rows = value, dtype, rows

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a reduction's input."""
        assert self._rows
        return self._rows[1].shape

    def like(self, value: Expr) -> Elements:
        return Elements(value, self.dtype, self._rows)

    def as_floats(self, *operands: Any) -> list[Any]:
        values = [x.value if isinstance(x, Elements) else x for x in operands]
        dtype = "float64" if any(getattr(x, "dtype", None) == "float64" for x in values) else self.dtype
        values = [x if x is None or isinstance(x, Expr) else expression.number(float(x)) for x in values]
        return [x if x is None or (is_float(x.dtype) and widened(x.dtype) == dtype) else x.to(dtype) for x in values]

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", swap=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swap=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", swap=True)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_arithmetic, ("eq", "ne", "lt", "le", "gt", "ge"))

    def __neg__(self) -> Elements:
        return self.like(-self.as_floats(self)[0])

    def __and__(self, other: Elements) -> Elements:
        return self.like(self.value & other.value)

    def __or__(self, other: Elements) -> Elements:
        return self.like(self.value | other.value)

    def __invert__(self) -> Elements:
        return self.like(call("bitwise_not", self.value))

    def __pow__(self, exponent: Elements | float) -> Elements:
        if isinstance(exponent, Elements):
            return self.like(call("pow", *self.as_floats(self, exponent)))
        return self.like(power(self.value.widen(), exponent))

    def __bool__(self) -> bool:
        raise TypeError("a rule that runs as one pass cannot branch on values; use where()")

    def __getattr__(self, name: str) -> Callable[..., Elements]:
        if name not in REGISTRY:
            raise AttributeError(name)
        return lambda *others: applied(REGISTRY[name], self, *others)

    def clamp(self, min: Any = None, max: Any = None) -> Elements:
        result: Elements = applied(REGISTRY["clamp"], self, min, max)
        return result

    def double(self) -> Elements:
        return self.like(self.value.to("float64"))

    def long(self) -> Elements:
        """A bool counts as 0 or 1 as it is."""
        return self

    def _folded(self, combine: str, dims: Sequence[int]) -> Elements:
        assert self._rows
        (plan, x), (term,) = self._rows, self.as_floats(self)
        return self.like(plan.reduce_rows(combine, [term.to(plan.accumulator(self.dtype))], x, dims)[0].to(self.dtype))

    def sum(self, dims: Sequence[int], keepdim: bool) -> Elements:
        return self._folded("add", dims)

    def prod(self, dims: Sequence[int], keepdim: bool) -> Elements:
        return self._folded("mul", dims)


def _any_elements(operands: Sequence[Any]) -> Elements | None:
    return next((x for x in operands if isinstance(x, Elements)), None)


def applied(op: Op, *operands: Any) -> Any:
    """`apply` of a pointwise op, for a rule."""
    if (first := _any_elements(operands)) is None:
        return apply(op, operands)
    plan: Any = _Capture()
    op.kernel(plan, None, *first.as_floats(*operands))  # type: ignore[misc]
    return first.like(plan.value)


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`where`, for a rule."""
    if not isinstance(condition, Elements):
        return comparison.where(condition, chosen, otherwise)
    return condition.like(expression.where(condition.value, *condition.as_floats(chosen, otherwise)))


def asking_for(names: Sequence[str], rule: Any) -> Rule:
    """Name the parameters of a rule that takes any number of them."""
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    rule.__signature__ = inspect.Signature(parameters)
    return rule


def parameters_of(function: Rule) -> list[str]:
    return list(inspect.signature(function).parameters)


def formula_of(function: Rule) -> Callable[..., Expr]:
    """A function of tensors as one of expressions, of which the first is a float."""

    def formula(first: Expr, *rest: Expr | None) -> Expr:
        value: Expr = function(*(x and Elements(x, widened(first.dtype)) for x in (first, *rest))).value
        return value

    return formula


def as_tensors(g: Tensor, *inputs: Any) -> list[Any]:
    """For a rule that runs as it stands. Half precision is widened, and a number becomes a tensor."""
    g = widen(g)

    def wide(x: Any) -> Tensor:
        return g.new_full((), x) if not isinstance(x, Tensor) else widen(x) if x.is_floating_point() else x.to(g.dtype)

    return [g, *(x if x is None else wide(x) for x in inputs)]


def fused(name: str, rule: Rule) -> Rule:
    """For a pointwise rule of `g` and any inputs and outputs. Its op is named `name`, and then "_grad"."""
    names = parameters_of(rule)
    op = pointwise(f"{name}_grad", " ".join(names), formula=formula_of(rule), optional=" ".join(names[1:]))

    def run(*inputs: Any) -> Any:
        return rule(*as_tensors(*inputs)) if mode.current().grad_enabled else apply(op, inputs)

    return asking_for(names, run)


def fusing(name: str, inputs: str, rules: dict[str, Rule], **fields: Any) -> Op:
    """`pointwise`, with each rule that asks for more than `g` fused."""
    names = {target: name if len(rules) == 1 else f"{name}_{target}" for target in rules}
    rules = {key: fused(names[key], rule) if len(parameters_of(rule)) > 1 else rule for key, rule in rules.items()}
    return pointwise(name, inputs, rules, **fields)

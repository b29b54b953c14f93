"""Pointwise ops on complex numbers. The records here read and write pairs, and the rules lower complex calls."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec, result_dtype
from minitensor.core.apply import apply
from minitensor.core.lowering import lowers
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.forms import overwriting
from minitensor.ops.common.pointwise import floating, result_spec, spec_of
from minitensor.ops.complex import formulas
from minitensor.ops.complex.formulas import Complex, turned
from minitensor.ops.complex.pairs import as_complex, pairs_of, promoted_pairs, result_from, view_as_real
from minitensor.ops.math.comparison import where
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan


def _record(
    name: str, inputs: str, formula: Callable[..., Complex], grad: Mapping[str, Callable[..., Tensor]], attrs: str = ""
) -> Op:
    """The record of a function of pairs, which gives pairs."""
    count = len(inputs.split())

    def kernel(plan: Plan, out: Buffer, *given: Any) -> None:
        plan.map(Complex.in_pairs(out).takes(formula(*map(Complex.in_pairs, given[:count]), *given[count:])))

    return Op(name, inputs, lambda *given: result_spec(given[0].dtype, *given[:count]), kernel, grad, attrs=attrs)


class _Function(NamedTuple):
    formula: Callable[[Complex], Complex]
    slope: Callable[[Any], Tensor]


_FUNCTIONS = {
    "exp": _Function(formulas.exp, lambda z: z.exp()),
    "expm1": _Function(formulas.expm1, lambda z: z.exp()),
    "log": _Function(formulas.log, lambda z: 1 / z),
    "log1p": _Function(formulas.log1p, lambda z: 1 / (1 + z)),
    "sqrt": _Function(formulas.sqrt, lambda z: 0.5 / z.sqrt()),
    "sin": _Function(turned(formulas.sinh), lambda z: z.cos()),
    "cos": _Function(lambda z: formulas.cosh(z.times_i()), lambda z: -z.sin()),
    "tan": _Function(turned(formulas.tanh), lambda z: 1 + z.tan() ** 2),
    "sinh": _Function(formulas.sinh, lambda z: z.cosh()),
    "cosh": _Function(formulas.cosh, lambda z: z.sinh()),
    "tanh": _Function(formulas.tanh, lambda z: 1 - z.tanh() ** 2),
    "asin": _Function(formulas.asin, lambda z: (1 - z * z).rsqrt()),
    "acos": _Function(formulas.acos, lambda z: -(1 - z * z).rsqrt()),
    "atan": _Function(turned(formulas.atanh), lambda z: 1 / (1 + z * z)),
    "asinh": _Function(turned(formulas.asin), lambda z: (1 + z * z).rsqrt()),
    "acosh": _Function(formulas.acosh, lambda z: (z + 1).rsqrt() * (z - 1).rsqrt()),
    "atanh": _Function(formulas.atanh, lambda z: 1 / (1 - z * z)),
}


def _conj(pairs: Tensor) -> Tensor:
    return apply(CONJ, (pairs,))


def _back_through(g: Tensor, slope: Tensor) -> Tensor:
    """The gradient for the input of a function that has a complex derivative."""
    return apply(MUL, (g, _conj(slope)))


CONJ: Op = _record("conj", "x", Complex.conj, {"x": lambda g: _conj(g)})
MUL: Op = _record(
    "complex_mul",
    "x y",
    Complex.__mul__,
    {"x": lambda g, y: _back_through(g, y), "y": lambda g, x: _back_through(g, x)},
)
DIV: Op = _record(
    "complex_div",
    "x y",
    Complex.__truediv__,
    {
        "x": lambda g, y: apply(DIV, (g, _conj(y))),
        "y": lambda g, x, y: _back_through(-g, apply(DIV, (apply(DIV, (x, y)), y))),
    },
)
FUNCTION = _record(
    "complex_function",
    "x",
    lambda z, name: _FUNCTIONS[name].formula(z),
    {"x": lambda g, x, name: _back_through(g, view_as_real(_FUNCTIONS[name].slope(as_complex(x))))},
    attrs="name",
)


def _infer_abs(x: Spec) -> Spec:
    return result_spec(x.dtype, x.viewed(x.shape[:-1], x.strides[:-1]))


def _directions(pairs: Tensor, sizes: Tensor) -> Tensor:
    return pairs / where(sizes == 0, math.inf, sizes)[..., None]


ABS = Op(
    "complex_abs",
    "x",
    _infer_abs,
    lambda plan, out, x: plan.map({out: Complex.in_pairs(x).abs()}),
    {"x": lambda g, x, out: g[..., None] * _directions(x, out)},
)


def conj(input: Tensor) -> Tensor:
    """A copy with the imaginary parts negated. A tensor that is not complex comes back as it is."""
    return result_from(_conj(view_as_real(input))) if require_tensor("conj", input).dtype.is_complex else input


@takes_out
def conj_physical(input: Tensor) -> Tensor:
    """The same as `conj`, which is never lazy here."""
    require_tensor("conj_physical", input)
    return conj(input)


def is_conj(input: Tensor) -> bool:
    """Always False, as `conj` makes a copy."""
    require_tensor("is_conj", input)
    return False


def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself, as no conjugation or negation is ever pending."""
    require_tensor("resolve_conj", input)
    return input


def adjoint(input: Tensor) -> Tensor:
    """The conjugate, with the last two dimensions swapped."""
    require_tensor("adjoint", input)
    return conj(input).mT


@takes_out
def angle(input: Tensor) -> Tensor:
    """Each element's angle in the complex plane, from -pi to pi."""
    if (spec := require_tensor("angle", input)).dtype.is_complex:
        return input.imag.atan2(input.real)
    x = input.to(floating(spec))
    return where(x != x, x, (x < 0).to(x.dtype) * math.pi)


def isreal(input: Tensor) -> Tensor:
    """Where an element has no imaginary part."""
    if require_tensor("isreal", input).dtype.is_complex:
        return input.imag == 0
    return input.new_ones(input.shape, dtype=dtypes.bool_)


conj_physical_ = overwriting(conj_physical)


@lowers("add", "sub", "neg", "add_", "sub_", "neg_")
def _on_each_part(op: Op, x: Any, *others: Any) -> Tensor:
    if not op.mutates:
        return result_from(apply(op, promoted_pairs(x, *others)))
    kind = result_dtype(*(spec_of(op.name, operand) for operand in (x, *others)))
    if not x.dtype.is_complex:
        raise RuntimeError(f"{op.name}: a result of dtype {kind.name} cannot be stored as {x.dtype.name}")
    apply(op, (view_as_real(x), *(pairs_of(other, kind, x.device) for other in others)))
    return x


def _is_real_number(x: Any) -> bool:
    return isinstance(x, int | float)


def _mul(x: Any, y: Any) -> Tensor:
    x, y = (y, x) if _is_real_number(x) else (x, y)
    if isinstance(x, Tensor) and _is_real_number(y):
        return result_from(view_as_real(x) * y)
    return result_from(apply(MUL, promoted_pairs(x, y)))


def _div(x: Any, y: Any) -> Tensor:
    if isinstance(x, Tensor) and _is_real_number(y):
        return result_from(view_as_real(x) / y)
    return result_from(apply(DIV, promoted_pairs(x, y)))


_QUICK_POWERS: dict[Any, Callable[[Any], Tensor]] = {
    -2: lambda z: 1 / (z * z),
    -1: lambda z: 1 / z,
    -0.5: lambda z: z.rsqrt(),
    0.5: lambda z: z.sqrt(),
    1: lambda z: z.clone(),
    2: lambda z: z * z,
    3: lambda z: z * z * z,
}


def _pow(x: Any, y: Any) -> Tensor:
    base, exponent = map(as_complex, promoted_pairs(x, y))
    if not isinstance(y, Tensor) and y in _QUICK_POWERS:
        return _QUICK_POWERS[y](base)
    # Where zero has a power, its logarithm is kept out of the gradient too.
    is_plain = (base == 0) & ((exponent.real > 0) | (exponent == 0))
    power = (exponent * where(is_plain, 1, base).log()).exp()
    return where(is_plain & (exponent != 0), base * (exponent == 1), power)


def _function(name: str, z: Tensor) -> Tensor:
    return result_from(apply(FUNCTION, (view_as_real(z),), (name,)))


def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    return start + weight * (end - start)


def _sinc(z: Tensor) -> Tensor:
    """At zero it has the right curvature."""
    angle, at_zero = z * math.pi, z == 0
    divisor = where(at_zero, 1, angle)
    return where(at_zero, 1 - angle * angle / 6, divisor.sin() / divisor)


def _define(functions: Mapping[str, Callable[..., Tensor]]) -> None:
    """Make each function the rule for the op of that name, and for its in-place form."""
    for name, function in functions.items():
        for op_name, form in (name, function), (f"{name}_", overwriting(function, f"{name}_")):
            lowers(op_name)(lambda op, *inputs, form=form: form(*inputs))


_define({name: functools.partial(_function, name) for name in _FUNCTIONS})
_define(
    {
        "mul": _mul,
        "div": _div,
        "pow": _pow,
        "lerp": _lerp,
        "sinc": _sinc,
        "add_scaled": lambda x, y, alpha: x + y * alpha,
        "add_product": lambda x, product, beta, alpha: x * beta + product * alpha if beta else product * alpha,
        "addcmul": lambda x, a, b, value: x + a * b * value,
        "addcdiv": lambda x, a, b, value: x + a / b * value,
        "reciprocal": lambda z: 1 / z,
        "sign": lambda z: result_from(_directions(view_as_real(z), z.abs())),
        "rsqrt": lambda z: 1 / z.sqrt(),
        "sigmoid": lambda z: 1 / (1 + (-z).exp()),
        "exp2": lambda z: (z * math.log(2)).exp(),
        "log2": lambda z: z.log() / math.log(2),
        "log10": lambda z: z.log() / math.log(10),
    }
)
lowers("abs")(lambda op, z: apply(ABS, (view_as_real(z),)))
lowers("nan_to_num")(lambda op, z, *values: result_from(apply(op, (view_as_real(z), *values))))


@lowers("eq", "ne")
def _compare(op: Op, x: Any, y: Any) -> Tensor:
    real, imag = apply(op, promoted_pairs(x, y)).unbind(-1)
    return real & imag if op.name == "eq" else real | imag


@lowers("logical_and", "logical_or", "logical_xor")
def _logic(op: Op, *operands: Any) -> Tensor:
    return apply(op, [x != 0 for x in operands])


@lowers("isclose")
def _isclose(op: Op, x: Tensor, y: Tensor, rtol: float, atol: float) -> Tensor:
    distance = (x - y).abs()
    return (x == y) | ((distance <= atol + rtol * y.abs()) & (distance < math.inf))

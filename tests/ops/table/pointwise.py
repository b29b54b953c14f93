import operator
from functools import partial

import numpy as np

from tests.ops.table.row import (
    ALL,
    INTEGERS,
    MASK,
    NONZERO,
    NUMBERS,
    POSITIVE,
    TIED,
    Input,
    N,
    Refusal,
    Row,
    X,
    always,
    floating,
    function,
    method,
    ones,
    same,
    tensor,
)

pointwise = partial(Row, zero_dim=True, strides=True)
BOOL, BITS = always("bool"), (*INTEGERS, "bool")
COLUMN, SMALL_POWER = Input((3, 4, 1)), Input(low=0, high=3)


def named(name, reference, inputs=(X,), dtypes=ALL, result=same, *, in_place=False, arguments=(), **keywords):
    """A row for a function of the library, and for the method that does the same in place."""
    op = name.split()[0]
    write = method(f"{op}_", *arguments, **keywords) if in_place is True else in_place or None
    return pointwise(name, function(op, *arguments, **keywords), reference, inputs, dtypes, result, write)


def spelled(name, formula, inputs=(X,), dtypes=ALL, result=same, **fields):
    """A row for operators, which NumPy spells the same way."""
    return pointwise(name, lambda _, *tensors: formula(*tensors), formula, inputs, dtypes, result, **fields)


def counting(dtype):
    return "int64" if dtype == "bool" else dtype


UNARY = [
    named("neg", np.negative, dtypes=NUMBERS, in_place=True),
    named("abs", np.abs, dtypes=NUMBERS, in_place=True),
    named("sign", lambda x: np.sign(x * 1), in_place=True),
    *(named(name, getattr(np, name), dtypes=NUMBERS, in_place=True) for name in ("floor", "ceil", "round", "trunc")),
    named("relu", lambda x: np.maximum(x, 0), dtypes=NUMBERS, in_place=True),
    named("square", np.square, result=counting, in_place=True),
    named("reciprocal", np.reciprocal, (NONZERO,), result=floating, in_place=True),
    named("sqrt", np.sqrt, (POSITIVE,), result=floating, in_place=True),
    named("rsqrt", lambda x: x**-0.5, (POSITIVE,), result=floating, in_place=True),
    named("exp", np.exp, result=floating, in_place=True),
    named("expm1", np.expm1, result=floating, in_place=True),
    named("log", np.log, (POSITIVE,), result=floating, in_place=True),
    named("log1p", np.log1p, (Input(low=-0.75),), result=floating, in_place=True),
    named("sin", np.sin, result=floating, in_place=True),
    named("cos", np.cos, result=floating, in_place=True),
    named("tanh", np.tanh, result=floating, in_place=True),
    named("sigmoid", lambda x: 1 / (1 + np.exp(-x)), result=floating, in_place=True),
]

ARITHMETIC = [
    named("add", np.add, (X, X), in_place=True),
    named("add alpha", lambda x, y: x + 3 * y, (X, X), in_place=True, alpha=3),
    named("sub", np.subtract, (X, X), NUMBERS, in_place=True),
    named("sub alpha", lambda x, y: x - 3 * y, (X, X), NUMBERS, in_place=True, alpha=3),
    named("mul", np.multiply, (X, X), in_place=True),
    named("mul broadcast", np.multiply, (Input((N, 1, 4, 5)), COLUMN)),
    named("div", np.divide, (X, NONZERO), result=floating, in_place=True),
    named("div trunc", lambda x, y: np.trunc(x / y), (X, NONZERO), NUMBERS, in_place=True, rounding_mode="trunc"),
    named("div floor", np.floor_divide, (X, NONZERO), NUMBERS, in_place=True, rounding_mode="floor"),
    named("remainder", np.remainder, (X, NONZERO), NUMBERS, in_place=operator.imod),
    named("fmod", np.fmod, (X, NONZERO), NUMBERS, in_place=True),
    named("pow", np.power, (POSITIVE, SMALL_POWER), NUMBERS, in_place=True),
    *(named(f"pow {y}", lambda x, y=y: x**y, result=counting, in_place=True, arguments=(y,)) for y in (0, 1, 2, 3, 4)),
    *(
        named(f"pow {y}", lambda x, y=y: x**y, (POSITIVE,), result=floating, in_place=True, arguments=(y,))
        for y in (0.5, -0.5, -1.0, -1.5, -2.0)
    ),
    spelled("pow number-base", lambda y: 1.5**y, result=floating, strides=False),
    spelled("add numbers", lambda x: 2 * x + 1, result=counting),
    spelled("div numbers", lambda x: 1 - 2.5 / x, (NONZERO,), result=floating),
    named("maximum", np.maximum, (X, X)),
    named("minimum", np.minimum, (X, X)),
    named("clamp", lambda x: np.clip(x * 1, 1, 3), result=counting, in_place=True, arguments=(1, 3)),
    named("clamp min", lambda x: np.maximum(x, 0.5), result=floating, min=0.5),
    named("clamp tensors", np.clip, (X, X, X), in_place=True),
]

LOGIC = [
    *(named(name, getattr(operator, name), (TIED, TIED), result=BOOL) for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    spelled("lt number", lambda x: x < 1, (TIED,), result=BOOL),
    named("isclose", lambda x, y: np.isclose(x * 1.0, y, 0.3, 0.2), (X, X), result=BOOL, rtol=0.3, atol=0.2),
    *(named(name, getattr(np, name), result=BOOL) for name in ("isnan", "isinf", "isfinite")),
    *(
        named(f"bitwise_{name}", getattr(np, f"bitwise_{name}"), (X, X), BITS, in_place=getattr(operator, f"i{name}"))
        for name in ("and", "or", "xor")
    ),
    named("bitwise_not", np.invert, dtypes=BITS, in_place=True),
    *(
        named(name, getattr(np, name), (TIED, TIED), result=BOOL)
        for name in ("logical_and", "logical_or", "logical_xor")
    ),
    named("logical_not", np.logical_not, (TIED,), result=BOOL),
    named("where", np.where, (MASK, X, X)),
    named("where number", lambda mask, x: np.where(mask, x, 0.5), (MASK, X), result=floating, arguments=(0.5,)),
    Row(
        "masked_fill",
        function("masked_fill", 1),
        lambda x, mask: np.where(mask, 1, x),
        (X, Input((4, 5), dtype="bool")),
        in_place=method("masked_fill_", 1),
        zero_dim=True,
    ),
    Row(
        "masked_fill tensor",
        function("masked_fill"),
        lambda x, mask, value: np.where(mask, value, x),
        (X, MASK, Input(())),
        in_place=method("masked_fill_"),
    ),
]

COPIES = [
    named("clone", np.copy),
    Row("contiguous", lambda _, x: x.mT.contiguous(), lambda x: x.mT, strides=True),
    pointwise("to float64", lambda _, x: x.double(), same, result=always("float64")),
    pointwise("to int32", lambda _, x: x.int(), np.trunc, result=always("int32")),
    pointwise("to bool", lambda _, x: x.bool(), lambda x: x != 0, (TIED,), result=BOOL),
    pointwise("to cpu-and-back", lambda _, x: x.cpu().to(x.device).clone(), same),
    pointwise("copy_", lambda _, x, y: x.clone().copy_(y), lambda x, y: np.broadcast_to(y, x.shape), (X, COLUMN)),
    pointwise("fill_", lambda _, x: x.clone().fill_(1), np.ones_like),
    pointwise("zero_", lambda _, x: x.clone().zero_(), np.zeros_like),
]


ROWS = [*UNARY, *ARITHMETIC, *LOGIC, *COPIES]

REFUSALS = [
    Refusal(lambda f: ones(2, 3) + ones(4), RuntimeError, r"add: .*\[2, 3\] and \[4\]"),
    Refusal(lambda f: f.sub(ones(2, 3), ones(4), alpha=2), RuntimeError, r"sub.*\[2, 3\] and \[4\]"),
    Refusal(lambda f: ones(3).add_(ones(2, 3)), RuntimeError, r"add_: .*\[2, 3\].*\[3\]"),
    Refusal(lambda f: ones(3, dtype="int64").mul_(0.5), RuntimeError, "mul_: .*float32.*int64"),
    Refusal(lambda f: ones(3, dtype="int64").exp_(), RuntimeError, "exp_: .*float32.*int64"),
    Refusal(lambda f: ones(1).expand(3).add_(1), RuntimeError, r"add_: .*share memory.*\[3\]"),
    Refusal(lambda f: f.add(ones(3, dtype="int64"), 1, alpha=0.5), RuntimeError, "add: .*0.5"),
    Refusal(lambda f: f.add(ones(3), 1, alpha="2"), TypeError, "add: .*str"),
    Refusal(lambda f: f.add(ones(3), None), TypeError, "add: .*None"),
    Refusal(lambda f: ones(3, dtype="int64") + 2**64, OverflowError, f"add: {2**64}"),
    Refusal(lambda f: f.div(ones(3), 2, rounding_mode="up"), RuntimeError, "div: .*'up'"),
    Refusal(lambda f: ones(3, dtype="int64") ** -1, RuntimeError, "pow: .*-1"),
    Refusal(lambda f: ones(3, dtype="int64") ** np.int64(-1), RuntimeError, "pow: .*-1"),
    Refusal(lambda f: ones(3, dtype="int8") ** 256, RuntimeError, "pow: .*256.*int8"),
    Refusal(lambda f: f.clamp(ones(3)), RuntimeError, "clamp: .*min and max"),
    Refusal(lambda f: f.clamp(ones(3, dtype="uint8"), min=300), RuntimeError, "clamp: .*300.*uint8"),
    Refusal(lambda f: f.clamp(ones(3, dtype="uint8"), max=-1), RuntimeError, "clamp: .*-1.*uint8"),
    Refusal(lambda f: f.where(ones(3), 1, 0), RuntimeError, "where: .*float32"),
    Refusal(lambda f: f.where(ones(3) > 0, ones(2), 0), RuntimeError, r"where: .*\[3\] and \[2\]"),
    Refusal(lambda f: f.where(ones(3) > 0, ones(3, dtype="int8"), 300), RuntimeError, "where: .*300.*int8"),
    Refusal(lambda f: ones(3).masked_fill(ones(3), 0), RuntimeError, r"masked_fill: .*float32\[3\] mask"),
    Refusal(lambda f: ones(3, dtype="int8").masked_fill(ones(3) > 0, 300), RuntimeError, "masked_fill: .*300.*int8"),
    Refusal(lambda f: ones(3, dtype="int64").masked_fill_(ones(3) > 0, -np.inf), RuntimeError, "masked_fill_: .*-inf"),
    Refusal(lambda f: f.isclose(ones(3), ones(3), rtol=-1), RuntimeError, "isclose: .*-1"),
    Refusal(lambda f: f.logical_and(ones(3), ones(2)), RuntimeError, r"logical_and: .*\[3\] and \[2\]"),
    Refusal(lambda f: ones(3).copy_(ones(2, 3)), RuntimeError, r"copy_: .*\[2, 3\].*\[3\]"),
    Refusal(lambda f: ones(3).fill_(tensor([1, 2])), RuntimeError, r"fill_: .*\[2\]"),
    Refusal(lambda f: ones(3, dtype="uint8").fill_(256), RuntimeError, "fill_: .*256.*uint8"),
    Refusal(lambda f: ones(3, dtype="uint8").fill_(np.int64(256)), RuntimeError, "fill_: .*256.*uint8"),
    Refusal(lambda f: ones(3).to(np.float64), TypeError, "to: .*float64"),
]
